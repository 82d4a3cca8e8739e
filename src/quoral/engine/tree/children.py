"""The children of an execution, as their parent sees them.

A child is created in the commit that records its start. The parent then either runs it in this process, or leaves it to
a worker and waits for its report. Each start, continuation or retry has the next round number, which tells a report
that still holds from one that was sent before the child was told to go on.

A queued child whose last question has been answered runs no more code, so the parent finishes it without waiting for a
worker. Such answers then count in the order in which they were given, and a decision cancels none that the parent has.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from math import inf
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.core.errors import ChildFailedError, LeaseLostError, LimitError, StoreError
from quoral.core.paths import StepPath, branches_above
from quoral.core.runtime import Input, Suspended
from quoral.core.statuses import ExecutionStatus
from quoral.engine.lifecycle import Lifecycle
from quoral.engine.services import Services
from quoral.engine.tree.keep_alive import KeepAlive
from quoral.engine.tree.permits import Permit
from quoral.engine.tree.queue_time import QueueTime
from quoral.engine.variants import finished_output
from quoral.engine.wakeups import Wakeups
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev
from quoral.journal.replay import ChildRecord, LaunchRecord
from quoral.stores.contract import Child, Message, StoredFlow, Write


class LocalChild(Struct, frozen=True):
    """A child that runs in this process."""

    lifecycle: Lifecycle
    interrupt: Callable[[], None]


class Owner(Protocol):
    """What an execution asks of the process that holds it, which `dispatch` provides."""

    def adopt(self, child: Child, plan: Plan) -> LocalChild:
        """Run a child that a commit has just created for this owner."""

    async def attach(self, execution_id: str, plan: Plan) -> LocalChild:
        """Run a child that exists, as soon as no other owner holds it."""

    def sent(self, write: Write) -> Sequence["asyncio.Future[Any]"]:
        """Act on the messages and queued children of a commit. Gives the cancellations that are under way."""

    async def cancel(self, execution_id: str) -> bool:
        """Carry out the cancel request in an execution's inbox. False if another owner has it, and will."""

    async def fetch_mail(self) -> None:
        """Deliver the messages that are in the store now."""


class Children:
    def __init__(
        self,
        services: Services,
        owner: Owner,
        root_id: str,
        journal: JournalWriter,
        wakeups: Wakeups,
        permit: Permit,
        queue_time: QueueTime,
    ) -> None:
        self._clock = services.clock
        self._owner = owner
        self._journal = journal
        self._records = journal.replay.children
        self._wakeups = wakeups
        self._permit = permit
        self._queue_time = queue_time
        self._keep_alive = KeepAlive(services.keep_alive, services.clock, root_id, journal.events, wakeups)
        self._uncommitted: dict[str, tuple[Plan, Context]] = {}
        """Those that the next commit creates for this owner, with the context variables of their step."""
        self._local: dict[str, LocalChild] = {}
        """Those run in this process whose ending no branch has read. None may outlive this claim."""
        self._cancellations: list[asyncio.Future[Any]] = []

    @property
    def uncommitted_ids(self) -> list[str]:
        return list(self._uncommitted)

    def create(self, child_id: str, started: ev.ExecutionStarted, plan: Plan) -> None:
        link = started.ancestors[-1]
        self._add(
            ev.ChildStarted(started.at, link.path, child_id=child_id, workflow=plan.name, is_queued=link.is_queued)
        )
        self._add_effect(link.path, child_id, plan)
        self._journal.create_child(Child(child_id, started, StoredFlow(plan.digest, plan.shape)))
        if not link.is_queued:
            self._uncommitted[child_id] = plan, copy_context()
        elif any(each.has_deadline for each in started.ancestors):  # It queues until a worker takes it.
            self._add(ev.QueueEntered(started.at, link.path, child_id))

    async def output(self, path: StepPath, plan: Plan, terms: ev.Terms, check_may_start: Callable[[], None]) -> Input:
        """What the child at `path` gives. Raises its error, or `Suspended` while it is paused or elsewhere."""
        is_left_to_workers = False
        while True:
            self._wakeups.clear(path)
            child = self._records[path]
            if child.has_ended and not child.needs_retry:
                return _output(child, plan)
            check_may_start()
            if _must_continue(child, self._clock.time()):
                self._continue(child, terms)
                self._add_effect(path, child.started.child_id, plan)
            elif child.report is not None:
                raise Suspended([path], child.report.wake_at, is_paused=child.is_paused)
            elif child.started.is_queued and (is_left_to_workers or not child.has_final_answer):
                with self._permit.awaiting_child():
                    await self._keep_alive.wait(path)
                if self._wakeups.changed_at([path]) == inf:
                    raise Suspended([path], is_paused=False)
            else:
                is_left_to_workers = not await self._run_here(child.started, plan)

    def take(self, event: ev.PathEvent) -> None:
        """Journal a message about a child, unless it no longer applies."""
        child = self._records.get(event.path)
        if child is None or (isinstance(event, ev.ChildWoken) and child.is_cancelled):
            return
        if not isinstance(event, ev.ChildReported) or (
            event.child_id in ("", child.started.child_id) and child.accepts(event)
        ):
            self._add(event)
            self._wakeups.notify(event)

    def cancel(self, path: StepPath) -> None:
        now, started = self._clock.time(), self._records[path].started
        self._add(ev.ChildCancelled(now, path))
        effects = self._journal.replay.effects
        takes_undos = started.child_id in effects.open
        above = branches_above(self._journal.replay.launches, path)
        may_go_on = any(_may_be_retried(launch, index) for launch, index in above)
        if takes_undos and not may_go_on and started.child_id not in effects.pending:
            self._journal.add(ev.UndoRequested(now, path, started.child_id))
        self._journal.send(Message(started.child_id, f"cancel:{started.round}", ev.CancelRequested(now, takes_undos)))

    def committed(self, write: Write) -> None:
        for child in write.children:
            if child.id in self._uncommitted:
                plan, context = self._uncommitted.pop(child.id)
                self._local[child.id] = context.run(self._owner.adopt, child, plan)
        self._cancellations += self._owner.sent(write)

    def interrupt(self) -> None:
        for child in tuple(self._local.values()):
            child.interrupt()

    async def close(self) -> None:
        """Stop the children that run here, and wait until they and the cancellations are on disk."""
        await self._journal.flush()  # This delivers the cancellations, which an interruption must not overtake.
        self.interrupt()
        if others := [*self._cancellations, *(child.lifecycle.ending for child in self._local.values())]:
            await asyncio.wait(others)
        self._cancellations.clear()
        self._local.clear()

    def _add(self, event: ev.PathEvent) -> None:
        self._journal.add(event)
        if event.path in self._records:  # A closed journal takes no event.
            self._queue_time.update_child(event.path, event.at)

    def _add_effect(self, path: StepPath, child_id: str, plan: Plan) -> None:
        if plan.undos and child_id not in self._journal.replay.effects.open:
            self._journal.add(ev.EffectStarted(self._clock.time(), path, child_id, workflow=plan.name, step=""))

    def _continue(self, child: ChildRecord, terms: ev.Terms) -> None:
        now, is_retry = self._clock.time(), child.needs_retry or child.is_cancelled
        started = replace(child.started, at=now, round=child.started.round + 1, is_retry=is_retry)
        self._add(started)
        event = ev.ExecutionContinued(now, is_retry=is_retry, round=started.round, terms=terms)
        self._journal.send(Message(started.child_id, f"round:{started.round}", event, wakes=started.is_queued))

    async def _run_here(self, started: ev.ChildStarted, plan: Plan) -> bool:
        """Run the child in this process until it stops, and record how. False if it was interrupted."""
        child_id = started.child_id
        try:
            with self._permit.awaiting_child():
                await self._journal.flush()
                await self._journal.confirm_lease(self._clock)  # A replaced parent would take it from its successor.
                child = self._local[child_id] = self._local.get(child_id) or await self._owner.attach(child_id, plan)
                ending = await child.lifecycle.wait()
                self._local.pop(child_id, None)
        except StoreError as error:
            raise self._journal.abort(error) from None
        if ending.stop.status not in (ExecutionStatus.INTERRUPTED, ExecutionStatus.UNDOING):
            self.take(ev.ChildReported(ending.stop.at, started.path, round=ending.round, stop=ending.stop))
            return True
        if ending.error is not None and not started.is_queued and not isinstance(ending.error, LeaseLostError):
            raise self._journal.abort(ending.error)
        return False


def _may_be_retried(launch: LaunchRecord, index: int) -> bool:
    """Whether the launch has failed, or has stopped the branch and may fail. Its outcome then says what is undone."""
    if launch.decided is not None:
        return not launch.decided.is_reached
    return any(type(event) is ev.BranchEnded and event.index == index for event in launch.history[-1:])


def _must_continue(child: ChildRecord, now: float) -> bool:
    is_due = child.report is not None and child.report.wake_at is not None and child.report.wake_at <= now
    return is_due or child.is_woken or child.needs_retry or child.is_cancelled


def _output(child: ChildRecord, plan: Plan) -> Input:
    stop = child.report
    assert stop is not None
    if stop.status is ExecutionStatus.FINISHED:
        return finished_output(plan, stop)
    assert stop.error is not None
    cause = stop.error.restore()
    if isinstance(cause, LimitError):
        raise cause
    raise ChildFailedError(stop.error.message, child_id=child.started.child_id) from cause
