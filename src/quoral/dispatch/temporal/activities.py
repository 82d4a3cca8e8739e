"""What a Temporal activity does: drive one execution until it ends or must wait."""

import asyncio
import time
from contextlib import suppress
from random import uniform

from quoral.core.errors import StoreError
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.matcher import Matcher
from quoral.dispatch.runner import RETRY_DELAY, SPARE_SLOTS, Runner, log_ending, logger
from quoral.dispatch.temporal.workflow import HAND_OVER, Wait
from quoral.engine.execution import Execution
from quoral.stores.contract import Summary

DONE = Wait(0, then_ends=True)
RETRY_SOON = Wait(2)
_HAND_ON_SECONDS = 0.5, 2.0
"""Until a refused execution is offered again. It varies, so that it cannot keep meeting the same worker's poll."""
HELD_ELSEWHERE = Wait(30)
"""The owner reads the store again when it releases the execution, and the workers' sweeps notice if it dies."""
IDLE = Wait(3600, then_ends=True)
"""A wait with no timer. It is not endless, because another process may end the execution and tell nobody."""
LONGEST_TIMER_SECONDS = 365 * 86400
STALL_SECONDS = 1.0
"""A process that was frozen for this long asks the store whether its executions were taken over."""
_NOT_STORED = "execution %s is not in %s. Unless it was pruned, two stores share this Temporal task queue"


class ActivityRunner:
    def __init__(self, runner: Runner, catalog: Catalog) -> None:
        self.running: set[Execution] = set()
        self._is_stopping = False
        self._runner = runner
        self._matcher = Matcher(runner, catalog)

    async def take(self, execution_id: str) -> Wait:
        """Run one activity. It never takes an execution from a live owner, whatever Temporal believes."""
        try:
            while not (self._is_stopping or self._runner.is_closing):
                if wait := await self._run_once(execution_id):
                    return wait
        except StoreError as error:
            logger.warning("could not take execution %s: %s", execution_id, error)
            return RETRY_SOON
        return HAND_OVER

    async def take_waiting_parents_forever(self, slots: int) -> None:
        """Temporal gives a full worker no activity, so it claims waiting parents from the store itself."""
        while not self._is_stopping:
            if slots <= len(self.running) < slots + SPARE_SLOTS:
                free_slots = slots + SPARE_SLOTS - len(self.running)
                with suppress(StoreError):  # The sweep reports it.
                    for execution in await self._matcher.claim_ready(free_slots, only_waiting=True):
                        self._runner.spawn(self._run_and_announce(execution))
            await asyncio.sleep(RETRY_DELAY)

    def stop_taking(self) -> None:
        self._is_stopping = True

    async def _run_once(self, execution_id: str) -> Wait | None:
        summary = await self._runner.store.summary(execution_id)
        if summary is None:
            logger.warning(_NOT_STORED, execution_id, self._runner.store.address)
            return DONE
        if wait := self._wait_for(summary):
            return wait
        if (plan := await self._matcher.plan_for(summary)) is None:
            return Wait(uniform(*_HAND_ON_SECONDS))
        if execution := await self._runner.claim(execution_id, plan):
            await self._run(execution)
        return None

    def _wait_for(self, summary: Summary) -> Wait | None:
        """`None` if it should run now."""
        if summary.is_held:
            return HELD_ELSEWHERE
        if summary.is_ready:
            return None
        if summary.wake_at is None:
            return DONE if summary.status.has_ended else IDLE
        left = summary.wake_at - self._runner.services.clock.time()
        return Wait(min(left, LONGEST_TIMER_SECONDS)) if left > 0 else None

    async def _run_and_announce(self, execution: Execution) -> None:
        await self._run(execution)
        self._runner.announce((), [execution.id])  # Temporal has yet to learn what it waits for next.

    async def _run(self, execution: Execution) -> None:
        self.running.add(execution)
        try:
            if self._is_stopping:
                execution.interrupt()
            while not execution.lifecycle.ending.done():
                due_at = time.monotonic() + STALL_SECONDS
                await asyncio.wait([execution.lifecycle.ending], timeout=STALL_SECONDS)
                if time.monotonic() > due_at + STALL_SECONDS:
                    execution.journal.request_write()
        finally:
            self.running.discard(execution)
            if not execution.lifecycle.ending.done():
                execution.interrupt()
        log_ending(execution.id, execution.lifecycle.ending.result(), with_failures=True)
