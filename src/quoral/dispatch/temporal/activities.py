"""What a Temporal activity does: drive one execution until it ends or must wait."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from quoral.analysis.plan import Plan
from quoral.core.errors import StoreError
from quoral.dispatch.runner import RETRY_DELAY, SPARE_PLACES, Runner, log_ending, logger
from quoral.dispatch.temporal.workflow import HAND_OVER, Wait
from quoral.engine.execution import Execution
from quoral.stores.contract import Summary

OVER = Wait(0, then_ends=True)
LOOK_AGAIN = Wait(2)
HELD_ELSEWHERE = Wait(30)
"""The holder looks at the store again when it lets go, and the workers' sweeps notice if it dies."""
IDLE = Wait(3600, then_ends=True)
"""A wait with no timer. It is not endless, because another process may end the execution and tell nobody."""
LONGEST_TIMER_SECONDS = 365 * 86400
STALL_SECONDS = 1.0
"""A process that has stood still for this long asks the store whether its executions were taken over."""
_NOT_STORED = "execution %s is not in %s. Unless it was pruned, two stores share this Temporal task queue"


class Turns:
    def __init__(self, runner: Runner, plans: Mapping[str, Plan]) -> None:
        self.running: set[Execution] = set()
        self.is_leaving = False
        self._runner = runner
        self._plans = plans

    async def take(self, execution_id: str) -> Wait:
        """It never takes an execution from a live owner, whatever Temporal thinks of the turn before."""
        try:
            while not (self.is_leaving or self._runner.is_closing):
                if wait := await self._run_once(execution_id):
                    return wait
        except StoreError as error:
            logger.warning("could not take execution %s: %s", execution_id, error)
            return LOOK_AGAIN
        return HAND_OVER

    async def take_waiting_parents_forever(self, room: int) -> None:
        """Temporal hands a full worker no turn, so it takes these from the store itself."""
        while not self.is_leaving:
            if room <= len(self.running) < room + SPARE_PLACES:
                places = room + SPARE_PLACES - len(self.running)
                with suppress(StoreError):  # The sweep reports it.
                    for execution in await self._runner.claim_ready(self._plans, places, only_waiting=True):
                        self._runner.chore(self._see_through_and_announce(execution))
            await asyncio.sleep(RETRY_DELAY)

    def interrupt(self) -> None:
        for execution in self.running:
            execution.interrupt()

    async def _run_once(self, execution_id: str) -> Wait | None:
        summary = await self._runner.store.summary(execution_id)
        if summary is None:
            logger.warning(_NOT_STORED, execution_id, self._runner.store.address)
            return OVER
        if wait := self._wait_for(summary):
            return wait
        plan = self._plans.get(summary.workflow)
        if plan is None:
            logger.warning("left execution %s to another worker: %s is not served here", summary.id, summary.workflow)
            return LOOK_AGAIN
        if execution := await self._runner.claim(execution_id, plan):
            await self._see_through(execution)
        return None

    def _wait_for(self, summary: Summary) -> Wait | None:
        """`None` if it should run now."""
        if summary.is_held:
            return HELD_ELSEWHERE
        if summary.is_ready:
            return None
        if summary.wake_at is None:
            return OVER if summary.status.has_ended else IDLE
        left = summary.wake_at - self._runner.services.clock.time()
        return Wait(min(left, LONGEST_TIMER_SECONDS)) if left > 0 else None

    async def _see_through_and_announce(self, execution: Execution) -> None:
        await self._see_through(execution)
        self._runner.announce((), [execution.id])  # Temporal has yet to learn what it waits for next.

    async def _see_through(self, execution: Execution) -> None:
        self.running.add(execution)
        try:
            if self.is_leaving:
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
