"""Which branches of a decided launch gave an answer that was used."""

from collections.abc import Iterator, Sequence

from quoral.analysis import plan
from quoral.analysis.walk import walk
from quoral.core.paths import StepPath, branches_above
from quoral.core.statuses import BranchStatus
from quoral.engine.frame import Frame
from quoral.engine.scope import JoinedList
from quoral.journal.events import BranchEnded


def discard_unused(node: plan.LaunchNode, frame: Frame, path: StepPath, handler: plan.Handler | None = None) -> None:
    """Have the other branches undone. `handler` is the side path that takes over a join which was not reached."""
    undos, launch = frame.env.undos, frame.env.replay.launches.get(path)
    if undos is None or launch is None or launch.decided is None:
        return
    if not launch.decided.is_reached:
        undos.discard(path, () if handler is None else _taken_by(handler, node, frame, path))
    elif node.join.kind != "all":
        undos.discard(path, launch.decided.answers)
    else:
        ended = (event for event in launch.history[: launch.decided_after] if isinstance(event, BranchEnded))
        undos.discard(path, [one.index for one in ended if one.status is BranchStatus.FINISHED and not one.rejected_by])


def _taken_by(handler: plan.Handler, node: plan.LaunchNode, frame: Frame, path: StepPath) -> Iterator[int]:
    """The branches whose answers the side path reads, or the path after it may."""
    gives = [give for branch in (node.partial.gives if node.partial else ()) for give in branch]
    slots = {slot for give in gives for slot in (*give.singles, *give.lists, *give.extends)}
    slots.update(slot for same in (node.partial.lists if node.partial else ()) for slot in same)
    if handler.nodes and isinstance(handler.nodes[-1], plan.FinishNode):
        slots.intersection_update(slot for inner in walk(handler.nodes) for slot in _read_by(inner))
    for held in filter(None, map(frame.scope.get, slots)):
        for answer in held.items if isinstance(held, JoinedList) and held.path == path else [held]:
            yield from (index for _, index in branches_above({path: None}, answer.path))


def _read_by(node: plan.Node) -> Sequence[int]:
    if isinstance(node, plan.StepNode):
        return [param.slot for param in node.params]
    if isinstance(node, plan.RouteNode):
        return _read_by(node.router)
    if isinstance(node, plan.SwitchNode):
        return [slot for case in node.cases for slot in case.slots]
    if isinstance(node, plan.LaunchNode):
        checks = [check for branch in node.branches for either in branch.checks for check in either]
        return [param.slot for check in checks for param in check.params] + ([node.items.source] if node.items else [])
    return [node.slot] if isinstance(node, plan.FinishNode) else []
