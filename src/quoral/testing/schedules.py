"""The schedules of a workflow: how to visit them without repeats, and how to make one smaller."""

import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations
from random import Random


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """One way for a workflow's branches to go. Steps are named by their paths.

    Args:
        order: Of the running steps, the first in this list finishes next, or else the first in the flow.
        fail: The step that fails, on every attempt.

    Raises:
        TypeError: `order` is one string.
    """

    order: Sequence[str] = ()
    fail: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.order, str):
            raise TypeError(f"order takes a list of step paths, not {self.order!r}")
        object.__setattr__(self, "order", tuple(self.order))

    @property
    def size(self) -> int:
        """How many steps it names."""
        return len(self.order) + (self.fail is not None)

    def pick(self, running: Sequence[str]) -> str:
        """The step that finishes next.

        Args:
            running: The paths of the running steps, in flow order.
        """
        present = set(running)
        return next((path for path in self.order if path in present), running[0])

    def __repr__(self) -> str:
        given = {"order": self.order, "fail": self.fail}
        written = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in given.items() if value)
        return f"Schedule({', '.join(written)})"


class _ChoicePoint:
    """A moment at which one of several steps finishes next."""

    def __init__(self) -> None:
        self.width = 0
        self.after: dict[str, _ChoicePoint] = {}
        self.exhausted: set[str] = set()
        """The choices below which every order has been run."""


class Orders:
    """The finishing orders under one failure, or none.

    Each run is a random walk down the tree of choices that avoids what is exhausted. So no order runs twice, a small
    tree is covered whole, and a large one is sampled at every depth.
    """

    def __init__(self, fail: str | None, random: Random) -> None:
        self.fail = fail
        self.is_exhausted = False
        self._random = random
        self._here = self._root = _ChoicePoint()
        self._walk: list[tuple[_ChoicePoint, str]] = []

    def pick(self, running: Sequence[str]) -> str:
        point = self._here
        point.width = len(running)
        # Nothing is fresh only if the workflow behaves differently from one run to the next.
        path = self._random.choice([path for path in running if path not in point.exhausted] or running)
        self._walk.append((point, path))
        self._here = point.after.setdefault(path, _ChoicePoint())
        return path

    def end_run(self) -> None:
        walk, self._walk, self._here = self._walk, [], self._root
        for point, path in reversed(walk):
            point.exhausted.add(path)
            del point.after[path]
            if len(point.exhausted) < point.width:
                return
        self.is_exhausted = True


async def shrink(
    found: Schedule, paths: Sequence[str], breaks: Callable[[Schedule], Awaitable[bool]], max_runs: int
) -> Schedule:
    """The smallest schedule that still `breaks`, of those that two searches of `max_runs` each can reach."""
    runs, tried = 0, None
    while tried is not found:
        tried = found
        for smaller in islice(_with_parts_cut(found), max_runs - runs):
            runs += 1
            if await breaks(smaller):
                found = smaller
                break
    for smaller in islice(_smaller_than(found, paths), max_runs):
        if await breaks(smaller):
            return smaller
    return found


def _with_parts_cut(schedule: Schedule) -> Iterator[Schedule]:
    """The largest cuts first."""
    order, length = schedule.order, len(schedule.order)
    if schedule.fail is not None:
        yield Schedule(order=order)
    while length:
        for at in range(0, len(order), length):
            yield Schedule(order=(*order[:at], *order[at + length :]), fail=schedule.fail)
        length //= 2


def _smaller_than(schedule: Schedule, paths: Sequence[str]) -> Iterator[Schedule]:
    """The smallest first."""
    for size in range(schedule.size):
        yield from (Schedule(order=order) for order in permutations(paths, size))
        if schedule.fail is not None and size:
            yield from (Schedule(order=order, fail=schedule.fail) for order in permutations(paths, size - 1))
