"""The queue in front of one provider, inside one app.

At most `window` calls are open, and the rest wait in order. A 429 stops the whole queue for one shared,
jittered pause and halves the window; the calls that were already out when it came do not do so again. Each
answer then widens the window a little. So does time: slow calls may fill a narrowed window for minutes, so when the
queue has stood still for a second, one more call goes out. When pause after pause brings no answer and no other
call is open, everything that waits fails.
"""

import asyncio
import random
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from quoral.core.clock import Clock, Timer
from quoral.core.money import Limit, PoolLimit
from quoral.core.providers import ProviderLimits
from quoral.models.exchange import Fault

DEFAULT_CONCURRENT_CALLS = 100
FIRST_BACKOFF = 0.25
LONGEST_BACKOFF = 30.0
MAX_PAUSES = 14
"""In a row without an answer. Together they last at least two minutes, which outlasts a limit by the minute."""
PROBE_AFTER = 1.0
"""Seconds that the queue stands still, behind a narrowed window, before it lets one more call out."""


class RateLimiter:
    def __init__(self, provider: str, limits: ProviderLimits, width: float, clock: Clock) -> None:
        self.limits = limits
        self.pool = f"provider:{provider}"
        slots = limits.max_concurrent_calls
        self.slot_limits = (PoolLimit(self.pool, Limit(calls=slots), lapses=True),) if slots else ()
        self.round = 0
        """How many pauses there have been. A call notes it when it is sent."""
        self.sent = 0
        """How many calls have been sent, which numbers them."""
        self.last_answered = 0
        """The highest number of a call that was answered."""
        self.throttle: Fault | None = None
        """The last 429, until a call is answered or the queue gives up."""
        self._clock = clock
        self._width = self._window = slots or width
        self._open = 0
        self._waiters: deque[asyncio.Future[Fault | None]] = deque()
        self._pauses = 0
        self._paused_until = 0.0
        self._timer: Timer | None = None
        self._probe_timer: Timer | None = None

    @asynccontextmanager
    async def slot(self, *, is_retry: bool) -> AsyncIterator[None]:
        """Wait for a slot and hold it. A retry goes to the front. Raises `Fault` if the queue gives up."""
        if not self._waiters and self._has_room():
            self._open += 1
        else:
            await self._queue(is_retry)
        try:
            yield
        finally:
            self._leave()

    @asynccontextmanager
    async def stepping_aside(self) -> AsyncIterator[None]:
        """Give up a slot while its call waits for a hold, so that calls under other budgets go on."""
        is_back = False
        self._leave()
        try:
            yield
            with suppress(Fault):  # If the queue has given up meanwhile, the call's own attempt finds out why.
                await self._queue(is_retry=True)
                is_back = True
        finally:
            self._open += not is_back

    async def _queue(self, is_retry: bool) -> None:
        admitted: asyncio.Future[Fault | None] = asyncio.get_running_loop().create_future()
        (self._waiters.appendleft if is_retry else self._waiters.append)(admitted)
        self._admit()
        try:
            fault = await admitted
        except asyncio.CancelledError:
            if admitted.done() and not admitted.cancelled() and admitted.result() is None:
                self._leave()
            raise
        if fault is not None:
            raise Fault("throttled", str(fault))

    def _leave(self) -> None:
        self._open -= 1
        self._admit()

    async def wait_out_pause(self) -> None:
        """For a call that took its slot before the pause began."""
        while self._timer is not None and (left := self._paused_until - self._clock.time()) > 1e-3:
            await self._clock.sleep(timedelta(seconds=left))

    def note_sent(self) -> int:
        """Gives the call's number."""
        self.sent += 1
        return self.sent

    def note_answer(self, number: int) -> None:
        self.last_answered = max(self.last_answered, number)
        self._pauses, self.throttle = 0, None
        self._window = min(self._window + max(0.1, 1 / self._window), self._width)

    def note_throttle(self, fault: Fault, sent_in_round: int) -> bool:
        """Slow the queue down. Gives whether it is worth trying again."""
        self.throttle = fault
        if sent_in_round == self.round:
            self.round += 1
            self._pauses += 1
            self._window = max(min(self._window, self._open) / 2, 1)
            if self._is_exhausted():
                return False
            self._pause(self.backoff(self._pauses, fault))
        elif fault.retry_after and self._clock.time() + self._honoured(fault) > self._paused_until:
            self._pause(self.backoff(1, fault))
        return True

    def backoff(self, failures: int, fault: Fault) -> float:
        """Seconds to wait after so many failures in a row: never less than the provider asked for."""
        ceiling = min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 20), LONGEST_BACKOFF)
        return max(self._honoured(fault), ceiling / 2) + random.uniform(0, ceiling / 2)

    def _honoured(self, fault: Fault) -> float:
        return min(fault.retry_after or 0, self.limits.max_retry_after.total_seconds())

    def _has_room(self) -> bool:
        return self._timer is None and self._open + 1 <= self._window

    def _admit(self) -> None:
        while self._waiters and self._has_room():
            self._admit_next()
        if self._waiters and self._probe_timer is None and self._may_probe():
            self._probe_timer = self._clock.call_at(self._clock.time() + PROBE_AFTER, self._probe)

    def _admit_next(self) -> None:
        self._cancel_probe()
        while self._waiters:
            waiter = self._waiters.popleft()
            if not waiter.done():
                self._open += 1
                waiter.set_result(None)
                return

    def _may_probe(self) -> bool:
        return self._timer is None and self._open < self._width and self._pauses < MAX_PAUSES

    def _probe(self) -> None:
        self._window = min(self._window + 1, self._width)
        self._admit_next()
        self._admit()

    def _cancel_probe(self) -> None:
        if self._probe_timer is not None:
            self._probe_timer.cancel()
            self._probe_timer = None

    def _pause(self, seconds: float) -> None:
        self._cancel_probe()
        if self._timer is not None:
            self._timer.cancel()
        self._paused_until = max(self._paused_until, self._clock.time() + seconds)
        self._timer = self._clock.call_at(self._paused_until, self._resume)

    def _resume(self) -> None:
        self._timer = None
        self._admit()

    def _is_exhausted(self) -> bool:
        return self._pauses > MAX_PAUSES and self._open <= 1

    def note_outage(self, fault: Fault) -> None:
        """Fail every call that waits, if pause after pause has brought no answer."""
        if not self._is_exhausted():
            return
        self._pauses, self.throttle = 0, None
        while self._waiters:
            waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(fault)
