"""Figures that take many journals to work out. Their page answers at once, and shows them when they are ready."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from math import inf
from typing import Any, Generic, TypeVar

from msgspec import Struct

from quoral.studio.visit import Visit

T = TypeVar("T")
PATIENCE_SECONDS = 0.1
"""How long a page waits for its report."""
KEPT_SECONDS = 3.0
KEPT_PER_WORK = 10
"""A slow report is shown again for that long, and for so many times what it took, so that its links are quick."""
MOST_KEPT = 4


class Report(Struct, Generic[T]):
    task: "asyncio.Task[T]"
    as_of: float
    stale_at: float = inf

    @property
    def is_ready(self) -> bool:
        return self.task.done()

    @property
    def value(self) -> T:
        """Raises what working it out raised."""
        return self.task.result()


class Reports:
    def __init__(self) -> None:
        self._slow: dict[Hashable, Report[Any]] = {}

    async def get(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]], now: float) -> Report[T]:
        report = self._slow.pop(key, None)
        if report is None or time.monotonic() > report.stale_at:
            report = _begin(work(), now)
            await asyncio.wait([report.task], timeout=PATIENCE_SECONDS)
            if report.is_ready:
                return report
        self._slow[key] = report
        if len(self._slow) > MOST_KEPT:
            self._slow.pop(next(iter(self._slow))).task.cancel()
        return report


async def report_for(visit: Visit, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> Report[T]:
    """The report under `key`, which `work` makes unless it is being made or is fresh."""
    reports: Reports = visit.request.app.state.reports
    return await reports.get(key, work, visit.now)


def _begin(work: Coroutine[Any, Any, T], now: float) -> Report[T]:
    report, began = Report(asyncio.create_task(work), now), time.monotonic()

    def ended(task: "asyncio.Task[T]") -> None:
        report.stale_at = time.monotonic() + KEPT_SECONDS + KEPT_PER_WORK * (time.monotonic() - began)
        if not task.cancelled():
            task.exception()  # Its page shows it. If nobody comes back, it need not be logged.

    report.task.add_done_callback(ended)
    return report
