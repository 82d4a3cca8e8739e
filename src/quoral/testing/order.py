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
from quoral.flow.steps import name_or_self
from quoral.testing.clock import VirtualClock

# A virtual clock moves only once everything is idle, so its shortest sleep waits for just that.
_TICK = timedelta(microseconds=1)
_PATIENCE = seconds(10)


class OrderError(AssertionError):
    """The steps could not finish in the order that was named."""


@dataclass(frozen=True)
class Turn:
    """One particular copy or item of a step, for `InOrder`.

    Args:
        step: The step, or its name.
        copy_number: Which copy, from 1.
        item_index: Which item of a `for_each`, from 0.

    Raises:
        TypeError: `step` is neither a step nor a name.
    """

    step: Any
    _: KW_ONLY
    copy_number: int | None = None
    item_index: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"an order takes steps, their names or Turn(step, copy_number=2), not {self.step!r}")

    @property
    def name(self) -> Any:
        """The name of the step."""
        return name_or_self(self.step)

    @property
    def is_particular(self) -> bool:
        """Whether it names one copy or item."""
        return self.copy_number is not None or self.item_index is not None

    def matches(self, step: StepInfo) -> bool:
        """Whether a running step is the one meant.

        Args:
            step: Its `context.step`.
        """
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
    """For `App(intercept=)`: makes steps finish in a given order. Steps that it does not name are left alone.

    Args:
        *steps: Steps, names or `Turn`s. Name a step once for each of its runs that has a place in the order.
        clock: The app's clock.
        hanging: Steps that are never called, and wait until they are cancelled.
        patience: How long, in real time, a step waits for those before it. Then it fails with `OrderError`.

    Raises:
        TypeError: `clock` is no `VirtualClock`, or a step is none of those.
    """

    def __init__(
        self, *steps: Any, clock: VirtualClock, hanging: Iterable[Any] = (), patience: timedelta = _PATIENCE
    ) -> None:
        if not isinstance(clock, VirtualClock):
            raise TypeError(f"InOrder takes the app's VirtualClock, not {clock!r}")
        check_duration("patience", patience)
        self._entries = _as_entries(steps)
        self._hanging = _as_entries(hanging)
        self._clock = clock
        self._patience = patience.total_seconds()
        self._unclaimed = set(range(len(self._entries)))
        self._finished: set[int] = set()
        self._next = 0
        """The first place in the order whose step has not finished."""
        self._waiters: dict[int, asyncio.Event] = {}
        self._problems: list[str] = []

    async def __call__(self, runtime: StepRuntime, call: Callable[[], Awaitable[Any]]) -> Any:
        """Run one step, and hold back its result until those before it have finished. The app calls this.

        Args:
            runtime: The running step.
            call: Runs it.

        Raises:
            OrderError: An earlier step did not finish within `patience`.
        """
        if any(entry.matches(runtime.step) for entry in self._hanging):
            await asyncio.Event().wait()
        place = self._claim(runtime.step)
        if place is None:
            return await call()
        try:
            return await finish_after(call, lambda: self._wait_for(place))
        except Suspended:  # It will run again, and claim its place then.
            self._unclaimed.add(place)
            raise
        finally:
            if place not in self._unclaimed:
                self._end(place)

    def verify(self) -> None:
        """Check that the order was met, even if a quorum absorbed the failure.

        Raises:
            OrderError: A step never ran, or waited in vain.
        """
        missing = [f"{self._entries[place]} is in the order, but never ran" for place in sorted(self._unclaimed)]
        if problems := self._problems + missing:
            raise OrderError("\n".join(problems))

    def _claim(self, step: StepInfo) -> int | None:
        places = [place for place in self._unclaimed if self._entries[place].matches(step)]
        place = min(places, key=lambda place: (not self._entries[place].is_particular, place), default=None)
        self._unclaimed.discard(place)
        return place

    async def _wait_for(self, place: int) -> None:
        if place > self._next:
            self._waiters[place] = called = asyncio.Event()
            try:
                await asyncio.wait_for(called.wait(), self._patience)
            except TimeoutError:
                problem = f"{self._entries[place]} waited in vain for {self._entries[self._next]} to finish before it"
                self._problems.append(problem)
                raise OrderError(problem) from None
        if place > 0:
            await self._clock.sleep(_TICK)

    def _end(self, place: int) -> None:
        self._finished.add(place)
        while self._next in self._finished:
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


def _as_entries(steps: Iterable[Any]) -> list[Turn]:
    return [step if isinstance(step, Turn) else Turn(step) for step in steps]
