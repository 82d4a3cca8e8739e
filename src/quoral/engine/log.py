"""An execution's journal as its owner writes it.

Adding an event never waits. A *fact* is written on the next turn of the event loop, and work that depends
on it first awaits `reach`. A *note* rides with the next fact, or is written shortly after. Events that are
added in one turn go in one write, so they are stored together or not at all.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from quoral.core.clock import resolve
from quoral.core.errors import StoreError
from quoral.journal.events import Event
from quoral.stores.contract import Child, Flow, Journal, Message, Release, Write

NOTE_DELAY = 0.025
T = TypeVar("T")


class Log:
    def __init__(
        self,
        journal: Journal,
        execution_id: str,
        epoch: int,
        events: list[Event],
        *,
        pools: tuple[str, ...],
        on_commit: Callable[[Write], None],
        on_failure: Callable[[StoreError], None],
    ) -> None:
        self.events = events
        self.epoch = epoch
        self.added = 0
        """How many facts there have been. `reach` takes such a count."""
        self.committed = 0
        self.is_closed = False
        self.fold: Callable[[Event], None] | None = None
        self._journal = journal
        self._next = Write(execution_id, epoch, len(events), [], pools)
        self._on_commit = on_commit
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._is_writing = False
        self._is_scheduled = False
        self.failure: StoreError | None = None
        self._note_timer: asyncio.TimerHandle | None = None
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []

    def add(self, event: Event) -> int:
        """Add a fact, and give the count to `reach` for it."""
        if self.is_closed:
            return self.added
        self.events.append(event)
        if self.fold is not None:
            self.fold(event)
        return self._mark()

    def note(self, event: Event) -> None:
        if self.is_closed:
            return
        self.events.append(event)
        if self.fold is not None:
            self.fold(event)
        if self._note_timer is None:
            self._note_timer = self._loop.call_later(NOTE_DELAY, self._write_notes)

    def touch(self) -> int:
        """Ask for a write, even an empty one, and give the count to `reach` for it."""
        return self._mark()

    def create(self, flow: Flow) -> None:
        self._next.flow = flow

    def spawn(self, child: Child) -> None:
        self._next.children = _extended(self._next.children, child)
        self._mark()

    def send(self, message: Message) -> None:
        self._next.messages = _extended(self._next.messages, message)
        self._mark()

    def consume(self, key: str) -> None:
        self._next.consumed = _extended(self._next.consumed, key)
        self._mark()

    def free(self, key: str) -> None:
        self._next.freed = _extended(self._next.freed, key)
        self._mark()

    def free_stale_holds(self) -> None:
        self._next.frees_stale_holds = True
        self._mark()

    async def reach(self, count: int) -> None:
        """Wait until the first `count` facts are on disk. If the store fails, the waiter is cancelled."""
        self._write()
        if count > self.committed:
            if self.failure is not None:
                raise asyncio.CancelledError
            waiter = self._loop.create_future()
            self._waiters.append((count, waiter))
            await waiter

    def close(self, release: Release) -> None:
        """Give the execution up with the next write, which is the last."""
        self._next.release = release
        self.added += 1
        self._shut()
        self._write()

    def _mark(self) -> int:
        if self.is_closed:
            return self.added
        self.added += 1
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._write_scheduled)
        return self.added

    def _write_scheduled(self) -> None:
        self._is_scheduled = False
        self._write()

    def _write_notes(self) -> None:
        self._note_timer = None
        if len(self.events) > self._next.position:
            self.added += 1
            self._write()

    def _write(self) -> None:
        if self._is_writing or self.failure is not None or self.added == self.committed:
            return
        write = self._next
        write.events = self.events[write.position :]
        self._next = Write(write.execution_id, write.epoch, len(self.events), [], write.pools)
        self._is_writing = True
        self._journal.append(write, partial(self._written, write, self.added))

    def _written(self, write: Write, count: int, error: StoreError | None) -> None:
        self._is_writing = False
        if error is not None:
            self._break(write, error)
            return
        self.committed = count
        self._on_commit(write)
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for wanted, waiter in waiters:
                if wanted <= count:
                    resolve(waiter)
                else:
                    self._waiters.append((wanted, waiter))
        self._write()

    def _break(self, write: Write, error: StoreError) -> None:
        self.failure = error
        self._shut()
        del self.events[write.position :]
        self._on_failure(error)
        for _, waiter in self._waiters:
            waiter.cancel()

    def _shut(self) -> None:
        self.is_closed = True
        if self._note_timer is not None:
            self._note_timer.cancel()


def _extended(items: Sequence[T], item: T) -> list[T]:
    grown = items if isinstance(items, list) else []
    grown.append(item)
    return grown
