"""Hands reused answers to the branches of a race in their recorded order.

A reused answer takes no time. Left alone, the first branch listed would win every race, and the losers would call
their models before the winner's answer had been judged. So requests wait here, and each goes on when the steps that
the one before it set off have ended. Requests that need a model go last.
"""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from heapq import heappop, heappush
from itertools import count

from quoral.core.clock import Clock, resolve
from quoral.core.paths import StepPath

QUIET_ITERATIONS = 6
"""Of the event loop. A finished step needs fewer to reach its join, and the join to start the next branch."""
POLL_INTERVAL = timedelta(milliseconds=1)


class AnswerOrder:
    def __init__(self, clock: Clock, progress: Callable[[], int]) -> None:
        """`progress` grows whenever the execution does something."""
        self._clock = clock
        self._progress = progress
        self._working: dict[StepPath, Callable[[], bool]] = {}
        self._queue: list[tuple[float, int, float, asyncio.Future[None]]] = []
        self._arrivals = count()
        self._waiters = 0
        self._task: asyncio.Task[None] | None = None

    def note_work(self, path: StepPath, has_ended: Callable[[], bool]) -> None:
        """The step or arbiter at `path` holds up the queue until it ends, waits here or calls a model."""
        self._working[path] = has_ended

    def note_model_call(self, path: StepPath) -> None:
        self._working.pop(path, None)

    async def wait(self, path: StepPath, position: float, longest: float) -> None:
        """Wait for those of a lower `position`. Other work holds the caller up for `longest` seconds at most."""
        work, loop = self._working.pop(path, None), asyncio.get_running_loop()
        longest = 0 if work is None else longest  # It has called a model, so its race was not decided by reuse.
        released = loop.create_future()
        heappush(self._queue, (position, next(self._arrivals), self._clock.time() + longest, released))
        self._waiters += 1
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._release_in_order())
        try:
            await released
        finally:
            self._waiters -= 1
            if not self._waiters and self._task is not None:
                self._task.cancel()
                self._task = None
        if work is not None:
            self._working[path] = work

    async def _release_in_order(self) -> None:
        while self._queue:
            await self._settle()
            while self._queue and self._queue[0][3].done():
                heappop(self._queue)
            if self._queue and self._clock.time() < self._queue[0][2] and self._has_work():
                await self._clock.sleep(POLL_INTERVAL)
            elif self._queue:
                resolve(heappop(self._queue)[3])

    async def _settle(self) -> None:
        seen = None
        while seen != (seen := self._progress()):
            for _ in range(QUIET_ITERATIONS):
                await asyncio.sleep(0)

    def _has_work(self) -> bool:
        while self._working:
            path, has_ended = self._working.popitem()
            if not has_ended():
                self._working[path] = has_ended
                return True
        return False
