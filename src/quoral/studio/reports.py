"""Figures that take many journals to work out. Their page answers at once, and shows them when they are ready."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from msgspec import Struct

from quoral.studio.visit import Visit

T = TypeVar("T")
PATIENCE_SECONDS = 0.1
"""How long a page waits for its report."""
KEPT_SECONDS = 30.0
"""How long a report that was slow is shown again, so that its links and pages are quick and agree with it."""
MOST_KEPT = 4


class Report(Struct, Generic[T]):
    task: "asyncio.Task[T]"
    as_of: float
    first_shown_at: float | None = None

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
        if report is not None and report.is_ready:
            report.first_shown_at = report.first_shown_at or time.monotonic()
        if report is None or _is_stale(report):
            report = Report(asyncio.create_task(work()), now)
            report.task.add_done_callback(lambda task: task.cancelled() or task.exception())  # Nobody may come back.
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


def _is_stale(report: Report[Any]) -> bool:
    return report.first_shown_at is not None and time.monotonic() - report.first_shown_at > KEPT_SECONDS
