"""Hands each commit to listeners, observers and OpenTelemetry, without making the engine wait.

`publish` only appends to queues. Each listener labels the commits of its own tree. For observers, one task labels every
commit, reading the store for any events that this process did not write, and offers them to each observer's queue.
"""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from contextlib import aclosing, suppress

from quoral.app.listener import Commit, Listener
from quoral.app.observers import AnyObserver, ObserverQueue, log
from quoral.app.telemetry import Telemetry, is_tracing_configured
from quoral.app.token_relay import Subscription, TokenRelay
from quoral.app.token_source import TokenSource
from quoral.app.tokens import LiveTexts
from quoral.core.errors import NotFoundError, QuoralError, StoreError, UsageError
from quoral.journal.events import CallEnded, Event, ExecutionStarted, ExecutionStopped, Token
from quoral.results.stream import Labeller, Presenter, StreamEvent, plain_presenter
from quoral.stores.contract import Store

DRAIN_SECONDS = 5.0
"""How long a closing app waits for its observers."""
_CURSOR = re.compile(r"[0-9]{1,18}")
"""A cursor may be text, because a browser sends it back in `Last-Event-ID`."""
_MAX_LABELLERS = 10_000
"""An execution whose lease was lost never reports a stop, so the oldest labellers go. The store can rebuild one."""


class Broadcast:
    def __init__(self, store: Store, observers: Iterable[AnyObserver] = ()) -> None:
        observers = tuple(observers)
        self._store = store
        self._queues = [ObserverQueue(observer) for observer in observers]
        self._telemetry = [observer for observer in observers if isinstance(observer, Telemetry)]
        self._listeners: dict[str, set[Listener]] = {}
        self._expected: set[str] = set()
        """The roots that run behind a handle. A listener may come at any moment, so their calls stream."""
        self._commits: deque[Commit] = deque()
        self._labellers: dict[str, Labeller] = {}
        self._task: asyncio.Task[None] | None = None
        self._texts = LiveTexts()
        self._token_relay: TokenRelay | None = None
        self._followed_elsewhere: Collection[str] = ()
        self._unwatch: Callable[[], object] | None = None
        self.is_active = bool(observers)
        """False while nothing here needs to hear of a commit."""

    def open(self, running: Collection[str]) -> None:
        """Begin once the store is open. `running` holds the ids of the executions that this process runs."""
        self.start(reads_environment=True)
        self._texts = LiveTexts(running)
        if self._store.tokens is not None:
            self._token_relay = TokenRelay(self._store.tokens, self._texts, self._update)
            self._unwatch = self._store.watch(self._token_relay.store_changed)

    def start(self, *, reads_environment: bool = False) -> None:
        """Trace to OpenTelemetry's global provider from now on, if there is one."""
        if not self._telemetry and is_tracing_configured(reads_environment=reads_environment):
            self._telemetry.append(Telemetry())
            self._queues.append(ObserverQueue(self._telemetry[0]))
            self.is_active = True

    def begin(self, execution_id: str) -> None:
        """Call in the caller's context, so that the execution's span nests under the caller's."""
        self.start()
        for telemetry in self._telemetry:
            telemetry.nest_under_current_span(execution_id)

    def publish(self, execution_id: str, root_id: str, position: int, events: Sequence[Event]) -> None:
        """Announce a commit. `position` is how many events the journal held before it."""
        if not events:
            return
        if self._texts or self._followed_elsewhere:
            self._end_texts(execution_id, root_id, events)
        commit = Commit(execution_id, position, events)
        for listener in self._listeners.get(root_id, ()):
            listener.offer(commit)
        if self._queues:
            self._commits.append(commit)
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._relay(), name="quoral broadcast")

    def token(self, execution_id: str, root_id: str, token: Token) -> None:
        text = self._texts.text_of(execution_id, root_id, token.call)
        for listener in self._listeners.get(root_id, ()):
            listener.offer_text(text)
        if self._token_relay is not None and root_id in self._followed_elsewhere:
            self._token_relay.offer(text)
        text.tokens.append(token)
        self.is_active = True

    def expect(self, root_id: str) -> None:
        """Stream this root's calls until `forget`, because it has a handle."""
        self._expected.add(root_id)

    def forget(self, root_id: str) -> None:
        self._expected.discard(root_id)

    def has_listeners(self, root_id: str) -> bool:
        return root_id in self._listeners or root_id in self._expected or root_id in self._followed_elsewhere

    async def listen(
        self, execution_id: str, after: int | str = 0, present: Presenter = plain_presenter
    ) -> AsyncGenerator[StreamEvent]:
        """The events that follow the first `after`, with children's events and tokens, until the execution stops."""
        if not _CURSOR.fullmatch(str(after)):
            raise UsageError(f"events(after=) takes the cursor of an event, or 0, not {str(after)[:40]!r}")
        subscription = None if self._token_relay is None else Subscription(self._token_relay)
        tokens = TokenSource(self._texts.running, subscription)
        listener = Listener(self._store, execution_id, int(after), self._expected, tokens, present)
        # Most executions are roots. Subscribing before the first wait means that their first call streams.
        root_id = execution_id
        self._subscribe(root_id, listener)
        try:
            started = await self._store.read_start(execution_id)
            if started is None:
                raise NotFoundError(f"no execution has the id {execution_id!r}")
            if started.ancestors:
                self._unsubscribe(root_id, listener)
                root_id = started.ancestors[0].execution_id
                self._subscribe(root_id, listener)
            async with aclosing(listener.follow()) as stream:
                async for item in stream:
                    yield item
        finally:
            self._unsubscribe(root_id, listener)
            tokens.close()

    async def aclose(self) -> None:
        """Let listeners and observers catch up, for a bounded time. The store must still be open."""
        try:
            if self._queues or self._listeners:
                await self._drain()
        finally:
            relay, self._token_relay, self._texts = self._token_relay, None, LiveTexts()
            self._update()
            if relay is not None and self._unwatch is not None:
                self._unwatch()
                await relay.aclose()

    async def _drain(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                for listener in [listener for group in self._listeners.values() for listener in group]:
                    with suppress(QuoralError):
                        await listener.finish()
                if self._task is not None:
                    await self._task
        await asyncio.gather(*(queue.aclose(DRAIN_SECONDS) for queue in self._queues))
        self._task = None
        self._commits.clear()
        self._labellers.clear()

    def _subscribe(self, root_id: str, listener: Listener) -> None:
        self._listeners.setdefault(root_id, set()).add(listener)
        for text in self._texts.below(root_id):
            listener.offer_text(text)
        self.is_active = True

    def _unsubscribe(self, root_id: str, listener: Listener) -> None:
        self._listeners[root_id].discard(listener)
        if not self._listeners[root_id]:
            del self._listeners[root_id]
        self._update()

    def _update(self) -> None:
        self._followed_elsewhere = () if self._token_relay is None else self._token_relay.roots
        self.is_active = bool(self._queues or self._listeners or self._texts or self._followed_elsewhere)

    def _end_texts(self, execution_id: str, root_id: str, events: Sequence[Event]) -> None:
        for event in events:
            if type(event) is CallEnded:
                self._texts.end(execution_id, event.key)
                if self._token_relay is not None and root_id in self._followed_elsewhere:
                    self._token_relay.end(execution_id, root_id, event)
        self._update()

    async def _relay(self) -> None:
        while self._commits:
            commit = self._commits.popleft()
            try:
                items = await self._label(commit)
            except StoreError as error:
                log.warning("observers missed events of %s: %s", commit.execution_id, error)
                continue
            for queue in self._queues:
                queue.offer(items)

    async def _label(self, commit: Commit) -> list[StreamEvent]:
        labeller = self._labellers.pop(commit.execution_id, None)
        if labeller is None or labeller.position > commit.position:
            labeller = Labeller(commit.execution_id)
        items: list[StreamEvent] = []
        if gap := commit.position - labeller.position:
            past = await self._store.read(commit.execution_id, labeller.position)
            items = [labeller.read(event) for event in past[:gap]]
            # A child's first event is written by its parent, so this is the first chance to announce it.
            is_new_child = commit.position == 1 and any(_starts_child(item.data) for item in items)
            items = items if is_new_child else []
        items += map(labeller.read, commit.events)
        if not isinstance(commit.events[-1], ExecutionStopped):
            self._labellers[commit.execution_id] = labeller
            if len(self._labellers) > _MAX_LABELLERS:
                del self._labellers[next(iter(self._labellers))]
        return items


def _starts_child(event: Event) -> bool:
    return isinstance(event, ExecutionStarted) and bool(event.ancestors)
