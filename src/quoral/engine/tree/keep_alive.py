"""Keeps a parent with a long journal in memory while its children on other workers keep reporting.

Each claim replays the whole journal, so a claim for every report would make a wide tree quadratic. The parent lets go
once it has heard nothing for several times as long as a replay takes.
"""

import asyncio
from collections.abc import Sized
from functools import partial

from quoral.core.clock import Clock, Timer, resolve
from quoral.core.paths import StepPath
from quoral.engine.wakeups import Wakeups

MIN_EVENTS = 200
SECONDS_PER_EVENT = 100e-6
MOST_IN_A_TREE = 2


class KeepAliveLimit:
    """A parent kept in memory occupies a worker slot. At most half of the slots are used so, to let children run."""

    def __init__(self) -> None:
        self._worker_slots: int | None = None
        """Until the app serves, each tree has at least four slots of its own."""
        self._roots: dict[KeepAlive, str] = {}

    def set_worker_slots(self, count: int) -> None:
        self._worker_slots = count

    def acquire(self, parent: "KeepAlive", root_id: str) -> bool:
        if self._worker_slots is not None:
            has_room = len(self._roots) < self._worker_slots // 2
        else:
            has_room = list(self._roots.values()).count(root_id) < MOST_IN_A_TREE
        if has_room:
            self._roots[parent] = root_id
        return has_room

    def release(self, parent: "KeepAlive") -> None:
        del self._roots[parent]


class KeepAlive:
    def __init__(self, limit: KeepAliveLimit, clock: Clock, root_id: str, events: Sized, wakeups: Wakeups) -> None:
        self._limit = limit
        self._clock = clock
        self._root_id = root_id
        self._events = events
        self._wakeups = wakeups
        self._waiters: dict[asyncio.Future[None], None] = {}
        self._timer: Timer | None = None

    async def wait(self, path: StepPath) -> None:
        """Return when the child at `path` changes or the journal stops growing, or at once if waiting would not pay."""
        if len(self._events) < MIN_EVENTS or not (self._waiters or self._limit.acquire(self, self._root_id)):
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        stop_watching = self._wakeups.watch([path], partial(resolve, waiter))
        self._timer = self._timer or self._start_timer()
        try:
            await waiter
        finally:
            stop_watching()
            del self._waiters[waiter]
            if not self._waiters:
                self._limit.release(self)
                if self._timer is not None:
                    self._timer.cancel()
                    self._timer = None

    def _start_timer(self) -> Timer:
        length = len(self._events)
        return self._clock.call_at(self._clock.time() + length * SECONDS_PER_EVENT, partial(self._check, length))

    def _check(self, length: int) -> None:
        self._timer = self._start_timer() if len(self._events) > length else None
        if self._timer is None:
            for waiter in self._waiters:
                resolve(waiter)
