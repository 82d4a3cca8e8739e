"""Temporal's worker, on a thread and event loop of its own.

Its heartbeats and workflow tasks therefore go on while a step blocks the app's loop.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.worker import Worker

from quoral.dispatch.temporal.server import Server
from quoral.dispatch.temporal.workflow import ACTIVITY, HEARTBEAT_TIMEOUT, ExecutionWorkflow, Wait

HEARTBEAT = HEARTBEAT_TIMEOUT / 3
"""Each is a billed action on Temporal Cloud."""
RunActivity = Callable[[str], Coroutine[Any, Any, Wait]]


class WorkerThread:
    def __init__(self, server: Server, run_activity: RunActivity, slots: int) -> None:
        self._server = server
        self._run_activity = run_activity
        self._slots = slots
        self._app_loop = asyncio.get_running_loop()
        self._stopping: Future[None] = Future()
        self._failure: Future[Exception | None] = Future()
        self._failure.set_running_or_notify_cancel()
        self.ended = asyncio.wrap_future(self._failure)
        """Gives what made it end, if `stop` did not."""
        threading.Thread(target=self._run, name="quoral-temporal-worker", daemon=True).start()

    def stop(self) -> None:
        """Take no more activities, and end once the running ones have."""
        self._stopping.cancel()

    def _run(self) -> None:
        try:
            asyncio.run(self._work())
        except Exception as error:
            self._failure.set_result(error)
        else:
            self._failure.set_result(None)

    async def _work(self) -> None:
        worker = Worker(
            await self._server.connect(),
            task_queue=self._server.task_queue,
            workflows=[ExecutionWorkflow],
            activities=[self._activity],
            build_id="quoral",  # The default reads and hashes every loaded module.
            max_concurrent_activities=self._slots,
            # A busy worker that took more would let them time out, and be busier still with their repeats.
            max_concurrent_workflow_tasks=4,
            # This is how long a workflow's next task waits for the worker that has it cached, which may be dead.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            # Each open poll of a frozen worker swallows one task until it times out.
            max_concurrent_activity_task_polls=1,
            max_concurrent_workflow_task_polls=2,
            disable_eager_activity_execution=True,
            max_heartbeat_throttle_interval=HEARTBEAT,
            graceful_shutdown_timeout=timedelta(days=1),  # The app decides when to interrupt.
        )
        running = asyncio.create_task(worker.run())
        await asyncio.wait([running, asyncio.wrap_future(self._stopping)], return_when=asyncio.FIRST_COMPLETED)
        if not running.done():
            await worker.shutdown()
        await running

    @activity.defn(name=ACTIVITY)
    async def _activity(self, execution_id: str) -> Wait:
        running = asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._run_activity(execution_id), self._app_loop)
        )
        try:
            while not (await asyncio.wait([running], timeout=HEARTBEAT.total_seconds()))[0]:
                activity.heartbeat()
            return running.result()
        except asyncio.CancelledError:
            if activity.cancellation_details() is None:
                raise
            # Temporal timed the activity out, as in an outage. The execution goes on under the store's lease.
            return await running
        finally:
            running.cancel()
