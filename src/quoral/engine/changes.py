"""Lets a task wait for the store to change without missing a change that came just before."""

import asyncio

from quoral.core.clock import Clock, resolve


class Changes:
    def __init__(self, clock: Clock) -> None:
        self.version = 0
        """Read it before looking at the store, and pass it to `wait`."""
        self._clock = clock
        self._waiters: dict[asyncio.Future[None], None] = {}

    def bump(self) -> None:
        self.version += 1
        for waiter in self._waiters:
            resolve(waiter)

    async def wait(self, version: int, until: float | None = None) -> None:
        """Return once there has been a change since `version`, or at `until` on the app's clock."""
        if version != self.version:
            await asyncio.sleep(0)
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        timer = None if until is None else self._clock.call_at(until, lambda: resolve(waiter))
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if timer is not None:
                timer.cancel()
