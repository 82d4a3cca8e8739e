"""The text index, and the queries that read only the two ends of a journal.

Writes never wait for the index. An execution is created with `is_indexed` false, and each change of its status clears
it again. Whoever searches indexes those executions first, many to a commit.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate

from msgspec import DecodeError
from msgspec.json import decode, encode

from quoral.core.statuses import ExecutionStatus
from quoral.journal.repeats import MARK
from quoral.stores.contract import CorruptError
from quoral.stores.sql.database import Row
from quoral.stores.sql.operations import IndexText, Operation
from quoral.stores.sql.reader import SqlReader, json_list
from quoral.stores.texts import Ends, Preview, preview_of, words_of

BATCH_EXECUTIONS = 250
BATCH_BYTES = 2**19
"""A batch ends after this much of journals, so that it keeps the event loop for some milliseconds only."""

_FIRST = "(SELECT {} FROM chunks WHERE execution = number AND position = 0)"
_LAST = "(SELECT {} FROM chunks WHERE execution = number AND position > 0 ORDER BY position DESC LIMIT 1)"
_EVENTS = "CAST(events AS [bytes])"
_ENDS = (
    f"SELECT id, status, {_FIRST.format(_EVENTS)}, {_LAST.format(_EVENTS)} FROM executions WHERE id [in [items :ids]]"
)
_UNINDEXED = f"""
    SELECT id, status, started_at, length,
        coalesce({_FIRST.format("length(events)")}, 0) + coalesce({_LAST.format("length(events)")}, 0)
    FROM executions WHERE NOT is_indexed ORDER BY number DESC LIMIT {BATCH_EXECUTIONS}"""
_PREVIEWS = """
    SELECT id, (SELECT data FROM previews WHERE execution = number AND is_indexed) FROM executions
    WHERE id [in [items :ids]]"""
_NO_VALUES = (None, None, "")


class SqlSearch(SqlReader):
    async def index_texts(self) -> bool:
        waiting = await self._fetch(_UNINDEXED)
        sizes = accumulate((row[-1] for row in waiting), initial=0)
        batch = [row[:-1] for row, size_before in zip(waiting, sizes, strict=False) if size_before < BATCH_BYTES]
        if not batch:
            return False
        ends, operations = await self.read_ends([row[0] for row in batch]), []
        # FTS5 writes a segment whenever a row's number is lower than the last one's.
        for id_, status, started_at, length in reversed(batch):
            values = _values(ends.get(id_))
            terms, preview = " ".join(words_of(values)), encode(preview_of(values))
            operations.append(IndexText(id_, status, started_at, length, terms, preview))
        await self._commit(operations)
        return len(batch) < len(waiting) or len(batch) == BATCH_EXECUTIONS

    async def previews(self, execution_ids: Collection[str]) -> dict[str, Preview]:
        rows = await self._fetch(_PREVIEWS, ids=json_list(execution_ids))
        found: dict[str, Preview] = {}
        for id_, data in rows:
            with suppress(DecodeError):
                found[id_] = decode(data or b"", type=Preview)
        if missing := [id_ for id_, _ in rows if id_ not in found]:
            ends = await self.read_ends(missing)
            found |= {id_: preview_of(_values(ends.get(id_))) for id_ in missing}
        return found

    async def read_ends(self, execution_ids: Collection[str]) -> dict[str, Ends]:
        found = {}
        for id_, status, first, last in await self._fetch(_ENDS, ids=json_list(execution_ids)):
            with suppress(CorruptError):
                found[id_] = await self._ends_of(id_, ExecutionStatus(status), first, last)
        return found

    async def _ends_of(self, id_: str, status: ExecutionStatus, first: bytes | None, last: bytes | None) -> Ends:
        events = self._join([(0, first or b"[]")], id_)
        if last is not None and MARK not in last:
            events += self._decode(last, id_)
        ends = Ends.of(events, status)
        if status.has_ended and (ends.stop is None or (last is not None and MARK in last)):
            return Ends.of(await self.read(id_) or events, status)
        return ends

    @abstractmethod
    async def _commit(self, operations: Iterable[Operation]) -> Sequence[Row]: ...


def _values(ends: Ends | None) -> tuple[object, object, str]:
    """One damaged value must not keep all the executions after it out of the index."""
    with suppress(DecodeError, RecursionError):
        return ends.values() if ends else _NO_VALUES
    return _NO_VALUES
