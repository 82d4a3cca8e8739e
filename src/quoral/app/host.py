"""An open app: the store, engine, models and dispatcher, wired together on one event loop."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import AsyncExitStack
from contextvars import Context
from typing import Any, TypeVar

from msgspec import Struct

from quoral.analysis.plan import Plan
from quoral.app.broadcast import Broadcast
from quoral.app.offers import Offers
from quoral.app.opening import RunRequest, describe_start, open_execution
from quoral.app.paused_trees import PausedTrees
from quoral.app.reading import make_result, read_result, read_tree
from quoral.core.error_records import describe_error
from quoral.core.errors import UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.dispatcher import Dispatcher, plans_below
from quoral.dispatch.leases import LeaseDispatcher
from quoral.dispatch.runner import Runner, logger
from quoral.dispatch.temporal.setup import temporal_dispatcher
from quoral.engine.execution import Execution
from quoral.engine.services import Services
from quoral.models.service import Models
from quoral.results.result import Result

T = TypeVar("T")

UNWIND_SECONDS = 1.0
"""Real seconds for which a closing app waits for cancelled steps to unwind."""


class LiveResult(Struct, frozen=True):
    """A result, and its error as it was raised if that happened in this process."""

    result: Result[Any]
    error: BaseException | None = None

    def unwrap(self) -> Result[Any]:
        result = self.result
        if result.status is ExecutionStatus.FAILED or result.status is ExecutionStatus.CANCELLED:
            error: Any = self.error or result.error
            error.result = result
            raise error
        return result


class OpenApp:
    dispatcher: Dispatcher

    def __init__(
        self, services: Services, models: Models, broadcast: Broadcast, served: Catalog, temporal: str | bool | None
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._served = served
        self._temporal = temporal
        self.store = services.store
        self.models = models
        self.broadcast = broadcast
        self.services = services
        self.followers: dict[str, asyncio.Task[LiveResult]] = {}
        """The latest background task that runs each root."""
        self.background: set[asyncio.Task[Any]] = set()
        self._calls = 0
        """How many callers are inside `follow`."""
        self._exits = AsyncExitStack()
        self.is_closing = False

    async def open(self) -> None:
        async with AsyncExitStack() as exits:
            await self.store.open()
            exits.push_async_callback(self.store.close)
            exits.push_async_callback(self.broadcast.aclose)
            exits.push_async_callback(self.models.aclose)
            exits.push_async_callback(self._settle)
            self.runner = runner = Runner(self.services)
            self.offers = Offers(self.store, runner.resting)
            self._paused_trees = PausedTrees(self.store, runner.resting)
            self.broadcast.open(runner.live)
            if self._temporal:
                self.dispatcher = temporal_dispatcher(runner, self._temporal)
            else:
                self.dispatcher = LeaseDispatcher(runner, self._served)
            exits.push_async_callback(self.dispatcher.close)
            await self.dispatcher.open()
            self._exits = exits.pop_all()

    async def close(self) -> None:
        self.is_closing = True
        await self._exits.aclose()

    def is_busy(self) -> bool:
        return self.store.is_busy() or self.services.threads.is_busy() or self.models.is_busy()

    async def _settle(self) -> None:
        """Let the callers that were waiting read their results, and the cancelled steps unwind."""
        self.services.changes.bump()
        if self.background:
            await asyncio.wait(self.background)
        while self._calls:
            await self.services.changes.wait(self.services.changes.version)
        if self.services.stragglers:
            await asyncio.wait(self.services.stragglers, timeout=UNWIND_SECONDS)
        self.services.threads.close()

    async def run(self, request: RunRequest) -> LiveResult:
        self.broadcast.begin(request.id)
        if self.is_closing:
            raise UsageError("the App was closed before this execution began")
        if request.is_id_new and not request.has_keyed_budget:
            started = describe_start(self.services, request)
            first: Execution | None = self.dispatcher.begin(request.id, request.plan, started)
        else:
            first = await open_execution(self.dispatcher, request)
        return await self.follow(request.id, request.plan, request.plans, first)

    async def start(self, request: RunRequest) -> "asyncio.Task[LiveResult]":
        """Store the execution, and run it in a task whose steps see the caller's context variables."""
        self.broadcast.begin(request.id)
        self.broadcast.expect(request.id)
        try:
            first = await open_execution(self.dispatcher, request)
        except BaseException:
            self.broadcast.forget(request.id)
            raise
        return self._track(request.id, asyncio.create_task(self.follow(request.id, request.plan, request.plans, first)))

    async def follow(
        self, root_id: str, plan: Plan | None, plans: Mapping[str, Plan], first: Execution | None = None
    ) -> LiveResult:
        """Run an execution until it ends or pauses. Without its `plan`, only wait for that."""
        self._calls += 1
        try:
            ending = await (self.dispatcher.follow(root_id, plan, first) if plan else self.dispatcher.watch(root_id))
            if ending is None:
                return LiveResult(await read_result(self.store, root_id, plans, self._paused_trees))
            if ending.stop.status is ExecutionStatus.INTERRUPTED and ending.error is not None:
                raise ending.error
            has_children = plan is not None and plan.has_children
            journals = await read_tree(self.store, root_id, ending.events) if has_children else {root_id: ending.events}
            return LiveResult(make_result(root_id, journals, plans), ending.error)
        finally:
            self._calls -= 1
            if self.is_closing:
                self.services.changes.bump()

    def follow_in_background(self, root_id: str, plan: Plan) -> "asyncio.Task[LiveResult]":
        """Go on after an answer or a cancellation, whose caller's context variables the steps must not see."""
        return self._track(root_id, without_context(self.follow(root_id, plan, plans_below(plan))))

    def _track(self, root_id: str, task: "asyncio.Task[LiveResult]") -> "asyncio.Task[LiveResult]":
        self.followers[root_id] = task
        self.background.add(task)
        self.broadcast.expect(root_id)

        def forget(_: object) -> None:
            self.background.discard(task)
            if self.followers.get(root_id) is task:
                del self.followers[root_id]
                self.broadcast.forget(root_id)
            if not task.cancelled() and (error := task.exception()) is not None:
                logger.warning("execution %s was interrupted: %s", root_id, describe_error(error))

        task.add_done_callback(forget)
        return task


def without_context(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Run `work` as a task that sees none of the caller's context variables."""
    return asyncio.get_running_loop().create_task(work, name="quoral detached", context=Context())
