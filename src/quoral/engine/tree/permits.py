"""An execution's permit under `max_concurrent_executions`.

Its branches share one permit. It is acquired before a step runs, and released when no step is running and a branch
waits for a child, or when the execution stops. The executions of a tree in one process queue on a semaphore; a tree
that spreads over processes also takes a hold in the store.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from quoral.core.money import Amount, Limit, PoolLimit
from quoral.core.paths import StepPath
from quoral.engine.calls import CallLedger
from quoral.engine.services import Services
from quoral.engine.tree.queue_time import QueueTime
from quoral.engine.writer import JournalWriter


class PermitShare:
    """One step's use of the permit, as an `async with` block. A step gives it back while it waits for a child."""

    __slots__ = ("_is_over", "_permit", "path")

    def __init__(self, permit: "Permit", path: StepPath) -> None:
        self.path = path
        self._permit = permit
        self._is_over = False

    async def __aenter__(self) -> None:
        await self.take()

    async def __aexit__(self, *_: object) -> None:
        self._is_over = True
        self.give_back()

    async def take(self) -> None:
        if not self._is_over:
            try:
                await self._permit.add_share(self)
            except BaseException:
                self.give_back()
                raise

    def give_back(self) -> None:
        self._permit.remove_share(self)


class Permit:
    def __init__(
        self, services: Services, root_id: str, journal: JournalWriter, calls: CallLedger, queue_time: QueueTime
    ) -> None:
        self._services = services
        self._root_id = root_id
        self._journal = journal
        self._calls = calls
        self._queue_time = queue_time
        self._held: asyncio.Semaphore | None = None
        self._hold_key = ""
        self._acquiring: asyncio.Task[None] | None = None
        self._shares: dict[PermitShare, None] = {}
        self._awaited_children = 0
        self._is_queueing = False
        self._is_closed = False

    async def add_share(self, share: PermitShare) -> None:
        self._shares[share] = None
        self._queue_time.update(share, share.path, self._is_queueing, self._services.clock.time())
        while self._held is None and self._services.playback is None:  # A replay's steps take their recorded waits.
            if self._is_closed:  # Nothing would release it.
                raise asyncio.CancelledError
            if self._acquiring is None:
                terms = self._journal.replay.terms
                fresh = asyncio.Semaphore(terms.max_concurrent_executions)
                semaphore = self._services.tree_permits.setdefault(self._root_id, fresh)
                if not terms.is_spread and not semaphore.locked():
                    await self._acquire(semaphore)
                    return
                self._acquiring = asyncio.create_task(self._acquire(semaphore))
            await asyncio.wait([self._acquiring])

    def remove_share(self, share: PermitShare) -> None:
        if share in self._shares:
            del self._shares[share]
            self._queue_time.update(share, share.path, None, self._services.clock.time())
            self._release_if_idle()

    @contextmanager
    def awaiting_child(self) -> Iterator[None]:
        self._awaited_children += 1
        self._release_if_idle()
        try:
            yield
        finally:
            self._awaited_children -= 1

    def stop_queueing(self) -> None:
        """No step wants the permit any more."""
        if self._acquiring is not None:
            self._acquiring.cancel()
            self._services.abandon(self._acquiring)
            self._acquiring = None
        self._set_queueing(False)

    def close(self) -> None:
        self._is_closed = True
        self.stop_queueing()
        self._release()

    def reopen(self) -> None:
        """The execution has been claimed again."""
        self._is_closed = False

    def _release_if_idle(self) -> None:
        if not self._shares and self._awaited_children:
            self._release()

    def _release(self) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None
            self._calls.release(self._hold_key)

    async def _acquire(self, semaphore: asyncio.Semaphore) -> None:
        self._set_queueing(semaphore.locked())
        await semaphore.acquire()
        try:
            if self._journal.replay.terms.is_spread:
                self._hold_key = await self._hold_in_store()
        except BaseException:
            semaphore.release()
            raise
        self._acquiring, self._held = None, semaphore
        self._set_queueing(False)
        self._release_if_idle()

    async def _hold_in_store(self) -> str:
        key, changes = self._calls.new_key(), self._services.changes
        limit = Limit(calls=self._journal.replay.terms.max_concurrent_executions)
        line = PoolLimit(f"slots\t{self._root_id}", limit, lapses=True)
        await self._journal.flush()
        while True:
            version = changes.version
            if await self._calls.reserve(key, Amount(calls=1), [line]) is None:
                return key
            self._set_queueing(True)
            await changes.wait(version)

    def _set_queueing(self, is_queueing: bool) -> None:
        if is_queueing != self._is_queueing:
            self._is_queueing = is_queueing
            for share in tuple(self._shares):
                self._queue_time.update(share, share.path, is_queueing, self._services.clock.time())
