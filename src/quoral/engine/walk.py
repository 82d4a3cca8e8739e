"""Walks an execution's path, again whenever there is news, until it has ended or can only wait."""

import asyncio
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from quoral.core.clock import resolve
from quoral.core.error_records import record_error
from quoral.core.errors import LimitError, StepFailedError
from quoral.core.runtime import Suspended
from quoral.core.statuses import ExecutionStatus
from quoral.engine.frame import Frame
from quoral.engine.interpreter import run_nodes
from quoral.engine.scope import Scope, Value, put
from quoral.engine.session import Session
from quoral.engine.state_start import initial_state
from quoral.journal import events as ev


async def walk_until_stop(session: Session) -> tuple[ev.ExecutionStopped, Exception | None]:
    while True:
        waits: list[Suspended] = []
        try:
            stop, error = await _walk(session), None
        except Suspended as suspended:
            waits.append(suspended)
        except (StepFailedError, LimitError) as failure:
            error = failure
            stop = ev.ExecutionStopped(session.clock.time(), ExecutionStatus.FAILED, error=record_error(failure))
        if session.finishing:
            if waits and await _wakes_before_losers_end(session, waits[0]):
                continue
            waits += await _finish_losers(session)
            if not waits:
                stop = replace(stop, at=session.clock.time())
        if not waits:
            return stop, error
        if session.slot is not None:
            session.slot.stop_queueing()
        waiting, now = Suspended.together(waits), session.clock.time()
        if not _can_go_on(session, waiting):
            status = ExecutionStatus.PAUSED if waiting.is_paused else ExecutionStatus.WAITING
            return ev.ExecutionStopped(now, status, wake_at=waiting.wake_at), None
        await asyncio.sleep(0)


def _can_go_on(session: Session, waiting: Suspended) -> bool:
    return session.has_news(waiting.waits) or (waiting.wake_at is not None and waiting.wake_at <= session.clock.time())


async def _wakes_before_losers_end(session: Session, waiting: Suspended) -> bool:
    """The losers keep the execution here, but its path must not wait for them."""
    woken = asyncio.get_running_loop().create_future()
    wake = partial(resolve, woken)
    session.watchers.update(dict.fromkeys(waiting.waits, wake))
    timer = None if waiting.wake_at is None else session.clock.call_at(waiting.wake_at, wake)
    if _can_go_on(session, waiting):
        asyncio.get_running_loop().call_soon(wake)
    try:
        for driver, until in tuple(session.finishing.values()):
            await driver.outwait_losers(until, woken)
    finally:
        for path in waiting.waits:
            session.watchers.pop(path, None)
        if timer is not None:
            timer.cancel()
    return woken.done()


async def _walk(session: Session) -> ev.ExecutionStopped:
    plan, started = session.plan, session.started
    start = plan.starts[started.start]
    scope: Scope = {}
    put(scope, start.output, Value(start.output.codec, started.variant, bytes(started.input)))
    frame = Frame(session, scope, initial_state(session), session.log.added)
    finished = await run_nodes(start.nodes, frame, "")
    assert finished is not None
    name, output = plan.finishes[finished.index].name, Raw(finished.data)
    state = ev.NOTHING if frame.state is None else Raw(frame.state.stored())
    return ev.ExecutionStopped(
        session.clock.time(), ExecutionStatus.FINISHED, name, finished.index, output, finished.variant, state=state
    )


async def _finish_losers(session: Session) -> list[Suspended]:
    """Wait for the losers that may finish. Gives those that work elsewhere."""
    elsewhere = []
    while session.finishing:
        path, (driver, until) = next(iter(session.finishing.items()))
        try:
            await driver.finish_losers(until)
        except Suspended as suspended:
            elsewhere.append(suspended)
        del session.finishing[path]
    return elsewhere
