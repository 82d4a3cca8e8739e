"""A caller's wait for the executions that are ahead of its own in a thread.

The one at the head may have nobody to run it: its process died, its caller left, or its pause was answered or has
expired while no worker serves. The waiting caller then runs it as a worker would, which keeps the thread in order.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context

from quoral.analysis.plan import Plan
from quoral.core.errors import FlowChangedError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog, versions_in
from quoral.dispatch.fitting import match_root
from quoral.dispatch.thread_waiters import ThreadWaiters
from quoral.engine.services import Services
from quoral.stores.contract import Summary

GRACE_SECONDS = 2.0
"""How long a head that has become ready is left to its own caller, or to a worker."""


class ThreadWait:
    def __init__(
        self, services: Services, thread: str, waiters: ThreadWaiters, follow: Callable[[str, Plan], Awaitable[object]]
    ) -> None:
        self._services = services
        self._thread = thread
        self._waiters = waiters
        self._follow = follow
        self._ready: tuple[str, float] | None = None
        """The head that was last seen ready, and when it had been written."""
        self._take_at = 0.0

    async def wait(self, own_id: str, version: int) -> None:
        """Return when the store has changed since `version`, or the head has been run as far as it goes.

        A caller that is behind another of this process leaves the head to that one, and sleeps through most changes.
        """
        if await self._waiters.sleep(self, own_id):
            return
        store, now = self._services.store, self._services.clock.time()
        head_id = await store.thread_head(self._thread)
        head = None if head_id is None or head_id == own_id else await store.summary(head_id)
        until = None
        if head is not None and not head.is_held:
            until = self._time_to_take(head, now) if head.is_ready or head.is_due(now) else head.wake_at
            if until is not None and until <= now:
                if await self._run(head):
                    return
                until = None
        await self._services.changes.wait(version, until)

    def _time_to_take(self, head: Summary, now: float) -> float:
        if self._ready != (head.id, head.updated_at):
            self._ready, self._take_at = (head.id, head.updated_at), now + GRACE_SECONDS
        return now if head.status is ExecutionStatus.INTERRUPTED else self._take_at

    async def _run(self, head: Summary) -> bool:
        """Whether this process has code that fits it."""
        services, plan = self._services, None
        with suppress(FlowChangedError):
            known = Catalog(reversed(versions_in(services.workflows, head.workflow)))
            plan = await match_root(services.store, known, head.id)
        if plan is None:
            services.warn_once(
                ("thread", head.id),
                f"the thread {self._thread!r} waits for execution {head.id}, and this app has no version of "
                f"{head.workflow} that can run it. Start a worker that has one, or cancel that execution",
            )
            return False

        async def follow() -> None:
            await self._follow(head.id, plan)

        # Its steps must not see the context variables of another execution's caller.
        await asyncio.create_task(follow(), context=Context())
        return True
