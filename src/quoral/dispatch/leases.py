"""Dispatch by the store alone: whoever claims a ready execution runs it, under its own lease.

A caller runs the root that it starts, and claims it again whenever it becomes ready. A worker has one `_Claimer` for
all its workflows; a caller whose tree has queued children has one for that tree. A claimer takes ready executions while
it has free slots, and otherwise sleeps until the store changes or the next timer is due.
"""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from quoral.analysis.plan import Plan
from quoral.core.errors import LeaseLostError, RepeatedCrashError, StoreError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.dispatcher import Dispatcher
from quoral.dispatch.matcher import Matcher
from quoral.dispatch.runner import RETRY_DELAY, SPARE_SLOTS, Runner, endings_of, log_ending, logger
from quoral.dispatch.thread_wait import ThreadWait
from quoral.dispatch.thread_waiters import ThreadWaiters
from quoral.engine.execution import Execution
from quoral.engine.lifecycle import Ending
from quoral.journal.events import ExecutionStarted
from quoral.stores.contract import StoreGoneError

CLAIM_BATCH = 4
"""Few at a time, so that a burst of queued children spreads over the workers."""


class LeaseDispatcher(Dispatcher):
    def __init__(self, runner: Runner, served: Catalog) -> None:
        super().__init__(runner)
        self._served = served
        self._waiters: dict[str, ThreadWaiters] = {}

    def begin(self, execution_id: str, plan: Plan, started: ExecutionStarted) -> Execution:
        execution = self.runner.create(execution_id, started, plan)
        execution.begin()
        return execution

    def follow(self, root_id: str, plan: Plan, first: Execution | None = None) -> Awaitable[Ending | None]:
        return (self._follow_and_claim if plan.is_spread else self._follow)(root_id, plan, first)

    async def _follow_and_claim(self, root_id: str, plan: Plan, first: Execution | None) -> Ending | None:
        """The caller is a worker for its own tree, so queued children run even when nobody serves.

        It takes the app's other versions too: a child may have gone on under older code while its parent moved.
        """
        catalog = Catalog()
        catalog.add([*self._served.every(), *Catalog([plan]).every()])
        claimer = _Claimer(self.runner, catalog, max(plan.max_concurrent_executions, CLAIM_BATCH), root_id)
        try:
            return await self._follow(root_id, plan, first)
        finally:
            await claimer.stop()

    async def _follow(
        self, root_id: str, plan: Plan, taken: Execution | None, in_thread: ThreadWait | None = None
    ) -> Ending | None:
        runner, services = self.runner, self.runner.services
        while True:
            execution = taken or runner.live.get(root_id)
            if execution is not None:
                try:
                    ending = await execution.lifecycle.wait()
                except asyncio.CancelledError:
                    if taken is not None:
                        execution.interrupt()
                        await asyncio.wait([execution.lifecycle.ending])
                    raise
                goes_on = isinstance(ending.error, LeaseLostError | RepeatedCrashError)  # Only workers back off.
                is_interrupted = taken is not None and ending.stop.status is ExecutionStatus.INTERRUPTED and not goes_on
                if is_interrupted or (ending.stop.status.has_ended and taken is not None):
                    return ending
            if runner.is_closing:
                return None
            taken, version = None, services.changes.version
            summary = await self.summary(root_id)
            is_due = summary.is_due(services.clock.time())
            if summary.is_at_rest and not is_due:
                return None
            if not summary.is_held and (is_due or summary.is_ready or summary.status is ExecutionStatus.INTERRUPTED):
                taken = await runner.claim(root_id, plan)
            elif summary.thread is not None and summary.status is ExecutionStatus.QUEUED and not summary.is_held:
                if in_thread is None:  # It stays among the thread's waiters for as long as it is followed.
                    with self._waiting_in(summary.thread) as joined:
                        await joined.wait(root_id, version)
                        return await self._follow(root_id, plan, None, joined)
                await in_thread.wait(root_id, version)
            elif root_id not in runner.live:
                await services.changes.wait(version, None if summary.is_held else summary.wake_at)

    @contextmanager
    def _waiting_in(self, thread: str) -> Iterator[ThreadWait]:
        waiters = self._waiters.setdefault(thread, ThreadWaiters(self.runner, thread))
        wait = ThreadWait(self.runner.services, thread, waiters, self.follow)
        try:
            with waiters.joined(wait):
                yield wait
        finally:
            if not waiters:
                del self._waiters[thread]

    async def serve(self, catalog: Catalog, *, max_executions: int, stop: asyncio.Event, grace: float) -> None:
        claimer = _Claimer(self.runner, catalog, max_executions, None)
        try:
            await claimer.claim_until(stop)
            if claimer.running:
                await asyncio.wait(endings_of(claimer.running), timeout=grace)
        finally:
            await claimer.stop()


class _Claimer:
    """Claims ready executions, of one tree or of all, while it has free slots."""

    def __init__(self, runner: Runner, catalog: Catalog, slots: int, root_id: str | None) -> None:
        self.running: dict[Execution, None] = {}
        self._runner = runner
        self._matcher = Matcher(runner, catalog)
        self._slots = slots
        self._spare = SPARE_SLOTS if any(plan.is_spread for plan in catalog.every()) else 0
        self._root_id = root_id
        self._is_worker = root_id is None
        self._wake_at: float | None = None
        self._knows_wake_at = False
        """A claimer of one tree asks again only when that time has passed, or it has set a timer itself."""
        self._task = runner.spawn(self._claim_forever())

    async def claim_until(self, stop: asyncio.Event) -> None:
        """Ends early if the app closes, and raises what broke the claiming: a worker never idles unnoticed."""
        stopped = asyncio.create_task(stop.wait())
        waits: list[asyncio.Task[Any]] = [stopped, self._task]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopped.cancel()
        if not self._task.cancel() and not self._task.cancelled():
            self._task.result()

    async def stop(self) -> None:
        self._task.cancel()
        for execution in self.running:
            execution.interrupt()
        ends: list[asyncio.Future[Any]] = [self._task, *endings_of(self.running)]
        await (self._runner.wait_for_last_writes(ends) if self._is_worker else asyncio.wait(ends))

    async def _claim_forever(self) -> None:
        while not self._runner.is_closing:
            try:
                await self._claim_or_wait()
            except StoreError as error:
                if self._is_worker and isinstance(error, StoreGoneError):
                    raise
                self._knows_wake_at = False
                logger.warning("could not look for work: %s", error)
                await asyncio.sleep(RETRY_DELAY)

    async def _claim_or_wait(self) -> None:
        changes = self._runner.services.changes
        version, until, now = changes.version, None, self._runner.services.clock.time()
        is_full = len(self.running) >= self._slots
        if (free_slots := self._slots + (self._spare if is_full else 0) - len(self.running)) > 0:
            taken = await self._matcher.claim_ready(
                min(free_slots, CLAIM_BATCH), root_id=self._root_id, only_waiting=is_full
            )
            for execution in taken:
                self.running[execution] = None
                execution.lifecycle.ending.add_done_callback(partial(self._ended, execution))
            if taken:
                return
            until = await self._next_wake(now, only_waiting=is_full)
        await changes.wait(version, until)

    async def _next_wake(self, looked_at: float, *, only_waiting: bool) -> float | None:
        after = looked_at if self._matcher.has_refused else None  # A timer that was refused stays due.
        next_wake = partial(
            self._runner.store.next_wake, list(self._matcher.catalog), root_id=self._root_id, after=after
        )
        if only_waiting:
            return await next_wake(only_waiting=True)
        has_passed = self._wake_at is not None and self._wake_at <= self._runner.services.clock.time()
        if has_passed or not self._knows_wake_at:
            self._knows_wake_at = self._root_id is not None
            self._wake_at = await next_wake()
        return self._wake_at

    def _ended(self, execution: Execution, ending: "asyncio.Future[Ending]") -> None:
        services, ended = self._runner.services, ending.result()
        del self.running[execution]
        services.changes.bump()
        if ended.wake_at is not None:
            self._knows_wake_at = False
        log_ending(execution.id, ended, with_failures=self._is_worker)
