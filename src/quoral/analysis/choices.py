"""Reads switches and routers.

A switch takes the case whose slot is filled. A `Literal`, an enum or a `bool` is one variant with one slot, so cases
that split its labels become the routes of a generated code router, `by-label`.
"""

from collections.abc import Iterable
from enum import Enum
from typing import Any, Literal

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass, Binding, Keys, RouteOptions
from quoral.analysis.annotations import MISSING, NONE, Variants, labels_of, names_of, outcomes_of, variants_in
from quoral.analysis.binding import what_came_last
from quoral.analysis.scope import Fact, Place, Producer, Scope, answer_of
from quoral.analysis.slots import Slot
from quoral.analysis.steps import bind_code, bind_inputs, step_node
from quoral.core.encoding.codec import type_name
from quoral.core.values import Choice
from quoral.flow import segments as s
from quoral.flow.agents import ModelRouter
from quoral.flow.steps import Step


def read_switch(pass_: AnalysisPass, switch: s.Switch, key: str, scope: Scope, place: Place) -> plan.Node:
    reader = pass_.site()
    for origin in scope.last:
        pass_.slots.connect(origin.site, reader)
    heads = [chain.head for chain in switch.cases if isinstance(chain.head, s.CaseHead)]
    possible = {variant: outcomes_of(variant) for variant in answer_of(scope.last)}
    _check_cases(pass_, heads, possible, scope, place)
    cases, by_label, ends = [], [], []
    split: Variants = frozenset()
    keys = Keys()
    for head, chain in zip(heads, switch.cases, strict=True):
        asked = variants_in(head.annotation)
        case_key, outcomes = _case_key(keys, asked), outcomes_of(*asked)
        own = frozenset(variant for variant, every in possible.items() if every <= outcomes)
        shared = frozenset(variant for variant, every in possible.items() if every & outcomes) - own
        taken = _narrowed(pass_, scope, own | shared, reader, place)
        if shared:
            taken.choices = scope.choices  # At `max_depth`, only whole variants can be withheld from a model.
        nodes = pass_.read_path(chain, taken, place.at(head.location, case_key))
        if own:
            cases.append(plan.Case(case_key, (pass_.slots.number(Slot(own, reader=reader)),), nodes))
        if shared:
            by_label.append((plan.RoutePath(case_key, "", nodes), outcomes))
            split |= shared
        ends.append(taken)
    if split:
        slot = pass_.slots.number(Slot(split, reader=reader))
        cases.append(plan.Case(_case_key(keys, split), (slot,), (_label_router(pass_, slot, split, by_label, scope),)))
    _merge_alternatives(scope, ends)
    return plan.SwitchNode(key=key, cases=tuple(cases))


def _case_key(keys: Keys, variants: Variants) -> str:
    return keys.unique(names_of(variants).replace("/", "_").replace("#", "_"))


def _label_router(
    pass_: AnalysisPass, slot: int, variants: Variants, routes: list[tuple[plan.RoutePath, Variants]], scope: Scope
) -> plan.RouteNode:
    """Picks among the cases that share `variants`. Each route comes with its outcomes."""
    by_outcome = {outcome: route.name for route, outcomes in routes for outcome in outcomes}

    async def pick(label: Any) -> str:
        return by_outcome[Literal[label]]

    param, step = plan.Param(None, slot), Step("by-label")
    fact = Fact(frozenset(Producer(origin.name) for origin in scope.last))
    pass_.bindings[id(param)] = param, Binding("label", names_of(variants), fact)
    router = replace(step_node("router", step.name, step, (param,), list[str]), function=pick)
    return plan.RouteNode(key=step.name, router=router, routes=tuple(route for route, _ in routes))


def _check_cases(
    pass_: AnalysisPass, heads: list[s.CaseHead], possible: dict[Any, Variants], scope: Scope, place: Place
) -> None:
    if not possible:
        message = f"a switch needs one value just before it, but {what_came_last(scope)}"
        pass_.report_binding(place, "switch.no-value", message, "put a step that returns a union before it")
        return
    every = frozenset().union(*possible.values())
    covered: set[Any] = set()
    for head in heads:
        outcomes, here = outcomes_of(*variants_in(head.annotation)), place.at(head.location)
        if unknown := outcomes - every:
            message = f"the case for {_cases_for(unknown, variants_in(head.annotation))} can never be taken"
            fix = "remove it, or make its type a member of the output's union"
            pass_.report_binding(here, "switch.unknown-case", f"{message}: {what_came_last(scope)}", fix)
        if repeated := _cases_for(outcomes & covered, possible):
            pass_.report(here, "switch.duplicate-case", f"{repeated} has two cases", "remove one")
        covered |= outcomes
    if missing := _cases_for(every - covered, possible):
        pass_.report_binding(place, "switch.not-exhaustive", f"no case takes {missing}", f"add case_of({missing})")


def _cases_for(outcomes: Variants, variants: Iterable[Any]) -> str:
    """Names a variant in place of all of its labels."""
    whole = [variant for variant in variants if outcomes_of(variant) <= outcomes]
    return names_of([*whole, *outcomes - outcomes_of(*whole)])


def _narrowed(pass_: AnalysisPass, scope: Scope, variants: Variants, site: int, place: Place) -> Scope:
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
        for slot in pass_.slots.holding(variant, steps, place.launches):
            if all(origin.covers(slot.variants, slot.producer) for origin in origins):
                taken.learn(slot, Fact(producers))
    return taken


def _merge_alternatives(scope: Scope, ends: list[Scope]) -> None:
    """If every alternative goes on, what follows does not depend on the choice."""
    choices = scope.choices
    scope.merge(ends)
    if not any(end.has_finished for end in ends):
        scope.choices = choices


def read_routes(pass_: AnalysisPass, routed: s.Routed, key: str, scope: Scope, place: Place) -> plan.Node:
    site = pass_.site()
    heads = [chain.head for chain in routed.routes if isinstance(chain.head, s.RouteHead)]
    router = _read_router(pass_, routed.router, key, heads, scope, place)
    is_model = router.function is None
    can_stop = any((site, head.name) not in pass_.known.recursing for head in heads)
    routes: dict[str, plan.RoutePath] = {}
    ends = []
    for head, chain in zip(heads, routed.routes, strict=True):
        here, choice, taken = place.at(head.location, head.name), (site, head.name), scope.fork()
        if head.name in routes:
            pass_.report(here, "name.duplicate", f"two routes are named {head.name!r}", "rename one")
        if is_model:
            taken.choices = frozenset({choice})
        route = RouteOptions(choice if is_model else None)
        nodes = pass_.read_path(chain, taken, here, route)
        recurses = can_stop and choice in pass_.known.recursing
        routes[head.name] = plan.RoutePath(head.name, head.when, nodes, tuple(route.optional), recurses)
        ends.append(taken)
    _merge_alternatives(scope, ends)
    return plan.RouteNode(key=key, router=router, routes=tuple(routes.values()))


def _read_router(
    pass_: AnalysisPass, router: Any, key: str, heads: list[s.RouteHead], scope: Scope, place: Place
) -> plan.StepNode:
    pass_.claim_name(place, "step", router.name, router)
    if isinstance(router, ModelRouter):
        params = bind_inputs(pass_, scope, place, router.inputs)
    else:
        params, returns = bind_code(pass_, scope, place, router)
        if returns is not MISSING:
            _check_route_names(pass_, router.name, returns, {head.name for head in heads}, place)
    return step_node("router", key, router, params, list[str])


def _check_route_names(pass_: AnalysisPass, router: str, returns: Any, routes: set[str], place: Place) -> None:
    variants = variants_in(returns)
    named = [value for variant in variants - {str, Choice} for value in labels_of(variant) or (variant,)]
    if not all(isinstance(value, str) for value in named):
        message = f"{router} returns {type_name(returns)}, which does not name a route"
        pass_.report_binding(place, "router.return-type", message, "return a str, a Literal, a StrEnum or a Choice")
        return
    names = {value.value if isinstance(value, Enum) else value for value in named}
    for name in sorted(names - routes):
        message = f"{router} may return {name!r}, and no route has that name"
        pass_.report(place, "router.unknown-route", message, f"add route({name!r})")
    for name in sorted(() if variants & {str, Choice} else routes - names):
        message = f"{router} never returns {name!r}, so that route can never run"
        pass_.report(place, "graph.unreachable", message, "remove the route, or add its name to the return type")
