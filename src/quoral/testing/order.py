"""Makes steps finish in the order that a test names.

The steps still start together. Only their results are held back, each until the one before it has had all its
effects, so the delays of a script overlap as they would without an order.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any

from quoral.core.context import StepInfo
from quoral.core.durations import check_duration, seconds
from quoral.core.runtime import StepRuntime, Suspended
from quoral.testing.clock import VirtualClock

# A virtual clock moves only once everything is at rest, so its shortest sleep is a wait for just that.
_BEAT = timedelta(microseconds=1)
_PATIENCE = seconds(10)


class OrderError(AssertionError):
    """The steps could not finish in the order that was named."""


@dataclass(frozen=True)
class Turn:
    """One particular copy or item of a step, given as itself or by name."""

    step: Any
    _: KW_ONLY
    copy_number: int | None = None
    item_index: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"an order takes steps, their names or Turn(step, copy_number=2), not {self.step!r}")

    @property
    def name(self) -> Any:
        return getattr(self.step, "name", self.step)

    @property
    def is_particular(self) -> bool:
        return self.copy_number is not None or self.item_index is not None

    def matches(self, step: StepInfo) -> bool:
        return (
            step.name == self.name
            and self.copy_number in (None, step.copy_number)
            and self.item_index in (None, step.item_index)
        )

    def __str__(self) -> str:
        copy = "" if self.copy_number is None else f" (copy {self.copy_number})"
        item = "" if self.item_index is None else f" (item {self.item_index})"
        return f"{self.name}{copy}{item}"


class InOrder:
    """For `App(intercept=)`: `steps` finish in this order, and those in `hanging` never do. Others are left alone.

    Name a step once for each of its runs that has a place in the order. `patience` is how long, in real time, a
    step waits for its turn before the order counts as impossible.
    """

    def __init__(
        self, *steps: Any, clock: VirtualClock, hanging: Iterable[Any] = (), patience: timedelta = _PATIENCE
    ) -> None:
        if not isinstance(clock, VirtualClock):
            raise TypeError(f"InOrder takes the app's VirtualClock, not {clock!r}")
        check_duration("patience", patience)
        self._turns = _as_turns(steps)
        self._hanging = _as_turns(hanging)
        self._clock = clock
        self._patience = patience.total_seconds()
        self._unclaimed = set(range(len(self._turns)))
        self._over: set[int] = set()
        self._next = 0
        """The first turn that is not over."""
        self._waiters: dict[int, asyncio.Event] = {}
        self._problems: list[str] = []

    async def __call__(self, runtime: StepRuntime, call: Callable[[], Awaitable[Any]]) -> Any:
        if any(turn.matches(runtime.step) for turn in self._hanging):
            await asyncio.Event().wait()
        place = self._claim(runtime.step)
        if place is None:
            return await call()
        try:
            return await finish_after(call, lambda: self._wait_for(place))
        except Suspended:  # It will run again, and take its turn then.
            self._unclaimed.add(place)
            raise
        finally:
            if place not in self._unclaimed:
                self._end(place)

    def verify(self) -> None:
        """Raise `OrderError` if a step never took its turn, even if a quorum hid that."""
        missing = [f"{self._turns[place]} is in the order, but never ran" for place in sorted(self._unclaimed)]
        if problems := self._problems + missing:
            raise OrderError("\n".join(problems))

    def _claim(self, step: StepInfo) -> int | None:
        places = [place for place in self._unclaimed if self._turns[place].matches(step)]
        place = min(places, key=lambda place: (not self._turns[place].is_particular, place), default=None)
        self._unclaimed.discard(place)
        return place

    async def _wait_for(self, place: int) -> None:
        if place > self._next:
            self._waiters[place] = called = asyncio.Event()
            try:
                await asyncio.wait_for(called.wait(), self._patience)
            except TimeoutError:
                problem = f"{self._turns[place]} waited in vain for {self._turns[self._next]} to finish before it"
                self._problems.append(problem)
                raise OrderError(problem) from None
        if place > 0:
            await self._clock.sleep(_BEAT)

    def _end(self, place: int) -> None:
        self._over.add(place)
        while self._next in self._over:
            self._next += 1
        if self._next in self._waiters:
            self._waiters.pop(self._next).set()


async def finish_after(call: Callable[[], Awaitable[Any]], wait: Callable[[], Awaitable[Any]]) -> Any:
    """Run a step at once, but give its answer or its failure only after `wait`."""
    try:
        output = await call()
    except Exception:
        await wait()
        raise
    await wait()
    return output


def _as_turns(steps: Iterable[Any]) -> list[Turn]:
    return [step if isinstance(step, Turn) else Turn(step) for step in steps]
