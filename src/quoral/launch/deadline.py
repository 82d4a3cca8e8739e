"""The deadline of one launch, which is each branch's own once it has passed.

Until then one timer serves the whole launch, since a branch's deadline is never earlier than the launch's. When it
fires, each branch that has more time gets a timer of its own. The index `None` stands for the branches that have not
started.
"""

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from quoral.launch.timers import BranchTimers, SteadyClock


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
        self._extended = BranchTimers()

    @property
    def is_used_up(self) -> bool:
        """Whether no branch has any time left."""
        return self.has_passed and not self._extended

    @property
    def next_time(self) -> float:
        """When a branch may next be late. Infinite while every deadline stands still."""
        return self._extended.next_time if self.has_passed else self._at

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
                self._extended.start(self._clock, index, at, partial(self.review, [index], at))
        self._on_late(late)

    def refresh(self, index: int | None) -> None:
        """Review a branch if it still has time."""
        if index in self._extended:
            self.review([index])

    def forget(self, index: int | None) -> None:
        self._extended.cancel(index)

    def close(self) -> None:
        self._timer.cancel()
        self._extended.cancel_all()

    def _pass(self) -> None:
        self._timer.cancel()
        self.has_passed = True
        self.review(self._unfinished())
