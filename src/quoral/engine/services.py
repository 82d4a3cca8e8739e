"""What the executions of one app share, and what the engine asks of the layers beside and above it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

from quoral.analysis.plan import Plan
from quoral.core.clock import Clock
from quoral.core.encoding.codec import Codec
from quoral.core.providers import Price
from quoral.core.revisions import RejectedAnswer
from quoral.core.runtime import Input, RouteOption, StepRuntime
from quoral.core.values import Choice, Reject
from quoral.engine.source_reads import SourceReads
from quoral.engine.threads import Threads
from quoral.engine.tree.keep_alive import KeepAliveLimit
from quoral.engine.wakeups import StoreChanges
from quoral.engine.writer import JournalWriter, WriteScheduler
from quoral.flow.steps import Step
from quoral.journal.events import Event, Token
from quoral.stores.contract import Store

Interceptor = Callable[[StepRuntime, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Wraps each run of an action, agent or router: the test kit orders and fails steps through it."""


class ModelSteps(Protocol):
    """What `models` does for the engine. Neither package imports the other."""

    def version(self, steps: Iterable[Step]) -> str: ...

    def settings_versions(self, plan: Plan) -> dict[str, str]: ...

    def price_by_name(self, model: str, input_tokens: int) -> Price | None: ...

    async def answer(
        self,
        step: Any,
        inputs: Sequence[Input],
        output: Codec,
        withheld: frozenset[int],
        runtime: StepRuntime,
        rejected: Sequence[RejectedAnswer] | None = None,
    ) -> object: ...

    def abandon_answer(self, runtime: StepRuntime, reason: str) -> None: ...

    async def judge(
        self, arbiter: Any, criterion: str, answer: Input, inputs: Sequence[Input], runtime: StepRuntime
    ) -> bool | Reject: ...

    async def choose(
        self, router: Any, inputs: Sequence[Input], options: Sequence[RouteOption], runtime: StepRuntime
    ) -> Choice: ...


class Listeners(Protocol):
    """Whoever follows executions from the layers above."""

    is_active: bool

    def publish(self, execution_id: str, root_id: str, position: int, events: list[Event]) -> None: ...

    def token(self, execution_id: str, root_id: str, token: Token) -> None: ...

    def has_listeners(self, root_id: str) -> bool: ...


class Services:
    def __init__(
        self,
        *,
        store: Store,
        clock: Clock,
        models: ModelSteps,
        listeners: Listeners,
        deps: Any,
        intercept: Interceptor | None,
        workflows: Mapping[str, Plan] | None = None,
    ) -> None:
        self.store = store
        self.clock = clock
        self.models = models
        self.listeners = listeners
        self.deps = deps
        self.intercept = intercept
        self.workflows: Mapping[str, Plan] = {} if workflows is None else workflows
        """Those that the app has been given or has run."""
        self.playback: Callable[[Services, JournalWriter, str], Any] | None = None
        """Set by `testing.replay`. It makes each execution's `Reuse`, which then answers every question too."""
        self.intercept_check: Interceptor | None = None
        """Set by `testing.replay`, to wrap each arbiter's check."""
        self.is_closed = False
        """Whether its app has begun to close. If the app is opened again, it has other services."""
        self.keep_alive = KeepAliveLimit()
        self.writes = WriteScheduler(store)
        self.source_reads = SourceReads(store)
        self.threads = Threads()
        self.changes = StoreChanges(clock)
        self.tree_permits: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.stragglers: set[asyncio.Task[Any]] = set()
        """Tasks that were cancelled and have not stopped yet."""
        self._forget, self._no_context = partial(_forget, self.stragglers), Context()
        """Shared by all of them, since a wide launch may cancel very many at once."""
        self._warned: set[Hashable] = set()

    def note_closing(self) -> None:
        self.is_closed = True

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logging.getLogger("quoral").warning("%s", message)

    def abandon(self, task: "asyncio.Task[Any]") -> None:
        if not task.done():
            self.stragglers.add(task)
            task.add_done_callback(self._forget, context=self._no_context)


def _forget(stragglers: "set[asyncio.Task[Any]]", task: "asyncio.Task[Any]") -> None:
    stragglers.discard(task)
    if not task.cancelled():
        task.exception()
