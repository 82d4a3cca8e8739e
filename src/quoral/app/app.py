"""`App`: everything that a program needs to run workflows. There is no global state."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Self, TypeVar

from quoral.analysis.workflow import Workflow
from quoral.app.batch import Keyed
from quoral.app.batch_changes import OnChange
from quoral.app.blocking import blocking, blocking_iterator
from quoral.app.handle import Handle
from quoral.app.host import OpenApp
from quoral.app.inputs import check_budget, check_id, check_workflow
from quoral.app.service import AppService
from quoral.core.checks import check_count
from quoral.core.clock import Clock
from quoral.core.durations import check_duration, seconds
from quoral.core.history import GivenHistory
from quoral.core.money import Budget
from quoral.core.providers import Price, ProviderLimits
from quoral.engine.services import Interceptor
from quoral.results.pauses import Pause
from quoral.results.result import Result
from quoral.stores.address import store_at
from quoral.stores.contract import Store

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
        self.workflows = tuple(workflows)
        for workflow in self.workflows:
            check_workflow(workflow)
        self._service = AppService(
            self.store,
            self.clock,
            self.workflows,
            model=model,
            deps=deps,
            observers=tuple(observers),
            budget=budget,
            prices=prices,
            limits=limits,
            temporal=temporal,
            intercept=intercept,
        )
        self._lifetime = self._service.lifetime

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
            budget: For the whole tree, in place of the workflow's and the app's of its kind (with a key or without).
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
        request = self._service.request(workflow, input, id, budget, retry, reuse, history, tags, thread)
        return await self._service.execute(request)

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
            budget: For the whole tree, in place of the workflow's and the app's of its kind (with a key or without).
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
        request = self._service.request(workflow, input, id, budget, retry, reuse, history, tags, thread)
        return await self._service.start(request)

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
            budget: For the fork's own calls, in place of the one of its kind that the old execution was given.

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
        return await self._service.fork(self._service.request(workflow, None, new_id, budget, False, id), from_step)

    def handle(self, id: str) -> Handle[Any]:
        """Give a `Handle` on any execution in the store. It waits for the execution and does not run it.

        Args:
            id: The execution's id. It is looked up when the handle is used.

        Raises:
            UsageError: The id is empty, too long or has a control character.
        """
        return self._service.handle(id)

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
        request = self._service.request(workflow, None, id, budget, retry, reuse, tags=tags)
        return self._service.map(request, inputs, max_concurrency, on_change)

    async def get(self, id: str) -> Result[Any]:
        """Give an execution's result as it stands. It does not wait, and does not raise the execution's error.

        Its `pauses` are those that can be answered now.

        Args:
            id: The id of a root or a child. Its output is typed if the app knows the workflow, and plain JSON if not.

        Raises:
            NotFoundError: No execution has this id.
        """
        return await self._service.get(id)

    async def pauses(self, *, tags: Mapping[str, str] | None = None) -> list[Pause]:
        """Give the pauses of all executions that can be answered now, oldest first.

        Args:
            tags: Keeps those of the executions that have all of these.

        Raises:
            StoreError: The store could not be read.
        """
        return await self._service.pauses(tags)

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
        return await self._service.resume(pause_id, answer)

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
        await self._service.answer(pause_id, answer)

    async def cancel(self, id: str) -> Result[Any]:
        """Cancel an execution and all below it, wait until it has stopped, and give its result. It needs no code.

        Without the code, an execution that has steps to undo stays `undoing` until a worker has undone them.

        Args:
            id: The id of a root or a child. One that has ended keeps its status. For a root, what its failure left is
                undone, and the undos that failed are tried again.

        Raises:
            NotFoundError: No execution has this id.
        """
        return await self._service.cancel(id)

    async def retry(self, id: str) -> None:
        """Ask a worker to go on with a failed, cancelled or interrupted execution. It needs no code.

        To retry in this process, use `execute(..., id=id, retry=True)`.

        Args:
            id: The id of a root.

        Raises:
            NotFoundError: No execution has this id.
            UsageError: It is a child, or there is nothing to retry.
        """
        await self._service.retry(id)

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
        await self._service.serve(max_executions, stop, grace)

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


def open_host(app: App) -> OpenApp | None:
    """What the app runs on while it is open, for the packages that are built on it."""
    return app._lifetime.current
