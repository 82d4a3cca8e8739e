"""Follows one execution and its descendants for `handle.events()`.

The store is the truth, and this process's commits are only a shortcut: whatever is missed, because another
process wrote it or because the listener fell behind, is read from the journal. So the queue may drop anything.
Tokens are in no journal. They come from a `TokenSource`, between the start and the end of their call.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Container, Sequence

from msgspec import Struct

from quoral.app.token_source import TokenSource
from quoral.app.tokens import CallText
from quoral.core.errors import NotFoundError
from quoral.core.statuses import ExecutionStatus
from quoral.journal import events
from quoral.journal.events import Event
from quoral.journal.repeats import SHARING, has_large_value
from quoral.results.stream import Labeller, Presenter, StreamEvent
from quoral.stores.contract import Store, Topic

MAX_QUEUED = 10_000
POLL_SECONDS = 0.2
TOKEN_POLL_SECONDS = 0.05
"""While a call is in flight in another process."""
_BACKOFF_FACTOR = 5
"""After a poll, wait this many times as long as it took, so that a large tree cannot monopolise the store."""


class Commit(Struct, frozen=True):
    execution_id: str
    position: int
    """How many events the journal held before these."""
    events: Sequence[Event]


class Listener:
    def __init__(
        self,
        store: Store,
        execution_id: str,
        after: int,
        followed: Container[str],
        tokens: TokenSource,
        present: Presenter,
    ) -> None:
        """`followed` are the roots that this app will take over if their owner dies."""
        self._followed = followed
        self._store = store
        self._after = after
        self._tokens = tokens
        self._present = present
        self._main = Labeller(execution_id, present=present)
        self._has_main_ended = False
        self._tree = {execution_id: self._main}
        self._children: dict[tuple[str, str], Labeller] = {}
        self._unfinished: dict[str, Labeller] = {}
        """The descendants whose journals may still grow."""
        self._queue: deque[Commit] = deque()
        self._ready: deque[StreamEvent | Callable[[], StreamEvent]] = deque()
        self._wakeup = asyncio.Event()
        self._lock = asyncio.Lock()
        self._poll_at = self._earliest_poll = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._is_over = False

    def offer(self, commit: Commit) -> None:
        self._tokens.note_local_commit(commit.execution_id)
        if len(self._queue) < MAX_QUEUED:
            self._queue.append(commit)
        self._wakeup.set()

    def offer_text(self, text: CallText) -> None:
        self._tokens.offer(text)
        self._wakeup.set()

    async def follow(self) -> AsyncGenerator[StreamEvent]:
        stop_watching = self._store.watch(self._poll_sooner)
        try:
            while True:
                await self._advance()
                while self._ready:
                    item = self._ready.popleft()
                    yield item if isinstance(item, StreamEvent) else item()
                if self._is_over:
                    return
                await self._wait()
        finally:
            stop_watching()
            self._stop_timer()

    async def finish(self) -> None:
        """Read what is left while the store is still open. The stream ends once that has been consumed."""
        try:
            self._poll_at = 0.0
            await self._advance()
        finally:
            self._is_over = True
            self._tokens.close()
            self._wakeup.set()

    def _poll_sooner(self, topic: Topic) -> None:
        if topic == "work" and self._earliest_poll < self._poll_at:
            self._poll_at = self._earliest_poll
            self._wakeup.set()

    async def _wait(self) -> None:
        """Each token ends a wait, so one timer serves until the next poll is due at another time."""
        if self._wakeup.is_set():
            return
        if self._timer is None or self._timer.when() != self._poll_at:
            self._stop_timer()
            self._timer = asyncio.get_running_loop().call_at(self._poll_at, self._poll_is_due)
        await self._wakeup.wait()

    def _poll_is_due(self) -> None:
        self._timer = None
        self._wakeup.set()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    async def _advance(self) -> None:
        async with self._lock:
            if self._is_over:
                return
            self._wakeup.clear()
            await self._drain()
            if asyncio.get_running_loop().time() >= self._poll_at:
                await self._poll()
            for execution_id, call in self._tokens.take_grown():
                if (source := self._tree.get(execution_id)) and call in source.open_calls:
                    self._emit_text(source, call)

    async def _drain(self) -> None:
        for _ in range(len(self._queue)):
            commit = self._queue.popleft()
            self._tokens.note_local_commit(commit.execution_id)
            await self._take(commit)

    async def _poll(self) -> None:
        now = asyncio.get_running_loop().time
        began, waited = now(), self._tokens.waited
        # The summary comes first, so that every event before the stop that it reports is read after it.
        summary = await self._store.summary(self._main.execution_id)
        if summary is None:
            raise NotFoundError(f"no execution has the id {self._main.execution_id!r}")
        await self._catch_up(self._main)
        polled: set[str] = set()
        while waiting := [source for key, source in self._unfinished.items() if key not in polled]:
            for source in waiting:
                polled.add(source.execution_id)
                await self._catch_up(source)
        self._is_over = summary.is_at_rest or (summary.is_interrupted and summary.root_id not in self._followed)
        sources = [*self._unfinished.values(), *([] if self._has_main_ended else [self._main])]
        is_streaming = not self._is_over and await self._tokens.poll(summary.root_id, sources)
        spent = now() - began - (self._tokens.waited - waited)
        self._earliest_poll = now() + spent * _BACKOFF_FACTOR
        self._poll_at = max(self._earliest_poll, now() + (TOKEN_POLL_SECONDS if is_streaming else POLL_SECONDS))

    async def _catch_up(self, source: Labeller) -> None:
        position = source.position
        recorded = await self._store.read(source.execution_id, position)
        await self._take(Commit(source.execution_id, position, recorded))

    async def _take(self, commit: Commit) -> None:
        source = self._tree.get(commit.execution_id)
        if source is None:
            return
        fresh = commit.events[max(0, source.position - commit.position) :]
        if (gap := commit.position - source.position) > 0:
            fresh = [*(await self._store.read(commit.execution_id, source.position))[:gap], *fresh]
        for event in fresh:
            await self._emit(source, event)

    async def _emit(self, source: Labeller, event: Event) -> None:
        if isinstance(event, events.ChildReported):
            await self._flush_child(source, event)
        elif isinstance(event, events.CallEnded):
            await self._tokens.wait_for_rest(source.execution_id, event.key)
            self._emit_text(source, event.key)
            self._tokens.forget(source.execution_id, event.key)
        read = source.read_for_later if type(event) in SHARING and has_large_value(event) else source.read
        item = read(event, None if source is self._main else self._cursor)
        if source is not self._main or source.position > self._after:
            self._ready.append(item)
        if source is self._main:
            self._has_main_ended = isinstance(event, events.ExecutionStopped) and event.status.has_ended
        if isinstance(event, events.CallStarted):
            self._emit_text(source, event.key)
        elif isinstance(event, events.ChildStarted) and isinstance(item, StreamEvent):
            child = self._tree.setdefault(event.child_id, Labeller(event.child_id, item.branch, self._present))
            self._children[source.execution_id, event.path] = self._unfinished[event.child_id] = child
        elif isinstance(event, events.ChildCancelled):
            if cancelled := self._children.get((source.execution_id, event.path)):
                self._unfinished[cancelled.execution_id] = cancelled
        elif isinstance(event, events.ExecutionStopped):
            if source is self._main:
                self._poll_at = 0.0
                self._wakeup.set()
            elif event.status.has_ended:
                self._unfinished.pop(source.execution_id, None)

    def _emit_text(self, source: Labeller, call: str) -> None:
        self._ready += (source.token(token, self._cursor) for token in self._tokens.read(source.execution_id, call))

    async def _flush_child(self, source: Labeller, report: events.ChildReported) -> None:
        """Emit a child's events before its report, unless the caller's cursor is already past that report."""
        child = self._children.get((source.execution_id, report.path))
        if child is None:
            return
        is_unseen = source is not self._main or source.position >= self._after
        if is_unseen and child.execution_id in self._unfinished:
            recorded = await self._store.read(child.execution_id, child.position)
            await self._take(Commit(child.execution_id, child.position, recorded))
        if report.stop.status != ExecutionStatus.WAITING:
            self._unfinished.pop(child.execution_id, None)

    @property
    def _cursor(self) -> int:
        return max(self._main.position, self._after)
