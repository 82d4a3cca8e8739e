"""An execution's share of `max_concurrent_executions`.

Its branches share one slot. It is taken before a step runs, and given back when no step is running and a
branch waits for a child, or when the execution stops. The executions of a tree in one process queue on a
semaphore; a tree that spreads over processes also takes a hold in the store.
"""

import asyncio
from typing import TYPE_CHECKING

from quoral.core.errors import StoreError
from quoral.core.money import Amount, Limit, Line
from quoral.engine.routing import route
from quoral.journal.events import QueueEntered, QueueLeft

if TYPE_CHECKING:
    from quoral.engine.session import Session


class Slot:
    def __init__(self, session: "Session") -> None:
        self._session = session
        terms = session.records.terms
        gates = session.services.tree_gates
        self._gate = gates.setdefault(session.root_id, asyncio.Semaphore(terms.max_concurrent_executions))
        limit = Limit(calls=terms.max_concurrent_executions)
        self._line = Line(f"slots\t{session.root_id}", limit, lapses=True) if terms.is_spread else None
        self._hold: str | None = None
        self._is_held = False
        self._taking: asyncio.Task[None] | None = None
        self._working = 0
        self._awaiting_children = 0

    async def enter(self) -> None:
        """A step is about to run. `leave` must follow, even if this is cancelled."""
        self._working += 1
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

    def enter_to_unwind(self) -> None:
        """A cancelled step that had given up its share is about to `leave` again."""
        self._working += 1

    def leave(self) -> None:
        self._working -= 1
        self._release_if_idle()

    def await_child(self) -> None:
        self._awaiting_children += 1
        self._release_if_idle()

    def child_returned(self) -> None:
        self._awaiting_children -= 1

    def stop_queueing(self) -> None:
        """No step wants the slot any more."""
        if self._taking is not None:
            self._taking.cancel()
            self._session.services.abandon(self._taking)
            self._taking = None
        leave_queue(self._session)

    def close(self) -> None:
        self.stop_queueing()
        self._release()

    def _release_if_idle(self) -> None:
        if self._working == 0 and self._awaiting_children:
            self._release()

    def _release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._gate.release()
            if self._hold is not None:
                self._session.log.free(self._hold)

    async def _take(self) -> None:
        session = self._session
        if self._gate.locked():
            _announce(session, QueueEntered)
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
        leave_queue(session)
        self._release_if_idle()

    async def _take_hold(self, line: Line) -> str:
        session = self._session
        key, changes = session.new_key(), session.services.changes
        await session.log.reach(session.log.added)
        while True:
            version = changes.version
            if await session.reserve(key, Amount(calls=1), [line]) is None:
                return key
            if session.records.own_queue is None:
                _announce(session, QueueEntered)
            await changes.wait(version)


def leave_queue(session: "Session") -> None:
    """Let the deadlines run again, if this execution had stopped them."""
    if session.records.own_queue is not None:
        _announce(session, QueueLeft)


def _announce(session: "Session", kind: type[QueueEntered | QueueLeft]) -> None:
    now, ancestors = session.clock.time(), session.started.ancestors
    session.take_queue_news(kind(now, "", session.id))
    for depth, link in enumerate(ancestors):
        if link.has_deadline:
            for message in route(
                link.execution_id, ancestors[:depth], kind(now, link.path, session.id), from_root=False
            ):
                session.log.send(message)
