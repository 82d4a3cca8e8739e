"""Signals the Temporal workflow of each execution that becomes ready.

Signals are queued and sent in the background. A worker also sweeps the store for executions that stay ready. For each,
it asks Temporal: if no activity is scheduled it signals again, and if a dead worker has the activity it completes it.
"""

import asyncio
import time
from collections.abc import Collection, Iterable
from datetime import timedelta
from hashlib import sha256

from msgspec import Struct
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError, RPCStatusCode

from quoral.core.error_records import message_of
from quoral.core.errors import StoreError
from quoral.dispatch.runner import logger
from quoral.dispatch.temporal.workflow import HAND_OVER, SIGNAL, TASK_TIMEOUT, WORKFLOW
from quoral.engine.services import Services

SENDERS = 8
SEND_TIMEOUT = timedelta(seconds=10)
SWEEP_SECONDS = 0.5
SWEEP_SIZE = 200
OVERDUE_SECONDS = 2.0
"""How long an execution stays ready before a worker suspects that its signal was lost."""
MAX_RECHECK_SECONDS = 120.0
MAX_WORKFLOW_ID_BYTES = 255
"""The most that Temporal takes on every one of its databases."""


class _Recheck(Struct):
    check_at: float
    interval: float = OVERDUE_SECONDS


class Signals:
    _client: Client

    def __init__(self, task_queue: str, services: Services) -> None:
        self._task_queue = task_queue
        self._services = services
        self._unsent: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()
        self._senders: list[asyncio.Task[None]] = []

    def open(self, client: Client) -> None:
        self._client = client
        self._senders = [asyncio.create_task(self._send_forever()) for _ in range(SENDERS)]

    def wake(self, execution_ids: Iterable[str]) -> None:
        for execution_id in execution_ids:
            if execution_id not in self._queued:
                self._queued.add(execution_id)
                self._unsent.put_nowait(execution_id)

    async def close(self, timeout: float) -> None:
        """What is still unsent after `timeout` seconds is left to the workers' sweeps."""
        flushed = asyncio.create_task(self._unsent.join())
        try:
            await asyncio.wait([flushed], timeout=timeout)
        finally:
            for task in (flushed, *self._senders):
                task.cancel()
            await asyncio.wait([flushed, *self._senders])

    async def sweep_forever(self, workflows: Collection[str]) -> None:
        """Get an activity for each execution that stays ready because its signal was lost or its worker died."""
        store = self._services.store
        rechecks: dict[str, _Recheck] = {}
        while True:
            try:
                ready = await store.list_ready(workflows, now=self._services.clock.time(), limit=SWEEP_SIZE)
                abandoned = await store.list_abandoned(workflows, limit=SWEEP_SIZE) if ready else []
                overdue_at = time.monotonic() + OVERDUE_SECONDS
                found = dict.fromkeys(ready, overdue_at) | dict.fromkeys(abandoned, 0.0)
                rechecks = {id_: rechecks.get(id_) or _Recheck(check_at) for id_, check_at in found.items()}
                for execution_id, recheck in rechecks.items():
                    await self._check(execution_id, recheck)
            except (TemporalError, StoreError) as error:
                logger.warning("could not look for lost signals: %s", message_of(error))
            await asyncio.sleep(SWEEP_SECONDS)

    async def _check(self, execution_id: str, recheck: _Recheck) -> None:
        if time.monotonic() < recheck.check_at:
            return
        try:
            is_queued = await self._ensure_activity(execution_id)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            self.wake([execution_id])
            is_queued = True
        if is_queued:
            recheck.interval = min(recheck.interval * 4, MAX_RECHECK_SECONDS)
        recheck.check_at = time.monotonic() + (recheck.interval if is_queued else OVERDUE_SECONDS)

    async def _ensure_activity(self, execution_id: str) -> bool:
        """False if a worker has started the activity, and True if it is still to come.

        A backlog looks like lost signals in the store. Asking costs Temporal far less than a signal does.
        """
        run = self._client.get_workflow_handle(self._workflow_id(execution_id))
        state = (await run.describe(rpc_timeout=SEND_TIMEOUT)).raw_description
        info = state.workflow_execution_info
        if info.HasField("close_time") or not (state.pending_activities or state.HasField("pending_workflow_task")):
            self.wake([execution_id])
            return True
        for activity in state.pending_activities:
            if activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
                # A live worker would have claimed the execution by now. A late claim does no harm.
                age = time.time() - activity.last_started_time.ToMilliseconds() / 1000
                if abs(age) > OVERDUE_SECONDS and await self._is_unheld(execution_id):
                    lost = self._client.get_async_activity_handle(
                        workflow_id=run.id, run_id=info.execution.run_id, activity_id=activity.activity_id
                    )
                    await lost.complete(HAND_OVER, rpc_timeout=SEND_TIMEOUT)
                return False
        return True

    async def _is_unheld(self, execution_id: str) -> bool:
        summary = await self._services.store.summary(execution_id)
        return summary is not None and not summary.is_held

    def _workflow_id(self, execution_id: str) -> str:
        name = f"{self._task_queue}/{execution_id}"
        return name if len(name.encode()) <= MAX_WORKFLOW_ID_BYTES else sha256(name.encode()).hexdigest()

    async def _send_forever(self) -> None:
        while True:
            execution_id = await self._unsent.get()
            self._queued.discard(execution_id)
            try:
                await self._send(execution_id)
            except (TemporalError, StoreError) as error:
                logger.warning("could not tell Temporal of execution %s yet: %s", execution_id, message_of(error))
            finally:
                self._unsent.task_done()

    async def _send(self, execution_id: str) -> None:
        # An owner reads its own inbox, and reads the store once more after it releases the execution.
        if await self._is_unheld(execution_id):
            await self._client.start_workflow(
                WORKFLOW,
                execution_id,
                id=self._workflow_id(execution_id),
                task_queue=self._task_queue,
                task_timeout=TASK_TIMEOUT,
                start_signal=SIGNAL,
                rpc_timeout=SEND_TIMEOUT,
            )
