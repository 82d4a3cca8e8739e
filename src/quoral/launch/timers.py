"""Timers by branch, on a clock that does not jump."""

from collections.abc import Callable
from math import inf

from quoral.core.clock import Clock, Timer


class SteadyClock:
    """The app's time as it was when this was made or reset, advancing without the jumps of the wall clock."""

    __slots__ = ("_clock", "_origin")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.reset()

    def reset(self) -> None:
        self._origin = self._clock.time() - self._clock.monotonic()

    def time(self) -> float:
        return self._origin + self._clock.monotonic()

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        return self._clock.call_at(when + (self._clock.time() - self.time()), callback)


class BranchTimers(dict[int | None, tuple[float, Timer | None]]):
    """At most one timer for each branch. One that has fired stays until it is cancelled."""

    __slots__ = ()

    @property
    def next_time(self) -> float:
        return min((when for when, _ in self.values()), default=inf)

    def start(self, clock: Clock | SteadyClock, index: int | None, when: float, callback: Callable[[], object]) -> None:
        self.cancel(index)
        self[index] = when, None if when == inf else clock.call_at(when, callback)

    def cancel(self, index: int | None) -> None:
        if index in self and (timer := self.pop(index)[1]) is not None:
            timer.cancel()

    def cancel_all(self) -> None:
        for index in tuple(self):
            self.cancel(index)
