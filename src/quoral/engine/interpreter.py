"""The one interpreter: walks a plan's nodes. A recorded step gives its record, so a replay is the same walk."""

from collections.abc import Sequence
from functools import partial
from typing import get_args

from msgspec import Struct

from quoral.analysis.plan import FinishNode, LaunchNode, LoopNode, Node, RouteNode, StepNode, SwitchNode
from quoral.core.codec import CodecError
from quoral.core.error_records import ErrorRecord, record_error
from quoral.core.errors import InvalidOutputError, LimitError, StepFailedError
from quoral.engine.frame import Frame
from quoral.engine.launches import Launch
from quoral.engine.routers import choose
from quoral.engine.scope import Made, encoded, put
from quoral.engine.steps import BODIES, call_function, run_step
from quoral.journal.events import ErrorHandled


class Finished(Struct, frozen=True):
    """The path has reached a finish."""

    index: int
    variant: int
    data: bytes


async def run_nodes(nodes: Sequence[Node], frame: Frame, prefix: str) -> Finished | None:
    for node in nodes:
        path = prefix + node.key
        group = finished = None
        before = (frame.scope.copy(), frame.state, frame.history) if node.handlers else None
        try:
            if type(node) is StepNode:
                put(frame.scope, node.output, await run_step(node, frame, path, BODIES[node.kind]))
                continue
            if type(node) is LaunchNode:
                won = await Launch(node, frame, path, run_nodes).run()
                group = None if won is None else node.groups[won]
            else:
                finished = await _run_compound(node, frame, path)
        except (StepFailedError, LimitError) as error:
            if before is None:
                raise
            if type(node) is not LaunchNode:  # The side path starts from where the covered node did.
                frame.scope, frame.state, frame.history = before
            finished = await _handle(error, node, frame, path)
        if group is not None:
            finished = await run_nodes(group.nodes, frame, f"{path}#{group.key}/")
        if finished is not None:
            return finished
    return None


async def _run_compound(node: Node, frame: Frame, path: str) -> Finished | None:
    if type(node) is FinishNode:
        return _finish(node, frame, path)
    if type(node) is SwitchNode:
        case = next(case for case in node.cases if any(slot in frame.scope for slot in case.slots))
        return await run_nodes(case.nodes, frame, f"{path}/{case.key}/")
    if type(node) is RouteNode:
        name, *optional = (await run_step(node.router, frame, path, partial(choose, node))).take()
        frame.chosen = tuple(optional)
        route = next(route for route in node.routes if route.name == name)
        return await run_nodes(route.nodes, frame, f"{path}/{name}/")
    assert type(node) is LoopNode
    for number in range(1, node.max_iterations + 1):
        prefix = f"{path}/{number}/"
        finished = await run_nodes(node.body, frame, prefix)
        if finished is not None:
            return finished
        if node.until and (await run_step(node.until, frame, prefix + node.until.key, call_function)).take():
            break
    return None


def _finish(node: FinishNode, frame: Frame, path: str) -> Finished:
    finish = frame.session.plan.finishes[node.index]
    try:
        return Finished(node.index, *encoded(frame.scope.get(node.slot), finish.codec))
    except CodecError as error:
        raise InvalidOutputError(f"finish {finish.name}: {error}", step=finish.name, path=path) from None


async def _handle(error: Exception, node: Node, frame: Frame, path: str) -> Finished | None:
    """Run the first side path that catches `error`, or raise it.

    Matching and binding go by the error's record, so that a replay does just what the live run did.
    """
    record, session = record_error(error), frame.session
    handler = next((each for each in node.handlers if any(record.find(kind) for kind in each.catches)), None)
    if handler is None:
        raise error
    if path not in session.records.handled:
        frame.check_may_start()
        frame.needs = session.log.add(ErrorHandled(session.clock.time(), path, record.name))
    for slot, kind in handler.error_slots:
        found = next(filter(None, map(record.find, get_args(kind) or (kind,))), None)
        if found is None:
            frame.scope.pop(slot, None)
        else:
            frame.scope[slot] = Made(path, partial(_link_of, error, record, found))
    return await run_nodes(handler.nodes, frame, f"{path}#{handler.key}/")


def _link_of(error: BaseException, record: ErrorRecord, found: ErrorRecord) -> BaseException:
    """The error or cause that `found` describes."""
    for link in record.chain():
        if link is found or error.__cause__ is None:
            break
        error = error.__cause__
    return error
