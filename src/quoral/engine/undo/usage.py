"""Which branches of a decided launch gave an answer that was used."""

from collections.abc import Iterator, Sequence

from quoral.analysis import plan
from quoral.analysis.walk import walk
from quoral.core.paths import StepPath, below, branches_above
from quoral.core.statuses import BranchStatus
from quoral.engine.frame import Frame
from quoral.engine.scope import JoinedList
from quoral.journal.events import BranchEnded
from quoral.journal.replay import LaunchRecord


def discard_unused(node: plan.LaunchNode, frame: Frame, path: StepPath, handler: plan.Handler | None = None) -> None:
    """Have the other branches undone. `handler` is the side path that takes over a join which was not reached."""
    undos, launch = frame.env.undos, frame.env.replay.launches.get(path)
    if undos is None or launch is None or launch.decided is None:
        return
    if launch.decided.is_reached and node.join.kind != "all":
        undos.discard(path, launch.decided.answers)
    elif launch.decided.is_reached:
        finished = (one for one in _ended(launch) if one.status is BranchStatus.FINISHED)
        undos.discard(path, [one.index for one in finished if not one.rejected_by])
    elif handler is not None:
        undos.discard(path, _taken_by(handler, node, frame, path))
    elif _can_be_retried(launch.decided.reason, _ended(launch)):
        for one in _ended(launch):
            if one.rejected_by:
                undos.request_below(below(path, one.index))
    else:
        undos.discard(path, ())


def _ended(launch: LaunchRecord) -> list[BranchEnded]:
    return [event for event in launch.history[: launch.decided_after] if isinstance(event, BranchEnded)]


def _can_be_retried(reason: str, ended: Sequence[BranchEnded]) -> bool:
    """A retry keeps every answer and verdict, so it helps only a launch that ran out of time or met an error."""
    if any(one.is_veto for one in ended):
        return False
    return reason == "deadline" or any(one.error is not None and not one.rejected_by for one in ended)


def _taken_by(handler: plan.Handler, node: plan.LaunchNode, frame: Frame, path: StepPath) -> Iterator[int]:
    """The branches whose answers the side path reads, or the path after it may."""
    gives = [give for branch in (node.partial.gives if node.partial else ()) for give in branch]
    slots = {slot for give in gives for slot in (*give.singles, *give.lists, *give.extends)}
    slots.update(slot for same in (node.partial.lists if node.partial else ()) for slot in same)
    read: set[int] = set()
    for step in handler.nodes:
        read |= slots.intersection(slot for inner in walk((step,)) for slot in _read_by(inner))
        slots = set() if isinstance(step, plan.FinishNode) else slots - _replaced_by(step)
    for held in filter(None, map(frame.scope.get, read | slots)):
        for answer in held.items if isinstance(held, JoinedList) and held.path == path else [held]:
            yield from (index for _, index in branches_above({path: None}, answer.path))


def _replaced_by(node: plan.Node) -> set[int]:
    """The slots that no longer hold what they did, whichever way the node went."""
    replaced: set[int] = set()
    if isinstance(node, plan.StepNode):
        replaced = set(node.output.clears) | set.intersection(*map(set, node.output.writes))
    elif isinstance(node, plan.LaunchNode) and node.intake is not None:
        replaced = {*node.intake.clears, *(slot for same in node.intake.lists for slot in same)}
    for handler in node.handlers:
        if not (handler.nodes and isinstance(handler.nodes[-1], plan.FinishNode)):
            replaced &= {slot for inner in handler.nodes for slot in _replaced_by(inner)}
    return replaced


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
