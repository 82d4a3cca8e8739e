"""The Temporal workflow of one execution: run it in an activity on some worker, wait, and repeat.

It sees only the execution's id and how long to wait. Runs of it that are under way replay this code, so a
change to the order of its commands needs `workflow.patched`.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW = "QuoralExecution"
ACTIVITY = "QuoralTurn"  # Temporal stores these three names, so they must not change.
SIGNAL = "wake"

TASK_TIMEOUT = timedelta(seconds=3)
"""How long a worker may take over a workflow task before it goes to another."""
HEARTBEAT_TIMEOUT = timedelta(minutes=3)
"""A fallback. The store's lease tells far sooner whether an activity's worker is alive."""
ACTIVITIES_PER_RUN = 16
"""Keeps the history short, because a worker replays it whenever the workflow is not in its cache."""
_LONGEST_ACTIVITY = timedelta(days=365)
_RETRY_AT_ONCE = RetryPolicy(initial_interval=timedelta(milliseconds=100), backoff_coefficient=1)


@dataclass(frozen=True)
class Wait:
    """What follows an activity, unless a signal asks for the next one sooner."""

    seconds: float
    then_ends: bool = False
    """Whether the workflow completes after the wait. A later signal starts a new run."""


HAND_OVER = Wait(0)


@workflow.defn(name=WORKFLOW, sandboxed=False)
class ExecutionWorkflow:
    def __init__(self) -> None:
        self._is_woken = False

    @workflow.signal(name=SIGNAL)
    def wake(self) -> None:
        self._is_woken = True

    @workflow.run
    async def run(self, execution_id: str) -> None:
        for _ in range(ACTIVITIES_PER_RUN):
            wait = await self._activity(execution_id)
            if wait.seconds > 0:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._is_woken, timeout=wait.seconds)
            if wait.then_ends and not self._is_woken:
                return
        workflow.continue_as_new(execution_id)

    async def _activity(self, execution_id: str) -> Wait:
        self._is_woken = False
        activity = workflow.start_activity(
            ACTIVITY,
            execution_id,
            result_type=Wait,
            start_to_close_timeout=_LONGEST_ACTIVITY,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=_RETRY_AT_ONCE,
        )
        # Signals can pile up while no worker has a free slot.
        await workflow.wait_condition(lambda: activity.done() or workflow.info().is_continue_as_new_suggested())
        if not activity.done():
            workflow.continue_as_new(execution_id)
        wait: Wait = await activity
        return wait
