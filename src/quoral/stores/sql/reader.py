"""The half of the SQL store that only reads."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, Unpack, cast

from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder, decode, encode

from quoral.core.errors import StoreError
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event, ExecutionStarted, StoredEvent
from quoral.journal.index import Units
from quoral.stores.contract import CorruptError, Message, Store, StoredFlow, StoredPause, Summary, inherited, not_open
from quoral.stores.filters import PauseFilters, ReadyFilters, SummaryFilters
from quoral.stores.sql.conditions import IS_ABANDONED, IS_HELD, IS_WAITING, MAY_BE_TAKEN, ready_numbers
from quoral.stores.sql.database import Database, Row

logger = logging.getLogger("quoral")

_STATUS = f"CASE WHEN status = 'running' AND NOT {IS_HELD} THEN 'interrupted' ELSE status END"
_SPENT = ", ".join(f"(SELECT sum({unit}) FROM spend WHERE pool = executions.id)" for unit in Units.__struct_fields__)
_SUMMARIES = f"""
    SELECT id, root_id, parent_id, map_id, workflow, {_STATUS}, started_at, updated_at, finish, error, {IS_HELD},
        is_ready OR (owner IS NOT NULL AND {MAY_BE_TAKEN})
            OR EXISTS (SELECT 1 FROM inbox WHERE recipient = executions.id AND wakes),
        wake_at, {_SPENT}
    FROM executions"""
_PAUSES = """
    SELECT id, execution_id, root_id, workflow, path, name, input, answer_schema, opened_at, closes_at, state,
        refused_answer, refusal
    FROM pauses"""
_SUMMARY_FILTERS = {
    "workflow": "workflow = :workflow",
    "status": f"{_STATUS} = :status",
    "map_id": "map_id = :map_id",
    "before": "number < (SELECT number FROM executions WHERE id = :before)",
}
_PAUSE_FILTERS = {
    "root_id": "root_id = :root_id",
    "map_id": "(SELECT map_id FROM executions WHERE id = pauses.root_id) = :map_id",
    "after": "number > (SELECT number FROM pauses WHERE id = :after)",
}
# A damaged SQLite record may be text that is not UTF-8, so each is cast to bytes.
_EVENTS = "CAST(events AS [bytes])"
# These use no join, for which PostgreSQL may keep a plan that suits only the small tables it first saw.
# A journal's length comes as one more row, without events, so that a lost chunk is noticed.
_OF_EXECUTION = "FROM chunks WHERE execution = (SELECT number FROM executions WHERE id = :id AND length > :after)"
_CHUNKS_AFTER = f"""
    SELECT position, {_EVENTS} {_OF_EXECUTION}
        AND position >= (SELECT max(position) {_OF_EXECUTION} AND position <= :after)
    UNION ALL SELECT length, NULL FROM executions WHERE id = :id AND length > :after"""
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
_NEXT_WAKE = """
    SELECT wake_at FROM executions WHERE wake_at IS NOT NULL AND workflow [in [items :workflows]]
        AND root_id = coalesce(:root_id, root_id) AND {}
    ORDER BY wake_at LIMIT 1"""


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
        self._reads = 0
        self._corrupt_mail: set[tuple[str, str]] = set()

    async def read(self, execution_id: str, after: int = 0) -> list[Event]:
        rows = await self._fetch(_CHUNKS_AFTER, id=execution_id, after=after)
        first = min([after, *(position for position, _ in rows)])
        return self._join(rows, execution_id, first)[after - first :]

    async def read_many(self, execution_ids: Collection[str]) -> dict[str, list[Event]]:
        return {id_: self._join(chunks, id_) for id_, chunks in (await self._chunks_of(execution_ids)).items()}

    async def read_start(self, execution_id: str) -> ExecutionStarted | None:
        rows = await self._fetch(_FIRST_CHUNK, id=execution_id, after=0)
        return cast(ExecutionStarted, self._join([(0, rows[0][0] or b"[]")], execution_id)[0]) if rows else None

    async def read_flow(self, digest: str) -> StoredFlow | None:
        rows = await self._fetch("SELECT shape FROM flows WHERE digest = :digest", digest=digest)
        return StoredFlow(digest, rows[0][0]) if rows else None

    async def list_ready(
        self, workflows: Collection[str], *, now: float, limit: int, **filters: Unpack[ReadyFilters]
    ) -> list[str]:
        query = _READY.format(ready_numbers(only_waiting=filters.get("only_waiting", False)))
        root_id = filters.get("root_id")
        rows = await self._fetch(query, workflows=json_list(workflows), now=now, limit=limit, root_id=root_id)
        return [execution_id for (execution_id,) in rows]

    async def list_abandoned(self, workflows: Collection[str], *, limit: int) -> list[str]:
        return [id_ for (id_,) in await self._fetch(_ABANDONED, workflows=json_list(workflows), limit=limit)]

    async def next_wake(self, workflows: Collection[str], **filters: Unpack[ReadyFilters]) -> float | None:
        query = _NEXT_WAKE.format(IS_WAITING if filters.get("only_waiting") else "TRUE")
        rows = await self._fetch(query, workflows=json_list(workflows), root_id=filters.get("root_id"))
        return rows[0][0] if rows else None

    async def mail(self) -> list[Message]:
        mail = await self._mail_of("SELECT id FROM executions WHERE owner = :owner", owner=self._owner)
        for new in mail.corrupt.keys() - self._corrupt_mail:
            logger.error("%s", mail.corrupt[new])
        self._corrupt_mail = set(mail.corrupt)
        return mail.messages

    async def summary(self, execution_id: str) -> Summary | None:
        rows = await self._fetch(f"{_SUMMARIES} WHERE id = :id", id=execution_id)
        return _summary(rows[0]) if rows else None

    async def summaries(self, *, limit: int = 50, **filters: Unpack[SummaryFilters]) -> list[Summary]:
        depth = "TRUE" if filters.pop("with_children", False) else "parent_id IS NULL"
        where, given = _where(_SUMMARY_FILTERS, filters)
        query = f"{_SUMMARIES} WHERE {depth}{where} ORDER BY number DESC LIMIT :limit"
        return [_summary(row) for row in await self._fetch(query, limit=limit, **given)]

    async def workflows(self) -> list[str]:
        return sorted(name for (name,) in await self._fetch("SELECT DISTINCT workflow FROM executions"))

    async def pause(self, pause_id: str) -> StoredPause | None:
        rows = await self._fetch(f"{_PAUSES} WHERE id = :id", id=pause_id)
        return _pause(rows[0]) if rows else None

    async def pauses(
        self, *, now: float, limit: int | None = None, **filters: Unpack[PauseFilters]
    ) -> list[StoredPause]:
        where, given = _where(_PAUSE_FILTERS, filters)
        query = (
            f"{_PAUSES} WHERE state = 'open' AND coalesce(closes_at > :now, TRUE){where} ORDER BY number LIMIT :limit"
        )
        rows = await self._fetch(query, now=now, limit=2**62 if limit is None else limit, **given)
        return [_pause(row) for row in rows]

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
        query = f"{_SUMMARIES} WHERE root_id = :id AND parent_id IS NOT NULL ORDER BY number + 0"
        for summary in map(_summary, await self._fetch(query, id=root_id)):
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

    def _join(self, chunks: Sequence[Row], execution_id: str, first: int = 0) -> list[Event]:
        """The events of chunks that should follow each other from the position `first`."""
        events: list[Event] = []
        for position, chunk in sorted(chunks, key=itemgetter(0)):
            if position != first + len(events):
                raise self._corrupt(execution_id, "it is missing")
            if chunk is not None:
                events += self._decode(chunk, execution_id)
        if events and not first and not isinstance(events[0], ExecutionStarted):
            raise self._corrupt(execution_id, "the journal has no start")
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


@cache
def _decoder() -> Decoder[list[Any]]:
    return Decoder(list[StoredEvent])


def _where(conditions: Mapping[str, str], filters: Mapping[str, object]) -> tuple[str, dict[str, str]]:
    """The conditions whose filter is given, each led by AND, and those filters."""
    given = {name: str(value) for name, value in filters.items() if value is not None}
    return "".join(f" AND {conditions[name]}" for name in given), given


def _summary(row: Row) -> Summary:
    """The columns are in the order of `Summary`'s fields, and end with those of `Units`."""
    width = len(row) - len(Units.__struct_fields__)
    fields = dict(zip(Summary.__struct_fields__[:width], row[:width], strict=True))
    spent, is_held = Units(*(int(total or 0) for total in row[width:])), bool(fields["is_held"])
    fields.update(status=ExecutionStatus(fields["status"]), is_held=is_held)
    fields.update(is_ready=bool(fields["is_ready"]) and not is_held, spend=spent.amount)
    return Summary(**fields, is_spend_estimated=spent.estimated > 0, has_unpriced_calls=spent.unpriced > 0)


def _pause(row: Row) -> StoredPause:
    fields = dict(zip(StoredPause.__struct_fields__, row, strict=True))
    fields.update(input=Raw(fields["input"]), schema=Raw(fields["schema"]))
    fields.update(refused_answer=Raw(fields["refused_answer"] or b"null"), refusal=decode(fields["refusal"] or b"null"))
    return StoredPause(**fields)
