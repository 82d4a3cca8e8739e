"""The launches of one execution that still have branches running."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from quoral.core.money import PoolLimit
from quoral.core.paths import StepPath, prefixes
from quoral.core.runtime import Suspended
from quoral.launch.driver import Driver


class OpenLaunches:
    __slots__ = ("_awaited_budgets", "_finishing", "_undecided")

    def __init__(self) -> None:
        self._undecided: dict[StepPath, Driver] = {}
        self._finishing: dict[StepPath, tuple[Driver, float]] = {}
        """Decided launches whose losers run on, and when their grace ends."""
        self._awaited_budgets: dict[StepPath, PoolLimit] = {}

    def driving(self, path: StepPath, driver: Driver) -> "_Driving":
        """Counts the launch as undecided inside a `with`."""
        return _Driving(self, path, driver)

    @contextmanager
    def set_aside(self, path: StepPath) -> Iterator[None]:
        """Keep the launch at `path` open while its execution is released."""
        driver = self._undecided.pop(path)
        try:
            yield
        finally:
            self._undecided[path] = driver

    def note_budget_wait(self, path: StepPath, budget: PoolLimit) -> None:
        self._awaited_budgets.update((above, budget) for above in prefixes(path) if above in self._undecided)

    def awaited_budget(self, path: StepPath) -> PoolLimit | None:
        """A budget for which a call in the undecided launch at `path` has had to wait."""
        return self._awaited_budgets.get(path)

    def deadline_moved(self, path: StepPath, index: int | None) -> None:
        if path in self._undecided:  # The driver may be what moved it, so it hears once it is done.
            asyncio.get_running_loop().call_soon(self._undecided[path].deadline_moved, index)

    def has_losers(self, path: StepPath | None = None) -> bool:
        """Whether the losers of the launch at `path` run on, or those of any."""
        return bool(self._finishing) if path is None else path in self._finishing

    def let_losers_finish(self, path: StepPath, driver: Driver, until: float) -> None:
        self._finishing.setdefault(path, (driver, until))

    async def outwait_losers(self, leave: "asyncio.Future[None]") -> None:
        """Wait until no loser runs in this process, unless `leave` is done first."""
        for driver, until in tuple(self._finishing.values()):
            await driver.outwait_losers(until, leave)

    async def finish_losers(self) -> list[Suspended]:
        """Wait for the losers, then cancel those past their grace. Gives those that work elsewhere."""
        elsewhere = []
        while self._finishing:
            path, (driver, until) = next(iter(self._finishing.items()))
            try:
                await driver.finish_losers(until)
            except Suspended as suspended:
                elsewhere.append(suspended)
            del self._finishing[path]
        return elsewhere

    def close(self) -> None:
        for driver in tuple(self._undecided.values()):
            driver.close()
        for driver, _ in tuple(self._finishing.values()):
            driver.close()


class _Driving(Struct):
    launches: OpenLaunches
    path: StepPath
    driver: Driver

    def __enter__(self) -> None:
        self.launches._undecided[self.path] = self.driver

    def __exit__(self, *_: object) -> None:
        del self.launches._undecided[self.path]
        self.launches._awaited_budgets.pop(self.path, None)
