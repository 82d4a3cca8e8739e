"""The timeout of one attempt of a step, which stands still while the step waits for room in a budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quoral.core.clock import Clock


class Countdown:
    def __init__(self, clock: Clock, seconds: float, on_end: Callable[[], None]) -> None:
        self._clock = clock
        self._on_end = on_end
        self._ends_at = clock.time() + seconds
        self._timer = clock.call_at(self._ends_at, on_end)
        self._left = seconds
        self._stops = 0

    def cancel(self) -> None:
        self._stops += 1  # Unless `stopped` takes this back, it never runs again.
        self._timer.cancel()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        if not self._stops:
            self._left = self._ends_at - self._clock.time()
        self.cancel()
        try:
            yield
        finally:
            self._stops -= 1
            if not self._stops:
                self._ends_at = self._clock.time() + self._left
                self._timer = self._clock.call_at(self._ends_at, self._on_end)
