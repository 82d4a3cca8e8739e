"""The deadline of one launch, which is each branch's own once it has passed.

Until then one timer serves the whole launch, since a branch's deadline is never earlier than the launch's. When it
fires, each branch that has more time gets a timer of its own. The index `None` stands for the branches that have not
started.
"""

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from quoral.core.clock import Clock, Timer


class SteadyClock:
    """The app's time as it was when this was made, advancing without the jumps of the wall clock."""

    __slots__ = ("_clock", "_origin")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._origin = clock.time() - clock.monotonic()

    def time(self) -> float:
        return self._origin + self._clock.monotonic()

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        return self._clock.call_at(when + (self._clock.time() - self.time()), callback)


class Deadline:
    def __init__(
        self,
        clock: SteadyClock,
        at: float,
        *,
        deadline_of: Callable[[int | None], float],
        unfinished: Callable[[], Iterable[int | None]],
        on_late: Callable[[list[int | None]], None],
    ) -> None:
        self.has_passed = False
        self._clock = clock
        self._at = at
        self._deadline_of = deadline_of
        self._unfinished = unfinished
        self._on_late = on_late
        self._timer = clock.call_at(at, self._pass)
        self._extended: dict[int | None, tuple[float, Timer | None]] = {}

    @property
    def is_used_up(self) -> bool:
        """Whether no branch has any time left."""
        return self.has_passed and not self._extended

    @property
    def next_time(self) -> float:
        """When a branch may next be late. Infinite while every deadline stands still."""
        return min((at for at, _ in self._extended.values()), default=inf) if self.has_passed else self._at

    def has_time(self, index: int | None) -> bool:
        now = self._clock.time()
        return (now < self._at and not self.has_passed) or self._deadline_of(index) > max(now, self._at)

    def check(self) -> None:
        """Act on a deadline that has come, though its timer has yet to fire."""
        if not self.has_passed and self._clock.time() >= self._at:
            self._pass()

    def review(self, indexes: Iterable[int | None], earliest: float = -inf) -> None:
        """Look up the deadlines of these unfinished branches again. A timer that fires says how late it is at least."""
        if not self.has_passed:
            return
        now, late = max(self._clock.time(), self._at, earliest), []
        for index in indexes:
            self.forget(index)
            at = self._deadline_of(index)
            if at <= now:
                late.append(index)
            else:
                timer = None if at == inf else self._clock.call_at(at, partial(self.review, [index], at))
                self._extended[index] = at, timer
        self._on_late(late)

    def refresh(self, index: int | None) -> None:
        """Review a branch if it still has time."""
        if index in self._extended:
            self.review([index])

    def forget(self, index: int | None) -> None:
        _, timer = self._extended.pop(index, (inf, None))
        if timer is not None:
            timer.cancel()

    def close(self) -> None:
        self._timer.cancel()
        for index in tuple(self._extended):
            self.forget(index)

    def _pass(self) -> None:
        self._timer.cancel()
        self.has_passed = True
        self.review(self._unfinished())
