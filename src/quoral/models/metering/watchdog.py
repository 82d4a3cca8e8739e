"""The time limits of one attempt, and the warning that it is taking long. The network keeps real time."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context, copy_context

from quoral.core.providers import ProviderLimits
from quoral.models.exchange import Fault, Progress

log = logging.getLogger("quoral")

LONG_WAIT = 60.0
"""Seconds. The first warning comes after this long, or after a quarter of a shorter timeout."""


class Watchdog:
    """One timer, which looks at the attempt's progress when something may be due."""

    def __init__(self, limits: ProviderLimits, progress: Progress, *, thinks: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._progress = progress
        self._thinks = thinks
        self._timeout = limits.timeout.total_seconds()
        self._stall_timeout = (limits.stall_timeout or limits.timeout / 2).total_seconds()
        self._warn_after = min(LONG_WAIT, self._timeout / 4)
        self._started = progress.heard_at = self._loop.time()
        self._problem: str | None = None
        self._context = copy_context()
        """The caller's, for log records."""

    @asynccontextmanager
    async def watch(self, where: str, step: str) -> AsyncIterator[None]:
        """Raises a billed `Fault` in place of the body once the attempt has taken too long or stalled."""
        try:
            async with asyncio.timeout(None) as deadline:
                self._look_later(deadline, where, step)
                try:
                    yield
                finally:
                    self._timer.cancel()
        except TimeoutError:
            problem = self._problem or f"no complete response within {self._timeout:g} s"
            raise Fault("transient", problem, is_billed=True) from None

    def _look_later(self, deadline: asyncio.Timeout, where: str, step: str) -> None:
        now = self._loop.time()
        stalls_at = self._progress.heard_at + self._stall_timeout
        next_look = self._started + min(self._warn_after, self._timeout)
        due = min(next_look, stalls_at if stalls_at > now else now + self._stall_timeout)
        # The loop keeps a cancelled timer's context, and the caller's holds its agent and its messages.
        self._timer = self._loop.call_at(due, self._context.run, self._look, deadline, where, step, context=Context())

    def _look(self, deadline: asyncio.Timeout, where: str, step: str) -> None:
        now, progress = self._loop.time(), self._progress
        if now >= self._started + self._timeout:
            deadline.reschedule(now)
            return
        # A model that thinks may show nothing until it has finished thinking.
        can_stall = progress.is_streamed and (progress.has_answer or not self._thinks)
        if can_stall and now >= progress.heard_at + self._stall_timeout:
            self._problem = f"the stream stalled: nothing arrived for {self._stall_timeout:g} s"
            deadline.reschedule(now)
            return
        if now >= self._started + self._warn_after:
            self._warn_after *= 2
            arrived = f"{progress.output_bytes:,} bytes have" if progress.output_bytes else "nothing has"
            waited = f"{step} has waited {now - self._started:.0f} s for {where}, and {arrived} arrived"
            log.warning("%s. The attempt times out at %g s", waited, self._timeout)
        self._look_later(deadline, where, step)
