"""What the frames of one execution share while an owner drives it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import Context
from hashlib import blake2b
from typing import Any

from quoral.analysis.plan import Plan
from quoral.core.clock import resolve
from quoral.core.errors import StoreError
from quoral.core.money import Amount, Line, Refusal, Usage
from quoral.core.runtime import CallOutcome
from quoral.engine.lingering import Lingering
from quoral.engine.log import Log
from quoral.engine.queue_time import QueueTime
from quoral.engine.services import Owner, Running, Services
from quoral.engine.slot import Share, Slot
from quoral.journal import events as ev
from quoral.journal.index import map_pool, root_of
from quoral.journal.records import Records, prefixes
from quoral.launch.driver import Driver
from quoral.stores.contract import Message, Write

TRUST_SECONDS = 1.0
"""An owner whose latest write is older than this may have been frozen, and replaced."""


class Session(ABC):
    plan: Plan
    """Set unless the execution is only being cancelled, which needs no code."""

    def __init__(
        self,
        services: Services,
        owner: Owner,
        execution_id: str,
        epoch: int,
        started: ev.ExecutionStarted,
        events: list[ev.Event],
    ) -> None:
        self.services = services
        self.owner = owner
        self.clock = services.clock
        self.id = execution_id
        self.started = started
        self.root_id = root_of(execution_id, started)
        self.depth = len(started.ancestors) + 1
        self.records = Records(events)
        pools = (execution_id, *[link.execution_id for link in started.ancestors])
        if started.map_id is not None:
            pools += (map_pool(started.map_id),)
        self.log = Log(
            self, services.store, services.scribe, Write(execution_id, epoch, len(events), [], pools), events
        )
        self.is_stopping = False
        self.task: asyncio.Task[None] | None = None
        self.slot: Slot | None = None
        self.lingering: Lingering | None = None
        self.steps_since_yield = 0
        self.trusted_until = started.at + TRUST_SECONDS
        """From then on, work starts only after `confirm_lease`."""
        self.watchers: dict[str, Callable[[], None]] = {}
        """Who to wake on news of each pause or child."""
        self.drivers: dict[str, Driver] = {}
        """The launches that are being driven to their decision."""
        self.finishing: dict[str, tuple[Driver, float]] = {}
        """Decided launches whose losers run on, and when their grace ends."""
        self.unborn: dict[str, tuple[Plan, Context]] = {}
        """The children that the next commit creates for this owner, with the context variables of their step."""
        self.attached: dict[str, Running] = {}
        """The children run in this process whose ending no branch has read. None may outlive this turn."""
        self.cancel_requests: list[str] = []
        self.errands: list[asyncio.Future[Any]] = []
        self.calls_ended: asyncio.Future[None] | None = None
        self.holds: set[str] = set()
        self._keys = 0
        self._queue_time: QueueTime | None = None
        self.log.fold = self.records.apply

    @abstractmethod
    def abort(self, error: BaseException) -> None:
        """Stop at once and leave the execution to be continued."""

    async def confirm_lease(self) -> None:
        """Make a fenced write. If it is refused, the caller is cancelled."""
        asked_at = self.clock.time()
        await self.log.reach(self.log.touch())
        self.trusted_until = asked_at + TRUST_SECONDS

    def digest(self, *parts: object) -> str:
        """A short name that is the same whenever this execution gives the same parts."""
        return blake2b(repr((self.id, self.started.at, *parts)).encode(), digest_size=10).hexdigest()

    def new_key(self) -> str:
        self._keys += 1
        return f"{self.log.epoch}.{self._keys}"

    async def reserve(self, key: str, amount: Amount, lines: Sequence[Line]) -> Refusal | None:
        """A hold that is granted after its caller was cancelled is freed again."""
        attempt = asyncio.ensure_future(self.services.store.reserve(self.id, self.log.epoch, key, amount, lines))
        try:
            return await asyncio.shield(attempt)
        except asyncio.CancelledError:
            attempt.add_done_callback(lambda _: self.log.free(key))
            self.services.abandon(attempt)
            raise

    def release(self, key: str) -> None:
        if key in self.holds:
            self.holds.remove(key)
            self.log.free(key)

    def store_failed(self, error: StoreError) -> asyncio.CancelledError:
        """A store's failure is no step's fault: it stops the execution, and the step sees a cancellation."""
        self.abort(error)
        return asyncio.CancelledError()

    def end_call(self, key: str, outcome: CallOutcome, usage: Usage | None = None) -> None:
        call = self.records.open_calls.get(key)
        if call is not None:
            self.log.add(ev.CallEnded(self.clock.time(), call.path, key, outcome, usage or call.estimate))
            if self.calls_ended is not None and not self.records.open_calls:
                resolve(self.calls_ended)
        self.release(key)

    def has_news(self, waits: Sequence[str]) -> bool:
        return not self.records.news.keys().isdisjoint(waits)

    def track_queue_time(self) -> QueueTime:
        if self._queue_time is None:
            self._queue_time = tracker = QueueTime(
                self.id, self.started.ancestors, self.records, self.log, self.clock.time(), self._deadline_resumed
            )
            records = self.records

            def fold(event: ev.Event) -> None:
                records.apply(event)
                tracker.follow(event)

            self.log.fold = fold
        return self._queue_time

    def _deadline_resumed(self, path: str, index: int | None) -> None:
        if path in self.drivers:
            self.services.scribe.loop.call_soon(self.drivers[path].deadline_moved, index)

    def share(self, path: str) -> AbstractAsyncContextManager[None]:
        """The use of the execution's slot by the work at `path`."""
        return nullcontext() if self.slot is None else Share(self.slot, path)

    def withdraw(self, path: str, *, spares_losers: bool = False) -> None:
        """Close the pauses and cancel the children at or below `path`."""
        now = self.clock.time()
        for below in self.records.open_below(path):
            pause, child = self.records.pauses.get(below), self.records.children.get(below)
            if pause is not None and pause.is_open:
                self.log.add(ev.PauseClosed(now, below, pause.opened.id, "withdrawn"))
            if child is None or (child.report is not None and child.report.status.has_ended):
                continue
            if child.is_paused or not (spares_losers and self._may_finish(below, path)):
                self.log.add(ev.ChildCancelled(now, below))
                key = f"cancel:{child.started.round}"
                self.log.send(Message(child.started.child_id, key, ev.CancelRequested(now)))

    def _may_finish(self, path: str, top: str) -> bool:
        launches = (self.records.launches.get(prefix) for prefix in prefixes(path) if len(prefix) >= len(top))
        return any(launch and launch.decided and launch.started.losers_finish for launch in launches)

    def committed(self, write: Write) -> None:
        listeners = self.services.listeners
        if write.events:
            self.trusted_until = write.events[-1].at + TRUST_SECONDS
            if listeners.is_active:
                listeners.publish(self.id, self.root_id, write.position, write.events)
        for child in write.children:
            if child.id in self.unborn:
                plan, context = self.unborn.pop(child.id)
                self.attached[child.id] = context.run(self.owner.adopt, child, plan)
        if write.messages or write.children:
            self.errands.extend(self.owner.sent(write))
