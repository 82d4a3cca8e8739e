"""The dispatcher under which callers only store and wait, and workers run what Temporal hands them."""

import asyncio
from typing import Any

from quoral.analysis.plan import Plan
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.dispatcher import Dispatcher
from quoral.dispatch.runner import Runner, endings_of, logger
from quoral.dispatch.temporal.activities import ActivityRunner
from quoral.dispatch.temporal.server import Server
from quoral.dispatch.temporal.signals import Signals
from quoral.dispatch.temporal.worker import WorkerThread
from quoral.engine.execution import Execution
from quoral.engine.lifecycle import Ending
from quoral.journal.events import ExecutionContinued, ExecutionStarted
from quoral.stores.contract import Message, Summary

CLOSE_SECONDS = 5.0
"""How long a stop waits for Temporal. Nothing is lost if it does not answer."""
MIN_READ_INTERVAL = 0.02
"""The least time between a waiting caller's reads, however busy the store is."""
NO_WORKER_WARNING_SECONDS = 15.0


class TemporalDispatcher(Dispatcher):
    def __init__(self, runner: Runner, server: Server) -> None:
        super().__init__(runner)
        self._server = server
        self._signals = Signals(server.task_queue, runner.services)
        self._workers: set[WorkerThread] = set()
        self._has_warned = False

    async def open(self) -> None:
        self._signals.open(await self._server.connect())
        self.runner.on_ready = self._signals.wake

    async def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        await super().close()
        await self._signals.close(CLOSE_SECONDS)

    def begin(self, execution_id: str, plan: Plan, started: ExecutionStarted) -> Execution:
        execution = self.runner.create(execution_id, started, plan)
        execution.lifecycle.ending.add_done_callback(lambda _: self._signals.wake([execution_id]))
        execution.enqueue()
        return execution

    async def follow(self, root_id: str, plan: Plan, first: Execution | None = None) -> Ending | None:
        if first is None:
            await self._continue(root_id)
        elif (ending := await first.lifecycle.wait()).error is not None:
            return ending
        services = self.runner.services
        warn_at = services.clock.time() + NO_WORKER_WARNING_SECONDS
        while not self.runner.is_closing:
            version = services.changes.version
            summary = await self.summary(root_id)
            if not summary.is_due(services.clock.time()) and (summary.is_at_rest or _is_backing_off(summary)):
                break
            if summary.status is ExecutionStatus.QUEUED and services.clock.time() > warn_at and not self._has_warned:
                self._has_warned = True
                logger.warning("%s waits for a worker on the Temporal task queue %s", root_id, self._server.task_queue)
            await asyncio.sleep(MIN_READ_INTERVAL)
            await services.changes.wait(version)
        return None

    async def serve(self, catalog: Catalog, *, max_executions: int, stop: asyncio.Event, grace: float) -> None:
        activities = ActivityRunner(self.runner, catalog)
        self._workers.add(worker := WorkerThread(self._server, activities.take, max_executions))
        sweeping, stopped = (
            self.runner.spawn(self._signals.sweep_forever(list(catalog))),
            self.runner.spawn(stop.wait()),
        )
        taking_parents = self.runner.spawn(activities.take_waiting_parents_forever(max_executions))

        def stop_taking() -> None:
            activities.stop_taking()
            worker.stop()

        try:
            ends: list[asyncio.Future[Any]] = [stopped, worker.ended]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            stop_taking()
            if activities.running:
                await asyncio.wait(endings_of(activities.running), timeout=grace)
        finally:
            stop_taking()
            for task in (sweeping, taking_parents, stopped):
                task.cancel()
            for execution in activities.running:
                execution.interrupt()
            self._workers.discard(worker)
            left = self.runner.spawn(asyncio.wait([worker.ended], timeout=CLOSE_SECONDS))
            await self.runner.wait_for_last_writes([left, *endings_of(activities.running)])
        if worker.ended.done() and (error := worker.ended.result()):
            raise self._server.explain(error)

    async def _continue(self, root_id: str) -> None:
        summary, now = await self.summary(root_id), self.runner.services.clock.time()
        if _is_backing_off(summary):
            await self.runner.store.post([Message(root_id, f"continue:{now}", ExecutionContinued(now))])
        if not summary.is_at_rest or summary.is_due(now):
            self._signals.wake([root_id])


def _is_backing_off(summary: Summary) -> bool:
    """Whether an error interrupted it, such as a provider's outage, so that workers leave it for a while."""
    return summary.is_interrupted and not summary.is_ready
