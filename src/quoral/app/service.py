"""Carries out the calls of an `App`. Forks and batches are imported by the first call that needs them."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from quoral.analysis.plan import Plan
from quoral.analysis.workflow import Workflow
from quoral.app.answer_versions import checked_answer
from quoral.app.blocking import as_async_event
from quoral.app.broadcast import Broadcast
from quoral.app.budget_terms import first_of_kind
from quoral.app.handle import Handle
from quoral.app.host import LiveResult, OpenApp
from quoral.app.inputs import check_budget, check_id, check_workflow
from quoral.app.lifetime import Lifetime
from quoral.app.opening import RunRequest
from quoral.app.reading import pause_input, read_result
from quoral.app.sources import with_source
from quoral.core.checks import check_identifier
from quoral.core.clock import Clock
from quoral.core.errors import (
    ConfigurationError,
    FlowChangedError,
    NotFoundError,
    PauseClosedError,
    UsageError,
)
from quoral.core.history import GivenHistory, encode_history
from quoral.core.money import Budget
from quoral.core.providers import Price, ProviderLimits
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import checked_tags
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.dispatcher import plans_below
from quoral.dispatch.fitting import match_root
from quoral.engine.services import Interceptor, Services
from quoral.journal.events import CancelRequested, ExecutionContinued, ExecutionStarted
from quoral.models.service import Models
from quoral.results.pauses import Pause, make_pause
from quoral.results.result import Result
from quoral.stores.contract import CorruptError, Store, StoredPause

if TYPE_CHECKING:
    from quoral.app.batch_changes import OnChange


class AppService:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        workflows: Sequence[Workflow[Any, Any]],
        *,
        model: Any,
        deps: Any,
        observers: tuple[Any, ...],
        budget: Budget | None,
        prices: Mapping[str, Price] | None,
        limits: Mapping[str, ProviderLimits] | None,
        temporal: str | bool | None,
        intercept: Interceptor | None,
    ) -> None:
        self.store = store
        self.clock = clock
        self.default_budgets: tuple[Budget, ...] = () if budget is None else (budget,)

        def new_host(broadcast: Broadcast) -> OpenApp:
            models = Models(model, clock=self.clock, prices=prices, limits=limits)
            services = Services(
                store=self.store,
                clock=self.clock,
                models=models,
                listeners=broadcast,
                deps=deps,
                intercept=intercept,
                workflows=self._plans,
            )
            return OpenApp(services, models, broadcast, self._served, temporal)

        self.lifetime = Lifetime(partial(Broadcast, self.store, observers), new_host)
        self._served = Catalog(workflow.plan for workflow in workflows)
        self._plans = Catalog(workflow.plan for workflow in workflows)
        """Every workflow that this app has been given or has run."""
        self.clock.defer_to(lambda: (host := self.lifetime.current) is not None and host.is_busy())

    def request(
        self,
        workflow: Workflow[Any, Any],
        input: Any,
        id: str | None,
        budget: Budget | None,
        retry: bool,
        reuse: str | None,
        history: GivenHistory | None = None,
        tags: Mapping[str, str] | None = None,
        thread: str | None = None,
    ) -> RunRequest:
        """Refuse a run that cannot work, before anything is stored."""
        check_workflow(workflow)
        check_budget(budget)
        budgets = budget, workflow.plan.budget, *self.default_budgets
        has_money_budget = any(budgets) and any(
            (limit := first_of_kind(budgets, is_keyed=is_keyed)) and limit.usd is not None for is_keyed in (False, True)
        )
        plans = self._check_models(workflow.plan, has_money_budget=has_money_budget, is_reusing=reuse is not None)
        self._plans.add(plans.values())
        if id is not None:
            check_id(id)
        if reuse is not None:
            check_id(reuse)
        if thread is not None:
            check_identifier("a thread's id", thread, UsageError)
        root_id = id or os.urandom(10).hex()
        return RunRequest(
            workflow.plan,
            plans,
            input,
            root_id,
            id is None,
            budget,
            self.default_budgets,
            retry,
            reuse=reuse,
            history=encode_history(history),
            tags=checked_tags(tags),
            thread=thread,
        )

    async def execute(self, request: RunRequest) -> Result[Any]:
        host = self._host
        return (await host.run(request if request.reuse is None else await with_source(host.store, request))).unwrap()

    async def start(self, request: RunRequest) -> Handle[Any]:
        host = self._host
        return self._handle(request.id, await host.start(await with_source(host.store, request)))

    async def fork(self, request: RunRequest, from_step: str) -> Handle[Any]:
        from quoral.app.forking import store_fork

        host = self._host
        await store_fork(host, request, from_step)
        host.broadcast.begin(request.id)
        return self._handle(request.id, host.follow_in_background(request.id, request.plan))

    def handle(self, id: str) -> Handle[Any]:
        check_id(id)
        host = self.lifetime.current
        return self._handle(id, None if host is None else host.followers.get(id))

    def map(
        self,
        request: RunRequest,
        inputs: Iterable[Any] | AsyncIterable[Any],
        max_concurrency: int,
        on_change: "OnChange",
    ) -> AsyncGenerator[Result[Any], None]:
        from quoral.app.batch import run_batch
        from quoral.app.batch_changes import OnChange

        if on_change not in get_args(OnChange):
            raise ValueError(f'on_change is "raise", "redo" or "keep", not {on_change!r}')
        return run_batch(self._host, request, inputs, max_concurrency, on_change, self.cancel)

    async def get(self, id: str) -> Result[Any]:
        check_id(id)
        store = self._host.store
        result = await read_result(store, id, self._plans)
        if result.pauses:  # The journal does not show what has been answered or settled since its owner let go.
            root_id = (await self._pause(result.pauses[0].id)).root_id
            offered = {row.id for row in await self._host.offers.open_pauses(now=self.clock.time(), root_id=root_id)}
            result.pauses = [pause for pause in result.pauses if pause.id in offered]
        return result

    async def pauses(self, tags: Mapping[str, str] | None) -> list[Pause]:
        rows = await self._host.offers.open_pauses(now=self.clock.time(), tags=checked_tags(tags))
        return [make_pause(row, partial(pause_input, self._plans)) for row in rows]

    async def resume(self, pause_id: str, answer: Any) -> Handle[Any]:
        host, pause = self._host, await self._pause(pause_id)
        plan = await match_root(host.store, self._plans, pause.root_id)
        if plan is None:
            await self.answer(pause_id, answer)
            return self.handle(pause.root_id)
        is_reusing = (await host.offers.start_of(pause.root_id)).terms.reuse is not None
        self._check_models(plan, has_money_budget=False, is_reusing=is_reusing)
        host.broadcast.begin(pause.root_id)
        try:
            await self.answer(pause_id, answer)
        except PauseClosedError:
            host.follow_in_background(pause.root_id, plan)  # Applies the deadline or expiry.
            raise
        return self._handle(pause.root_id, host.follow_in_background(pause.root_id, plan))

    async def answer(self, pause_id: str, answer: Any) -> None:
        host, pause = self._host, await self._pause(pause_id)
        started, now = await host.offers.start_of(pause.execution_id), self.clock.time()
        await host.offers.check_open(pause, now)
        event = await checked_answer(host.store, self._plans, pause, answer, now)
        await host.runner.post(pause.execution_id, started, event)

    async def cancel(self, id: str) -> Result[Any]:
        try:
            return await self._cancel(id)
        except CorruptError:
            await self._host.store.salvage(id)
            return await self._cancel(id)

    async def retry(self, id: str) -> None:
        host, started = self._host, await self._started(id)
        if started.ancestors:
            raise UsageError(f"{id} is a child; retry its root, {started.ancestors[0].execution_id}")
        status = (await host.dispatcher.summary(id)).status
        if status not in (ExecutionStatus.FAILED, ExecutionStatus.CANCELLED, ExecutionStatus.INTERRUPTED):
            raise UsageError(f"execution {id} is {status}, so there is nothing to retry")
        await host.runner.post(id, started, ExecutionContinued(self.clock.time(), is_retry=status.has_ended))

    async def serve(self, max_executions: int, stop: asyncio.Event | threading.Event | None, grace: timedelta) -> None:
        if not self._served:
            raise ConfigurationError("there is nothing to serve: name the workflows with App(workflows=[...])")
        for plan in self._served.every():
            self._check_models(plan, has_money_budget=False)
        self._host.services.keep_alive.set_worker_slots(max_executions)
        async with as_async_event(stop) as stopped:
            await self._host.dispatcher.serve(
                self._served, max_executions=max_executions, stop=stopped, grace=grace.total_seconds()
            )

    @property
    def _host(self) -> OpenApp:
        return self.lifetime.host

    async def _cancel(self, id: str) -> Result[Any]:
        host, started = self._host, await self._started(id)
        before = (await host.dispatcher.summary(id)).status
        await host.runner.post(id, started, CancelRequested(self.clock.time()))
        await host.dispatcher.finish_cancelling(id)
        if not started.ancestors:
            await host.runner.undo_leftovers(id, unless_cancelled=before is not ExecutionStatus.CANCELLED)
        is_undoing = (await host.dispatcher.summary(id)).status is ExecutionStatus.UNDOING
        if started.ancestors or is_undoing:
            root_id = started.ancestors[0].execution_id if started.ancestors else id
            with suppress(FlowChangedError):
                if (plan := await match_root(host.store, self._plans, root_id)) is not None:
                    host.follow_in_background(root_id, plan)
                    if is_undoing:
                        await host.dispatcher.watch(id)
        return await self.get(id)

    def _check_models(self, root: Plan, *, has_money_budget: bool, is_reusing: bool = False) -> dict[str, Plan]:
        plans = plans_below(root)
        for plan in plans.values():
            if plan.model_steps:
                has_own = plan is not root and plan.budget is not None and plan.budget.usd is not None
                self._host.models.check(
                    plan.model_steps, has_money_budget=has_money_budget or has_own, is_reusing=is_reusing
                )
        return plans

    def _handle(self, id: str, follower: "asyncio.Task[LiveResult] | None") -> Handle[Any]:
        return Handle(id, self.lifetime, self._plans, follower)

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
