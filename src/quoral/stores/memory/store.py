"""One owner of a `MemoryDatabase`. It starts no task, and no call of it ever waits."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from itertools import dropwhile, islice
from math import inf
from typing import TypeVar, Unpack, cast

from msgspec import Raw

from quoral.core.errors import StoreError
from quoral.core.money import Amount, PoolLimit, Refusal
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import written_tags
from quoral.journal.events import Event, ExecutionStarted, PauseAnswered
from quoral.journal.index import NO_CHANGES, NO_UNITS, Units, changes_of, map_pool
from quoral.stores.contract import (
    NONE_KNOWN,
    BatchInputs,
    BatchSummary,
    Claim,
    KnownJournals,
    Message,
    Store,
    StoredFlow,
    StoredPause,
    Summary,
    TagSpend,
    Topic,
    Write,
    execution_exists,
    lease_lost,
    not_open,
    pause_closed,
)
from quoral.stores.filters import PauseFilters, ReadyFilters, SummaryFilters
from quoral.stores.limits import refusal_for, wait_for
from quoral.stores.memory.database import ExecutionRow, Hold, MemoryDatabase, MemoryOwner
from quoral.stores.texts import Ends, Preview, has_words, preview_of, query_words, words_of
from quoral.stores.threads import thread_change
from quoral.stores.watchers import ALL_TOPICS, WORK, Watchers, topics_of, topics_of_mail

K = TypeVar("K")
V = TypeVar("V")


class MemoryStore(Store):
    """Keeps everything until the process ends. `stall`, `revive` and `kill` simulate an owner's failures."""

    address = "memory"

    def __init__(self, database: MemoryDatabase | None = None, *, lease: timedelta = timedelta(seconds=30)) -> None:
        self.database = database or MemoryDatabase()
        self._lease = lease.total_seconds()
        self._owner: MemoryOwner | None = None
        self._watchers = Watchers()
        self._pid = os.getpid()

    async def exists(self) -> bool:
        return True

    async def open(self) -> None:
        if self._pid != os.getpid():  # A forked child has a copy of the database, without the parent's tasks.
            self._pid = os.getpid()
            self.kill()
        if self._owner is None:
            self._owner = MemoryOwner(id=str(int.from_bytes(os.urandom(7))))
            self.database.owners.append(self._owner)
            self.database.watchers.append(self._watchers)

    async def close(self) -> None:
        self.kill()

    def another(self) -> "MemoryStore":
        return MemoryStore(self.database, lease=timedelta(seconds=self._lease))

    def owner_id(self) -> str:
        return self._open_owner().id

    async def is_alive(self, owner_id: str) -> bool:
        return any(owner.id == owner_id and self.database.is_live(owner) for owner in self.database.owners)

    def is_busy(self) -> bool:
        return False

    def kill(self) -> None:
        """Stop being an owner at once, as when a process dies."""
        owner, self._owner, database = self._owner, None, self.database
        if owner is None:
            return
        for row in list(owner.held.values()):
            database.set_owner(row, database.nobody)
        self._watchers.clear()
        database.owners.remove(owner)
        database.watchers.remove(self._watchers)
        database.notify(ALL_TOPICS)

    def stall(self) -> None:
        """Stop renewing the lease, as a frozen process does. Watchers are called when it runs out."""
        owner, database = self._open_owner(), self.database
        if owner.expires_at == inf:
            owner.expires_at = database.clock.time() + self._lease
            database.clock.call_at(owner.expires_at, lambda: database.notify(ALL_TOPICS))

    def revive(self) -> None:
        """Renew the lease again. What others have claimed meanwhile stays theirs."""
        self._open_owner().expires_at = inf

    def append(self, write: Write, done: Callable[[StoreError | None], None]) -> None:
        database, owner, events = self.database, self._owner, write.events
        row = database.rows.get(write.execution_id)
        if owner is None:
            return done(not_open(self.address))
        if not write.position:
            if row is not None:
                return done(execution_exists(write.execution_id))
            row = database.create(write.execution_id, cast(ExecutionStarted, events[0]), [], owner)
        elif row is None or row.owner is not owner or row.epoch != write.epoch or len(row.events) != write.position:
            return done(lease_lost(write.execution_id))
        row.events.extend(events)  # type: ignore[attr-defined]  # They are a list while it is held.
        if (changes := changes_of(events)) is not NO_CHANGES:
            database.index(row, changes, write)
        if write.flow is not None:
            database.flows[write.flow.digest] = write.flow
            row.flow = write.flow.digest if write.position else row.flow
        if database.inboxes and row.id in database.inboxes:
            database.sweep_inbox(row, write.consumed)
        if write.release or write.children or write.messages or write.freed or write.frees_stale_holds:
            self._coordinate(write, row, owner)
        if row.started.thread is not None and (in_thread := thread_change(write)):
            database.change_thread(row, in_thread)
        return done(None)

    async def create_all(self, writes: Sequence[Write]) -> None:
        self._open_owner()
        if any(write.execution_id in self.database.rows for write in writes):
            raise execution_exists(writes[0].execution_id)
        for write in writes:
            self.append(write, lambda _: None)

    def _coordinate(self, write: Write, row: ExecutionRow, owner: MemoryOwner) -> None:
        database = self.database
        if holds := database.holds.get(row.id):
            database.free(row.id, list(holds) if write.release else write.freed)
            if write.frees_stale_holds:
                database.free(row.id, [key for key, hold in holds.items() if hold.epoch < row.epoch])
        for child in write.children:
            database.create_child(child, owner)
        for message in write.messages:
            database.deliver(message)
        if write.release:
            database.set_owner(row, None, is_ready=write.release.is_ready, wake_at=write.release.wake_at)
        database.notify(topics_of(write))

    async def read(self, execution_id: str, after: int = 0) -> list[Event]:
        row = self.database.rows.get(execution_id)
        return list(row.events[after:]) if row else []

    async def read_many(self, execution_ids: Collection[str]) -> dict[str, list[Event]]:
        return {row.id: list(row.events) for row in map(self.database.rows.get, execution_ids) if row}

    async def read_start(self, execution_id: str) -> ExecutionStarted | None:
        row = self.database.rows.get(execution_id)
        return row.started if row else None

    async def read_flow(self, digest: str) -> StoredFlow | None:
        return self.database.flows.get(digest)

    async def claim(self, execution_id: str, *, force: bool = False, known: KnownJournals = NONE_KNOWN) -> Claim | None:
        row = self.database.rows.get(execution_id)
        if row is None or (self.database.is_live(row.owner) and not force):
            return None
        return self._take(row, known)

    async def claim_ready(
        self,
        workflows: Collection[str],
        *,
        now: float,
        limit: int,
        known: KnownJournals = NONE_KNOWN,
        **filters: Unpack[ReadyFilters],
    ) -> list[Claim]:
        return [self._take(row, known) for row in self.database.find_ready(workflows, now, limit, filters)]

    async def list_ready(
        self, workflows: Collection[str] | None, *, now: float, limit: int, **filters: Unpack[ReadyFilters]
    ) -> list[str]:
        return [row.id for row in self.database.find_ready(workflows, now, limit, filters)]

    async def list_abandoned(self, workflows: Collection[str], *, limit: int) -> list[str]:
        ready = self.database.find_ready(workflows, -inf, len(self.database.rows), {})
        return [row.id for row in ready if row.owner is not None and row.may_be_taken][:limit]

    async def next_wake(self, workflows: Collection[str], **filters: Unpack[ReadyFilters]) -> float | None:
        after = filters.get("after")
        times = (row.wake_at for row in self.database.timers if row.is_wanted(workflows, filters))
        return next((time for time in times if time is not None and (after is None or time > after)), None)

    async def abandon(self, execution_id: str, epoch: int) -> None:
        if row := self._held(execution_id, epoch):
            self.database.set_owner(row, self.database.nobody)
            self.database.notify(WORK)

    async def salvage(self, execution_id: str) -> None:
        """Events are kept as objects, so none is ever corrupt."""

    async def rename(self, execution_id: str, new_id: str) -> bool:
        row = self.database.rows.get(execution_id)
        if row is None or row.parent_id is not None or self._has_work_left(row) or new_id in self.database.rows:
            return False
        self.database.set_owner(row, None)
        self.database.rename(row, new_id)
        return True

    async def post(self, messages: Sequence[Message]) -> None:
        database = self.database
        answers: dict[str, PauseAnswered] = {}
        for event in (message.event for message in messages if isinstance(message.event, PauseAnswered)):
            if event.id in answers or not _is_open(database.pauses.get(event.id), event.at):
                raise pause_closed(event.id)
            answers[event.id] = event
        for answer in answers.values():
            database.index_pause(database.rows[database.pauses[answer.id].execution_id], answer)
        for message in messages:
            database.deliver(message)
        database.notify(topics_of_mail(messages))

    async def mail(self) -> list[Message]:
        inboxes = self.database.inboxes
        addressed = inboxes.keys() & self._open_owner().held.keys()
        return [message for _, message in sorted(entry for to in addressed for entry in inboxes[to].values())]

    async def reserve(
        self, execution_id: str, epoch: int, key: str, amount: Amount, limits: Sequence[PoolLimit]
    ) -> Refusal | None:
        if self._held(execution_id, epoch) is None:
            raise lease_lost(execution_id)
        database, wanted = self.database, Units.of(amount)
        database.free(execution_id, [key])
        for pool_limit in limits:
            if refusal := refusal_for(pool_limit, database.usage(pool_limit), wanted):
                return refusal
        database.hold(execution_id, key, Hold(epoch, wanted, tuple(dict.fromkeys(each.pool for each in limits))))
        return None

    async def pace(self, pool: str, amount: float, per_minute: float, *, now: float) -> float:
        per_second = per_minute / 60
        level, at = self.database.rates.get(pool, (per_second, now))
        level = min(per_second, level + max(0.0, now - at) * per_second) - amount
        self.database.rates[pool] = level, max(at, now)
        return wait_for(amount, level, per_second)

    def watch(self, callback: Callable[[Topic], None]) -> Callable[[], object]:
        return self._watchers.add(callback)

    async def thread_head(self, thread: str) -> str | None:
        return next(iter(self.database.thread_queues.get(thread, ())), None)

    async def list_queued(self, thread: str) -> list[str]:
        summaries = (self._summarise(self.database.rows[id]) for id in self.database.thread_queues.get(thread, ()))
        return [
            each.id
            for each in summaries
            if each.status is ExecutionStatus.QUEUED and not (each.is_held or each.is_ready) and each.wake_at is None
        ]

    async def read_thread(self, thread: str, *, last: int | None = None) -> list[Raw]:
        exchanges = self.database.exchanges.get(thread, [])
        return exchanges[0 if last is None else max(len(exchanges) - last, 0) :]

    async def thread_before(self, execution_id: str) -> list[Raw]:
        row = self.database.rows.get(execution_id)
        if row is None or row.started.thread is None:
            return []
        return self.database.exchanges.get(row.started.thread, [])[: row.thread_length]

    async def spent(self, pool: str) -> Amount:
        return self.database.spend.get(pool, NO_UNITS).amount

    async def tag_spend(
        self, name: str, *, value: str | None = None, since: date = date.min, until: date = date.max
    ) -> list[TagSpend]:
        totals = self.database.tag_spend.get(name, {})
        wanted = sorted((each, day) for each, day in totals if value in (None, each) and since <= day <= until)
        return [TagSpend(*key, totals[key]) for key in wanted]

    async def summary(self, execution_id: str) -> Summary | None:
        row = self.database.rows.get(execution_id)
        return self._summarise(row) if row else None

    async def summaries(self, *, limit: int = 50, **filters: Unpack[SummaryFilters]) -> list[Summary]:
        database, tags, before = self.database, filters.get("tags") or {}, filters.get("before")
        if before is not None and before not in database.rows:
            return []
        end = inf if before is None else database.rows[before].number
        text, since, until = filters.get("text"), filters.get("since"), filters.get("until")
        query = None if text is None else query_words(text)
        rows = reversed((_rarest(database.by_tag, tags) if tags else database.by_number).values())
        wanted = (
            row
            for row in rows
            if row.number < end
            and tags.items() <= row.started.tags.items()
            and filters.get("thread") in (None, row.started.thread)
            and (filters.get("with_children") or not row.started.ancestors)
            and filters.get("workflow") in (None, row.started.workflow)
            and filters.get("map_id") in (None, row.map_id)
            and filters.get("status") in (None, self._status(row))
            and row.id.startswith(filters.get("id_prefix") or "")
            and (since is None or row.started.at >= since)
            and (until is None or row.started.at < until)
            and (query is None or has_words(words_of(Ends.of(row.events, row.outcome.status).values()), query))
        )
        summaries: Iterator[Summary] = map(self._summarise, wanted)
        if (is_unfinished := filters.get("is_unfinished")) is not None:
            summaries = (each for each in summaries if (not each.status.has_ended or each.is_ready) == is_unfinished)
        return list(islice(summaries, limit))

    async def index_texts(self) -> bool:
        """A search reads the journals themselves."""
        return False

    async def previews(self, execution_ids: Collection[str]) -> dict[str, Preview]:
        return {id_: preview_of(ends.values()) for id_, ends in (await self.read_ends(execution_ids)).items()}

    async def read_ends(self, execution_ids: Collection[str]) -> dict[str, Ends]:
        rows = map(self.database.rows.get, execution_ids)
        return {row.id: Ends.of(row.events, row.outcome.status) for row in rows if row}

    async def list_owned(self, *, root_ids: Collection[str] = (), map_ids: Collection[str] = ()) -> list[str]:
        owned = (row for owner in self.database.owners for row in owner.held.values())
        return [row.id for row in owned if row.root_id in root_ids or row.map_id in map_ids]

    async def map_ids(self, *, workflow: str | None = None, limit: int = 50) -> list[str]:
        database = self.database
        newest: dict[str, float] = {}
        for row in reversed(database.by_number.values()):
            root = database.rows[row.root_id]
            if root.map_id and workflow in (None, root.started.workflow):
                newest.setdefault(root.map_id, row.started.at)
        for map_id, (at, _) in database.map_inputs.items() if workflow is None else ():
            newest.setdefault(map_id, at)
        return sorted(newest, key=lambda map_id: -newest[map_id])[:limit]

    async def batch(self, map_id: str) -> BatchSummary | None:
        if not (rows := [row for row in self.database.rows.values() if row.map_id == map_id and not row.parent_id]):
            return None
        return BatchSummary(
            id=map_id,
            workflow=min(row.started.workflow for row in rows),
            started_at=min(row.started.at for row in rows),
            updated_at=max(row.events[-1].at for row in rows),
            statuses=dict(Counter(map(self._status, rows))),
            spent=self.database.spend.get(map_pool(map_id), NO_UNITS),
            ready=sum(map(self.database.is_ready, rows)),
        )

    async def save_batch_inputs(self, map_id: str, inputs: BatchInputs, *, now: float) -> None:
        self.database.map_inputs[map_id] = now, inputs

    async def batch_inputs(self, map_id: str) -> BatchInputs:
        return self.database.map_inputs.get(map_id, (0.0, BatchInputs()))[1]

    async def workflows(self) -> list[str]:
        return sorted({row.started.workflow for row in self.database.rows.values()})

    async def pause(self, pause_id: str) -> StoredPause | None:
        return self.database.pauses.get(pause_id)

    async def pauses(
        self, *, now: float, limit: int | None = None, **filters: Unpack[PauseFilters]
    ) -> list[StoredPause]:
        return list(islice((one for one in self._pauses(filters) if _is_open(one, now)), limit))

    async def count_pauses(self, *, now: float, **filters: Unpack[PauseFilters]) -> int:
        return sum(_is_open(one, now) for one in self._pauses(filters))

    async def answered_pauses(self, *, limit: int, **filters: Unpack[PauseFilters]) -> list[StoredPause]:
        after = filters.pop("after", None)
        found = (one for one in self._pauses(filters) if one.state == "answered" or one.id == after)
        latest = {one.id: one for one in sorted(found, key=lambda one: one.answered_at or 0)[::-1]}
        return [latest[id_] for id_ in islice(_after(latest, after), limit)]

    def _pauses(self, filters: PauseFilters) -> Iterable[StoredPause]:
        """In any state, oldest first."""
        root_id, map_id, rows = filters.get("root_id"), filters.get("map_id"), self.database.rows
        database, tags = self.database, filters.get("tags") or {}
        ids: Iterable[str] = _rarest(database.pauses_by_tag, tags) if tags else database.pauses
        if root_id is not None:
            ids = database.pauses_by_root.get(root_id, ())
        found = map(database.pauses.__getitem__, _after(ids, filters.get("after")))
        pauses = (one for one in found if tags.items() <= one.tags.items())
        workflow, name = filters.get("workflow"), filters.get("name")
        named = (one for one in pauses if workflow in (None, one.workflow) and name in (None, one.name))
        return (one for one in named if map_id in (None, rows[one.root_id].map_id))

    async def prune(self, *, before: float, workflow: str | None = None, dry_run: bool = False) -> int:
        database, rows = self.database, list(self.database.rows.values())
        unfinished = {row.root_id for row in rows if self._has_work_left(row)}
        open_maps = {row.map_id for row in rows if row.id in unfinished} - {None}
        spared = unfinished | {row.root_id for row in rows if row.events[-1].at >= before}
        roots = {
            row.id: row.map_id
            for row in rows
            if not row.started.ancestors
            and workflow in (None, row.started.workflow)
            and row.id not in spared
            and row.map_id not in open_maps
        }
        if not dry_run:
            for row in (row for row in rows if row.root_id in roots):
                database.delete(row)
            old = {map_id for map_id, (at, _) in database.map_inputs.items() if at < before and workflow is None}
            for map_id in filter(None, {*roots.values(), *old} - {row.map_id for row in database.rows.values()}):
                database.map_inputs.pop(map_id, None)
                database.spend.pop(map_pool(map_id), None)
            for thread in database.exchanges.keys() - {row.started.thread for row in database.rows.values()}:
                del database.exchanges[thread]
        return len(roots)

    def _open_owner(self) -> MemoryOwner:
        if self._owner is None:
            raise not_open(self.address)
        return self._owner

    def _held(self, execution_id: str, epoch: int) -> ExecutionRow | None:
        row = self._open_owner().held.get(execution_id)
        return row if row and row.epoch == epoch else None

    def _take(self, row: ExecutionRow, known: KnownJournals) -> Claim:
        self.database.set_owner(row, self._open_owner())
        row.epoch += 1
        events = known.get(row.id)
        if events is None or len(events) != len(row.events) or events[-1] is not row.events[-1]:
            events = list(row.events)
        return Claim(row.id, row.epoch, events, list(self.database.mail_of(row.id)))

    def _has_work_left(self, row: ExecutionRow) -> bool:
        return not row.outcome.status.has_ended or row.id in self.database.inboxes or self.database.is_live(row.owner)

    def _status(self, row: ExecutionRow) -> ExecutionStatus:
        is_abandoned = row.outcome.status == ExecutionStatus.RUNNING and not self.database.is_live(row.owner)
        return ExecutionStatus.INTERRUPTED if is_abandoned else row.outcome.status

    def _summarise(self, row: ExecutionRow) -> Summary:
        spent = self.database.spend.get(row.id, NO_UNITS)
        return Summary(
            id=row.id,
            root_id=row.root_id,
            parent_id=row.parent_id,
            map_id=row.map_id,
            workflow=row.started.workflow,
            status=self._status(row),
            started_at=row.started.at,
            updated_at=row.events[-1].at,
            finish=row.outcome.finish,
            error=row.outcome.error,
            is_held=self.database.is_live(row.owner),
            is_ready=self.database.is_ready(row),
            wake_at=row.wake_at,
            tags=dict(row.started.tags),
            thread=row.started.thread,
            flow=row.flow,
            spend=spent.amount,
            is_spend_estimated=spent.estimated > 0,
            has_unpriced_calls=spent.unpriced > 0,
        )


def _is_open(pause: StoredPause | None, now: float) -> bool:
    return pause is not None and pause.state == "open" and (pause.closes_at is None or now < pause.closes_at)


def _rarest(index: Mapping[str, dict[K, V]], tags: Mapping[str, str]) -> dict[K, V]:
    """What the index holds under the one of `tags` that has the fewest."""
    return min((index.get(tag, {}) for tag in written_tags(tags)), key=len)


def _after(ids: Iterable[str], last: str | None) -> Iterable[str]:
    return ids if last is None else islice(dropwhile(last.__ne__, ids), 1, None)
