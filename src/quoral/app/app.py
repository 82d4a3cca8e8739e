"""`App`: everything that a program needs to run workflows. There is no global state."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import aclosing
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar

from quoral.analysis.plan import Plan
from quoral.analysis.workflow import Workflow
from quoral.app.answers import answer_event, check_open, open_pauses
from quoral.app.batch import Keyed, refused_result, run_each
from quoral.app.broadcast import Broadcast
from quoral.app.handle import Handle
from quoral.app.host import Host, Outcome
from quoral.app.inputs import check_budget, check_id, check_workflow
from quoral.app.opening import Request, check_unchanged, earlier_map_budget, open_execution, post
from quoral.app.reading import pause_input, read_result
from quoral.core.checks import check_count
from quoral.core.clock import Clock
from quoral.core.durations import check_duration, seconds
from quoral.core.errors import (
    ConfigurationError,
    ExecutionConflictError,
    InputError,
    NotFoundError,
    PauseClosedError,
    UsageError,
)
from quoral.core.money import Budget
from quoral.core.providers import Price, ProviderLimits
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.dispatcher import plans_below
from quoral.engine.services import Interceptor
from quoral.journal.events import CancelRequested, ExecutionContinued, ExecutionStarted
from quoral.journal.pauses import Pause, make_pause
from quoral.journal.result import Result
from quoral.models.service import Models
from quoral.stores.address import store_at
from quoral.stores.contract import Store, StoredPause

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

DEFAULT_LEASE = seconds(30)
DEFAULT_GRACE = seconds(10)


class App:
    """Runs workflows against one store. Use it as `async with App(...) as app`."""

    def __init__(
        self,
        *,
        store: str | Store | None = None,
        model: Any = None,
        workflows: Iterable[Workflow[Any, Any]] = (),
        deps: Any = None,
        clock: Clock | None = None,
        observers: Iterable[Any] = (),
        budget: Budget | None = None,
        prices: Mapping[str, Price] | None = None,
        limits: Mapping[str, ProviderLimits] | None = None,
        lease: timedelta = DEFAULT_LEASE,
        temporal: str | bool | None = None,
        intercept: Interceptor | None = None,
    ) -> None:
        check_duration("lease", lease)
        check_budget(budget)
        self.store = store if isinstance(store, Store) else store_at(store, lease=lease)
        self.clock = clock or Clock()
        self._budget = budget
        self._temporal = temporal
        self._new_models = partial(Models, model, clock=self.clock, prices=prices, limits=limits)
        broadcast = Broadcast(self.store, tuple(observers))
        self._new_host = partial(
            Host, store=self.store, clock=self.clock, broadcast=broadcast, deps=deps, intercept=intercept
        )
        self._open: Host | None = None
        self._served: dict[str, Plan] = {}
        for workflow in workflows:
            check_workflow(workflow)
            for name, plan in plans_below(workflow.plan).items():
                if self._served.setdefault(name, plan) is not plan:
                    raise ConfigurationError(f"two different workflows are named {name!r}; rename one")
        self._plans = dict(self._served)
        """Every workflow that this app has been given or has run, by name."""
        self.clock.defer_to(lambda: self._open is not None and self._open.is_busy())

    async def __aenter__(self) -> Self:
        if self._open is not None:
            raise UsageError("this App is already open")
        self._open = self._new_host(models=self._new_models())
        try:
            await self._open.open(self._temporal)
        except BaseException:
            self._open = None
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._open is not None
        try:
            await self._open.close()
        finally:
            self._open = None

    async def execute(
        self,
        workflow: Workflow[InputT, OutputT],
        input: InputT,
        *,
        id: str | None = None,
        budget: Budget | None = None,
        retry: bool = False,
    ) -> Result[OutputT]:
        """Run to the end, or until only pauses remain. An `id` that exists continues that execution."""
        plans = self._prepare(workflow, budget)
        return (await self._host.run(self._request(workflow, input, id, budget, retry), plans)).unwrap()

    def execute_sync(
        self,
        workflow: Workflow[InputT, OutputT],
        input: InputT,
        *,
        id: str | None = None,
        budget: Budget | None = None,
        retry: bool = False,
    ) -> Result[OutputT]:
        """`execute` for a script: it opens the app on an event loop of its own, and closes it again."""

        async def run() -> Result[OutputT]:
            async with self:
                return await self.execute(workflow, input, id=id, budget=budget, retry=retry)

        if asyncio._get_running_loop() is not None:
            raise UsageError("an event loop is already running here, as in a notebook: use `await app.execute(...)`")
        return asyncio.run(run())

    async def start(
        self,
        workflow: Workflow[InputT, OutputT],
        input: InputT,
        *,
        id: str | None = None,
        budget: Budget | None = None,
        retry: bool = False,
    ) -> Handle[OutputT]:
        """Store the execution and run it in the background, for as long as the app is open."""
        host, plans = self._host, self._prepare(workflow, budget)
        request = self._request(workflow, input, id, budget, retry)
        host.broadcast.begin(request.id)
        host.broadcast.expected.add(request.id)
        try:
            first = await open_execution(host.dispatcher, request)
        except BaseException:
            host.broadcast.expected.discard(request.id)
            raise
        return self._handle(request.id, host.follow_in_background(request.id, request.plan, plans, first))

    def handle(self, id: str) -> Handle[Any]:
        """A handle on any execution in the store. It waits for the execution and does not run it."""
        check_id(id)
        return self._handle(id, self._host.followers.get(id))

    def map(
        self,
        workflow: Workflow[InputT, OutputT],
        inputs: Iterable[InputT | Keyed[InputT]] | AsyncIterable[InputT | Keyed[InputT]],
        *,
        id: str | None = None,
        max_concurrency: int = 32,
        budget: Budget | None = None,
        retry: bool = False,
    ) -> AsyncGenerator[Result[OutputT], None]:
        """One execution for each input, under one budget. Yields each result as it ends, failures too.

        The executions' ids are `id:0`, `id:1` and so on, so running it again with the same `id` continues.
        """
        check_count("max_concurrency", max_concurrency)
        host, plans, map_id = self._host, self._prepare(workflow, budget), _new_id() if id is None else id
        check_id(map_id)

        async def run_one(shared: Budget | None, key: str, value: InputT) -> Result[OutputT]:
            row_id = f"{map_id}:{key}"
            try:
                check_id(row_id, InputError)
                request = Request(workflow.plan, value, row_id, False, shared, self._budget, retry, map_id)
                return (await host.run(request, plans)).result
            except (InputError, ExecutionConflictError) as error:
                return refused_result(row_id, workflow.plan, error, self.clock.time())

        async def results() -> AsyncGenerator[Result[OutputT], None]:
            shared = budget or await earlier_map_budget(host.store, map_id, self._budget)
            async with aclosing(run_each(inputs, partial(run_one, shared), max_concurrency)) as rows:
                async for result in rows:
                    yield result

        return results()

    async def get(self, id: str) -> Result[Any]:
        """An execution as it stands. It does not wait, and does not raise the execution's error."""
        check_id(id)
        return await read_result(self._host.store, id, self._plans)

    async def pauses(self) -> list[Pause]:
        """The pauses that can be answered now, oldest first."""
        rows = await open_pauses(self._host.store, now=self.clock.time())
        return [make_pause(row, partial(pause_input, self._plans)) for row in rows]

    async def resume(self, pause_id: str, answer: Any) -> Handle[Any]:
        """Record the first answer to a pause, and run on. Gives the handle of the tree's root."""
        host, pause = self._host, await self._pause(pause_id)
        started = await self._started(pause.root_id)
        plan = self._plans.get(started.workflow)
        if plan is None:
            await self.answer(pause_id, answer)
            return self.handle(pause.root_id)
        await check_unchanged(host.store, pause.root_id, started, plan)
        plans = self._check_models(plan, has_money_budget=False)
        host.broadcast.begin(pause.root_id)
        try:
            await self.answer(pause_id, answer)
        except PauseClosedError:
            host.follow_in_background(pause.root_id, plan, plans)  # What made it too late takes effect.
            raise
        return self._handle(pause.root_id, host.follow_in_background(pause.root_id, plan, plans))

    async def answer(self, pause_id: str, answer: Any) -> None:
        """Check and record an answer, and leave the rest to the execution's owner or a worker. It needs no code."""
        pause = await self._pause(pause_id)
        started, now = await self._started(pause.execution_id), self.clock.time()
        await check_open(self._host.store, pause, now)
        plan = self._plans.get(pause.workflow)
        event = answer_event(pause, answer, plan if plan and plan.digest == started.flow else None, now)
        await post(self._host.dispatcher, pause.execution_id, started, event)

    async def cancel(self, id: str) -> Result[Any]:
        """Cancel an execution and all below it, and give its result. One that has ended stays as it is."""
        host, started = self._host, await self._started(id)
        await post(host.dispatcher, id, started, CancelRequested(self.clock.time()))
        await host.dispatcher.see_cancelled(id)
        if started.ancestors:
            root_id = started.ancestors[0].execution_id
            root = await self._started(root_id)
            plan = self._plans.get(root.workflow)
            if plan is not None and plan.digest == root.flow:
                host.follow_in_background(root_id, plan, plans_below(plan))
        return await self.get(id)

    async def retry(self, id: str) -> None:
        """Ask a worker to go on with a failed, cancelled or interrupted root. It needs no code."""
        host, started = self._host, await self._started(id)
        if started.ancestors:
            raise UsageError(f"{id} is a child; retry its root, {started.ancestors[0].execution_id}")
        status = (await host.dispatcher.summary(id)).status
        if status not in (ExecutionStatus.FAILED, ExecutionStatus.CANCELLED, ExecutionStatus.INTERRUPTED):
            raise UsageError(f"execution {id} is {status}, so there is nothing to retry")
        await post(host.dispatcher, id, started, ExecutionContinued(self.clock.time(), is_retry=status.has_ended))

    async def serve(
        self, *, max_executions: int = 100, stop: asyncio.Event | None = None, grace: timedelta = DEFAULT_GRACE
    ) -> None:
        """Take the queued children, due timers and abandoned executions of `workflows`, until cancelled.

        Setting `stop` ends it gracefully: it takes no more, waits up to `grace`, and hands the rest to other workers.
        """
        check_count("max_executions", max_executions)
        check_duration("grace", grace or None)
        if not self._served:
            raise ConfigurationError("there is nothing to serve: name the workflows with App(workflows=[...])")
        for plan in self._served.values():
            self._check_models(plan, has_money_budget=False)
        self._host.services.lounge.worker_places = max_executions
        await self._host.dispatcher.serve(
            self._served, max_executions=max_executions, stop=stop or asyncio.Event(), grace=grace.total_seconds()
        )

    @property
    def _host(self) -> Host:
        if self._open is None or self._open.is_closing:
            raise UsageError("the App is not open: use `async with App(...) as app:`, or `execute_sync` in a script")
        return self._open

    def _prepare(self, workflow: Workflow[Any, Any], budget: Budget | None) -> dict[str, Plan]:
        """Refuse a run that cannot work before anything is stored. Gives the plans of its tree."""
        check_workflow(workflow)
        check_budget(budget)
        budget = budget or workflow.plan.budget or self._budget
        plans = self._check_models(workflow.plan, has_money_budget=budget is not None and budget.usd is not None)
        self._plans.update(plans)
        return plans

    def _check_models(self, root: Plan, *, has_money_budget: bool) -> dict[str, Plan]:
        plans = plans_below(root)
        for plan in plans.values():
            if plan.model_steps:
                has_own = plan is not root and plan.budget is not None and plan.budget.usd is not None
                self._host.models.check(plan.model_steps, has_money_budget=has_money_budget or has_own)
        return plans

    def _request(
        self, workflow: Workflow[Any, Any], input: Any, id: str | None, budget: Budget | None, retry: bool
    ) -> Request:
        if id is not None:
            check_id(id)
        return Request(workflow.plan, input, id or _new_id(), id is None, budget, self._budget, retry)

    def _handle(self, id: str, follower: "asyncio.Task[Outcome] | None") -> Handle[Any]:
        async def wait() -> Result[Any]:
            if follower is not None and (self._open is None or not follower.done()):
                return (await asyncio.shield(follower)).unwrap()
            latest = await self._host.follow(id, None, self._plans)
            earlier = None if follower is None else follower.result()
            # Unless it has moved on since, the follower's outcome is the same, and has the error as it was raised.
            is_same = earlier is not None and len(earlier.result.events) == len(latest.result.events)
            return (earlier if earlier is not None and is_same else latest).unwrap()

        return Handle(id, wait, self._host.broadcast.listen)

    async def _started(self, id: str) -> ExecutionStarted:
        check_id(id)
        started = await self._host.store.read_start(id)
        if started is None:
            raise NotFoundError(f"no execution has the id {id!r} in {self.store.address}")
        return started

    async def _pause(self, pause_id: str) -> StoredPause:
        check_id(pause_id)
        pause = await self._host.store.pause(pause_id)
        if pause is None:
            raise NotFoundError(f"no pause has the id {pause_id!r} in {self.store.address}")
        return pause


def _new_id() -> str:
    return os.urandom(10).hex()
