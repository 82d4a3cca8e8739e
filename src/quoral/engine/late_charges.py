"""Books a charge that comes after its execution was released, as one from a cancelled plain function does.

Only an owner writes a journal, so this takes the execution for one write, and leaves it as it was found. If the app has
closed since, it opens the store again as an owner of its own.
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from quoral.core.errors import StoreError
from quoral.core.statuses import ExecutionStatus
from quoral.engine.environment import Environment
from quoral.journal.events import CallEnded, CallStarted, Event
from quoral.journal.index import stands_alone
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Claim, Release, Store, Write

WAIT_SECONDS = 2.0
"""Then the step goes on while its charge waits, since the execution's new owner may be waiting for that step."""
_POLL_SECONDS = 0.05
_REOPEN_SECONDS = 0.5
_MAX_REOPENED = 2
"""Hundreds of threads may charge at once, and each open store has connections of its own."""
_reopened = threading.BoundedSemaphore(_MAX_REOPENED)
logger = logging.getLogger("quoral")


async def book_late(
    env: Environment, call: CallStarted, check: Callable[[Store], Awaitable[Exception | None]]
) -> Exception | None:
    """Gives what `check` finds afterwards, or why it was not booked. That is logged, since nobody awaits the step."""

    async def book() -> Exception | None:
        while True:
            was_closed = env.services.is_closed
            try:
                async with _open_store(env) as store:
                    if await _append(env, store, call):
                        return await check(store)
            except StoreError as error:
                if env.services.is_closed == was_closed:
                    logger.error(
                        "a charge by %s in %s was not booked (%s): %s", call.account, env.id, call.estimate, error
                    )
                    return error
            await asyncio.sleep(_REOPEN_SECONDS if was_closed else _POLL_SECONDS)

    if asyncio.get_running_loop() is not env.services.writes.loop:
        return await book()  # This is the thread's own loop, which ends as soon as the charge returns.
    task = asyncio.create_task(book())
    env.services.abandon(task)
    await asyncio.wait([task], timeout=WAIT_SECONDS)
    return task.result() if task.done() else None


@asynccontextmanager
async def _open_store(env: Environment) -> AsyncIterator[Store]:
    if not env.services.is_closed:
        yield env.services.store
        return
    store = env.services.store.another()
    while not _reopened.acquire(blocking=False):
        await asyncio.sleep(_POLL_SECONDS)
    try:
        if not await store.exists():  # Opening it would create it.
            raise StoreError(f"the store {store.address} is gone")
        await store.open()
        try:
            yield store
        finally:
            await store.close()
    finally:
        _reopened.release()


async def _append(env: Environment, store: Store, call: CallStarted) -> bool:
    """Gives `False` while another owner has the execution."""
    if (claim := await store.claim(env.id)) is None:
        if await store.summary(env.id) is None:
            raise StoreError(f"execution {env.id!r} is no longer in the store")
        return False
    ended = CallEnded(call.at, call.path, key=call.key, outcome="answered", usage=call.estimate, booking=call.booking)
    is_booked = any(type(event) is CallStarted and event.key == call.key for event in claim.events)
    events: list[Event] = [] if is_booked else [call, ended]  # The app may have closed just after the first try.
    write = Write(env.id, claim.epoch, len(claim.events), events, env.journal.pools)
    write.journal, write.release = [*claim.events, *events], _as_found(env, claim)
    written: asyncio.Future[StoreError | None] = asyncio.get_running_loop().create_future()
    store.append(write, written.set_result)
    if (error := await asyncio.shield(written)) is not None:
        await store.abandon(env.id, claim.epoch)
        raise error
    return True


def _as_found(env: Environment, claim: Claim) -> Release:
    stop, ancestors = ReplayState(claim.events).stop, env.started.ancestors
    if stop is None or stop.status in (ExecutionStatus.INTERRUPTED, ExecutionStatus.UNDOING, ExecutionStatus.QUEUED):
        return Release(is_ready=True)
    keeps_own_timer = not ancestors or (stands_alone(ancestors) and stop.status is ExecutionStatus.WAITING)
    return Release(wake_at=stop.wake_at if keeps_own_timer else None)
