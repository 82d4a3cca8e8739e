"""Reads switches and routers."""

from enum import Enum
from typing import Any, Literal, get_args, get_origin

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.annotations import MISSING, NONE, Variants, names_of, variants_in
from quoral.analysis.binding import what_came_last
from quoral.analysis.scope import Fact, Place, Producer, Scope, answer_of
from quoral.analysis.slots import Slot
from quoral.analysis.steps import bind_code, bind_inputs, unused_output
from quoral.analysis.survey import Keys, Offering, Survey
from quoral.core.codec import type_name
from quoral.core.values import Choice
from quoral.flow import segments as s
from quoral.flow.agents import ModelRouter

_REMOVE_CASE = 'remove it, or make its type a member of the output\'s union, as in Literal["a"] | Literal["b"]'


def read_switch(survey: Survey, switch: s.Switch, key: str, scope: Scope, place: Place) -> tuple[plan.Node, bool]:
    reader = survey.site()
    for origin in scope.last:
        survey.slots.connect(origin.site, reader)
    heads = [chain.head for chain in switch.cases if isinstance(chain.head, s.CaseHead)]
    _check_cases(survey, heads, scope, place)
    cases, ends = [], []
    keys = Keys()
    for head, chain in zip(heads, switch.cases, strict=True):
        variants = variants_in(head.annotation)
        case_key = keys.unique(names_of(variants).replace("/", "_").replace("#", "_"))
        taken = _narrowed(survey, scope, variants, place)
        read = survey.read_path(chain, taken, place.at(head.location, case_key))
        cases.append(plan.Case(case_key, (survey.slots.number(Slot(variants, reader=reader)),), read.nodes))
        ends += [taken] * read.goes_on
    return plan.SwitchNode(key=key, cases=tuple(cases)), _meet(scope, ends, len(cases))


def _check_cases(survey: Survey, heads: list[s.CaseHead], scope: Scope, place: Place) -> None:
    possible = answer_of(scope.last).keys()
    if not possible:
        message = f"a switch needs one value just before it, but {what_came_last(scope)}"
        survey.report_binding(place, "switch.no-value", message, "put a step that returns a union before it")
        return
    covered: set[Any] = set()
    for head in heads:
        variants, here = variants_in(head.annotation), place.at(head.location)
        if unknown := variants - possible:
            message = f"the case for {names_of(unknown)} can never be taken: {what_came_last(scope)}"
            survey.report_binding(here, "switch.unknown-case", message, _REMOVE_CASE)
        if repeated := variants & covered:
            survey.report(here, "switch.duplicate-case", f"{names_of(repeated)} has two cases", "remove one")
        covered |= variants
    if missing := names_of(possible - covered):
        survey.report_binding(place, "switch.not-exhaustive", f"no case takes {missing}", f"add case_of({missing})")


def _narrowed(survey: Survey, scope: Scope, variants: Variants, place: Place) -> Scope:
    """The scope in a case: the value is now known to be one of `variants`."""
    taken = scope.fork()
    origins = [
        replace(
            origin,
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


def read_routes(survey: Survey, routed: s.Routed, key: str, scope: Scope, place: Place) -> tuple[plan.Node, bool]:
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
    survey: Survey, router: Any, key: str, heads: list[s.RouteHead], scope: Scope, place: Place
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


def _check_route_names(survey: Survey, router: str, returns: Any, routes: set[str], place: Place) -> None:
    variants = variants_in(returns)
    named = [value for variant in variants - {str, Choice} for value in _values_of(variant)]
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


def _values_of(variant: Any) -> tuple[Any, ...]:
    if get_origin(variant) is Literal:
        return get_args(variant)
    return tuple(variant) if isinstance(variant, type) and issubclass(variant, Enum) else (variant,)
