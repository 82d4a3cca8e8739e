"""`App`: everything that a program needs to run workflows. There is no global state."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar, get_args

from quoral.analysis.plan import Plan
from quoral.analysis.workflow import Workflow
from quoral.app.answer_versions import checked_answer
from quoral.app.batch import Keyed, run_batch
from quoral.app.batch_changes import OnChange
from quoral.app.blocking import as_async_event, blocking, blocking_iterator
from quoral.app.broadcast import Broadcast
from quoral.app.forking import store_fork
from quoral.app.handle import Handle
from quoral.app.host import LiveResult, OpenApp
from quoral.app.inputs import check_budget, check_id, check_workflow
from quoral.app.lifetime import Lifetime
from quoral.app.opening import RunRequest
from quoral.app.reading import pause_input, read_result
from quoral.app.sources import with_source
from quoral.core.checks import check_count, check_identifier
from quoral.core.clock import Clock
from quoral.core.durations import check_duration, seconds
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
from quoral.stores.address import store_at
from quoral.stores.contract import CorruptError, Store, StoredPause

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

DEFAULT_LEASE = seconds(30)
DEFAULT_GRACE = seconds(10)


class App:
    """Runs workflows against one store.

    In async code, open it and await its calls:

        async with App() as app:
            result = await app.execute(workflow, input)

    Elsewhere, use the blocking form of any call, from any number of threads or in a notebook:

        result = App().execute_sync(workflow, input)

    A blocking call opens the app for as long as it is needed. `with App() as app:` keeps it open between calls.
    """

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
        """Check the options. Nothing is opened yet.

        Args:
            store: `"memory"`, `"sqlite:///PATH"` or `"postgresql://..."`. The default is `QUORAL_STORE`, else
                `.quoral/quoral.db`.
            model: The model of the steps that name none: a name such as `"PROVIDER:MODEL"`, a Pydantic AI model or
                a `ScriptedModel`. The default is `QUORAL_MODEL`.
            workflows: What `serve` takes, and what `resume` can run besides those that this app has run. Several
                may have one name: a stored execution goes to its own version, or else to the last one that fits it.
            deps: Anything. Steps get it as `Context.deps`, and it is never stored.
            clock: The source of time, such as a `VirtualClock` in tests.
            observers: Functions and instances of `Observer` that receive every event.
            budget: The default for each tree and each batch.
            prices: By model name, for a model whose price is unknown or different.
            limits: Rates and concurrency, by provider or `HOST:PORT`.
            lease: How long this process keeps its executions if it freezes.
            temporal: The address of a Temporal server that places the work, or `True` for the configured one.
            intercept: Wraps each run of a step, as `quoral.testing.InOrder` does.

        Raises:
            ConfigurationError: The store's address is wrong.
            TypeError: An option has the wrong type.
        """
        check_duration("lease", lease)
        check_budget(budget)
        self.store = store if isinstance(store, Store) else store_at(store, lease=lease)
        self.clock = clock or Clock()
        self._budget = budget
        observers = tuple(observers)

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
            return OpenApp(services, models, broadcast, temporal)

        self._lifetime = Lifetime(partial(Broadcast, self.store, observers), new_host)
        self.workflows = workflows = tuple(workflows)
        for workflow in workflows:
            check_workflow(workflow)
        self._served = Catalog(workflow.plan for workflow in workflows)
        self._plans = Catalog(workflow.plan for workflow in workflows)
        """Every workflow that this app has been given or has run."""
        self.clock.defer_to(lambda: (host := self._lifetime.current) is not None and host.is_busy())

    async def __aenter__(self) -> Self:
        """Open the app on this event loop. Raises `StoreError`, or `UsageError` if it is already open."""
        await self._lifetime.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Interrupt what still runs, so that it can be continued, and close the store and the models' connections."""
        await self._lifetime.close()

    def __enter__(self) -> Self:
        """Keep the app open between blocking calls. Raises `StoreError`, or `UsageError` inside `async with`."""
        self._lifetime.enter()
        return self

    def __exit__(self, *_: object) -> None:
        """Interrupt what still runs, so that it can be continued, and close the store and the models' connections."""
        self._lifetime.exit()

    async def execute(
        self,
        workflow: Workflow[InputT, OutputT],
        input: InputT,
        *,
        id: str | None = None,
        budget: Budget | None = None,
        retry: bool = False,
        reuse: str | None = None,
        history: GivenHistory | None = None,
        tags: Mapping[str, str] | None = None,
        thread: str | None = None,
    ) -> Result[OutputT]:
        """Run a workflow to its end, or until only pauses remain, and give its result.

        Cancelling the call interrupts the execution, which can be continued by its id.

        Args:
            workflow: What to run.
            input: A value of a type that the workflow starts from.
            id: Names the execution; the default is random. An id that exists continues that execution, or gives
                its stored outcome.
            budget: For the whole tree, in place of the workflow's and the app's.
            retry: Whether to go on with an execution that failed or was cancelled. Finished steps are kept.
            reuse: The id of an earlier execution or batch, whose recorded answers serve the same model requests.
            history: Earlier messages, such as `{"role": "user", "content": "Hello"}`, for agents that read history.
            tags: Such as `{"customer": "acme"}`. Children inherit them, and listings and spend can be narrowed by them.
            thread: A conversation's id. The execution waits for the thread's earlier ones, and begins with its history.

        Raises:
            NotFoundError: Nothing has the id `reuse`.
            QuoralError: What failed or cancelled the execution, such as `StepFailedError` or `BudgetExceededError`.
                Its `result` is the whole `Result`.
            InputError: The input does not fit the workflow.
            ConfigurationError: A step has no usable model, or no price under a budget in money.
            BudgetExceededError: A budget with a `key` is used up. Nothing was stored, so it has no `result`.
            ExecutionConflictError: The id is in use with another input, workflow, tags or thread.
            FlowChangedError: The id belongs to another `version`, or to an unfinished run that it does not fit.
            StoreError: The store failed. Make the same call again to continue.
        """
        request = self._request(workflow, input, id, budget, retry, reuse, history, tags, thread)
        host = self._host
        return (await host.run(request if reuse is None else await with_source(host.store, request))).unwrap()

    async def start(
        self,
        workflow: Workflow[InputT, OutputT],
        input: InputT,
        *,
        id: str | None = None,
        budget: Budget | None = None,
        retry: bool = False,
        reuse: str | None = None,
        history: GivenHistory | None = None,
        tags: Mapping[str, str] | None = None,
        thread: str | None = None,
    ) -> Handle[OutputT]:
        """Store an execution, run it in the background while the app is open, and give its `Handle`.

        Args:
            workflow: What to run.
            input: A value of a type that the workflow starts from.
            id: Names the execution; the default is random. An id that exists continues that execution, or gives
                its stored outcome.
            budget: For the whole tree, in place of the workflow's and the app's.
            retry: Whether to go on with an execution that failed or was cancelled. Finished steps are kept.
            reuse: The id of an earlier execution or batch, whose recorded answers serve the same model requests.
            history: Earlier messages, such as `{"role": "user", "content": "Hello"}`, for agents that read history.
            tags: Such as `{"customer": "acme"}`. Children inherit them, and listings and spend can be narrowed by them.
            thread: A conversation's id. The execution waits for the thread's earlier ones, and begins with its history.

        Raises:
            NotFoundError: Nothing has the id `reuse`.
            InputError: The input does not fit the workflow.
            ConfigurationError: A step has no usable model, or no price under a budget in money.
            BudgetExceededError: A budget with a `key` is used up. Nothing was stored, so it has no `result`.
            ExecutionConflictError: The id is in use with another input, workflow, tags or thread.
            FlowChangedError: The id belongs to another `version`, or to an unfinished run that it does not fit.
            StoreError: The store failed. Make the same call again to continue.
        """
        host, request = self._host, self._request(workflow, input, id, budget, retry, reuse, history, tags, thread)
        return self._handle(request.id, await host.start(await with_source(host.store, request)))

    async def fork(
        self,
        workflow: Workflow[Any, OutputT],
        id: str,
        *,
        from_step: str,
        new_id: str | None = None,
        budget: Budget | None = None,
    ) -> Handle[OutputT]:
        """Start a new execution that keeps an old one's results up to a step, and runs the rest with `reuse=` of it.

        Branches that do not follow from the step are kept too. The old execution is unchanged. The result's `origin`
        lists the actions that run again. Steps see none of the caller's context variables.

        Args:
            workflow: The code to go on with. It must fit the part that is kept.
            id: The id of the old execution, a root in any status.
            from_step: The name of a step, launch or arbiter, also in a child, or its path. A name means every run.
            new_id: Names the fork; the default is random. The same call again continues that fork.
            budget: For the fork's own calls. The default is the one that the old execution was given.

        Raises:
            NotFoundError: No execution has this id, or it has not begun that step.
            FlowChangedError: The workflow has changed before that step.
            ExecutionConflictError: It is a run of another workflow, or `new_id` is in use for something else. Or the
                fork would keep a step that the old execution may still undo, or repeat one whose undo is outstanding.
            UsageError: It is a child.
            ConfigurationError: A step has no usable model, or no price under a budget in money.
            BudgetExceededError: Its keyed budget is used up.
        """
        check_id(id)
        host, request = self._host, self._request(workflow, None, new_id, budget, False, id)
        await store_fork(host, request, from_step)
        host.broadcast.begin(request.id)
        return self._handle(request.id, host.follow_in_background(request.id, request.plan))

    def handle(self, id: str) -> Handle[Any]:
        """Give a `Handle` on any execution in the store. It waits for the execution and does not run it.

        Args:
            id: The execution's id. It is looked up when the handle is used.

        Raises:
            UsageError: The id is empty, too long or has a control character.
        """
        check_id(id)
        host = self._lifetime.current
        return self._handle(id, None if host is None else host.followers.get(id))

    def map(
        self,
        workflow: Workflow[InputT, OutputT],
        inputs: Iterable[InputT | Keyed[InputT]] | AsyncIterable[InputT | Keyed[InputT]],
        *,
        id: str | None = None,
        max_concurrency: int = 32,
        budget: Budget | None = None,
        retry: bool = False,
        reuse: str | None = None,
        on_change: OnChange = "raise",
        tags: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[Result[OutputT], None]:
        """Run one execution for each input, and yield each result as it ends, failures too.

        Leaving the loop interrupts the executions in flight. After an `interrupted` result, no more are started.

        Args:
            workflow: What to run.
            inputs: Read only when a slot is free. `Keyed(key, value)` names an input by a key instead of its position.
            id: Names the batch, whose executions are `id:0`, `id:1` and so on. The same id continues it.
            max_concurrency: How many inputs run, or wait for the caller's loop, at once.
            budget: One budget for the whole batch, across restarts.
            retry: Whether to go on with failed inputs, also with a corrected prompt or model. Finished ones are kept.
            reuse: The id of an earlier execution or batch, whose recorded answers serve the same model requests.
            on_change: What becomes of rows that ran before the workflow changed. `"redo"` runs them again, reusing
                their answers, and `"keep"` keeps them.
            tags: Such as `{"customer": "acme"}`. Children inherit them, and listings and spend can be narrowed by them.

        Raises:
            NotFoundError: Nothing has the id `reuse`.
            FlowChangedError: The batch has answers from another flow, `version`, prompt, model, settings, tools or
                output schema. No input was read. Choose with `on_change`.
            ConfigurationError: A step has no usable model, or no price under a budget in money.
            StoreError: The store failed. Make the same call again to continue.
        """
        check_count("max_concurrency", max_concurrency)
        if on_change not in get_args(OnChange):
            raise ValueError(f'on_change is "raise", "redo" or "keep", not {on_change!r}')
        request = self._request(workflow, None, id, budget, retry, reuse, tags=tags)
        return run_batch(self._host, request, inputs, max_concurrency, on_change, self.cancel)

    async def get(self, id: str) -> Result[Any]:
        """Give an execution's result as it stands. It does not wait, and does not raise the execution's error.

        Its `pauses` are those that can be answered now.

        Args:
            id: The id of a root or a child. Its output is typed if the app knows the workflow, and plain JSON if not.

        Raises:
            NotFoundError: No execution has this id.
        """
        check_id(id)
        store = self._host.store
        result = await read_result(store, id, self._plans)
        if result.pauses:  # The journal does not show what has been answered or settled since its owner let go.
            root_id = (await self._pause(result.pauses[0].id)).root_id
            offered = {row.id for row in await self._host.offers.open_pauses(now=self.clock.time(), root_id=root_id)}
            result.pauses = [pause for pause in result.pauses if pause.id in offered]
        return result

    async def pauses(self, *, tags: Mapping[str, str] | None = None) -> list[Pause]:
        """Give the pauses of all executions that can be answered now, oldest first.

        Args:
            tags: Keeps those of the executions that have all of these.

        Raises:
            StoreError: The store could not be read.
        """
        rows = await self._host.offers.open_pauses(now=self.clock.time(), tags=checked_tags(tags))
        return [make_pause(row, partial(pause_input, self._plans)) for row in rows]

    async def resume(self, pause_id: str, answer: Any) -> Handle[Any]:
        """Record the first answer to a pause, run on in the background, and give the `Handle` of the tree's root.

        The steps that follow see none of the caller's context variables. If the app does not know the workflow,
        this only records the answer, as `answer` does.

        Args:
            pause_id: The `id` of a `Pause`.
            answer: A value of the question's output type, or JSON data that fits it.

        Raises:
            NotFoundError: No pause has this id.
            InputError: The answer does not fit. The pause stays open.
            PauseClosedError: The pause was answered, has expired or was withdrawn.
            FlowChangedError: No version of the workflow fits the execution. Nothing is recorded.
        """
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
        """Check and record an answer, and leave the rest to the execution's owner or a worker. It needs no code.

        Args:
            pause_id: The `id` of a `Pause`.
            answer: A value of the question's output type, or JSON data that fits it.

        Raises:
            NotFoundError: No pause has this id.
            InputError: The answer does not fit. The pause stays open.
            PauseClosedError: The pause was answered, has expired or was withdrawn.
        """
        host, pause = self._host, await self._pause(pause_id)
        started, now = await host.offers.start_of(pause.execution_id), self.clock.time()
        await host.offers.check_open(pause, now)
        event = await checked_answer(host.store, self._plans, pause, answer, now)
        await host.runner.post(pause.execution_id, started, event)

    async def cancel(self, id: str) -> Result[Any]:
        """Cancel an execution and all below it, wait until it has stopped, and give its result. It needs no code.

        Without the code, an execution that has steps to undo stays `undoing` until a worker has undone them.

        Args:
            id: The id of a root or a child. One that has ended keeps its status. For a root, what its failure left is
                undone, and the undos that failed are tried again.

        Raises:
            NotFoundError: No execution has this id.
        """
        try:
            return await self._cancel(id)
        except CorruptError:
            await self._host.store.salvage(id)
            return await self._cancel(id)

    async def retry(self, id: str) -> None:
        """Ask a worker to go on with a failed, cancelled or interrupted execution. It needs no code.

        To retry in this process, use `execute(..., id=id, retry=True)`.

        Args:
            id: The id of a root.

        Raises:
            NotFoundError: No execution has this id.
            UsageError: It is a child, or there is nothing to retry.
        """
        host, started = self._host, await self._started(id)
        if started.ancestors:
            raise UsageError(f"{id} is a child; retry its root, {started.ancestors[0].execution_id}")
        status = (await host.dispatcher.summary(id)).status
        if status not in (ExecutionStatus.FAILED, ExecutionStatus.CANCELLED, ExecutionStatus.INTERRUPTED):
            raise UsageError(f"execution {id} is {status}, so there is nothing to retry")
        await host.runner.post(id, started, ExecutionContinued(self.clock.time(), is_retry=status.has_ended))

    async def serve(
        self,
        *,
        max_executions: int = 100,
        stop: asyncio.Event | threading.Event | None = None,
        grace: timedelta = DEFAULT_GRACE,
    ) -> None:
        """Work until stopped on the queued children, answers, due timers and abandoned executions of `workflows`.

        Args:
            max_executions: How many to run at once.
            stop: Set it to take no more work and return. From another thread, use a `threading.Event`.
            grace: How long running work may go on after `stop`. What is left is handed to other workers.

        Raises:
            ConfigurationError: The app has no `workflows`, or one of their steps has no usable model.
        """
        check_count("max_executions", max_executions)
        check_duration("grace", grace or None)
        if not self._served:
            raise ConfigurationError("there is nothing to serve: name the workflows with App(workflows=[...])")
        for plan in self._served.every():
            self._check_models(plan, has_money_budget=False)
        self._host.services.keep_alive.set_worker_slots(max_executions)
        async with as_async_event(stop) as stopped:
            await self._host.dispatcher.serve(
                self._served, max_executions=max_executions, stop=stopped, grace=grace.total_seconds()
            )

    execute_sync = blocking(execute)
    start_sync = blocking(start)
    fork_sync = blocking(fork)
    map_sync = blocking_iterator(map)
    get_sync = blocking(get)
    pauses_sync = blocking(pauses)
    resume_sync = blocking(resume)
    answer_sync = blocking(answer)
    cancel_sync = blocking(cancel)
    retry_sync = blocking(retry)
    serve_sync = blocking(serve)

    @property
    def _host(self) -> OpenApp:
        return self._lifetime.host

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

    def _request(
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
        limit = budget or workflow.plan.budget or self._budget
        has_money_budget = limit is not None and limit.usd is not None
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
            self._budget,
            retry,
            reuse=reuse,
            history=encode_history(history),
            tags=checked_tags(tags),
            thread=thread,
        )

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
        return Handle(id, self._lifetime, self._plans, follower)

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


def open_host(app: App) -> OpenApp | None:
    """What the app runs on while it is open, for the packages that are built on it."""
    return app._lifetime.current
