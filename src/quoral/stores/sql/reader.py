"""The half of the SQL store that only reads."""

import logging
import os
import sys
from collections.abc import Collection, Sequence
from datetime import date
from functools import cache
from math import inf
from operator import attrgetter, itemgetter
from typing import Any, Unpack, cast

from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder, decode, encode

from quoral.core.errors import StoreError
from quoral.core.money import Amount
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import written_tags
from quoral.journal.events import Event, ExecutionStarted, StoredEvent
from quoral.journal.index import Units, map_pool
from quoral.journal.repeats import MARK, MissingBaseError, restore
from quoral.stores.contract import (
    BatchInputs,
    BatchSummary,
    CorruptError,
    Message,
    Store,
    StoredFlow,
    StoredPause,
    Summary,
    TagSpend,
    inherited,
    not_open,
)
from quoral.stores.filters import PauseFilters, ReadyFilters, SummaryFilters
from quoral.stores.sql.conditions import IS_ABANDONED, IS_WAITING, IS_WANTED, ready_numbers, thread_head
from quoral.stores.sql.database import Database, Row
from quoral.stores.sql.listings import (
    BATCH,
    EXECUTION_LISTING,
    IS_OPEN,
    MAP_IDS,
    OWNED,
    PAUSE_LISTING,
    PAUSES,
    QUEUED,
    SUMMARIES,
    Listing,
    pause_of,
    summary_of,
    units_of,
)
from quoral.stores.sql.pauses import count_open, list_answered, planned
from quoral.stores.sql.repeats import with_inputs
from quoral.stores.texts import query_words

logger = logging.getLogger("quoral")

# A damaged SQLite record may be text that is not UTF-8, so each is cast to bytes.
_EVENTS = "CAST(events AS [bytes])"
# These use no join, for which PostgreSQL may keep a plan that suits only the small tables it first saw.
# A journal's length comes as one more row, without events, so that a lost chunk is noticed.
_OF_EXECUTION = "FROM chunks WHERE execution = (SELECT number FROM executions WHERE id = :id AND length > :after)"
_CHUNKS_AFTER = f"""
    SELECT position, {_EVENTS} {_OF_EXECUTION}
        AND position >= (SELECT max(position) {_OF_EXECUTION} AND position <= :after)
    UNION ALL SELECT length, NULL FROM executions WHERE id = :id AND length > :after"""
_CHUNKS_OF_OLDER = f"""
    SELECT * FROM ({_CHUNKS_AFTER}) AS found
    WHERE (SELECT started_at FROM executions WHERE id = (SELECT root_id FROM executions WHERE id = :id)) < :at"""
_FIRST_CHUNK = f"SELECT (SELECT {_EVENTS} {_OF_EXECUTION} AND position = 0) FROM executions WHERE id = :id"
_CHUNKS = f"""
    SELECT (SELECT id FROM executions WHERE number = execution), position, {_EVENTS} FROM chunks
    WHERE execution [in SELECT number FROM executions WHERE id [in [items :ids]]]
    UNION ALL SELECT id, length, NULL FROM executions WHERE id [in [items :ids]]"""
_MAIL = "SELECT recipient, key, CAST(event AS [bytes]), wakes FROM inbox WHERE recipient [in {}] ORDER BY number + 0"
_ABANDONED = f"""
    SELECT id FROM executions WHERE {IS_ABANDONED} AND workflow [in [items :workflows]]
    ORDER BY number + 0 LIMIT :limit"""
_READY = "SELECT id FROM executions WHERE number [in {}] ORDER BY number"
_NEXT_WAKE = f"SELECT wake_at FROM executions WHERE wake_at > :after AND {IS_WANTED} AND {{}} ORDER BY wake_at LIMIT 1"
_SUMS = ", ".join(f"sum({unit})" for unit in Units.__struct_fields__)
_TAG_SPEND = f"""
    SELECT value, day, {_SUMS} FROM tag_spend WHERE name = :name AND {{}} AND day BETWEEN :since AND :until
    GROUP BY value, day"""
_EXCHANGES = "SELECT CAST(data AS [bytes]) FROM exchanges WHERE thread = :thread ORDER BY position DESC LIMIT :limit"
_EXCHANGES_BEFORE = """
    SELECT CAST(data AS [bytes]) FROM exchanges WHERE thread = (SELECT thread FROM executions WHERE id = :id)
        AND position <= coalesce((SELECT thread_length FROM executions WHERE id = :id), position) ORDER BY position"""
_NO_LIMIT = 2**62


class Mail(Struct, frozen=True):
    messages: list[Message]
    corrupt: dict[tuple[str, str], CorruptError]
    """By recipient and key."""


class SqlReader(Store):
    def __init__(self, database: Database) -> None:
        self.address = database.address
        self._database = database
        self._owner: int | None = None
        self._pid = os.getpid()
        """The process that opened it."""
        self._flows: dict[str, StoredFlow] = {}
        """Those that were read. A stored flow never changes."""
        self._reads = 0
        self._corrupt_mail: set[tuple[str, str]] = set()

    async def read(self, execution_id: str, after: int = 0) -> list[Event]:
        return await self._read(_CHUNKS_AFTER, execution_id, after)

    async def read_since(self, execution_id: str, length: int, last: Event) -> list[Event] | None:
        """A tree that began before `last` cannot have replaced the one that wrote it."""
        events = await self._read(_CHUNKS_OF_OLDER, execution_id, length - 1, at=last.at)
        return events[1:] if events[:1] == [last] else None

    async def _read(self, query: str, execution_id: str, after: int, **parameters: object) -> list[Event]:
        rows = await self._fetch(query, id=execution_id, after=after, **parameters)
        first = min([after, *(position for position, _ in rows)])
        try:
            return self._join(rows, execution_id, first, after)[after - first :]
        except MissingBaseError:
            rows = await self._fetch(query, id=execution_id, after=0, **parameters)
            return self._join(rows, execution_id, 0, after)[after:]

    async def read_many(self, execution_ids: Collection[str]) -> dict[str, list[Event]]:
        return {id_: self._join(chunks, id_) for id_, chunks in (await self._chunks_of(execution_ids)).items()}

    async def read_start(self, execution_id: str) -> ExecutionStarted | None:
        rows = await self._fetch(_FIRST_CHUNK, id=execution_id, after=0)
        if not rows:
            return None
        return cast(ExecutionStarted, self._join([(0, rows[0][0] or b"[]")], execution_id, wanted=sys.maxsize)[0])

    async def read_flow(self, digest: str) -> StoredFlow | None:
        if digest not in self._flows:
            for (shape,) in await self._fetch("SELECT shape FROM flows WHERE digest = :digest", digest=digest):
                self._flows[digest] = StoredFlow(digest, shape)
        return self._flows.get(digest)

    async def list_ready(
        self, workflows: Collection[str] | None, *, now: float, limit: int, **filters: Unpack[ReadyFilters]
    ) -> list[str]:
        query = _READY.format(ready_numbers(only_waiting=filters.get("only_waiting", False)))
        return [
            id_ for (id_,) in await self._fetch(query, now=now, limit=limit, **ready_parameters(workflows, filters))
        ]

    async def list_abandoned(self, workflows: Collection[str], *, limit: int) -> list[str]:
        return [id_ for (id_,) in await self._fetch(_ABANDONED, workflows=json_list(workflows), limit=limit)]

    async def next_wake(self, workflows: Collection[str], **filters: Unpack[ReadyFilters]) -> float | None:
        query, after = _NEXT_WAKE.format(IS_WAITING if filters.get("only_waiting") else "TRUE"), filters.get("after")
        rows = await self._fetch(query, after=-inf if after is None else after, **ready_parameters(workflows, filters))
        return rows[0][0] if rows else None

    async def mail(self) -> list[Message]:
        mail = await self._mail_of("SELECT id FROM executions WHERE owner = :owner", owner=self._owner)
        for new in mail.corrupt.keys() - self._corrupt_mail:
            logger.error("%s", mail.corrupt[new])
        self._corrupt_mail = set(mail.corrupt)
        return mail.messages

    async def thread_head(self, thread: str) -> str | None:
        rows = await self._fetch(thread_head(":thread"), thread=thread)
        return rows[0][0] if rows else None

    async def list_queued(self, thread: str) -> list[str]:
        return [id_ for (id_,) in await self._fetch(QUEUED, thread=thread)]

    async def read_thread(self, thread: str, *, last: int | None = None) -> list[Raw]:
        rows = await self._fetch(_EXCHANGES, thread=thread, limit=_NO_LIMIT if last is None else min(last, _NO_LIMIT))
        return [Raw(data) for (data,) in reversed(rows)]

    async def thread_before(self, execution_id: str) -> list[Raw]:
        return [Raw(data) for (data,) in await self._fetch(_EXCHANGES_BEFORE, id=execution_id)]

    async def spent(self, pool: str) -> Amount:
        return (await self._spent(pool)).amount

    async def tag_spend(
        self, name: str, *, value: str | None = None, since: date = date.min, until: date = date.max
    ) -> list[TagSpend]:
        query = _TAG_SPEND.format("TRUE" if value is None else "value = :value")
        rows = await self._fetch(query, name=name, value=value, since=since.isoformat(), until=until.isoformat())
        found = (TagSpend(row[0], date.fromisoformat(row[1]), units_of(row[2:])) for row in rows)
        return sorted(found, key=attrgetter("value", "day"))

    async def summary(self, execution_id: str) -> Summary | None:
        rows = await self._fetch(f"{SUMMARIES} WHERE id = :id", id=execution_id)
        return summary_of(rows[0]) if rows else None

    async def summaries(self, *, limit: int = 50, **filters: Unpack[SummaryFilters]) -> list[Summary]:
        depth = "TRUE" if filters.pop("with_children", False) else "parent_id IS NULL"
        if (text := filters.get("text")) is not None:
            filters["text"] = " ".join(query_words(text))
        given = await planned(self._fetch, filters) if filters.get("tags") else dict(filters)
        return list(map(summary_of, await self._list(EXECUTION_LISTING, depth, given, limit=limit)))

    async def list_owned(self, *, root_ids: Collection[str] = (), map_ids: Collection[str] = ()) -> list[str]:
        return [id_ for (id_,) in await self._fetch(OWNED, root_ids=json_list(root_ids), map_ids=json_list(map_ids))]

    async def map_ids(self, *, workflow: str | None = None, limit: int = 50) -> list[str]:
        return [id_ for (id_,) in await self._fetch(MAP_IDS, workflow=workflow, limit=limit)]

    async def batch(self, map_id: str) -> BatchSummary | None:
        if not (rows := await self._fetch(BATCH, map_id=map_id)):
            return None
        workflows, starts, updates, statuses, counts, ready = zip(*rows, strict=True)
        return BatchSummary(
            id=map_id,
            workflow=min(workflows),
            started_at=min(starts),
            updated_at=max(updates),
            statuses=dict(zip(map(ExecutionStatus, statuses), counts, strict=True)),
            spent=await self._spent(map_pool(map_id)),
            ready=sum(ready),
        )

    async def batch_inputs(self, map_id: str) -> BatchInputs:
        rows = await self._fetch("SELECT data FROM map_inputs WHERE map_id = :map_id", map_id=map_id)
        return decode(rows[0][0], type=BatchInputs) if rows else BatchInputs()

    async def workflows(self) -> list[str]:
        return sorted(name for (name,) in await self._fetch("SELECT DISTINCT workflow FROM executions"))

    async def pause(self, pause_id: str) -> StoredPause | None:
        rows = await self._fetch(f"{PAUSES} WHERE id = :id", id=pause_id)
        return (await with_inputs(self, [pause_of(rows[0])]))[0] if rows else None

    async def pauses(
        self, *, now: float, limit: int | None = None, **filters: Unpack[PauseFilters]
    ) -> list[StoredPause]:
        where, limit = IS_OPEN, _NO_LIMIT if limit is None else limit
        given = await planned(self._fetch, filters)
        return list(map(pause_of, await self._list(PAUSE_LISTING, where, given, now=now, limit=limit)))

    async def count_pauses(self, *, now: float, **filters: Unpack[PauseFilters]) -> int:
        return await count_open(self._fetch, now, filters)

    async def answered_pauses(self, *, limit: int, **filters: Unpack[PauseFilters]) -> list[StoredPause]:
        return await with_inputs(self, await list_answered(self._fetch, limit, filters))

    async def _spent(self, pool: str) -> Units:
        [sums] = await self._fetch(f"SELECT {_SUMS} FROM spend WHERE pool = :pool", pool=pool)
        return units_of(sums)

    async def _list(self, listing: Listing, where: str, filters: dict[str, Any], **parameters: object) -> Sequence[Row]:
        tags = written_tags(filters.pop("tags", None) or {})
        if len(tags) > 1:
            counts = {tag: (await self._fetch(listing.tag_count, tag=tag))[0][0] for tag in tags}
            tags.sort(key=counts.__getitem__)
        given = {name: value for name, value in filters.items() if value is not None}
        query, named = listing.query(where, given, tags)
        return await self._fetch(query, **named, **parameters)

    async def _mail_of(self, recipients: str, **parameters: object) -> Mail:
        mail = Mail([], {})
        for to, key, data, wakes in await self._fetch(_MAIL.format(recipients), **parameters):
            try:
                mail.messages.append(Message(to, key, self._decode(b"[%b]" % data, to)[0], bool(wakes)))
            except CorruptError as error:
                mail.corrupt[to, key] = error
        return mail

    async def _chunks_of(self, execution_ids: Collection[str]) -> dict[str, list[Row]]:
        chunks: dict[str, list[Row]] = {}
        for row in await self._fetch(_CHUNKS, ids=json_list(execution_ids)):
            chunks.setdefault(row[0], []).append(row[1:])
        return chunks

    async def _children_in(self, root_id: str) -> dict[str | None, list[Summary]]:
        """The executions below a root, by their parent's id."""
        children: dict[str | None, list[Summary]] = {}
        query = f"{SUMMARIES} WHERE root_id = :id AND parent_id IS NOT NULL ORDER BY number + 0"
        for summary in map(summary_of, await self._fetch(query, id=root_id)):
            children.setdefault(summary.parent_id, []).append(summary)
        return children

    async def _fetch(self, query: str, **parameters: object) -> Sequence[Row]:
        if error := self._unusable():
            raise error
        self._reads += 1
        try:
            return await self._database.fetch(query, **parameters)
        finally:
            self._reads -= 1

    def _unusable(self) -> StoreError | None:
        if self._owner is None:
            return not_open(self.address)
        return None if self._pid == os.getpid() else inherited(self.address)

    def _join(self, chunks: Sequence[Row], execution_id: str, first: int = 0, wanted: int = 0) -> list[Event]:
        """The events of chunks that should follow each other from the position `first`, whole from `wanted` on."""
        events: list[Event] = []
        has_repeats = False
        for position, chunk in sorted(chunks, key=itemgetter(0)):
            if position != first + len(events):
                raise self._corrupt(execution_id, "it is missing")
            if chunk is not None:
                events += self._decode(chunk, execution_id)
                has_repeats = has_repeats or MARK in chunk
        if events and not first and not isinstance(events[0], ExecutionStarted):
            raise self._corrupt(execution_id, "the journal has no start")
        if has_repeats:
            try:
                restore(events, first, wanted)
            except ValueError as error:
                raise self._corrupt(execution_id, error) from None
        return events

    def _decode(self, chunk: bytes, execution_id: str) -> list[Any]:
        try:
            events = _decoder().decode(chunk)
        except (DecodeError, UnicodeError, RecursionError) as error:
            raise self._corrupt(execution_id, error) from None
        if not events:
            raise self._corrupt(execution_id, "it is empty or missing")
        return events

    def _corrupt(self, execution_id: str, cause: object) -> CorruptError:
        return CorruptError(
            f"the store {self.address} is corrupt: a record of execution {execution_id!r} cannot be read ({cause}). "
            "Restore a backup, or cancel that execution if it has not ended, and prune it",
            execution_id=execution_id,
        )


def json_list(names: Collection[str]) -> str:
    return encode(list(names)).decode()


def ready_parameters(workflows: Collection[str] | None, filters: ReadyFilters) -> dict[str, Any]:
    """The parameters of `IS_WANTED`."""
    lists = {"workflows": workflows, "flows": filters.get("flows")}
    encoded = {name: None if names is None else json_list(names) for name, names in lists.items()}
    return {**encoded, "root_id": filters.get("root_id")}


@cache
def _decoder() -> Decoder[list[Any]]:
    return Decoder(list[StoredEvent])
