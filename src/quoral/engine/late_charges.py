"""Books a charge that comes after its execution was released, as one from a cancelled plain function does.

Only an owner writes a journal, so this takes the execution for one write, and leaves it as it was found.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from quoral.core.errors import QuoralError, StoreError
from quoral.core.statuses import ExecutionStatus
from quoral.engine.environment import Environment
from quoral.journal.events import CallEnded, CallStarted, Event
from quoral.journal.index import stands_alone
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Claim, Release, Write

WAIT_SECONDS = 2.0
"""Then the step goes on while its charge waits, since the execution's new owner may be waiting for that step."""
_POLL_SECONDS = 0.05
logger = logging.getLogger("quoral")


async def book_late(
    env: Environment, call: CallStarted, check: Callable[[], Awaitable[Exception | None]]
) -> Exception | None:
    """Gives what `check` finds afterwards, or why it was not booked. That is logged, since nobody awaits the step."""

    async def book() -> Exception | None:
        try:
            async with env.services.in_use():
                await _append(env, await _claim(env), call)
                return await check()
        except QuoralError as error:
            logger.error("a charge by %s in %s was not booked (%s): %s", call.account, env.id, call.estimate, error)
            return error

    task = asyncio.create_task(book())
    env.services.abandon(task)
    await asyncio.wait([task], timeout=WAIT_SECONDS)
    return task.result() if task.done() else None


async def _claim(env: Environment) -> Claim:
    store = env.services.store
    while True:
        if (claim := await store.claim(env.id)) is not None:
            return claim
        if await store.summary(env.id) is None:
            raise StoreError(f"execution {env.id!r} is no longer in the store")
        await asyncio.sleep(_POLL_SECONDS)


async def _append(env: Environment, claim: Claim, call: CallStarted) -> None:
    ended = CallEnded(call.at, call.path, key=call.key, outcome="answered", usage=call.estimate, booking=call.booking)
    events: list[Event] = [call, ended]
    write = Write(env.id, claim.epoch, len(claim.events), events, env.journal.pools)
    write.journal, write.release = [*claim.events, *events], _as_found(env, claim)
    written: asyncio.Future[StoreError | None] = asyncio.get_running_loop().create_future()
    env.services.store.append(write, written.set_result)
    if (error := await asyncio.shield(written)) is not None:
        await env.services.store.abandon(env.id, claim.epoch)
        raise error


def _as_found(env: Environment, claim: Claim) -> Release:
    stop, ancestors = ReplayState(claim.events).stop, env.started.ancestors
    if stop is None or stop.status in (ExecutionStatus.INTERRUPTED, ExecutionStatus.UNDOING, ExecutionStatus.QUEUED):
        return Release(is_ready=True)
    keeps_own_timer = not ancestors or (stands_alone(ancestors) and stop.status is ExecutionStatus.WAITING)
    return Release(wake_at=stop.wake_at if keeps_own_timer else None)
