"""Reads a path from its first segment to its last."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass, Keys, Offering, Read
from quoral.analysis.annotations import MISSING, union_of, variants_in
from quoral.analysis.choices import read_routes, read_switch
from quoral.analysis.endings import check_returns, read_finish
from quoral.analysis.launches import read_launch
from quoral.analysis.scope import Fact, Place, Producer, Scope
from quoral.analysis.steps import bind_code, read_step, unused_output
from quoral.core.encoding.codec import type_name
from quoral.flow import segments as s

_KEYS = {s.Finish: "finish", s.Switch: "switch", s.Loop: "loop"}


def read_path(survey: AnalysisPass, target: Any, scope: Scope, place: Place, offering: Offering | None = None) -> Read:
    segments = target.segments() if isinstance(target, s.Chain) else [s.To(place.location, target)]
    nodes: list[plan.Node] = []
    keys = Keys()
    goes_on = True
    scope.place = place
    for segment, trailing in _with_trailing(segments):
        if not goes_on:
            message = "every path before this has finished, so it can never run"
            survey.report(place.at(segment.location), "graph.unreachable", message, "remove it, or a finish before it")
            break
        if isinstance(segment, s.Returns):
            check_returns(survey, segment, scope, place.at(segment.location))
        elif isinstance(segment, s.OnError):
            _report_misplaced(survey, segment, place)
        else:
            key = keys.unique(key_of(survey, segment))
            here = scope.place = place.at(segment.location, key)
            node, goes_on = _read_covered(survey, segment, trailing, key, scope, here, None if nodes else offering)
            nodes.append(node)
    return Read(tuple(nodes), goes_on)


def key_of(survey: AnalysisPass, segment: s.Segment) -> str:
    if isinstance(segment, s.To):
        return str(survey.identify(segment.target).name)
    if isinstance(segment, s.Joined):
        return "for_each" if segment.fanout.is_per_item else "parallel"
    return str(segment.router.name) if isinstance(segment, s.Routed) else _KEYS[type(segment)]


def _with_trailing(segments: Sequence[s.Segment]) -> list[tuple[s.Segment, list[s.Segment]]]:
    """Each segment with the promises and handlers that follow it."""
    grouped: list[tuple[s.Segment, list[s.Segment]]] = []
    for segment in segments:
        is_trailing = isinstance(segment, s.Returns | s.OnError)
        if is_trailing and grouped and not isinstance(grouped[-1][0], s.Returns | s.OnError | s.Finish):
            grouped[-1][1].append(segment)
        else:
            grouped.append((segment, []))
    return grouped


def _read_covered(
    survey: AnalysisPass,
    segment: s.Segment,
    trailing: list[s.Segment],
    key: str,
    scope: Scope,
    place: Place,
    offering: Offering | None,
) -> tuple[plan.Node, bool]:
    """Read a node, and then what it promises and the side paths that cover it, which begin where the node did."""
    handlers = [one for one in trailing if isinstance(one, s.OnError)]
    worked, failed = (scope.fork(), scope.fork()) if handlers else (scope, None)
    node: plan.Node
    if isinstance(segment, s.Joined):
        node, goes_on = read_launch(survey, segment, key, worked, failed, place, offering)
    else:
        node, goes_on = _read_node(survey, segment, key, worked, place)
    for promise in trailing:
        if isinstance(promise, s.Returns):
            check_returns(survey, promise, worked, place.at(promise.location))
    if failed is None:
        return node, goes_on
    ends = [worked] if goes_on else []
    keys = Keys()
    read = []
    for handler in handlers:
        if handler.needs_join and not isinstance(segment, s.Joined):
            _report_misplaced(survey, handler, place)
        side = scope.fork()
        side.facts, side.last = dict(failed.facts), failed.last
        found, side_goes_on = _read_handler(survey, handler, keys, side, place)
        read.append(found)
        ends += [side] * side_goes_on
    return replace(node, handlers=tuple(read)), scope.merge(ends)


def _read_node(
    survey: AnalysisPass, segment: s.Segment, key: str, scope: Scope, place: Place
) -> tuple[plan.Node, bool]:
    if isinstance(segment, s.To):
        return read_step(survey, survey.identify(segment.target), key, segment.placement, scope, place), True
    if isinstance(segment, s.Finish):
        return read_finish(survey, segment, key, scope, place), False
    if isinstance(segment, s.Switch):
        return read_switch(survey, segment, key, scope, place)
    if isinstance(segment, s.Routed):
        return read_routes(survey, segment, key, scope, place)
    assert isinstance(segment, s.Loop)
    return _read_loop(survey, segment, key, scope, place)


def _read_handler(
    survey: AnalysisPass, handler: s.OnError, keys: Keys, scope: Scope, place: Place
) -> tuple[plan.Handler, bool]:
    key = keys.unique("on_join_error" if handler.needs_join else "on_error")
    error_slots = []
    for slot in survey.slots.errors:
        classes = tuple(slot.variants)
        is_sure = all(issubclass(caught, classes) for caught in handler.catches)
        scope.learn(slot, Fact(frozenset({Producer(key)}), "" if is_sure else "the error may be of another class"))
        error_slots.append((survey.slots.number(slot), union_of(classes)))
    read = survey.read_path(handler.side_path, scope, place.at(handler.location, key))
    return plan.Handler(key, handler.catches, tuple(error_slots), read.nodes), read.goes_on


def _report_misplaced(survey: AnalysisPass, handler: s.OnError, place: Place) -> None:
    if handler.needs_join:
        message, fix = "on_join_error does not follow a join", "move it after the join, or write .on_error(...)"
    else:
        message, fix = "on_error has no step before it to cover", "move it after the step that may fail"
    survey.report(place.at(handler.location), "flow.misplaced-handler", message, fix)


def _read_loop(survey: AnalysisPass, loop: s.Loop, key: str, scope: Scope, place: Place) -> tuple[plan.Node, bool]:
    site = survey.site()
    if site in survey.known.loops and loop.max_iterations > 1:
        again = scope.fork()
        again.facts, again.last = survey.known.loops[site]
        scope.merge([scope.fork(), again])
    body = scope.fork()
    read = survey.read_path(loop.body, body, place)
    until = None
    if loop.until:
        name = loop.until.name
        here = place.at(place.location, name)
        params, returns = bind_code(survey, body, here, loop.until)
        if returns is not MISSING and variants_in(returns) != {bool}:
            survey.report(here, "loop.until-type", f"{name} returns {type_name(returns)}", "return a bool")
        until = plan.StepNode(
            key=f"{name}#until" if any(node.key == name for node in read.nodes) else name,
            kind="until",
            name=name,
            step=loop.until,
            params=params,
            output=unused_output(bool),
            function=loop.until.function,
        )
    if read.goes_on:
        survey.loops[site] = body.facts, body.last
    node = plan.LoopNode(key=key, body=read.nodes, until=until, max_iterations=loop.max_iterations)
    return node, scope.merge([body] * read.goes_on)
