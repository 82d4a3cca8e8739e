"""Decides when a step waits for room in a budget, so that its timeout and its branch's deadline stand still.

It waits while all of its open model calls do. A call that runs may hold the very room that the others wait for, so
if that call hangs, only the step's own clocks can end it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from quoral.core.paths import StepPath
from quoral.engine.countdown import Countdown
from quoral.engine.environment import Environment


class BudgetWait:
    """For one attempt of a step, with all its parts."""

    def __init__(self, env: Environment, path: StepPath, countdown: Countdown | None) -> None:
        self._env = env
        self._path = path
        self._countdown = countdown
        self._open = self._waiting = 0
        self._stopped: ExitStack | None = None

    def count_open(self, calls: int) -> None:
        """A model call has been opened (1) or closed (-1)."""
        self._open += calls
        self._settle()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """One of the open calls waits inside the block."""
        self._waiting += 1
        try:
            self._settle()
            yield
        finally:
            self._waiting -= 1
            self._settle()

    def _settle(self) -> None:
        all_wait = 0 < self._waiting == self._open
        if all_wait and self._stopped is None:
            self._stopped = ExitStack()
            self._stopped.enter_context(self._env.queue_time.waiting_for_budget(self._path, self._env.clock))
            if self._countdown is not None:
                self._stopped.enter_context(self._countdown.stopped())
        elif not all_wait and self._stopped is not None:
            stopped, self._stopped = self._stopped, None
            stopped.close()
