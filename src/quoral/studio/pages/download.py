"""A batch's rows as a file."""

import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.json import encode
from starlette.responses import Response, StreamingResponse

from quoral.app.listing import readable_journals, with_open_calls
from quoral.core.errors import UsageError
from quoral.results.result import Result
from quoral.results.tallies import last_tally
from quoral.stores.contract import Store, Summary
from quoral.stores.texts import Ends
from quoral.studio.pages.batches import find_batch
from quoral.studio.visit import Visit
from quoral.studio.working_time import working_seconds
from quoral.tables.names import fold, take_name
from quoral.tables.writing import Dialect

_ROWS_AT_ONCE = 200
_MOST_FIELDS = 200
_RUN = ("finish", "tally", "error", "usd", "is_estimated", "tokens", "calls", "seconds")
_COLUMNS = ("id", "status", "input", "output", *_RUN)
_FORMATS = {"csv": "text/csv", "jsonl": "application/jsonl"}


class _ValueColumns:
    """A column for each field of some objects, and one for whatever else a value holds."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._fields: dict[str, None] = {}
        self._has_rest = False

    def add(self, value: object) -> None:
        for field in value if isinstance(value, dict) else ():
            if len(self._fields) < _MOST_FIELDS:
                self._fields[field] = None
        self._has_rest |= self._rest(value) is not None

    def names(self, taken: set[str]) -> list[str]:
        return [*(take_name(field, taken, f"{self._name}_") for field in self._fields), *self._if_rest(self._name)]

    def cells(self, value: object) -> list[object]:
        fields = value if isinstance(value, dict) else {}
        return [*map(fields.get, self._fields), *self._if_rest(self._rest(value))]

    def _if_rest(self, cell: Any) -> list[Any]:
        return [cell] if self._has_rest or not self._fields else []

    def _rest(self, value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {name: part for name, part in value.items() if name not in self._fields} or None


async def download(visit: Visit) -> Response:
    store, kind = visit.store, visit.given("format") or "csv"
    map_id = (await find_batch(store, visit.needed("id"))).id
    if kind not in _FORMATS:
        raise UsageError(f"a format is one of {', '.join(_FORMATS)}")
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", map_id)
    headers = {"Content-Disposition": f'attachment; filename="{name}.{kind}"'}
    lines = (_csv if kind == "csv" else _jsonl)(store, map_id, await _pages(store, map_id))
    return StreamingResponse(lines, media_type=_FORMATS[kind], headers=headers)


async def _jsonl(store: Store, map_id: str, pages: Sequence[list[Summary]]) -> AsyncIterator[bytes]:
    async for rows in _rows(store, map_id, pages):
        yield b"".join(encode(dict.fromkeys(_COLUMNS) | row) + b"\n" for row in rows)


async def _csv(store: Store, map_id: str, pages: Sequence[list[Summary]]) -> AsyncIterator[bytes]:
    dialect, inputs, outputs = Dialect(), _ValueColumns("input"), _ValueColumns("output")
    for page in pages:
        found = await store.read_ends([row.id for row in page])
        for input, output, _ in (found[row.id].values() for row in page if row.id in found):
            inputs.add(input)
            outputs.add(output)
    for invalid in (await store.batch_inputs(map_id)).invalid:
        inputs.add(invalid.input)
    taken = set(map(fold, _COLUMNS))
    yield dialect.header(["id", "status", *inputs.names(taken), *outputs.names(taken), *_RUN])

    def record(row: dict[str, Any]) -> bytes:
        values = *inputs.cells(row.get("input")), *outputs.cells(row.get("output"))
        return dialect.record([row["id"], row["status"], *values, *map(row.get, _RUN)])

    async for rows in _rows(store, map_id, pages):
        yield b"".join(map(record, rows))


async def _pages(store: Store, map_id: str) -> list[list[Summary]]:
    """In the order in which they started."""
    summaries: list[Summary] = []
    while page := await store.summaries(map_id=map_id, before=summaries[-1].id if summaries else None, limit=1000):
        summaries += page
    summaries.reverse()
    return [summaries[first : first + _ROWS_AT_ONCE] for first in range(0, len(summaries), _ROWS_AT_ONCE)]


async def _rows(store: Store, map_id: str, pages: Sequence[list[Summary]]) -> AsyncIterator[list[dict[str, Any]]]:
    """The cells by their names in `_COLUMNS`, some rows at a time. The invalid rows come last."""
    for page in pages:
        journals = await readable_journals(store, [row.id for row in page])
        results = {id: Result[Any](id, {id: events}) for id, events in journals.items()}
        yield [_cells(row, results.get(row.id)) for row in await with_open_calls(store, page)]
    invalid = (await store.batch_inputs(map_id)).invalid
    yield [{"id": row.place, "status": "invalid", "input": row.input, "error": row.problem} for row in invalid]


def _cells(row: Summary, result: Result[Any] | None) -> dict[str, Any]:
    input, output, cause = (None, None, "") if result is None else Ends.of(result.shared_events, row.status).values()
    usd = None if row.has_unpriced_calls else row.spend.usd
    seconds = round(working_seconds(result.shared_events), 3) if result is not None and row.status.has_ended else None
    outcome = row.finish, None if result is None else last_tally(result), cause or row.error
    spend = usd, row.is_spend_estimated, row.spend.tokens, row.spend.calls
    return dict(zip(_COLUMNS, (row.id, row.status.value, input, output, *outcome, *spend, seconds), strict=True))
