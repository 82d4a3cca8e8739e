"""The store on any SQL database. Every change goes through one committer, so changes keep their order."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from operator import itemgetter
from typing import Unpack

from msgspec import EncodeError
from msgspec.json import encode

from quoral.core.errors import StoreError
from quoral.core.money import Amount, PoolLimit, Refusal
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event, PauseAnswered
from quoral.journal.index import NO_UNITS, Units, error_line, map_pool
from quoral.stores.contract import (
    NONE_KNOWN,
    BatchInputs,
    Claim,
    CorruptError,
    KnownJournals,
    Message,
    Topic,
    Write,
    execution_exists,
    lease_lost,
    pause_closed,
)
from quoral.stores.filters import ReadyFilters
from quoral.stores.limits import PoolUsage, refusal_for, wait_for
from quoral.stores.sql import changes
from quoral.stores.sql import operations as op
from quoral.stores.sql.committer import MAX_BATCH_OPERATIONS, Committer, Job
from quoral.stores.sql.conditions import HAS_WORK_LEFT
from quoral.stores.sql.database import Database, GuardError, Row
from quoral.stores.sql.operations import Operation
from quoral.stores.sql.reader import json_list, logger, ready_parameters
from quoral.stores.sql.salvage import replacement_journal
from quoral.stores.sql.search import SqlSearch
from quoral.stores.sql.tokens import SqlTokenChannel
from quoral.stores.watchers import WORK, Topics, Watchers, topics_of, topics_of_mail

ABANDON_RETRY_SECONDS = 1.0
_UNSTORABLE = (EncodeError, TypeError, ValueError, OverflowError, RecursionError)
_HAVE_A_RESULT = (ExecutionStatus.FINISHED, ExecutionStatus.FAILED)
_PRUNABLE = f"""
    WITH trees AS (
        SELECT root_id, max(CASE WHEN parent_id IS NULL THEN map_id END) AS map_id,
            max(CASE WHEN parent_id IS NULL THEN workflow END) AS workflow,
            max(CASE WHEN {HAS_WORK_LEFT} THEN 1 ELSE 0 END) AS is_unfinished, max(updated_at) AS updated_at
        FROM executions GROUP BY root_id)
    SELECT root_id, map_id FROM (
        SELECT *, max(is_unfinished) OVER (PARTITION BY map_id) AS is_map_unfinished FROM trees) AS marked
    WHERE is_unfinished = 0 AND (map_id IS NULL OR is_map_unfinished = 0) AND updated_at < :before
        AND workflow = coalesce(:workflow, workflow)"""
_EMPTY_MAPS = """
    SELECT map_id FROM map_inputs
    WHERE at < :before AND NOT EXISTS (SELECT 1 FROM executions WHERE executions.map_id = map_inputs.map_id)"""
_EMPTY_THREADS = """
    SELECT thread FROM exchanges
    WHERE position = 1 AND NOT EXISTS (SELECT 1 FROM executions WHERE executions.thread = exchanges.thread)"""


class SqlStore(SqlSearch):
    def __init__(self, new_database: Callable[[], Database]) -> None:
        super().__init__(database := new_database())
        self._new_database = new_database
        self.tokens = SqlTokenChannel(self._fetch, database.announcement)
        self._watchers = Watchers()
        self._committer = Committer(database, self._watchers.notify)
        self._tickets = count(1)
        self._saved_flows: set[str] = set()

    async def exists(self) -> bool:
        return await self._database.exists()

    async def open(self) -> None:
        self._forget_parent()
        if self._owner is None:
            owner = int.from_bytes(os.urandom(7)) + 1
            self._saved_flows.clear()
            self._committer = Committer(self._database, self._watchers.notify)
            await self._database.open(owner, self._watchers.notify)
            self._owner, self._pid = owner, os.getpid()

    async def close(self) -> None:
        self._forget_parent()
        if self._owner is None:
            return
        self._owner = None
        self._watchers.clear()
        try:
            await self._committer.drain()
        finally:
            await self._database.close()

    def another(self) -> "SqlStore":
        return SqlStore(self._new_database)

    def owner_id(self) -> str:
        if error := self._unusable():
            raise error
        return str(self._owner)

    async def is_alive(self, owner_id: str) -> bool:
        query = "SELECT 1 FROM owners WHERE CAST(id AS TEXT) = :id AND expires_at > [now]"
        return bool(await self._fetch(query, id=owner_id))

    def give_up_if_unreachable(self) -> None:
        if not self._unusable():
            self._database.give_up_if_unreachable()

    def is_busy(self) -> bool:
        return self._committer.is_busy or self._reads > 0

    def watch(self, callback: Callable[[Topic], None]) -> Callable[[], object]:
        return self._watchers.add(callback)

    def append(self, write: Write, done: Callable[[StoreError | None], None]) -> None:
        try:
            operations = changes.for_write(write, self._saved_flows)
        except _UNSTORABLE as error:
            return done(StoreError(f"an event of execution {write.execution_id!r} cannot be stored: {error}"))

        def committed(outcome: Sequence[Row] | StoreError) -> None:
            if isinstance(outcome, GuardError):
                return done((lease_lost if write.position else execution_exists)(write.execution_id))
            if isinstance(outcome, StoreError):
                return done(outcome)
            if write.flow:
                self._saved_flows.add(write.flow.digest)
            return done(None)

        return self._submit(Job(operations, topics_of(write), committed))

    async def create_all(self, writes: Sequence[Write]) -> None:
        def operations() -> Iterator[Operation]:
            saved_flows = set(self._saved_flows)
            for write in writes:
                yield from changes.for_write(write, saved_flows)
                saved_flows.update([write.flow.digest] if write.flow else ())

        try:
            await self._commit(operations(), WORK)
        except GuardError:
            raise execution_exists(writes[0].execution_id) from None

    async def claim(self, execution_id: str, *, force: bool = False, known: KnownJournals = NONE_KNOWN) -> Claim | None:
        ticket = next(self._tickets)
        claims, errors = await self._take(op.Take(execution_id, force, ticket), ticket, known)
        if errors:
            raise errors[0]
        return claims[0] if claims else None

    async def claim_ready(
        self,
        workflows: Collection[str],
        *,
        now: float,
        limit: int,
        known: KnownJournals = NONE_KNOWN,
        **filters: Unpack[ReadyFilters],
    ) -> list[Claim]:
        # Most calls find nothing, which a read can tell without a commit.
        if not await self.list_ready(workflows, now=now, limit=1, **filters):
            return []
        ticket = next(self._tickets)
        kind = op.TakeWaiting if filters.get("only_waiting") else op.TakeReady
        taking = kind(now=now, limit=limit, ticket=ticket, **ready_parameters(workflows, filters))
        claims, errors = await self._take(taking, ticket, known)
        for error in errors:
            logger.error("%s. It is set aside", error)
        return claims

    async def abandon(self, execution_id: str, epoch: int) -> None:
        try:
            await self._commit([op.Abandon(execution_id, epoch)], WORK)
        except StoreError:
            self._abandon_until_stored(op.Abandon(execution_id, epoch), self._owner)
            raise

    async def salvage(self, execution_id: str) -> None:
        if (top := await self.summary(execution_id)) is None:
            return
        children, level = await self._children_in(top.root_id), [top]
        while level:
            ids = [row.id for row in level]
            if corrupt := (await self._mail_of("[items :ids]", ids=json_list(ids))).corrupt:
                await self._commit(op.Consume(to, key) for to, key in corrupt)
            _, errors = await self._journals_of(ids)
            for row in level:
                if row.id in errors and row.status not in _HAVE_A_RESULT:
                    events = await replacement_journal(self, row, children.get(row.id, []), errors[row.id])
                    await self._commit([op.ReplaceJournal(row.id, len(events), encode(events))], WORK)
            level = [child for row in level for child in children.get(row.id, ())]

    async def rename(self, execution_id: str, new_id: str) -> bool:
        return await self._commit_if_allowed(op.Rename(execution_id, new_id))

    async def post(self, messages: Sequence[Message]) -> None:
        try:
            await self._commit(changes.for_post(messages), topics_of_mail(messages))
        except GuardError:
            answers = (message.event for message in messages if isinstance(message.event, PauseAnswered))
            raise pause_closed(" or ".join(answer.id for answer in answers)) from None

    async def reserve(
        self, execution_id: str, epoch: int, key: str, amount: Amount, limits: Sequence[PoolLimit]
    ) -> Refusal | None:
        units = Units.of(amount)
        while True:
            ticket = next(self._tickets)
            holding = changes.for_hold(execution_id, epoch, key, units, limits, ticket)
            try:
                rows = await self._commit(holding, ticket=ticket)
            except GuardError:
                raise lease_lost(execution_id) from None
            if not rows:
                return None
            # If there is no refusal after all, room was freed between the attempt and its answer.
            pool_limit = limits[rows[0][0]]
            if refusal := refusal_for(pool_limit, _usage_of(pool_limit, rows), units):
                return refusal

    async def pace(self, pool: str, amount: float, per_minute: float, *, now: float) -> float:
        ticket, per_second = next(self._tickets), per_minute / 60
        [[level]] = await self._commit([op.Pace(pool, amount, per_second, now, ticket)], ticket=ticket)
        return wait_for(amount, level, per_second)

    async def save_batch_inputs(self, map_id: str, inputs: BatchInputs, *, now: float) -> None:
        await self._commit([op.SaveMapInputs(map_id, now, encode(inputs))])

    async def prune(self, *, before: float, workflow: str | None = None, dry_run: bool = False) -> int:
        trees = await self._fetch(_PRUNABLE, before=before, workflow=workflow)
        if dry_run:
            return len(trees)
        deleted = 0
        for first in range(0, len(trees), MAX_BATCH_OPERATIONS):
            page = trees[first : first + MAX_BATCH_OPERATIONS]
            deleting = (self._commit_if_allowed(op.DeleteTree(root_id, before)) for root_id, _ in page)
            deleted += sum(await asyncio.gather(*deleting))
            if maps := {map_id for _, map_id in page if map_id is not None}:
                await self._commit(op.DeleteEmptyMap(map_id, map_pool(map_id)) for map_id in maps)
        if deleted:
            await self._commit([op.CompactWords()])
        for (map_id,) in await self._fetch(_EMPTY_MAPS, before=before) if workflow is None else ():
            await self._commit([op.DeleteEmptyMap(map_id, map_pool(map_id))])
        threads = await self._fetch(_EMPTY_THREADS)
        for first in range(0, len(threads), MAX_BATCH_OPERATIONS):
            await self._commit(op.DeleteEmptyThread(row[0]) for row in threads[first : first + MAX_BATCH_OPERATIONS])
        return deleted

    def _forget_parent(self) -> None:
        """In a forked child, the lease, the connections and all that was in flight remain the parent's."""
        if self._pid != os.getpid():
            self._pid, self._owner, self._reads = os.getpid(), None, 0
            self._watchers = Watchers()
            self._committer = Committer(self._database, self._watchers.notify)

    async def _commit_if_allowed(self, guarded: Operation) -> bool:
        try:
            await self._commit([guarded])
        except GuardError:
            return False
        return True

    async def _take(
        self, taking: Operation, ticket: int, known: KnownJournals
    ) -> tuple[list[Claim], list[CorruptError]]:
        """The claims, and why each of the other executions that it took was set aside."""
        try:
            taken = sorted(await self._commit([taking], ticket=ticket), key=itemgetter(2))
            epochs = {row[0]: row[1] for row in taken}
            if not epochs:
                return [], []
            journals, errors = await self._journals_of(epochs, known)
            mail = await self._mail_of("[items :ids]", ids=json_list(epochs))
            errors |= {error.execution_id: error for error in mail.corrupt.values()}
            for id_, error in errors.items():
                with suppress(GuardError):
                    await self._commit([op.SetAside(id_, epochs[id_], error_line(str(error)))], WORK)
        except BaseException:
            self._abandon_until_stored(op.AbandonTaken(ticket), self._owner)
            raise
        claims = {id_: Claim(id_, epochs[id_], events, []) for id_, events in journals.items()}
        for message in mail.messages:
            if message.to in claims:
                claims[message.to].mail.append(message)
        return [claim for id_, claim in claims.items() if id_ not in errors], list(errors.values())

    async def _journals_of(
        self, ids: Collection[str], known: KnownJournals = NONE_KNOWN
    ) -> tuple[dict[str, list[Event]], dict[str, CorruptError]]:
        """Each of these executions that exists has either a journal or an error."""
        whole: dict[str, list[Event]] = {}
        for id_ in ids:
            with suppress(CorruptError):
                if (events := known.get(id_)) and await self.read_since(id_, len(events), events[-1]) == []:
                    whole[id_] = events
        others = [id_ for id_ in ids if id_ not in whole]
        chunks, journals, errors = await self._chunks_of(others) if others else {}, {}, {}
        for id_ in (each for each in ids if each in whole or each in chunks):
            try:
                journals[id_] = whole.get(id_) or self._join(chunks[id_], id_)
            except CorruptError as error:
                errors[id_] = error
        return journals, errors

    def _abandon_until_stored(self, operation: Operation, owner: int | None) -> None:
        """Retry while this owner is open, because no other owner can take its executions until this is stored."""

        def committed(outcome: Sequence[Row] | StoreError) -> None:
            if type(outcome) is StoreError:
                asyncio.get_running_loop().call_later(
                    ABANDON_RETRY_SECONDS, self._abandon_until_stored, operation, owner
                )

        if owner == self._owner and not self._unusable():
            self._committer.submit(Job([operation], WORK, committed))

    async def _commit(self, operations: Iterable[Operation], topics: Topics = (), *, ticket: int = 0) -> Sequence[Row]:
        committed: asyncio.Future[Sequence[Row] | StoreError] = asyncio.get_running_loop().create_future()
        try:
            listed = list(operations)
        except _UNSTORABLE as error:
            raise StoreError(f"an event cannot be stored: {error}") from None

        def settle(outcome: Sequence[Row] | StoreError) -> None:
            if not committed.done():
                committed.set_result(outcome)

        self._submit(Job(listed, topics, settle, ticket))
        if isinstance(outcome := await committed, StoreError):
            raise outcome
        return outcome

    def _submit(self, job: Job) -> None:
        if error := self._unusable():
            job.done(error)
        else:
            self._committer.submit(job)


def _usage_of(pool_limit: PoolLimit, rows: Sequence[Row]) -> PoolUsage:
    used = {kind: Units(*map(int, units)) for _, kind, *units in rows}
    spent = used["spent"] + (NO_UNITS if pool_limit.lapses else used.get("dead", NO_UNITS))
    return PoolUsage(spent, used.get("live", NO_UNITS), "live" in used)
