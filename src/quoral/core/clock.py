"""The one source of time for deadlines, timeouts and events. Leases use the store's clock instead."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """Real time. `quoral.testing.VirtualClock` replaces it in tests."""

    def time(self) -> float:
        """Seconds since the Unix epoch."""
        return time.time()

    def monotonic(self) -> float:
        """Seconds since some fixed moment. Unlike `time()`, it never jumps."""
        return time.monotonic()

    def now(self) -> datetime:
        """The current time, in UTC."""
        return datetime.fromtimestamp(self.time(), UTC)

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        """Run `callback` on the event loop once `time()` reaches `when`."""
        return asyncio.get_running_loop().call_later(when - self.time(), callback)

    async def sleep(self, duration: timedelta) -> None:
        """Wait for `duration`. Raises `TypeError` if it is not a `timedelta`."""
        if not isinstance(duration, timedelta):
            raise TypeError(f"sleep takes a duration such as seconds(30), not {duration!r}")
        woken = asyncio.get_running_loop().create_future()
        timer = self.call_at(self.time() + duration.total_seconds(), lambda: resolve(woken))
        try:
            await woken
        finally:
            timer.cancel()

    def defer_to(self, is_busy: Callable[[], bool]) -> None:
        """Keep virtual time still while `is_busy` reports work outside the event loop, such as a commit."""


def resolve(signal: "asyncio.Future[None]") -> None:
    """Wake whoever awaits `signal`, unless it was already woken or cancelled."""
    if not signal.done():
        signal.set_result(None)
