"""Writes an execution's journal, and keeps its replay state in step.

Adding an event never waits. What `add` is given is written on the next iteration of the event loop, and work that
depends on it first awaits `flush`. What `add_lazily` is given goes with the next write, or shortly after. Events that
are added in one iteration share one write, so they are stored together or not at all.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import TypeVar

from quoral.core.clock import Clock, resolve
from quoral.core.errors import StoreError
from quoral.journal.events import Event
from quoral.journal.repeats import SHARING, Repeats, has_large_value
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Child, Message, Release, Store, StoredFlow, Write

T = TypeVar("T")

LAZY_DELAY = 0.025
TRUST_SECONDS = 1.0
"""An owner whose latest write is older than this may have been frozen, and replaced."""


class JournalWriter:
    def __init__(
        self,
        scheduler: "WriteScheduler",
        first: Write,
        events: list[Event],
        *,
        on_commit: Callable[[Write], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.events = events
        self.replay = ReplayState(events)
        self._repeats: Repeats | None = None
        self.may_hold_large_values = bool(events)
        self.epoch = first.epoch
        self.added = 0
        """Counts what has asked for a write. `flush` takes such a count."""
        self.committed = 0
        self.trusted_until = 0.0
        """From then on, work starts only after `confirm_lease`."""
        self.failure: StoreError | None = None
        self._scheduler = scheduler
        self._store = scheduler.store
        self._on_commit = on_commit
        self._on_error = on_error
        self._is_closed = False
        self._next = first
        self._sent: Write | None = None
        """The write in flight, and the count that it brings the journal to."""
        self._sent_count = 0
        self._is_scheduled = False
        self._has_lazy_events = False
        self._idle_at = -1
        self._waiters: dict[asyncio.Future[None], int] = {}

    @property
    def is_closed(self) -> bool:
        """Whether what is added from now on is dropped."""
        return self._is_closed

    @property
    def pools(self) -> tuple[str, ...]:
        return self._next.pools

    def add(self, event: Event, is_small: bool = False) -> int:
        """Add an event, and give the count to `flush` for it. `is_small` spares the search for large values in it."""
        if self._is_closed:
            return self.added
        if not is_small and type(event) in SHARING and has_large_value(event):
            self.may_hold_large_values = True
            self._repeats = self._repeats or Repeats(self.events)
            event = self._repeats.share(event)
        self.events.append(event)
        self.replay.apply(event)
        self.added += 1
        if not self._is_scheduled:
            self._schedule()
        return self.added

    def add_lazily(self, event: Event) -> None:
        """Add an event that nothing waits for."""
        if self._is_closed:
            return
        self.events.append(event)
        self.replay.apply(event)
        if not self._has_lazy_events:
            self._has_lazy_events = True
            self._scheduler.write_when_idle(self)

    def create(self, flow: StoredFlow) -> None:
        self._next.flow = flow

    def create_child(self, child: Child) -> None:
        self._next.children = self._extended(self._next.children, child)

    def send(self, message: Message) -> None:
        self._next.messages = self._extended(self._next.messages, message)

    def consume(self, key: str) -> None:
        self._next.consumed = self._extended(self._next.consumed, key)

    def free_hold(self, key: str) -> None:
        self._next.freed = self._extended(self._next.freed, key)

    def free_stale_holds(self) -> None:
        self._next.frees_stale_holds = True
        self.request_write()

    def request_write(self) -> int:
        """Ask for a write, even an empty one, and give the count to `flush` for it."""
        if self._is_closed:
            return self.added
        self.added += 1
        if not self._is_scheduled:
            self._schedule()
        return self.added

    async def flush(self, count: int | None = None) -> None:
        """Wait until everything is on disk, or everything up to `count`. A store's failure cancels the caller."""
        if (written := self.written(self.added if count is None else count)) is not None:
            await written

    def written(self, count: int) -> "asyncio.Future[None] | None":
        """What `flush` would await, if anything."""
        self._write()
        if count <= self.committed:
            return None
        if self.failure is not None:
            raise asyncio.CancelledError
        waiter = self._scheduler.loop.create_future()
        self._waiters[waiter] = count
        return waiter

    async def confirm_lease(self, clock: Clock) -> None:
        """Unless there was a write lately, make one. If another owner has taken over, the caller is cancelled."""
        if (now := clock.time()) > self.trusted_until:
            await self.flush(self.request_write())
            self.trusted_until = now + TRUST_SECONDS

    def abort(self, error: BaseException) -> asyncio.CancelledError:
        """Interrupt the execution over an error that is no step's fault. Gives what the step raises."""
        self._on_error(error)
        return asyncio.CancelledError()

    def close(self, release: Release) -> None:
        """Give the execution up with the next write, which is the last."""
        self._next.release = release
        self.added += 1
        self._stop_accepting()
        self._write()

    def reopen(
        self, epoch: int, *, on_commit: Callable[[Write], None], on_error: Callable[[BaseException], None]
    ) -> None:
        """Go on under a new claim, which has found the journal as the last write left it."""
        self.epoch = epoch
        self._next = Write(self._next.execution_id, epoch, len(self.events), [], self.pools)
        self._on_commit, self._on_error = on_commit, on_error
        self._is_closed = self._has_lazy_events = False

    def write_scheduled(self) -> None:
        self._is_scheduled = False
        self._write()

    def write_if_idle(self) -> bool:
        """Write the lazy events if nothing was written since the last call. Gives whether any are left."""
        has_any = not self._is_closed and len(self.events) > self._next.position
        if has_any and (self._sent is not None or self._idle_at != self.committed):
            self._idle_at = self.committed
            return True
        self._has_lazy_events = False
        if has_any:
            self.added += 1
            self._write()
        return False

    def _schedule(self) -> None:
        self._is_scheduled = True
        self._scheduler.write_soon(self)

    def _extended(self, items: Sequence[T], item: T) -> list[T]:
        self.request_write()
        grown = items if isinstance(items, list) else []
        grown.append(item)
        return grown

    def _write(self) -> None:
        if self.added == self.committed or self._sent is not None or self.failure is not None:
            return
        write = self._sent = self._next
        events = write.journal = self.events
        write.events = events[write.position :]
        self._sent_count = self.added
        self._next = Write(write.execution_id, write.epoch, len(events), [], write.pools)
        self._store.append(write, self._on_written)

    def _on_written(self, error: StoreError | None) -> None:
        write, self._sent = self._sent, None
        assert write is not None
        if error is not None:
            self._fail(write, error)
            return
        count = self.committed = self._sent_count
        if write.events:
            self.trusted_until = write.events[-1].at + TRUST_SECONDS
        self._on_commit(write)
        if write.release is not None:  # Without these cycles, the execution is freed at once.
            self._on_commit = self._on_error = _ignore
        if self._waiters:
            waiters, self._waiters = self._waiters, {}
            for waiter, wanted in waiters.items():
                if wanted > count:
                    self._waiters[waiter] = wanted
                else:
                    resolve(waiter)
        if self.added > count:
            self._write()

    def _fail(self, write: Write, error: StoreError) -> None:
        self.failure = error
        self._stop_accepting()
        del self.events[write.position :]
        self._on_error(error)
        for waiter in self._waiters:
            waiter.cancel()

    def _stop_accepting(self) -> None:
        self._is_closed = True
        self._scheduler.forget(self)


class WriteScheduler:
    """Tells an app's writers when to write, with one callback for each iteration of the event loop and one timer."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.loop = asyncio.get_running_loop()
        self._due: list[JournalWriter] = []
        self._lazy: dict[JournalWriter, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._context = copy_context()
        """The app's, so that no execution's context variables reach another."""

    def write_soon(self, writer: JournalWriter) -> None:
        if not self._due:
            self.loop.call_soon(self._write_due, context=self._context)
        self._due.append(writer)

    def write_when_idle(self, writer: JournalWriter) -> None:
        self._lazy[writer] = None
        if self._timer is None:
            self._timer = self.loop.call_later(LAZY_DELAY, self._write_idle, context=self._context)

    def forget(self, writer: JournalWriter) -> None:
        self._lazy.pop(writer, None)

    def _write_due(self) -> None:
        due, self._due = self._due, []
        for writer in due:
            writer.write_scheduled()

    def _write_idle(self) -> None:
        lazy, self._lazy, self._timer = self._lazy, {}, None
        for writer in lazy:
            if writer.write_if_idle():
                self.write_when_idle(writer)


def _ignore(_: object) -> None:
    pass
