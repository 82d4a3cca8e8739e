"""An execution's journal as its owner writes it.

Adding an event never waits. A *fact* is written on the next turn of the event loop, and work that depends
on it first awaits `reach`. A *note* rides with the next fact, or is written shortly after. Events that are
added in one turn go in one write, so they are stored together or not at all.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from quoral.core.clock import resolve
from quoral.core.errors import StoreError
from quoral.engine.scribe import Scribe
from quoral.journal.events import Event
from quoral.stores.contract import Child, Flow, Journal, Message, Release, Write

T = TypeVar("T")


class Author(Protocol):
    def committed(self, write: Write) -> None: ...

    def abort(self, error: StoreError) -> None: ...


class Log:
    def __init__(self, author: Author, journal: Journal, scribe: Scribe, first: Write, events: list[Event]) -> None:
        self.events = events
        self.epoch = first.epoch
        self.added = 0
        """How many facts there have been. `reach` takes such a count."""
        self.committed = 0
        self.is_closed = False
        self.fold: Callable[[Event], None] | None = None
        self._journal = journal
        self.failure: StoreError | None = None
        self._author = author
        self._scribe = scribe
        self._next = first
        self._sent: Write | None = None
        """The write in flight, and how many facts it brings the journal to."""
        self._sent_count = 0
        self._is_scheduled = False
        self._is_watched = False
        self._idle_at = -1
        self._waiters: dict[asyncio.Future[None], int] = {}

    def add(self, event: Event) -> int:
        """Add a fact, and give the count to `reach` for it."""
        if not self.is_closed:
            self.events.append(event)
            if self.fold is not None:
                self.fold(event)
        return self.touch()

    def note(self, event: Event) -> None:
        if self.is_closed:
            return
        self.events.append(event)
        if self.fold is not None:
            self.fold(event)
        if not self._is_watched:
            self._is_watched = True
            self._scribe.watch_notes(self)

    def create(self, flow: Flow) -> None:
        self._next.flow = flow

    def spawn(self, child: Child) -> None:
        self._next.children = _extended(self._next.children, child)
        self.touch()

    def send(self, message: Message) -> None:
        self._next.messages = _extended(self._next.messages, message)
        self.touch()

    def consume(self, key: str) -> None:
        self._next.consumed = _extended(self._next.consumed, key)
        self.touch()

    def free(self, key: str) -> None:
        self._next.freed = _extended(self._next.freed, key)
        self.touch()

    def free_stale_holds(self) -> None:
        self._next.frees_stale_holds = True
        self.touch()

    async def reach(self, count: int) -> None:
        """Wait until the first `count` facts are on disk. If the store fails, the waiter is cancelled."""
        if (written := self.waiter(count)) is not None:
            await written

    def waiter(self, count: int) -> "asyncio.Future[None] | None":
        """What `reach` awaits, if anything."""
        self._write()
        if count <= self.committed:
            return None
        if self.failure is not None:
            raise asyncio.CancelledError
        waiter = self._scribe.loop.create_future()
        self._waiters[waiter] = count
        return waiter

    def close(self, release: Release) -> None:
        """Give the execution up with the next write, which is the last."""
        self._next.release = release
        self.added += 1
        self._shut()
        self._write()

    def touch(self) -> int:
        """Ask for a write, even an empty one, and give the count to `reach` for it."""
        if self.is_closed:
            return self.added
        self.added += 1
        if not self._is_scheduled:
            self._is_scheduled = True
            self._scribe.write_soon(self)
        return self.added

    def write_facts(self) -> None:
        self._is_scheduled = False
        self._write()

    def write_idle_notes(self) -> bool:
        has_notes = not self.is_closed and len(self.events) > self._next.position
        if has_notes and (self._sent is not None or self._idle_at != self.committed):
            self._idle_at = self.committed
            return True
        self._is_watched = False
        if has_notes:
            self.added += 1
            self._write()
        return False

    def _write(self) -> None:
        if self.added == self.committed or self._sent is not None or self.failure is not None:
            return
        write = self._sent = self._next
        write.events = self.events[write.position :]
        self._sent_count = self.added
        self._next = Write(write.execution_id, write.epoch, len(self.events), [], write.pools)
        self._journal.append(write, self._written)

    def _written(self, error: StoreError | None) -> None:
        write, self._sent = self._sent, None
        assert write is not None
        if error is not None:
            self._break(write, error)
            return
        count = self.committed = self._sent_count
        self._author.committed(write)
        if write.release is not None:
            del self._author  # That was the last write. Without the cycle, both are freed at once.
        if self._waiters:
            waiters, self._waiters = self._waiters, {}
            for waiter, wanted in waiters.items():
                if wanted > count:
                    self._waiters[waiter] = wanted
                else:
                    resolve(waiter)
        if self.added > count:
            self._write()

    def _break(self, write: Write, error: StoreError) -> None:
        self.failure = error
        self._shut()
        del self.events[write.position :]
        self._author.abort(error)
        for waiter in self._waiters:
            waiter.cancel()

    def _shut(self) -> None:
        self.is_closed = True
        self._scribe.noted.pop(self, None)


def _extended(items: Sequence[T], item: T) -> list[T]:
    grown = items if isinstance(items, list) else []
    grown.append(item)
    return grown
