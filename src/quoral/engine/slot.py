"""An execution's share of `max_concurrent_executions`.

Its branches share one slot. It is taken before a step runs, and given back when no step is running and a
branch waits for a child, or when the execution stops. The executions of a tree in one process queue on a
semaphore; a tree that spreads over processes also takes a hold in the store.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from quoral.core.errors import StoreError
from quoral.core.money import Amount, Limit, Line
from quoral.engine.queue_time import QueueTime

if TYPE_CHECKING:
    from quoral.engine.session import Session


class Share:
    """One step's use of the slot, as an `async with` block. A step gives it back while it waits for a child."""

    __slots__ = ("_is_over", "_slot", "path")

    def __init__(self, slot: "Slot", path: str) -> None:
        self.path = path
        self._slot = slot
        self._is_over = False

    async def __aenter__(self) -> None:
        await self.take()

    async def __aexit__(self, *_: object) -> None:
        self._is_over = True
        self.give_back()

    async def take(self) -> None:
        if not self._is_over:
            try:
                await self._slot.join(self)
            except BaseException:
                self.give_back()
                raise

    def give_back(self) -> None:
        self._slot.leave(self)


class Slot:
    def __init__(self, session: "Session", queue_time: QueueTime) -> None:
        self._session = session
        self._queue_time = queue_time
        terms = session.records.terms
        gates = session.services.tree_gates
        self._gate = gates.setdefault(session.root_id, asyncio.Semaphore(terms.max_concurrent_executions))
        limit = Limit(calls=terms.max_concurrent_executions)
        self._line = Line(f"slots\t{session.root_id}", limit, lapses=True) if terms.is_spread else None
        self._hold: str | None = None
        self._is_held = False
        self._taking: asyncio.Task[None] | None = None
        self._shares: dict[Share, None] = {}
        self._is_queueing = False
        self._awaiting_children = 0

    async def join(self, share: Share) -> None:
        self._shares[share] = None
        self._queue_time.update(share, share.path, self._is_queueing, self._session.clock.time())
        if self._is_held:
            return
        if self._session.is_stopping:  # Nothing would give the slot back.
            raise asyncio.CancelledError
        if self._taking is None and self._line is None and not self._gate.locked():
            self._is_held = await self._gate.acquire()
            return
        while not self._is_held:
            if self._taking is None:
                self._taking = asyncio.create_task(self._take())
            await asyncio.wait([self._taking])
            if self._session.is_stopping:
                raise asyncio.CancelledError

    def leave(self, share: Share) -> None:
        if share in self._shares:
            del self._shares[share]
            self._queue_time.update(share, share.path, None, self._session.clock.time())
            self._release_if_idle()

    @contextmanager
    def awaiting_child(self) -> Iterator[None]:
        self._awaiting_children += 1
        self._release_if_idle()
        try:
            yield
        finally:
            self._awaiting_children -= 1

    def stop_queueing(self) -> None:
        """No step wants the slot any more."""
        if self._taking is not None:
            self._taking.cancel()
            self._session.services.abandon(self._taking)
            self._taking = None
        self._set_queueing(False)

    def close(self) -> None:
        self.stop_queueing()
        self._release()

    def _release_if_idle(self) -> None:
        if not self._shares and self._awaiting_children:
            self._release()

    def _release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._gate.release()
            if self._hold is not None:
                self._session.log.free(self._hold)

    async def _take(self) -> None:
        session = self._session
        self._set_queueing(self._gate.locked())
        await self._gate.acquire()
        try:
            if self._line is not None:
                self._hold = await self._take_hold(self._line)
        except StoreError as error:
            self._gate.release()
            session.abort(error)
            return
        except BaseException:
            self._gate.release()
            raise
        self._taking, self._is_held = None, True
        self._set_queueing(False)
        self._release_if_idle()

    async def _take_hold(self, line: Line) -> str:
        session = self._session
        key, changes = session.new_key(), session.services.changes
        await session.log.reach(session.log.added)
        while True:
            version = changes.version
            if await session.reserve(key, Amount(calls=1), [line]) is None:
                return key
            self._set_queueing(True)
            await changes.wait(version)

    def _set_queueing(self, is_queueing: bool) -> None:
        if is_queueing != self._is_queueing:
            self._is_queueing = is_queueing
            for share in tuple(self._shares):
                self._queue_time.update(share, share.path, is_queueing, self._session.clock.time())
