"""The tables of the memory store, which several owners may share."""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterator, Sequence
from datetime import date
from heapq import merge
from itertools import count, groupby, islice, takewhile
from math import inf
from operator import attrgetter
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from quoral.core.clock import Clock
from quoral.core.money import PoolLimit
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import written_tags
from quoral.journal.accounts import spend_by_day, spend_by_keyed_pool
from quoral.journal.events import Event, ExecutionStarted, PauseAnswered, PauseOpened
from quoral.journal.index import (
    NO_UNITS,
    QUEUED,
    RUNNING,
    Changes,
    PauseEvent,
    StatusChange,
    Units,
    asks_for_retry,
    is_queued,
    parent_of,
    root_of,
    stands_alone,
    state_after,
)
from quoral.stores.contract import BatchInputs, Child, Message, StoredFlow, StoredPause, Write
from quoral.stores.filters import ReadyFilters
from quoral.stores.limits import PoolUsage
from quoral.stores.threads import ThreadChange
from quoral.stores.watchers import Topics, Watchers

_by_age = attrgetter("number")
_by_wake = attrgetter("wake_at", "number")


class MemoryOwner(Struct, eq=False):
    expires_at: float = inf
    held: dict[str, "ExecutionRow"] = {}
    id: str = ""


class Hold(Struct, frozen=True):
    epoch: int
    units: Units
    pools: tuple[str, ...]


class ExecutionRow(Struct, eq=False, gc=False):
    """One execution. Once it has ended, its events are a tuple, which the garbage collector passes over."""

    id: str
    number: int
    started: ExecutionStarted
    events: Sequence[Event]
    outcome: StatusChange
    root_id: str
    parent_id: str | None
    map_id: str | None
    flow: str
    epoch: int = 0
    owner: MemoryOwner | None = None
    is_ready: bool = False
    wake_at: float | None = None
    thread_length: int | None = None
    """How many exchanges its thread held when it left the queue."""
    waking_mail: int = 0
    """How many messages in its inbox have `wakes`."""

    def is_wanted(self, workflows: Collection[str] | None, filters: ReadyFilters) -> bool:
        flows = filters.get("flows")
        return (
            (workflows is None or self.started.workflow in workflows)
            and (flows is None or self.flow in flows)
            and filters.get("root_id") in (None, self.root_id)
            and (self.is_waiting or not filters.get("only_waiting"))
        )

    @property
    def is_waiting(self) -> bool:
        return self.outcome.status is ExecutionStatus.WAITING

    @property
    def may_be_taken(self) -> bool:
        """Whether a worker would take it without a message."""
        return stands_alone(self.started.ancestors) and not self.outcome.status.has_ended


class MemoryDatabase:
    """Give one to several `MemoryStore`s on one event loop to make them share it. `clock` times their leases."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.rows: dict[str, ExecutionRow] = {}
        self.by_number: dict[int, ExecutionRow] = {}
        """Oldest first, whatever their ids have become."""
        self.by_tag: dict[str, dict[int, ExecutionRow]] = {}
        self.pauses_by_tag: dict[str, dict[str, None]] = {}
        self.tag_spend: dict[str, dict[tuple[str, date], Units]] = {}
        self.thread_queues: dict[str, dict[str, None]] = {}
        self.exchanges: dict[str, list[Raw]] = {}
        self._descendants: dict[str, list[ExecutionRow]] = {}
        self.flows: dict[str, StoredFlow] = {}
        self.pauses: dict[str, StoredPause] = {}
        self.inboxes: dict[str, dict[str, tuple[int, Message]]] = {}
        self.map_inputs: dict[str, tuple[float, BatchInputs]] = {}
        """With the time at which they were saved."""
        self.spend: dict[str, Units] = {}
        self.holds: dict[str, dict[str, Hold]] = {}
        self.rates: dict[str, tuple[float, float]] = {}
        self.nobody = MemoryOwner(-inf)
        self.owners = [self.nobody]
        self.watchers: list[Watchers] = []
        self.timers: list[ExecutionRow] = []
        self.pauses_by_root: dict[str, list[str]] = {}
        self._ready: list[ExecutionRow] = []
        self._holds_by_pool: dict[str, dict[tuple[str, str], Hold]] = {}
        self._numbers = count()

    def notify(self, topics: Topics) -> None:
        for watchers in self.watchers:
            watchers.notify(topics)

    def is_live(self, owner: MemoryOwner | None) -> bool:
        return owner is not None and (owner.expires_at == inf or owner.expires_at > self.clock.time())

    def create(
        self, execution_id: str, started: ExecutionStarted, events: list[Event], owner: MemoryOwner | None
    ) -> ExecutionRow:
        place = root_of(execution_id, started), parent_of(started), started.map_id
        row = ExecutionRow(execution_id, next(self._numbers), started, events, RUNNING, *place, started.flow)
        self.rows[execution_id] = self.by_number[row.number] = row
        for tag in written_tags(started.tags) if started.tags else ():
            self.by_tag.setdefault(tag, {})[row.number] = row
        if started.ancestors:
            self._descendants.setdefault(row.root_id, []).append(row)
        if owner is None:
            row.outcome = QUEUED
            self.set_owner(row, None, is_ready=True)
        else:
            row.epoch, row.owner = 1, owner
            owner.held[execution_id] = row
        return row

    def create_child(self, child: Child, owner: MemoryOwner) -> None:
        if child.id not in self.rows:
            self.flows[child.flow.digest] = child.flow
            self.create(child.id, child.started, [child.started], None if is_queued(child.started) else owner)

    def set_owner(
        self, row: ExecutionRow, owner: MemoryOwner | None, *, is_ready: bool = False, wake_at: float | None = None
    ) -> None:
        """Change who holds `row` and what would make it ready, keeping the lists that find it in step."""
        if row.owner is not None:
            del row.owner.held[row.id]
        if row.is_ready:
            del self._ready[bisect_left(self._ready, row.number, key=_by_age)]
        if row.wake_at is not None:
            del self.timers[bisect_left(self.timers, _by_wake(row), key=_by_wake)]
        row.owner, row.is_ready, row.wake_at = owner, False, None
        if owner is None and row.outcome.status.has_ended:
            row.events = tuple(row.events)
        elif isinstance(row.events, tuple):
            row.events = list(row.events)
        if owner is not None:
            owner.held[row.id] = row
        if is_ready and row.may_be_taken:
            row.is_ready = True
            insort(self._ready, row, key=_by_age)
        if wake_at is not None and row.may_be_taken:
            row.wake_at = wake_at
            insort(self.timers, row, key=_by_wake)

    def is_ready(self, row: ExecutionRow) -> bool:
        """Leaving timers aside."""
        if self.is_live(row.owner):
            return False
        if row.is_ready or (row.owner is not None and row.may_be_taken):
            return True
        return row.waking_mail > 0

    def find_ready(
        self, workflows: Collection[str] | None, now: float, limit: int, filters: ReadyFilters
    ) -> list[ExecutionRow]:
        abandoned = (row for owner in self.owners if not self.is_live(owner) for row in owner.held.values())
        addressed = map(self.rows.__getitem__, self.inboxes)
        others = [row for rows in (abandoned, addressed) for row in rows if self.is_ready(row)]
        others += takewhile(lambda row: row.wake_at is not None and row.wake_at <= now, self.timers)
        oldest_first = merge(
            () if filters.get("only_waiting") else self._ready, sorted(others, key=_by_age), key=_by_age
        )
        rows = (row for row, _ in groupby(oldest_first))
        wanted = (row for row in rows if row.is_wanted(workflows, filters))
        return list(islice(wanted, limit))

    def index(self, row: ExecutionRow, changes: Changes, write: Write) -> None:
        row.outcome = changes.outcome or row.outcome
        for event in changes.pauses:
            self.index_pause(row, event)
        if changes.spent is not None:
            for pool, spent in (dict.fromkeys(write.pools, changes.spent) | spend_by_keyed_pool(changes.calls)).items():
                self.spend[pool] = self.spend.get(pool, NO_UNITS) + spent
            for name, value in row.started.tags.items():
                totals = self.tag_spend.setdefault(name, {})
                for day, spent in spend_by_day(changes.calls).items():
                    totals[value, day] = totals.get((value, day), NO_UNITS) + spent

    def change_thread(self, row: ExecutionRow, change: ThreadChange) -> None:
        queue = self.thread_queues.setdefault(change.thread, {})
        if change.joins:
            queue[row.id] = row.thread_length = None
        if change.leaves:
            queue.pop(row.id, None)
            row.thread_length = len(self.exchanges.get(change.thread, ()))
        if change.added:
            self.exchanges.setdefault(change.thread, []).extend(change.added)
        if not queue:
            del self.thread_queues[change.thread]
        elif (head := self.rows[next(iter(queue))]).owner is None and head.outcome.status is ExecutionStatus.QUEUED:
            self.set_owner(head, None, is_ready=True)

    def rename(self, root: ExecutionRow, new_id: str) -> None:
        old_id = root.id
        self.rows[new_id] = self.rows.pop(old_id)
        root.id = new_id
        for table in (self.spend, self._descendants, self.pauses_by_root):
            _move(table, old_id, new_id)
        for row in (root, *self._descendants.get(new_id, ())):
            row.root_id, row.map_id = new_id, None
            row.parent_id = new_id if row.parent_id == old_id else row.parent_id
        for pause in map(self.pauses.__getitem__, self.pauses_by_root.get(new_id, ())):
            execution_id = new_id if pause.execution_id == old_id else pause.execution_id
            self.pauses[pause.id] = replace(pause, root_id=new_id, execution_id=execution_id)

    def index_pause(self, row: ExecutionRow, event: PauseEvent) -> None:
        if not isinstance(event, PauseOpened):
            if event.id in self.pauses:
                self.pauses[event.id] = replace(self.pauses[event.id], state=state_after(event))
                if isinstance(event, PauseAnswered):
                    answered = replace(self.pauses[event.id], answer=bytes(event.answer), answered_at=event.at)
                    self.pauses[event.id] = replace(answered, answer_member=event.variant_name)
            return
        if event.id not in self.pauses:
            self.pauses_by_root.setdefault(row.root_id, []).append(event.id)
            for tag in written_tags(row.started.tags):
                self.pauses_by_tag.setdefault(tag, {})[event.id] = None
        self.pauses[event.id] = StoredPause.of(event, row.id, row.started)

    def mail_of(self, execution_id: str) -> Iterator[Message]:
        return (message for _, message in self.inboxes.get(execution_id, {}).values())

    def deliver(self, message: Message) -> None:
        row = self.rows.get(message.to)
        if row is None:
            return
        # All that the inbox of an ended execution holds begins with a request for a retry.
        if not row.outcome.status.has_ended or asks_for_retry(message.event) or row.id in self.inboxes:
            inbox = self.inboxes.setdefault(row.id, {})
            if message.key not in inbox:
                inbox[message.key] = next(self._numbers), message
                row.waking_mail += message.wakes

    def sweep_inbox(self, row: ExecutionRow, consumed: Sequence[str]) -> None:
        inbox = self.inboxes[row.id]
        for key in consumed:
            if key in inbox:
                row.waking_mail -= inbox.pop(key)[1].wakes
        if row.outcome.status.has_ended:
            for message in list(takewhile(lambda message: not asks_for_retry(message.event), self.mail_of(row.id))):
                row.waking_mail -= inbox.pop(message.key)[1].wakes
        if not inbox:
            del self.inboxes[row.id]

    def usage(self, pool_limit: PoolLimit) -> PoolUsage:
        spent, held, has_live_holds = self.spend.get(pool_limit.pool, NO_UNITS), NO_UNITS, False
        for (execution_id, _), hold in self._holds_by_pool.get(pool_limit.pool, {}).items():
            row = self.rows[execution_id]
            if row.epoch == hold.epoch and self.is_live(row.owner):
                held, has_live_holds = held + hold.units, True
            elif not pool_limit.lapses:
                spent += hold.units
        return PoolUsage(spent, held, has_live_holds)

    def hold(self, execution_id: str, key: str, hold: Hold) -> None:
        self.holds.setdefault(execution_id, {})[key] = hold
        for pool in hold.pools:
            self._holds_by_pool.setdefault(pool, {})[execution_id, key] = hold

    def free(self, execution_id: str, keys: Sequence[str]) -> None:
        holds = self.holds.get(execution_id, {})
        for key in keys:
            for pool in holds.pop(key).pools if key in holds else ():
                del self._holds_by_pool[pool][execution_id, key]
                if not self._holds_by_pool[pool]:
                    del self._holds_by_pool[pool]
        if not holds:
            self.holds.pop(execution_id, None)

    def delete(self, row: ExecutionRow) -> None:
        self.set_owner(row, None)
        self.free(row.id, list(self.holds.get(row.id, ())))
        for pause_id in self.pauses_by_root.pop(row.id, ()):
            _unindex(self.pauses_by_tag, self.pauses.pop(pause_id).tags, pause_id)
        _unindex(self.by_tag, row.started.tags, row.number)
        self._descendants.pop(row.id, None)
        self.spend.pop(row.id, None)
        del self.rows[row.id], self.by_number[row.number]


def _move(table: dict[str, Any], old: str, new: str) -> None:
    if old in table:
        table[new] = table.pop(old)


def _unindex(index: dict[str, dict[Any, Any]], tags: dict[str, str], member: object) -> None:
    for tag in written_tags(tags):
        del index[tag][member]
        if not index[tag]:
            del index[tag]
