"""Tells Temporal which executions to look at."""

import asyncio
import time
from collections.abc import Collection, Iterable
from datetime import timedelta

from temporalio.client import Client
from temporalio.exceptions import TemporalError

from quoral.core.error_records import message_of
from quoral.core.errors import StoreError
from quoral.dispatch.runner import logger
from quoral.dispatch.temporal_workflow import SIGNAL, SILENCE, WORKFLOW
from quoral.engine.services import Services

SENDERS = 8
SEND_TIMEOUT = timedelta(seconds=10)
SWEEP_SECONDS = 1.0
SWEEP_SIZE = 200
OVERDUE_SECONDS = 2.0
"""How long an execution stays ready before a worker suspects that its signal was lost."""
LONGEST_PATIENCE_SECONDS = 120.0


class Signals:
    def __init__(self, client: Client, task_queue: str, services: Services) -> None:
        self._client = client
        self._task_queue = task_queue
        self._services = services
        self._unsent: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()
        self._senders = [asyncio.create_task(self._send_forever()) for _ in range(SENDERS)]

    def wake(self, execution_ids: Iterable[str]) -> None:
        for execution_id in execution_ids:
            if execution_id not in self._queued:
                self._queued.add(execution_id)
                self._unsent.put_nowait(execution_id)

    async def close(self, patience: float) -> None:
        """What is still unsent after `patience` seconds is left to the workers' sweeps."""
        flushed = asyncio.create_task(self._unsent.join())
        try:
            await asyncio.wait([flushed], timeout=patience)
        finally:
            for task in (flushed, *self._senders):
                task.cancel()
            await asyncio.wait([flushed, *self._senders])

    async def sweep_forever(self, workflows: Collection[str]) -> None:
        """Signal what stays ready in the store. It may only be waiting for room, so each time wait longer."""
        suspects: dict[str, tuple[float, float]] = {}
        while True:
            try:
                now = self._services.clock.time()
                ready = await self._services.store.list_ready(workflows, now=now, limit=SWEEP_SIZE)
            except StoreError as error:
                logger.warning("could not look for work: %s", error)
            else:
                suspects = {
                    id_: self._check(id_, *suspects.get(id_, (time.monotonic(), OVERDUE_SECONDS))) for id_ in ready
                }
            await asyncio.sleep(SWEEP_SECONDS)

    def _check(self, execution_id: str, since: float, patience: float) -> tuple[float, float]:
        if time.monotonic() < since + patience:
            return since, patience
        self.wake([execution_id])
        return time.monotonic(), min(patience * 4, LONGEST_PATIENCE_SECONDS)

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
        # A holder reads its own mail, and looks at the store once more after it lets go.
        summary = await self._services.store.summary(execution_id)
        if summary is not None and not summary.is_held:
            await self._client.start_workflow(
                WORKFLOW,
                execution_id,
                id=f"{self._task_queue}/{execution_id}",
                task_queue=self._task_queue,
                task_timeout=SILENCE,
                start_signal=SIGNAL,
                rpc_timeout=SEND_TIMEOUT,
            )
