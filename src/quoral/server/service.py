"""The work behind the routes: the executions that requests begin, a worker for all others, and how both stop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from quoral.analysis.workflow import Workflow
from quoral.app.app import App, open_host
from quoral.app.host import OpenApp
from quoral.core.error_records import describe_error
from quoral.core.errors import ConfigurationError, NotFoundError, QuoralError
from quoral.server.errors import HttpError, busy, log
from quoral.server.presenting import OwnJson
from quoral.web.cancelling import Cancellations

T = TypeVar("T")
_STORED_POLL_SECONDS = 0.01


class Service:
    def __init__(self, app: App, *, max_executions: int, grace: timedelta) -> None:
        if not app.workflows:
            raise ConfigurationError("there is nothing to serve: name the workflows with App(workflows=[...])")
        self.app = app
        self.workflows: dict[str, Workflow[Any, Any]] = {workflow.name: workflow for workflow in app.workflows}
        """Of several with one name, the last listed."""
        self.own_json = OwnJson(app.workflows)
        self.cancellations = Cancellations(app)
        self.stopping = asyncio.Event()
        self.thread_locks = WeakValueDictionary[str, asyncio.Lock]()
        """A thread's requests wait behind the same execution, so only one at a time watches whether it pauses."""
        self._max_executions = max_executions
        self._grace = grace
        self._runs: set[asyncio.Task[Any]] = set()
        self._abandoning: set[asyncio.Task[None]] = set()
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def host(self) -> OpenApp:
        host = open_host(self.app)
        if host is None:
            raise ConfigurationError("the App is not open: run this site's lifespan, or use `async with app:`")
        return host

    @asynccontextmanager
    async def running(self) -> AsyncIterator["asyncio.Task[None]"]:
        """Open the app unless it is open, and run a worker, which takes what an earlier server left. Gives its task."""
        async with AsyncExitStack() as stack:
            if open_host(self.app) is None:
                await stack.enter_async_context(self.app)
            self.stopping, self._expiry = asyncio.Event(), None
            worker = asyncio.create_task(self.app.serve(stop=self.stopping, grace=self._grace))
            await asyncio.sleep(0)  # It refuses a workflow that has no usable model before it first waits.
            if worker.done():
                worker.result()
            worker.add_done_callback(_report_end)
            try:
                yield worker
            finally:
                expiry = self.stop()
                await asyncio.wait([worker, *self._runs, *self._abandoning])
                expiry.cancel()

    def stop(self) -> asyncio.TimerHandle:
        """Begin no more executions. Gives the timer that interrupts those which outlast the grace."""
        if self._expiry is None:
            self.stopping.set()
            self._expiry = asyncio.get_running_loop().call_later(self._grace.total_seconds(), self.interrupt)
        return self._expiry

    def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> "asyncio.Task[T]":
        """Run an execution in a task that outlives its request. Raises `HttpError` if there is no room."""
        if self.stopping.is_set():
            raise HttpError(503, "stopping", "the server is stopping, and began nothing", may_retry=True)
        if len(self._runs) >= self._max_executions:
            raise busy("executions")
        task = asyncio.create_task(work())
        self._runs.add(task)
        task.add_done_callback(self._forget)
        return task

    def abandon(self, execution_id: str, run: "asyncio.Task[Any]") -> None:
        """Cancel an execution that nobody waits for. If it were only interrupted, the worker would go on with it."""
        task = asyncio.create_task(self._cancel_once_stored(execution_id, run))
        self._abandoning.add(task)
        task.add_done_callback(self._abandoning.discard)

    async def _cancel_once_stored(self, execution_id: str, run: "asyncio.Task[Any]") -> None:
        while True:
            is_last_try = run.done()
            try:
                await self.app.cancel(execution_id)
            except NotFoundError:
                if not is_last_try:
                    await asyncio.wait([run], timeout=_STORED_POLL_SECONDS)
                    continue
            except QuoralError as error:
                log.warning("could not cancel execution %s: %s", execution_id, describe_error(error))
            return

    def interrupt(self) -> None:
        """Stop waiting for the executions that requests began. A worker can continue them."""
        for task in (*self._runs, *self._abandoning):
            task.cancel()

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._runs.discard(task)
        if not task.cancelled():
            task.exception()  # It is stored with the execution, and its client may have left.


def _report_end(worker: "asyncio.Task[None]") -> None:
    if not worker.cancelled() and (error := worker.exception()) is not None:
        log.error("the server's worker has stopped: %s", describe_error(error))
