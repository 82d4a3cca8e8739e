"""The dispatcher under which callers only store and wait, and workers run what Temporal hands them."""

import asyncio
from collections.abc import Mapping
from typing import Any

from quoral.analysis.plan import Plan
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.dispatcher import Dispatcher, is_at_rest
from quoral.dispatch.runner import Runner, logger
from quoral.dispatch.temporal.activities import Turns
from quoral.dispatch.temporal.server import Server
from quoral.dispatch.temporal.signals import Signals
from quoral.dispatch.temporal.worker import WorkerThread
from quoral.engine.execution import Execution
from quoral.engine.lifecycle import Ending
from quoral.journal.events import ExecutionContinued, ExecutionStarted
from quoral.stores.contract import Message, Summary

CLOSE_SECONDS = 5.0
"""How long a stop waits for Temporal. Nothing is lost if it does not answer."""
LOOK_SECONDS = 0.02
"""The least time between a waiting caller's reads, however busy the store is."""
UNTAKEN_SECONDS = 15.0


class TemporalDispatcher(Dispatcher):
    def __init__(self, runner: Runner, server: Server) -> None:
        super().__init__(runner)
        self._server = server
        self._signals: Signals | None = None
        self._workers: set[WorkerThread] = set()
        self._has_warned = False

    async def open(self) -> None:
        self._signals = Signals(await self._server.connect(), self._server.task_queue, self.runner.services)
        self.runner.on_ready = self._signals.wake

    async def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        await super().close()
        if self._signals is not None:
            await self._signals.close(CLOSE_SECONDS)

    def begin(self, execution_id: str, plan: Plan, started: ExecutionStarted) -> Execution:
        execution = self.runner.create(execution_id, started, plan)
        execution.lifecycle.ending.add_done_callback(lambda _: self._wake(execution_id))
        execution.enqueue()
        return execution

    async def follow(self, root_id: str, plan: Plan, first: Execution | None = None) -> Ending | None:
        if first is None:
            await self._continue(root_id)
        elif (ending := await first.lifecycle.wait()).error is not None:
            return ending
        services = self.runner.services
        warn_at = services.clock.time() + UNTAKEN_SECONDS
        while not self.runner.is_closing:
            version = services.changes.version
            summary = await self.summary(root_id)
            if not self._is_due(summary) and (is_at_rest(summary) or _is_put_off(summary)):
                break
            if summary.status is ExecutionStatus.QUEUED and services.clock.time() > warn_at and not self._has_warned:
                self._has_warned = True
                logger.warning("%s waits for a worker on the Temporal task queue %s", root_id, self._server.task_queue)
            await asyncio.sleep(LOOK_SECONDS)
            await services.changes.wait(version)
        return None

    async def serve(self, plans: Mapping[str, Plan], *, max_executions: int, stop: asyncio.Event, grace: float) -> None:
        assert self._signals is not None
        turns = Turns(self.runner, plans)
        self._workers.add(worker := WorkerThread(self._server, turns.take, max_executions))
        sweeping, stopped = self.runner.chore(self._signals.sweep_forever(list(plans))), self.runner.chore(stop.wait())
        relieving = self.runner.chore(turns.take_waiting_parents_forever(max_executions))
        try:
            ends: list[asyncio.Future[Any]] = [stopped, worker.ended]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            _leave(worker, turns)
            if turns.running:
                await asyncio.wait([execution.lifecycle.ending for execution in turns.running], timeout=grace)
        finally:
            _leave(worker, turns)
            for task in (sweeping, relieving, stopped):
                task.cancel()
            turns.interrupt()
            self._workers.discard(worker)
            left = self.runner.chore(asyncio.wait([worker.ended], timeout=CLOSE_SECONDS))
            await self.runner.hand_over([left, *(execution.lifecycle.ending for execution in turns.running)])
        if worker.ended.done() and (error := worker.ended.result()):
            raise self._server.explain(error)

    async def _continue(self, root_id: str) -> None:
        summary = await self.summary(root_id)
        if _is_put_off(summary):
            now = self.runner.services.clock.time()
            await self.runner.store.post([Message(root_id, f"continue:{now}", ExecutionContinued(now))])
        if not is_at_rest(summary) or self._is_due(summary):
            self._wake(root_id)

    def _is_due(self, summary: Summary) -> bool:
        return summary.wake_at is not None and summary.wake_at <= self.runner.services.clock.time()

    def _wake(self, execution_id: str) -> None:
        assert self._signals is not None
        self._signals.wake([execution_id])


def _leave(worker: WorkerThread, turns: Turns) -> None:
    turns.is_leaving = True
    worker.stop()


def _is_put_off(summary: Summary) -> bool:
    """Whether an error interrupted it, such as a provider's outage, so that workers leave it for a while."""
    return summary.status is ExecutionStatus.INTERRUPTED and not summary.is_held and not summary.is_ready
