"""Reads a path from its first segment to its last, with its loops, error handlers and finishes.

Each reader takes the scope as it is before its segment, leaves it as it is after, and returns the segment's node.
"""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass, Keys, RouteOptions
from quoral.analysis.annotations import MISSING, NONE, canonical, names_of, need_of, union_of, variants_in
from quoral.analysis.binding import bind, what_came_last
from quoral.analysis.branches import name_of
from quoral.analysis.choices import read_routes, read_switch
from quoral.analysis.launches import read_launch
from quoral.analysis.scope import Fact, Place, Producer, Scope
from quoral.analysis.steps import bind_code, read_step, step_node
from quoral.analysis.undos import with_undos
from quoral.analysis.walk import walk
from quoral.core.encoding.codec import codec_for, type_name
from quoral.core.errors import ExecutionCancelledError
from quoral.core.paths import StepPath, beside
from quoral.flow import segments as s

_KEYS = {s.Finish: "finish", s.Switch: "switch", s.Loop: "loop"}


def read_path(
    pass_: AnalysisPass, target: Any, scope: Scope, place: Place, route: RouteOptions | None = None
) -> tuple[plan.Node, ...]:
    """Read a step or a sub-path, and leave `scope` as it is at its end."""
    segments = target.segments() if isinstance(target, s.Chain) else [s.To(place.location, target)]
    nodes: list[plan.Node] = []
    keys = Keys()
    scope.place = place
    for segment, trailing in _with_trailing(segments):
        if scope.has_finished:
            message = "every path before this has finished, so it can never run"
            pass_.report(place.at(segment.location), "graph.unreachable", message, "remove it, or a finish before it")
            break
        if isinstance(segment, s.Returns):
            _check_returns(pass_, segment, scope, place.at(segment.location))
        elif isinstance(segment, s.OnError):
            _report_misplaced(pass_, segment, place)
        else:
            key = keys.unique(key_of(pass_, segment))
            here = scope.place = place.at(segment.location, key)
            # A side path begins with the scope as it was before the node that it covers.
            handlers = [one for one in trailing if isinstance(one, s.OnError)]
            worked, failed = (scope.fork(), scope.fork()) if handlers else (scope, None)
            if isinstance(segment, s.Joined):
                node = read_launch(pass_, segment, key, worked, failed, here, None if nodes else route)
            elif isinstance(segment, s.To):
                node = read_step(pass_, pass_.identify(segment.target), key, segment.placement, worked, here)
            else:
                node = _READERS[type(segment)](pass_, segment, key, worked, here)
            for promise in trailing:
                if isinstance(promise, s.Returns):
                    _check_returns(pass_, promise, worked, here.at(promise.location))
            if failed:
                node, ends = _with_handlers(pass_, node, handlers, failed, here)
                scope.merge([worked, *ends])
            nodes.append(node)
    return tuple(nodes)


def key_of(pass_: AnalysisPass, segment: s.Segment) -> str:
    if isinstance(segment, s.To | s.Routed):
        return name_of(pass_, segment.target if isinstance(segment, s.To) else segment.router)
    return segment.fanout.key if isinstance(segment, s.Joined) else _KEYS[type(segment)]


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


def _with_handlers(
    pass_: AnalysisPass, node: plan.Node, handlers: list[s.OnError], failed: Scope, place: Place
) -> tuple[plan.Node, list[Scope]]:
    """`node` with its side paths, and the scope at the end of each."""
    keys, planned, ends = Keys(), [], []
    for handler in handlers:
        if handler.needs_join and not isinstance(node, plan.LaunchNode):
            _report_misplaced(pass_, handler, place)
        if ExecutionCancelledError in handler.catches and not _has_child(node):
            message = "a cancelled execution runs no more steps, so on_error(ExecutionCancelledError, ...) never fires"
            fix = "to clean up after a step, give it an undo: @action(undo=...) or tool(..., undo=...)"
            pass_.report(place.at(handler.location), "flow.cancellation-handler", message, fix)
        key, side = keys.unique("on_join_error" if handler.needs_join else "on_error"), failed.copy()
        error_slots = []
        for slot in pass_.slots.errors:
            classes = tuple(slot.variants)
            is_sure = all(issubclass(caught, classes) for caught in handler.catches)
            side.learn(slot, Fact(frozenset({Producer(key)}), "" if is_sure else "the error may be of another class"))
            error_slots.append((pass_.slots.number(slot), union_of(classes)))
        nodes = pass_.read_path(handler.side_path, side, place.at(handler.location, key))
        planned.append(plan.Handler(key, handler.catches, tuple(error_slots), nodes))
        ends.append(side)
    return replace(node, handlers=tuple(planned)), ends


def _has_child(node: plan.Node) -> bool:
    """A child that is cancelled on its own fails its step, with the cancellation as the cause."""
    steps = (inner for inner in walk((node,)) if isinstance(inner, plan.StepNode))
    return any(step.kind == "workflow" or getattr(step.step, "children", ()) for step in steps)


def _report_misplaced(pass_: AnalysisPass, handler: s.OnError, place: Place) -> None:
    if handler.needs_join:
        message, fix = "on_join_error does not follow a join", "move it after the join, or write .on_error(...)"
    else:
        message, fix = "on_error has no step before it to cover", "move it after the step that may fail"
    pass_.report(place.at(handler.location), "flow.misplaced-handler", message, fix)


def _read_loop(pass_: AnalysisPass, loop: s.Loop, key: str, scope: Scope, place: Place) -> plan.Node:
    site = pass_.site()
    if site in pass_.known.loops and loop.max_iterations > 1:
        again = scope.fork()
        again.facts, again.last = pass_.known.loops[site]
        scope.merge([scope.fork(), again])
    body = scope.fork()
    nodes = pass_.read_path(loop.body, body, place)
    until = None
    if loop.until:
        name = loop.until.name
        here = place.at(place.location, name)
        params, returns = bind_code(pass_, body, here, loop.until)
        if returns is not MISSING and variants_in(returns) != {bool}:
            pass_.report(here, "loop.until-type", f"{name} returns {type_name(returns)}", "return a bool")
        until_key = beside(StepPath(name), "until") if any(node.key == name for node in nodes) else name
        until = with_undos(pass_, step_node("until", until_key, loop.until, params, bool), body, here)
    if not body.has_finished:
        pass_.loops[site] = body.facts, body.last
    scope.merge([body])
    return plan.LoopNode(key=key, body=nodes, until=until, max_iterations=loop.max_iterations)


def _read_finish(pass_: AnalysisPass, finish: s.Finish, key: str, scope: Scope, place: Place) -> plan.FinishNode:
    scope.finish()
    need = need_of("the finish", finish.annotation)
    name = finish.name or type_name(need.declared)
    codec = pass_.codec(place, "the finish", need.declared) or codec_for(None)
    if place.launches:
        fix = "end the branch with the step that gives its answer, and finish after the join"
        pass_.report(place, "flow.finish-in-branch", "a branch cannot finish the workflow", fix)
        return plan.FinishNode(key=key, index=0, slot=0)
    if need.form != "value":
        message = f"a finish takes the type of a value, not {type_name(need.declared)}"
        pass_.report(place, "flow.finish-type", message, "add a step that turns it into a type of your own")
    index, first = pass_.finishes.setdefault(name, (len(pass_.finishes), codec))
    if canonical(first.annotation) != canonical(codec.annotation):
        message = f"two finishes are named {name!r}, one of {first.name} and one of {codec.name}"
        pass_.report(place, "name.duplicate", message, "give each its own name=")
    return plan.FinishNode(key=key, index=index, slot=bind(pass_, scope, place, need).slot)


def _check_returns(pass_: AnalysisPass, promise: s.Returns, scope: Scope, place: Place) -> None:
    promised = variants_in(promise.annotation)
    wanted, name = promised - NONE, names_of(promised)
    offered = {variant for origin in scope.last for variant in origin.offers}
    unsure = [] if NoneType in promised else [origin for origin in scope.last if not origin.covers(wanted)]
    if wanted <= offered and not unsure:
        return
    left_out = {
        step.name
        for origin in unsure
        if origin.is_join and wanted <= origin.offers.keys()
        for variant in wanted
        for step in origin.offers[variant].steps
    }
    if left_out:
        message = f"the join may go on without the {name} of {', '.join(sorted(left_out))}"
        fix = f"write .returns({name} | None), or make the join wait for every branch"
        pass_.report_binding(place, "flow.quorum-return-not-optional", message, fix)
    else:
        message = f".returns({name}) is promised, but {what_came_last(scope)}"
        pass_.report_binding(place, "flow.returns-mismatch", message, "promise what it gives, or change the step")


_READERS: dict[type, Callable[..., plan.Node]] = {
    s.Finish: _read_finish,
    s.Switch: read_switch,
    s.Routed: read_routes,
    s.Loop: _read_loop,
}
