"""The one interpreter: walks a plan's nodes. A recorded step gives its record, so a replay is the same walk.

A branch that can only wait raises `Suspended`, which unwinds it. When the execution's own path is suspended, it is
walked again from its start if anything has changed, and otherwise the execution stops as paused or waiting. A path with
a long journal rests where it waits instead, so that its `PathWalk` can go on from there.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from math import inf
from typing import get_args

from msgspec import Raw
from msgspec.structs import replace

from quoral.analysis.plan import FinishNode, Handler, LaunchNode, LoopNode, Node, Plan, RouteNode, StepNode, SwitchNode
from quoral.core.clock import resolve
from quoral.core.encoding.codec import CodecError
from quoral.core.error_records import ErrorRecord, record_error
from quoral.core.errors import InvalidOutputError, LimitError, StepFailedError
from quoral.core.paths import ROOT, StepPath, below, beside
from quoral.core.runtime import Suspended
from quoral.core.statuses import ExecutionStatus
from quoral.engine.admission import refusal_to_go_on
from quoral.engine.conversation import is_behind_in_thread, opening_history, with_exchanges
from quoral.engine.environment import Environment
from quoral.engine.frame import Frame, History
from quoral.engine.initial_state import initial_state
from quoral.engine.launch import LaunchRun
from quoral.engine.pauses import final_pause, give_up_paused_losers
from quoral.engine.routers import choose
from quoral.engine.scope import Made, Scope, Value, encoded, put
from quoral.engine.steps import run_step
from quoral.engine.undo.reset import reset_undone
from quoral.engine.undo.usage import discard_unused
from quoral.engine.variants import variant_names
from quoral.engine.walk import PathWalk, Rest
from quoral.journal.events import NOTHING, ErrorHandled, ExecutionStopped


async def interpret(env: Environment, plan: Plan) -> tuple[ExecutionStopped, Exception | None]:
    """Run until the execution has ended or can only wait. Gives its stop, and its error as it was raised."""
    walk, opening = env.walk, None
    if walk is None:
        if await is_behind_in_thread(env):
            return ExecutionStopped(env.clock.time(), status=ExecutionStatus.QUEUED), None
        opening = await opening_history(env, plan)
        if env.undos is not None and env.replay.effects.is_retried:
            refusal = await reset_undone(env.journal, env.undos, env.clock)
            if refusal is not None:
                return _failed(env, refusal), refusal
        if (refused := await refusal_to_go_on(env)) is not None:
            return refused
        env.begin_reuse()
        if plan.can_wait:
            walk = env.walk = PathWalk(partial(_run_from_start, env, plan, opening))
    while True:
        waits: list[Suspended] = []
        elsewhere: list[Suspended] = []
        try:
            stop, error = await (walk or _run_from_start(env, plan, opening)), None
        except Suspended as suspended:
            waits.append(suspended)
        except (StepFailedError, LimitError) as failure:
            stop, error = _failed(env, failure), failure
        if env.launches.has_losers():
            if waits and await _wakes_before(env.launches.outwait_losers, env, waits[0]):
                continue
            elsewhere = await env.launches.finish_losers()
            waits += elsewhere
            if not waits:
                stop = replace(stop, at=env.clock.time())
        if env.undos is not None and not elsewhere:
            if not waits and error is None:
                env.undos.give_up(ROOT)
            env.undos.losers_ended()
        if not waits:
            return stop, error
        waiting = Suspended.together(waits)
        if env.tree is not None:
            env.tree.permit.stop_queueing()
            if waiting.is_paused and plan.is_spread:
                give_up_paused_losers(env)
        if env.undos is not None and env.replay.effects.pending:
            await _wakes_before(env.undos.finish, env, waiting)
        if not _can_go_on(env, waiting) and not env.replay.effects.pending:
            return _waiting(env, plan, waiting), None
        await asyncio.sleep(0)


def _waiting(env: Environment, plan: Plan, waiting: Suspended) -> ExecutionStopped:
    is_timed = any(link.has_deadline for link in env.started.ancestors)
    return ExecutionStopped(
        env.clock.time(),
        status=ExecutionStatus.PAUSED if waiting.is_paused else ExecutionStatus.WAITING,
        wake_at=waiting.wake_at,
        pause_ids=tuple(id for path in waiting.waits if is_timed for id in env.replay.open_pause_ids(path)),
        final_pause=final_pause(plan, env.replay, waiting.waits) if env.started.ancestors else None,
    )


def _failed(env: Environment, error: Exception) -> ExecutionStopped:
    return ExecutionStopped(env.clock.time(), status=ExecutionStatus.FAILED, error=record_error(error))


def _can_go_on(env: Environment, waiting: Suspended) -> bool:
    return env.wakeups.changed_at(waiting.waits) < inf or (waiting.wake_at or inf) <= env.clock.time()


async def _wakes_before(
    outwait: "Callable[[asyncio.Future[None]], Awaitable[None]]", env: Environment, waiting: Suspended
) -> bool:
    """Losers and their undos keep the execution in this process, but its path must not wait for them."""
    woken = asyncio.get_running_loop().create_future()
    wake = partial(resolve, woken)
    stop_watching = env.wakeups.watch(waiting.waits, wake)
    timer = None if waiting.wake_at is None else env.clock.call_at(waiting.wake_at, wake)
    if _can_go_on(env, waiting):
        asyncio.get_running_loop().call_soon(wake)
    try:
        await outwait(woken)
    finally:
        stop_watching()
        if timer is not None:
            timer.cancel()
    return woken.done()


async def _run_from_start(env: Environment, plan: Plan, opening: History) -> ExecutionStopped:
    start = plan.starts[env.replay.start]
    scope: Scope = {}
    put(scope, start.output, Value(start.output.codec, env.replay.variant, bytes(env.replay.input)))
    frame = Frame(env, plan, scope, initial_state(env, plan), env.journal.added)
    frame.history = opening
    stop = await run_nodes(start.nodes, frame, ROOT)
    assert stop is not None
    return with_exchanges(env, stop, frame.history, opening)


async def run_nodes(nodes: Sequence[Node], frame: Frame, parent: StepPath) -> ExecutionStopped | None:
    """Gives the stop if the path has reached a finish."""
    for node in nodes:
        path = below(parent, node.key)
        before = (frame.scope.copy(), frame.state, frame.history) if node.handlers else None
        try:
            if type(node) is StepNode:
                try:
                    await run_step(node, frame, path)
                except Suspended as suspended:
                    if frame.parent is not None or not frame.env.may_rest():
                        raise
                    waiting = Suspended.together([suspended])
                else:
                    continue
                await _rest_at_step(node, frame, path, waiting)
                continue
            group = finished = None
            if type(node) is LaunchNode:
                won = await LaunchRun(node, frame, path, run_nodes).run()
                if frame.env.undos is not None:
                    discard_unused(node, frame, path)
                group = None if won is None else node.groups[won]
            elif type(node) is FinishNode:
                return _finish(node, frame, path)
            else:
                finished = await _run_compound(node, frame, path)
        except (StepFailedError, LimitError) as error:
            handler = _handler_of(error, node)
            if type(node) is LaunchNode:
                discard_unused(node, frame, path, handler)
            if before is None or handler is None:
                raise
            if type(node) is not LaunchNode:  # The side path starts from where the covered node did.
                frame.scope, frame.state, frame.history = before
            group, finished = None, await _handle(error, handler, frame, path)
        if group is not None:
            finished = await run_nodes(group.nodes, frame, beside(path, group.key))
        if finished is not None:
            return finished
    return None


async def _rest_at_step(node: StepNode, frame: Frame, path: StepPath, waiting: Suspended) -> Value:
    """Run a step of the execution's own path again each time that the walk goes on, until it no longer waits."""
    while True:
        await Rest(waiting)
        frame.needs = frame.env.journal.added
        try:
            return await run_step(node, frame, path)
        except Suspended as suspended:
            if not frame.env.may_rest():
                raise
            waiting = Suspended.together([suspended])


async def _run_compound(node: Node, frame: Frame, path: StepPath) -> ExecutionStopped | None:
    if type(node) is SwitchNode:
        case = next(case for case in node.cases if any(slot in frame.scope for slot in case.slots))
        return await run_nodes(case.nodes, frame, below(path, case.key))
    if type(node) is RouteNode:
        name, *optional = (await run_step(node.router, frame, path, partial(choose, node))).take()
        frame.chosen = tuple(optional)
        route = next(route for route in node.routes if route.name == name)
        return await run_nodes(route.nodes, frame, below(path, name))
    assert type(node) is LoopNode
    for number in range(1, node.max_iterations + 1):
        round_path = below(path, number)
        finished = await run_nodes(node.body, frame, round_path)
        if finished is not None:
            return finished
        if node.until and (await run_step(node.until, frame, below(round_path, node.until.key))).take():
            break
    return None


def _finish(node: FinishNode, frame: Frame, path: StepPath) -> ExecutionStopped:
    finish = frame.plan.finishes[node.index]
    try:
        variant, data = encoded(frame.scope.get(node.slot), finish.codec)
    except CodecError as error:
        raise InvalidOutputError(f"finish {finish.name}: {error}", step=finish.name, path=path) from None
    return ExecutionStopped(
        frame.env.clock.time(),
        status=ExecutionStatus.FINISHED,
        finish=finish.name,
        finish_index=node.index,
        output=Raw(data),
        variant=variant,
        variant_name=variant_names(finish.codec)[variant],
        state=NOTHING if frame.state is None else Raw(frame.state.stored()),
    )


def _handler_of(error: Exception, node: Node) -> Handler | None:
    """The first side path that catches `error`.

    Matching and binding go by the error's record, so that a replay does just what the live run did.
    """
    if not node.handlers:
        return None
    record = record_error(error)
    return next((each for each in node.handlers if any(record.find(kind) for kind in each.catches)), None)


async def _handle(error: Exception, handler: Handler, frame: Frame, path: StepPath) -> ExecutionStopped | None:
    record, env = record_error(error), frame.env
    if path not in env.replay.handled:
        frame.check_may_start()
        frame.needs = env.journal.add(ErrorHandled(env.clock.time(), path, record.name))
    if env.undos is not None:
        env.undos.give_up(path)
    for slot, kind in handler.error_slots:
        found = next(filter(None, map(record.find, get_args(kind) or (kind,))), None)
        if found is None:
            frame.scope.pop(slot, None)
        else:
            frame.scope[slot] = Made(path, partial(_link_of, error, record, found))
    return await run_nodes(handler.nodes, frame, beside(path, handler.key))


def _link_of(error: BaseException, record: ErrorRecord, found: ErrorRecord) -> BaseException:
    """The error or cause that `found` describes."""
    for link in record.chain():
        if link is found or error.__cause__ is None:
            break
        error = error.__cause__
    return error
