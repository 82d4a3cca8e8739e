"""A clock for tests, on which an hour's deadline takes no time.

Time moves in whole microseconds, and only while everything else is idle: the event loop has no callback
ready, and no work named by `defer_to` is under way.
"""

import asyncio
import heapq
import math
from collections.abc import Callable
from contextvars import copy_context
from datetime import UTC, datetime, timedelta

from quoral.core.clock import Clock, Timer, resolve

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_START = datetime(2026, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_POLL_SECONDS = 0.001
_MAX_BUSY_POLLS = 5000


class _VirtualTimer:
    __slots__ = ("callback", "context", "when")

    def __init__(self, when: float, callback: Callable[[], object]) -> None:
        self.when = when
        self.callback: Callable[[], object] | None = callback
        self.context = copy_context()

    def cancel(self) -> None:
        self.callback = None

    def fire(self) -> None:
        if self.callback is not None:
            self.callback()


class VirtualClock(Clock):
    """A clock for `App(clock=)` on which waiting takes no real time. It serves one asyncio event loop at a time.

    Args:
        autojump: Jump to the next timer whenever everything is waiting. Otherwise only `advance` moves time.
        start: The time at first, with a time zone.

    Raises:
        TypeError: `start` is not such a `datetime`.
    """

    def __init__(self, *, autojump: bool = False, start: datetime = _START) -> None:
        if not isinstance(start, datetime) or start.utcoffset() is None:
            raise TypeError(f"start takes a datetime with a time zone, not {start!r}")
        self._autojump = autojump
        self._instant = (start - _EPOCH) // _MICROSECOND
        self._time = self._instant / 1e6
        self._probes: list[Callable[[], bool]] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timers: dict[int, list[_VirtualTimer]] = {}
        self._instants: list[int] = []
        """The keys of `_timers`, as a heap."""
        self._waiters: dict[asyncio.Future[None], float] = {}
        """The futures that wait until all is idle, each with how many more busy polls it tolerates."""
        self._is_watching = False

    def time(self) -> float:
        """The virtual time, in seconds since 1970."""
        return self._time

    def monotonic(self) -> float:
        """The same as `time`, which never goes back."""
        return self._time

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        """Set a timer, and return it so that it can be cancelled.

        Args:
            when: A value of `monotonic`.
            callback: Called on the event loop at that time.
        """
        if when <= self._time:
            return asyncio.get_running_loop().call_soon(callback)
        return self._set(self._instant + round((when - self._time) * 1e6), _VirtualTimer(when, callback))

    async def sleep(self, duration: timedelta) -> None:
        """Wait until virtual time has moved on.

        Args:
            duration: By how much.
        """
        if not isinstance(duration, timedelta) or duration <= timedelta(0):
            await super().sleep(duration)
            return
        # Not through `call_at`, whose float seconds would make ten sleeps of 0.1 s miss a whole second.
        woken = asyncio.get_running_loop().create_future()
        timer = self._set(self._instant + duration // _MICROSECOND, _VirtualTimer(-math.inf, lambda: resolve(woken)))
        try:
            await woken
        finally:
            timer.cancel()

    def defer_to(self, is_busy: Callable[[], bool]) -> None:
        """Hold time still while work outside the event loop is under way.

        Args:
            is_busy: Says whether it is. It is polled.
        """
        self._probes.append(is_busy)

    async def idle(self) -> None:
        """Wait until everything is idle, without moving time."""
        await self._wait_idle(math.inf)

    async def advance(self, duration: timedelta) -> None:
        """Move time on, stopping at each timer until all that it set off is idle.

        A thread or a real request that is still busy after about five real seconds is taken to be hung, and time
        moves on without it.

        Args:
            duration: By how much.

        Raises:
            TypeError: It is not a `timedelta`.
            ValueError: It is negative.
        """
        if not isinstance(duration, timedelta):
            raise TypeError(f"advance takes a duration such as seconds(30), not {duration!r}")
        if duration < timedelta(0):
            raise ValueError(f"time cannot go back, as by {duration.total_seconds():g} s")
        target = self._instant + duration // _MICROSECOND
        await self._wait_idle(_MAX_BUSY_POLLS)
        while self._fire_next(target):
            await self._wait_idle(_MAX_BUSY_POLLS)
        self._move_to(target)

    def _set(self, instant: int, timer: _VirtualTimer) -> _VirtualTimer:
        loop = self._attach()
        if instant not in self._timers:
            self._timers[instant] = []
            heapq.heappush(self._instants, instant)
        self._timers[instant].append(timer)
        if self._autojump:
            self._start_watching(loop)
        return timer

    def _attach(self) -> asyncio.AbstractEventLoop:
        """The running loop. What an earlier loop left behind ended with it."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if not isinstance(loop, asyncio.BaseEventLoop):
                raise TypeError(f"VirtualClock needs asyncio's own event loop, not {type(loop).__module__}'s")
            self._loop, self._is_watching = loop, False
            self._timers, self._instants, self._waiters = {}, [], {}
        return loop

    async def _wait_idle(self, polls: float) -> None:
        loop = self._attach()
        idle = loop.create_future()
        self._waiters[idle] = polls
        self._start_watching(loop)
        try:
            await idle
        finally:
            self._waiters.pop(idle, None)

    def _start_watching(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._is_watching:
            self._is_watching = True
            loop.call_soon(self._watch, loop)

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._waiters and not (self._autojump and self._instants):
            self._is_watching = False
            return
        # A thread may hand its result to the loop while its probe is read, so the loop is read again after it.
        if not _has_work(loop):
            if any(is_busy() for is_busy in self._probes):
                self._count_busy_poll()
                loop.call_later(_POLL_SECONDS, self._watch, loop)
                return
            if not _has_work(loop):
                self._on_idle()
        loop.call_soon(self._watch, loop)

    def _count_busy_poll(self) -> None:
        for waiter in self._waiters:
            self._waiters[waiter] -= 1
            if self._waiters[waiter] <= 0:
                resolve(waiter)

    def _on_idle(self) -> None:
        for waiter in self._waiters:
            resolve(waiter)
        if not self._waiters:
            self._fire_next(math.inf)

    def _fire_next(self, limit: float) -> bool:
        """Move to the next instant up to `limit` that has timers, and run them all in the loop's next round."""
        loop = asyncio.get_running_loop()
        while self._instants and self._instants[0] <= limit:
            instant = heapq.heappop(self._instants)
            if timers := [timer for timer in self._timers.pop(instant) if timer.callback is not None]:
                self._move_to(instant)
                for timer in timers:
                    self._time = max(self._time, timer.when)
                    loop.call_soon(timer.fire, context=timer.context)
                return True
        return False

    def _move_to(self, instant: int) -> None:
        self._instant = max(self._instant, instant)
        self._time = max(self._time, instant / 1e6)


def _has_work(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether any callback is ready, other than another clock's watch. asyncio has no public way to ask."""
    ready = loop._ready  # type: ignore[attr-defined]
    # By position, since a thread that appends to the queue would break an iterator.
    return any(getattr(ready[at]._callback, "__func__", None) is not VirtualClock._watch for at in range(len(ready)))
