"""One owner's turn at an execution: from taking it up, through the interpreter, to the write that lets it go."""

import asyncio
from collections.abc import Iterable

from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.core.error_records import record_error
from quoral.core.errors import (
    ExecutionCancelledError,
    FlowChangedError,
    ProviderUnreachableError,
    RepeatedCrashError,
)
from quoral.core.statuses import ExecutionStatus
from quoral.engine.inbox import take_message
from quoral.engine.routing import route
from quoral.engine.services import Ending, Owner, Services
from quoral.engine.session import Session
from quoral.engine.slot import Slot
from quoral.engine.starts import model_version
from quoral.engine.takeovers import FREE_DEATHS, count_deaths, crash_error
from quoral.engine.walk import walk_until_stop
from quoral.journal import events as ev
from quoral.journal.index import is_queued, stands_alone
from quoral.stores.contract import Flow, Message, Release, Write

CALL_GRACE = 0.5
"""Real seconds for which a stopping execution waits for cancelled calls to say what they used."""
RECHECK_AFTER = 30.0
"""Seconds until workers try again what an error interrupted: an outage, or code that does not match."""


class Execution(Session):
    def __init__(
        self,
        services: Services,
        owner: Owner,
        execution_id: str,
        epoch: int,
        started: ev.ExecutionStarted,
        events: list[ev.Event],
    ) -> None:
        super().__init__(services, owner, execution_id, epoch, started, events)
        self.ending: asyncio.Future[Ending] = services.scribe.loop.create_future()
        self._callers: list[asyncio.Future[Ending]] = []
        self._taken: set[str] = set()
        self._last_words: Ending | None = None

    def begin(self, plan: Plan) -> None:
        """Run an execution that has no events yet, or only its start."""
        if not self.log.events:
            self._create(plan)
        self._interpret(plan)

    def enqueue(self, plan: Plan) -> None:
        """Store a new execution and leave it to a worker."""
        self._create(plan)
        stop = ev.ExecutionStopped(self.started.at, ExecutionStatus.QUEUED)
        self.log.add(stop)
        self._let_go(stop, Release(is_ready=True))

    def _create(self, plan: Plan) -> None:
        self.log.create(Flow(plan.digest, plan.shape))
        self.log.add(self.started)

    def resume(self, plan: Plan | None, mail: Iterable[Message]) -> None:
        """Go on from the records. Without the workflow's code, it can only journal its mail or be cancelled."""
        records, log = self.records, self.log
        last_stop, length, was_asked = records.stop, len(log.events), False
        deaths = count_deaths(self)
        if length == 1 and is_queued(self.started) and any(link.has_deadline for link in self.started.ancestors):
            log.add(ev.QueueEntered(self.started.at, "", self.id))  # As its parent recorded when it queued it.
        if (records.children or records.own_queue) and not records.has_ended:
            self.track_queue_time()
        for message in mail:
            self._taken.add(message.key)
            take_message(self, message, may_retry=True)
            was_asked |= isinstance(message.event, ev.ExecutionContinued)
        if records.stop is not None and records.has_ended:
            if was_asked:  # A parent that cancelled it too late dropped its report, and wants it after all.
                self._report(records.stop)
            self._let_go(records.stop, Release())
            return
        for key in tuple(records.open_calls):
            self.end_call(key, "lost")
        log.free_stale_holds()
        if records.is_cancel_requested:
            self._cancel()
        elif plan is not None and plan.digest == self.started.flow:
            log.add(self._continuation(plan, deaths))
            if deaths > FREE_DEATHS:
                self.abort(crash_error(self, deaths))
            else:
                self._interpret(plan)
        else:
            stop = ev.ExecutionStopped(self.clock.time(), ExecutionStatus.INTERRUPTED)
            if last_stop is None or last_stop.status is not stop.status or len(log.events) > length:
                log.add(stop)
            changed = FlowChangedError(f"{plan.name} has changed since execution {self.id} began") if plan else None
            self._let_go(stop, self._release_for(stop, changed), changed)

    async def wait_until_stored(self) -> None:
        """Wait for the first commit, or for its failure."""
        if not self.log.committed and self.log.failure is None:
            await asyncio.wait([asyncio.ensure_future(self.log.reach(self.log.added))])

    def await_ending(self) -> "asyncio.Future[Ending]":
        """`ending` for one caller, who may be cancelled. It wakes a turn sooner than through a shield."""
        if self.ending.done():
            return self.ending
        self._callers.append(self.services.scribe.loop.create_future())
        return self._callers[-1]

    def deliver(self, message: Message) -> None:
        """Take a message from the inbox. One that comes while the execution stops is left for its next owner."""
        if not self.is_stopping and message.key not in self._taken:
            self._taken.add(message.key)
            take_message(self, message, may_retry=False)
            if isinstance(message.event, ev.CancelRequested):
                self._cancel()

    def interrupt(self) -> None:
        self._stop_from_outside(ev.ExecutionStopped(self.clock.time(), ExecutionStatus.INTERRUPTED), None)

    def abort(self, error: BaseException) -> None:
        stop = ev.ExecutionStopped(self.clock.time(), ExecutionStatus.INTERRUPTED)
        if isinstance(error, RepeatedCrashError):
            stop = replace(stop, error=record_error(error), wake_at=error.retry_at)
        if self.log.failure is None:
            self._stop_from_outside(stop, error)
            return
        self._halt()
        for child in tuple(self.attached.values()):
            child.interrupt()
        if not self.ending.done():
            # A last write that failed may still have been stored.
            wake_at = None if self._last_words is None else self._last_words.wake_at
            self._end(Ending(stop, self.log.events, self.records.round, error, wake_at))

    def _end(self, ending: Ending) -> None:
        self.owner.ended(self)
        self.ending.set_result(ending)
        for caller in self._callers:
            if not caller.done():
                caller.set_result(ending)

    def _continuation(self, plan: Plan, deaths: int) -> ev.ExecutionContinued:
        records, models = self.records, model_version(self.services, plan)
        return ev.ExecutionContinued(
            self.clock.time(),
            prompt_version=None if plan.prompt_version == records.prompt_version else plan.prompt_version,
            model_version=None if models == records.model_version else models,
            deaths=deaths,
        )

    def _interpret(self, plan: Plan) -> None:
        self.plan = plan
        if plan.has_children or self.depth > 1:
            self.slot = Slot(self, self.track_queue_time())
        self.task = self.services.scribe.loop.create_task(self._run())

    def _cancel(self) -> None:
        error = ExecutionCancelledError(f"execution {self.id} was cancelled")
        stop = ev.ExecutionStopped(self.clock.time(), ExecutionStatus.CANCELLED, error=record_error(error))
        self._stop_from_outside(stop, error)

    def _stop_from_outside(self, stop: ev.ExecutionStopped, error: BaseException | None) -> None:
        """The interpreter may be stuck in a step that ignores cancellation, so another task does the closing."""
        if not self.is_stopping:
            self._halt()
            self.task = asyncio.get_running_loop().create_task(self._close(stop, error))

    def _halt(self) -> None:
        self.is_stopping = True
        if self.task is not None:
            self.task.cancel()
            self.services.abandon(self.task)
        self._drop_work()

    def _drop_work(self) -> None:
        for driver in tuple(self.drivers.values()):
            driver.close()
        for driver, _ in tuple(self.finishing.values()):
            driver.close()
        if self.slot is not None:
            self.slot.close()

    async def _run(self) -> None:
        error: BaseException | None
        try:
            stop, error = await walk_until_stop(self)
        except BaseException as crash:
            if self.is_stopping:
                return
            stop, error = ev.ExecutionStopped(self.clock.time(), ExecutionStatus.INTERRUPTED), crash
        if not self.is_stopping:
            self.is_stopping = True
            self._drop_work()
            await self._close(stop, error)

    async def _close(self, stop: ev.ExecutionStopped, error: BaseException | None) -> None:
        log = self.log
        if stop.status.has_ended:
            self.withdraw("")
        if self.records.open_calls:
            self.calls_ended = asyncio.get_running_loop().create_future()
            await asyncio.wait([self.calls_ended], timeout=CALL_GRACE)
            for key in tuple(self.records.open_calls):
                self.end_call(key, "cancelled")
        if self.records.children:
            await log.reach(log.added)  # This delivers the cancellations, which an interruption must not overtake.
            for child in tuple(self.attached.values()):
                child.interrupt()
            if others := [*self.errands, *(child.ending for child in self.attached.values())]:
                await asyncio.wait(others)
        if self._is_outage_in_map(stop):
            log.add(ev.ExecutionContinued(stop.at, is_retry=True))
            stop, error = replace(stop, status=ExecutionStatus.INTERRUPTED), None
        log.add(stop)
        self._report(stop)
        self._let_go(stop, self._release_for(stop, error), error)

    def _is_outage_in_map(self, stop: ev.ExecutionStopped) -> bool:
        """An unreachable provider says nothing about one input of a map, so the input is kept for later."""
        is_row = self.started.map_id is not None and self.depth == 1
        return is_row and stop.error is not None and stop.error.find(ProviderUnreachableError) is not None

    def _report(self, stop: ev.ExecutionStopped) -> None:
        """Tell the parent of a queued child. Any other parent is watching."""
        parent = self.started.ancestors[-1] if self.started.ancestors else None
        if parent is not None and parent.is_queued and (stop.status.has_ended or stop.status is ExecutionStatus.PAUSED):
            reported = ev.ChildReported(stop.at, parent.path, self.records.round, stop)
            for message in route(parent.execution_id, self.started.ancestors[:-1], reported, from_root=False):
                self.log.send(message)

    def _release_for(self, stop: ev.ExecutionStopped, error: BaseException | None) -> Release:
        if stop.status is ExecutionStatus.INTERRUPTED:
            is_clean = error is None and stop.error is None
            return Release(is_ready=True) if is_clean else Release(wake_at=stop.wake_at or stop.at + RECHECK_AFTER)
        ancestors = self.started.ancestors
        keeps_own_timer = not ancestors or (stands_alone(ancestors) and stop.status is ExecutionStatus.WAITING)
        return Release(wake_at=stop.wake_at if keeps_own_timer else None)

    def _let_go(self, stop: ev.ExecutionStopped, release: Release, error: BaseException | None = None) -> None:
        self.is_stopping = True
        self._last_words = Ending(stop, self.log.events, self.records.round, error, release.wake_at)
        self.log.close(release)

    def committed(self, write: Write) -> None:
        super().committed(write)
        if write.release is not None and self._last_words is not None:
            self._end(self._last_words)
