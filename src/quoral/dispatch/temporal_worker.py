"""Temporal's worker, on a thread and event loop of its own.

Its heartbeats therefore go on while a step blocks the app's loop. Otherwise such a step would be taken over,
block the next worker too, and run for ever. They stop when the process dies or freezes.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from quoral.dispatch.temporal_server import Server
from quoral.dispatch.temporal_workflow import ACTIVITY, HAND_OVER, SILENCE, ExecutionWorkflow, Wait

HEARTBEAT = SILENCE / 4
TakeTurn = Callable[[str, bool], Coroutine[Any, Any, Wait]]
"""Takes an execution's id, and whether its last turn timed out."""


class WorkerThread:
    def __init__(self, server: Server, take_turn: TakeTurn, room: int) -> None:
        self._server = server
        self._take_turn = take_turn
        self._room = room
        self._app_loop = asyncio.get_running_loop()
        self._stopping: Future[None] = Future()
        self._failure: Future[Exception | None] = Future()
        self._failure.set_running_or_notify_cancel()
        self.ended = asyncio.wrap_future(self._failure)
        """Gives what made it end, if `stop` did not."""
        threading.Thread(target=self._run, name="quoral-temporal-worker", daemon=True).start()

    def stop(self) -> None:
        """Take no more turns, and end once those in hand have."""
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
            activities=[self._turn],
            build_id="quoral",  # The default reads and hashes every loaded module.
            max_concurrent_activities=self._room,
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
    async def _turn(self, execution_id: str) -> Wait:
        follows_timeout = activity.info().attempt > 1
        # An attempt that reached a frozen worker starts when it thaws, and must not rob the one that replaced it.
        if follows_timeout and not await _is_current(if_unreachable=False):
            return HAND_OVER
        taking = self._take_turn(execution_id, follows_timeout)
        turn = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(taking, self._app_loop))
        try:
            while not (await asyncio.wait([turn], timeout=HEARTBEAT.total_seconds()))[0]:
                activity.heartbeat()
            return turn.result()
        except asyncio.CancelledError:
            # The SDK also cancels on its own when Temporal is unreachable, and then nobody has taken the turn.
            cause = activity.cancellation_details()
            while cause is not None and cause.timed_out and await _is_current(if_unreachable=True):
                if (await asyncio.wait([turn], timeout=HEARTBEAT.total_seconds()))[0]:
                    return turn.result()
            return HAND_OVER  # Temporal has given the turn to another worker. An error would only log a traceback.
        finally:
            turn.cancel()


async def _is_current(*, if_unreachable: bool) -> bool:
    """Whether Temporal still counts on this attempt."""
    attempt = activity.client().get_async_activity_handle(task_token=activity.info().task_token)
    try:
        await attempt.heartbeat(rpc_timeout=SILENCE)
    except RPCError as error:
        return if_unreachable and error.status is not RPCStatusCode.NOT_FOUND
    except TemporalError:
        return False
    return True
