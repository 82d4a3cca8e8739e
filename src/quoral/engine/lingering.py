"""Keeps an execution with a long journal in memory while its queued children keep reporting.

Each new turn replays the whole journal, so a turn for every report would make a wide tree quadratic. The execution
lets go once it has heard nothing for several times as long as a replay takes. That is real time, on any clock.
"""

import asyncio
from collections.abc import Callable, Sized
from functools import partial

from quoral.core.clock import resolve

MIN_EVENTS = 200
SECONDS_PER_EVENT = 100e-6


class Lingering:
    def __init__(self, events: Sized, watchers: dict[str, Callable[[], None]]) -> None:
        self._events = events
        self._watchers = watchers
        self._waiters: dict[asyncio.Future[None], None] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def pays(self) -> bool:
        return len(self._events) >= MIN_EVENTS

    async def wait(self, path: str) -> None:
        """Return on news of `path`, or once the journal has stopped growing."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        wake = self._watchers[path] = partial(resolve, waiter)
        if self._timer is None:
            self._arm()
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if self._watchers.get(path) is wake:
                del self._watchers[path]
            if not self._waiters and self._timer is not None:
                self._timer.cancel()
                self._timer = None

    def _arm(self) -> None:
        length = len(self._events)
        self._timer = asyncio.get_running_loop().call_later(length * SECONDS_PER_EVENT, self._look, length)

    def _look(self, length: int) -> None:
        self._timer = None
        if len(self._events) > length:
            self._arm()
        else:
            for waiter in self._waiters:
                resolve(waiter)
