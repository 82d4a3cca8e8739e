"""Reads switches and routers."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass, Binding, Keys, Offering
from quoral.analysis.annotations import MISSING, NONE, Variants, names_of, variants_in
from quoral.analysis.binding import what_came_last
from quoral.analysis.labels import case_picker, labels_of, outcomes_of
from quoral.analysis.scope import Fact, Place, Producer, Scope, answer_of
from quoral.analysis.slots import Slot
from quoral.analysis.steps import bind_code, bind_inputs, unused_output
from quoral.core.encoding.codec import type_name
from quoral.core.values import Choice
from quoral.flow import segments as s
from quoral.flow.agents import ModelRouter
from quoral.flow.steps import Step


def read_switch(survey: AnalysisPass, switch: s.Switch, key: str, scope: Scope, place: Place) -> tuple[plan.Node, bool]:
    reader = survey.site()
    for origin in scope.last:
        survey.slots.connect(origin.site, reader)
    heads = [chain.head for chain in switch.cases if isinstance(chain.head, s.CaseHead)]
    possible = {variant: outcomes_of(variant) for variant in answer_of(scope.last)}
    _check_cases(survey, heads, possible, scope, place)
    cases, by_label, ends = [], [], []
    split: Variants = frozenset()
    keys = Keys()
    for head, chain in zip(heads, switch.cases, strict=True):
        asked = variants_in(head.annotation)
        case_key, outcomes = _case_key(keys, asked), outcomes_of(*asked)
        own = frozenset(variant for variant, every in possible.items() if every <= outcomes)
        shared = frozenset(variant for variant, every in possible.items() if every & outcomes) - own
        taken = _narrowed(survey, scope, own | shared, reader, place)
        if shared:
            taken.choices = scope.choices  # A model cannot be denied part of a variant.
        read = survey.read_path(chain, taken, place.at(head.location, case_key))
        if own:
            cases.append(plan.Case(case_key, (survey.slots.number(Slot(own, reader=reader)),), read.nodes))
        if shared:
            by_label.append((plan.Route(case_key, "", read.nodes), outcomes))
            split |= shared
        ends += [taken] * read.goes_on
    if split:
        slot = survey.slots.number(Slot(split, reader=reader))
        cases.append(plan.Case(_case_key(keys, split), (slot,), (_label_router(survey, slot, split, by_label, scope),)))
    return plan.SwitchNode(key=key, cases=tuple(cases)), _meet(scope, ends, len(heads))


def _case_key(keys: Keys, variants: Variants) -> str:
    return keys.unique(names_of(variants).replace("/", "_").replace("#", "_"))


def _label_router(
    survey: AnalysisPass, slot: int, variants: Variants, routes: list[tuple[plan.Route, Variants]], scope: Scope
) -> plan.RouteNode:
    """Picks among the cases that share `variants`. Each route comes with its outcomes."""
    param, step = plan.Param(None, slot), Step("by-label")
    fact = Fact(frozenset(Producer(origin.name) for origin in scope.last))
    survey.bindings[id(param)] = param, Binding("label", names_of(variants), fact)
    router = plan.StepNode(
        key=step.name,
        kind="router",
        name=step.name,
        step=step,
        params=(param,),
        output=unused_output(list[str]),
        function=case_picker({outcome: route.name for route, outcomes in routes for outcome in outcomes}),
    )
    return plan.RouteNode(key=step.name, router=router, routes=tuple(route for route, _ in routes))


def _check_cases(
    survey: AnalysisPass, heads: list[s.CaseHead], possible: dict[Any, Variants], scope: Scope, place: Place
) -> None:
    if not possible:
        message = f"a switch needs one value just before it, but {what_came_last(scope)}"
        survey.report_binding(place, "switch.no-value", message, "put a step that returns a union before it")
        return
    every = frozenset().union(*possible.values())
    covered: set[Any] = set()
    for head in heads:
        outcomes, here = outcomes_of(*variants_in(head.annotation)), place.at(head.location)
        if unknown := outcomes - every:
            message = f"the case for {_cases_for(unknown, variants_in(head.annotation))} can never be taken"
            fix = "remove it, or make its type a member of the output's union"
            survey.report_binding(here, "switch.unknown-case", f"{message}: {what_came_last(scope)}", fix)
        if repeated := _cases_for(outcomes & covered, possible):
            survey.report(here, "switch.duplicate-case", f"{repeated} has two cases", "remove one")
        covered |= outcomes
    if missing := _cases_for(every - covered, possible):
        survey.report_binding(place, "switch.not-exhaustive", f"no case takes {missing}", f"add case_of({missing})")


def _cases_for(outcomes: Variants, variants: Iterable[Any]) -> str:
    """Names a variant in place of all of its labels."""
    whole = [variant for variant in variants if outcomes_of(variant) <= outcomes]
    return names_of([*whole, *outcomes - outcomes_of(*whole)])


def _narrowed(survey: AnalysisPass, scope: Scope, variants: Variants, site: int, place: Place) -> Scope:
    """The scope in a case: the value is now known to be one of `variants`."""
    taken = scope.fork()
    origins = [
        replace(
            origin,
            switched_at=site,
            answer=origin.answer & variants,
            offers={v: offer for v, offer in origin.offers.items() if v in variants or v not in origin.answer},
        )
        for origin in scope.last
        if origin.answer & variants
    ]
    taken.last = tuple(origins) or scope.last
    chosen = frozenset((origin.site, variant) for origin in origins if origin.is_model for variant in origin.answer)
    taken.choices = chosen or scope.choices
    steps = {step for origin in origins for offer in origin.offers.values() for step in offer.steps}
    producers = frozenset(Producer(name) for name in {step.name for step in steps} or {o.name for o in scope.last})
    for variant in variants - NONE:
        for slot in survey.slots.holding(variant, steps, place.launches):
            if all(origin.covers(slot.variants, slot.producer) for origin in origins):
                taken.learn(slot, Fact(producers))
    return taken


def _meet(scope: Scope, ends: list[Scope], alternatives: int) -> bool:
    """If every alternative goes on, what follows does not depend on the choice."""
    choices = scope.choices
    goes_on = scope.merge(ends)
    if len(ends) == alternatives:
        scope.choices = choices
    return goes_on


def read_routes(survey: AnalysisPass, routed: s.Routed, key: str, scope: Scope, place: Place) -> tuple[plan.Node, bool]:
    site = survey.site()
    heads = [chain.head for chain in routed.routes if isinstance(chain.head, s.RouteHead)]
    router = _read_router(survey, routed.router, key, heads, scope, place)
    is_model = router.function is None
    can_stop = any((site, head.name) not in survey.known.recursing for head in heads)
    routes: dict[str, plan.Route] = {}
    ends = []
    for head, chain in zip(heads, routed.routes, strict=True):
        here, choice, taken = place.at(head.location, head.name), (site, head.name), scope.fork()
        if head.name in routes:
            survey.report(here, "name.duplicate", f"two routes are named {head.name!r}", "rename one")
        if is_model:
            taken.choices = frozenset({choice})
        offering = Offering(choice if is_model else None)
        read = survey.read_path(chain, taken, here, offering)
        recurses = can_stop and choice in survey.known.recursing
        routes[head.name] = plan.Route(head.name, head.when, read.nodes, tuple(offering.optional), recurses)
        ends += [taken] * read.goes_on
    return plan.RouteNode(key=key, router=router, routes=tuple(routes.values())), _meet(scope, ends, len(heads))


def _read_router(
    survey: AnalysisPass, router: Any, key: str, heads: list[s.RouteHead], scope: Scope, place: Place
) -> plan.StepNode:
    survey.claim_name(place, "step", router.name, router)
    if isinstance(router, ModelRouter):
        survey.model_steps[router] = None
        params, function = bind_inputs(survey, scope, place, router.inputs), None
    else:
        (params, returns), function = bind_code(survey, scope, place, router), router.function
        if returns is not MISSING:
            _check_route_names(survey, router.name, returns, {head.name for head in heads}, place)
    output = unused_output(list[str])
    return plan.StepNode(
        key=key, kind="router", name=router.name, step=router, params=params, output=output, function=function
    )


def _check_route_names(survey: AnalysisPass, router: str, returns: Any, routes: set[str], place: Place) -> None:
    variants = variants_in(returns)
    named = [value for variant in variants - {str, Choice} for value in labels_of(variant) or (variant,)]
    if not all(isinstance(value, str) for value in named):
        message = f"{router} returns {type_name(returns)}, which does not name a route"
        survey.report_binding(place, "router.return-type", message, "return a str, a Literal, a StrEnum or a Choice")
        return
    names = {value.value if isinstance(value, Enum) else value for value in named}
    for name in sorted(names - routes):
        message = f"{router} may return {name!r}, and no route has that name"
        survey.report(place, "router.unknown-route", message, f"add route({name!r})")
    for name in sorted(() if variants & {str, Choice} else routes - names):
        message = f"{router} never returns {name!r}, so that route can never run"
        survey.report(place, "graph.unreachable", message, "remove the route, or add its name to the return type")
