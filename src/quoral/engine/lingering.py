"""Keeps an execution with a long journal in memory while its queued children keep reporting.

Each new turn replays the whole journal, so a turn for every report would make a wide tree quadratic. The execution
lets go once it has heard nothing for several times as long as a replay takes.
"""

import asyncio
from collections.abc import Callable, Sized
from functools import partial

from quoral.core.clock import Clock, Timer, resolve

MIN_EVENTS = 200
SECONDS_PER_EVENT = 100e-6
SEATS_IN_A_TREE = 2


class Lounge:
    """An execution that lingers keeps its place, so at most half of the places go to such executions."""

    def __init__(self) -> None:
        self.worker_places: int | None = None
        """Set once the app serves. Until then each tree has at least four places of its own."""
        self.seated: dict[Lingering, str] = {}

    def admits(self, guest: "Lingering", root_id: str) -> bool:
        if guest in self.seated:
            return True
        if self.worker_places is not None:
            return len(self.seated) < self.worker_places // 2
        return list(self.seated.values()).count(root_id) < SEATS_IN_A_TREE


class Lingering:
    def __init__(
        self, lounge: Lounge, clock: Clock, root_id: str, events: Sized, watchers: dict[str, Callable[[], None]]
    ) -> None:
        self._lounge = lounge
        self._clock = clock
        self._root_id = root_id
        self._events = events
        self._watchers = watchers
        self._waiters: dict[asyncio.Future[None], None] = {}
        self._timer: Timer | None = None

    @property
    def pays(self) -> bool:
        return len(self._events) >= MIN_EVENTS and self._lounge.admits(self, self._root_id)

    async def wait(self, path: str) -> None:
        """Return on news of `path`, or once the journal has stopped growing."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        self._lounge.seated[self] = self._root_id
        wake = self._watchers[path] = partial(resolve, waiter)
        if self._timer is None:
            self._arm()
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if self._watchers.get(path) is wake:
                del self._watchers[path]
            if not self._waiters:
                self._leave()

    def _leave(self) -> None:
        del self._lounge.seated[self]
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _arm(self) -> None:
        length = len(self._events)
        self._timer = self._clock.call_at(self._clock.time() + length * SECONDS_PER_EVENT, partial(self._look, length))

    def _look(self, length: int) -> None:
        self._timer = None
        if len(self._events) > length:
            self._arm()
        else:
            for waiter in self._waiters:
                resolve(waiter)
