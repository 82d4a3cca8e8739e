"""What a Temporal activity does: drive one execution until it ends or must wait."""

from collections.abc import Mapping

from quoral.analysis.plan import Plan
from quoral.core.error_records import describe_error
from quoral.core.errors import StoreError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.runner import Runner, logger
from quoral.dispatch.temporal_workflow import HAND_OVER, Wait
from quoral.engine.execution import Execution
from quoral.stores.contract import Summary

OVER = Wait(0, then_ends=True)
LOOK_AGAIN = Wait(2)
IDLE = Wait(3600, then_ends=True)
"""A wait with no timer. It is not endless, because another process may end the execution and tell nobody."""
LONGEST_TIMER_SECONDS = 365 * 86400
_NOT_STORED = "execution %s is not in %s. Unless it was pruned, two stores share this Temporal task queue"


class Turns:
    def __init__(self, runner: Runner, plans: Mapping[str, Plan]) -> None:
        self.running: set[Execution] = set()
        self.is_leaving = False
        self._runner = runner
        self._plans = plans

    async def take(self, execution_id: str, has_timed_out: bool) -> Wait:
        """After a turn that timed out, the next takes the execution by force, which fences the first one out."""
        try:
            while not (self.is_leaving or self._runner.is_closing):
                if wait := await self._run_once(execution_id, force=has_timed_out):
                    return wait
                has_timed_out = False
        except StoreError as error:
            logger.warning("could not take execution %s: %s", execution_id, error)
            return LOOK_AGAIN
        return HAND_OVER

    def interrupt(self) -> None:
        for execution in self.running:
            execution.interrupt()

    async def _run_once(self, execution_id: str, *, force: bool) -> Wait | None:
        summary = await self._runner.store.summary(execution_id)
        if summary is None:
            logger.warning(_NOT_STORED, execution_id, self._runner.store.address)
            return OVER
        if wait := self._wait_for(summary, force=force):
            return wait
        plan = self._plans.get(summary.workflow)
        if plan is None:
            logger.warning("left execution %s to another worker: %s is not served here", summary.id, summary.workflow)
            return LOOK_AGAIN
        if execution := await self._runner.claim(execution_id, plan, force=force):
            await self._see_through(execution)
        return None

    def _wait_for(self, summary: Summary, *, force: bool) -> Wait | None:
        """`None` if it should run now."""
        if summary.is_held:
            return None if force else LOOK_AGAIN
        if summary.is_ready:
            return None
        if summary.wake_at is None:
            return OVER if summary.status.has_ended else IDLE
        left = summary.wake_at - self._runner.services.clock.time()
        return Wait(min(left, LONGEST_TIMER_SECONDS)) if left > 0 else None

    async def _see_through(self, execution: Execution) -> None:
        self.running.add(execution)
        try:
            if self.is_leaving:
                execution.interrupt()
            ending = await execution.await_ending()
        finally:
            self.running.discard(execution)
            if not execution.ending.done():
                execution.interrupt()
        if ending.stop.status is ExecutionStatus.INTERRUPTED and ending.error is not None:
            logger.warning("execution %s was interrupted: %s", execution.id, describe_error(ending.error))
