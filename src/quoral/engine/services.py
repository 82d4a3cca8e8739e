"""What the executions of one app share, and what the engine asks of the layers beside and above it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from msgspec import Struct

from quoral.analysis.plan import Plan
from quoral.core.clock import Clock
from quoral.core.codec import Codec
from quoral.core.runtime import Input, RouteOption, StepRuntime
from quoral.core.values import Choice, Reject
from quoral.engine.changes import Changes
from quoral.engine.lingering import Lounge
from quoral.engine.scribe import Scribe
from quoral.engine.threads import Threads
from quoral.flow.steps import Step
from quoral.journal.events import Event, ExecutionStopped, Token
from quoral.stores.contract import Child, Store, Write

if TYPE_CHECKING:
    from quoral.engine.execution import Execution

Interceptor = Callable[[StepRuntime, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Wraps each run of an action, agent or router: the test kit orders and fails steps through it."""


class Models(Protocol):
    def version(self, steps: Iterable[Step]) -> str: ...

    async def answer(
        self, step: Any, inputs: Sequence[Input], output: Codec, withheld: frozenset[int], runtime: StepRuntime
    ) -> object: ...

    async def judge(
        self, arbiter: Any, criterion: str, answer: Input, inputs: Sequence[Input], runtime: StepRuntime
    ) -> bool | Reject: ...

    async def choose(
        self, router: Any, inputs: Sequence[Input], options: Sequence[RouteOption], runtime: StepRuntime
    ) -> Choice: ...


class Listeners(Protocol):
    is_active: bool

    def publish(self, execution_id: str, root_id: str, position: int, events: list[Event]) -> None: ...

    def token(self, execution_id: str, root_id: str, token: Token) -> None: ...

    def has_listeners(self, root_id: str) -> bool: ...


class Ending(Struct, frozen=True):
    """How one owner's turn at an execution ended."""

    stop: ExecutionStopped
    events: list[Event]
    round: int
    error: BaseException | None = None
    """What failed the execution, as it was raised; for an interrupted one, what forced that."""
    wake_at: float | None = None
    """When it will be ready again without any news."""


class Running(Protocol):
    """An execution that this process is driving."""

    ending: "asyncio.Future[Ending]"

    def await_ending(self) -> "asyncio.Future[Ending]": ...

    def interrupt(self) -> None: ...


class Owner(Protocol):
    """The process that holds the execution."""

    def adopt(self, child: Child, plan: Plan) -> Running:
        """Run a child that a commit has just created for this owner."""

    async def attach(self, execution_id: str, plan: Plan) -> Running:
        """Run a child that exists, as soon as no other owner holds it."""

    def sent(self, write: Write) -> Sequence["asyncio.Future[Any]"]:
        """Act on the messages and queued children of a commit. Gives the cancellations that are under way."""

    def ended(self, execution: "Execution") -> None:
        """Forget an execution whose turn is over, before anyone can see its ending."""

    async def fetch_mail(self) -> None:
        """Deliver the messages that are in the store now."""


class Services:
    def __init__(
        self,
        *,
        store: Store,
        clock: Clock,
        models: Models,
        listeners: Listeners,
        deps: Any,
        intercept: Interceptor | None,
    ) -> None:
        self.store = store
        self.clock = clock
        self.models = models
        self.listeners = listeners
        self.deps = deps
        self.intercept = intercept
        self.lounge = Lounge()
        self.scribe = Scribe()
        self.threads = Threads()
        self.changes = Changes(clock)
        self.tree_gates: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.stragglers: set[asyncio.Task[Any]] = set()
        """Tasks that were cancelled and have not stopped yet."""
        self._warned: set[Hashable] = set()

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logging.getLogger("quoral").warning("%s", message)

    def abandon(self, task: "asyncio.Task[Any]") -> None:
        if not task.done():
            self.stragglers.add(task)
            task.add_done_callback(self._forget)

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self.stragglers.discard(task)
        if not task.cancelled():
            task.exception()
