"""A clock for a launch that may rest: its timers can be stopped and started again, however many there are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf

from msgspec import Struct

from quoral.core.clock import Clock, Timer


class _NumberedTimer(Struct):
    cancel_timer: Callable[[int], object]
    number: int

    def cancel(self) -> None:
        self.cancel_timer(self.number)


class RestingClock(Clock):
    """A timer is set on the app's clock until the next rest. From then on it is in a heap, which one timer serves."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._numbers = count()
        self._callbacks: dict[int, Callable[[], object]] = {}
        """Of the timers that have neither fired nor been cancelled."""
        self._set: dict[int, tuple[float, Timer]] = {}
        self._heap: list[tuple[float, int]] = []
        self._heap_timer: Timer | None = None

    def time(self) -> float:
        return self._clock.time()

    def monotonic(self) -> float:
        return self._clock.monotonic()

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        number = next(self._numbers)
        self._callbacks[number] = callback
        self._set[number] = when, self._clock.call_at(when, partial(self._fire, number))
        return _NumberedTimer(self._cancel, number)

    @contextmanager
    def stopped(self) -> Iterator[float]:
        """Gives the time of the next timer. Those that are due at the end of the block fire then, unless it raises."""
        self._stop_timers()
        yield self._next_in_heap()
        self._fire_due(-inf)

    def _stop_timers(self) -> None:
        self._cancel_heap_timer()
        for number, (when, timer) in self._set.items():
            timer.cancel()
            heappush(self._heap, (when, number))
        self._set.clear()

    def _cancel(self, number: int) -> None:
        self._callbacks.pop(number, None)
        if number in self._set:
            self._set.pop(number)[1].cancel()
        elif len(self._callbacks) == len(self._set):
            self._cancel_heap_timer()

    def _cancel_heap_timer(self) -> None:
        if self._heap_timer is not None:
            self._heap_timer.cancel()
            self._heap_timer = None

    def _fire(self, number: int) -> None:
        self._set.pop(number, None)
        self._callbacks.pop(number)()

    def _next_in_heap(self) -> float:
        while self._heap and self._heap[0][1] not in self._callbacks:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else inf

    def _fire_due(self, at_least: float) -> None:
        now = max(self.time(), at_least)
        while (when := self._next_in_heap()) <= now:
            self._fire(heappop(self._heap)[1])
        self._heap_timer = None if when == inf else self._clock.call_at(when, partial(self._fire_due, when))
