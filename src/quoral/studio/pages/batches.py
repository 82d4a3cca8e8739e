"""The batches in the store: one's progress and failures, its rows as a file, and two side by side."""

import re
from collections.abc import AsyncIterator, Iterable
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.json import encode
from starlette.responses import Response, StreamingResponse

from quoral.app.listing import batches_with_open_calls, with_open_calls
from quoral.core.error_records import message_of
from quoral.core.errors import InputError, NotFoundError, UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.results.render.wording import format_cost
from quoral.stores.contract import BatchSummary, Store, Summary
from quoral.stores.texts import Preview
from quoral.studio.reports import report_for
from quoral.studio.visit import Visit
from quoral.tables.writing import Dialect
from quoral.tuning import BatchComparison, compare

FAILURES_GROUPED = 1000
_ROWS_AT_ONCE = 200
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*(?:'|…$)|"[^"]*(?:"|…$)|(?<!status )(?<!HTTP )(?<!code: )\b\w*\d[\w.]*""")
"""Quoted values, numbers and ids, but not an HTTP status: what differs between failures of one kind."""
_COLUMNS = ("id", "status", "input", "output", "finish", "error", "usd", "is_estimated", "tokens", "calls", "seconds")
_FORMATS = {"csv": "text/csv", "jsonl": "application/jsonl"}


class Cause(Struct):
    """Failures that differ only in their particulars."""

    pattern: str
    rows: list[tuple[Summary, Preview]]

    @property
    def text(self) -> str:
        """The latest one's."""
        row, preview = self.rows[0]
        return preview.outcome(None, row.error)


async def latest(visit: Visit) -> Response:
    found = [await visit.store.batch(map_id) for map_id in await visit.store.map_ids()]
    batches = await batches_with_open_calls(visit.store, list(filter(None, found)))
    return visit.render("batches.html", batches=batches, cost_of=_cost)


async def batch(visit: Visit) -> Response:
    store = visit.store
    [found] = await batches_with_open_calls(store, [await _batch(store, visit.needed("id"))])
    failed = min(found.statuses.get(ExecutionStatus.FAILED, 0), FAILURES_GROUPED)
    rows = await store.summaries(map_id=found.id, status=ExecutionStatus.FAILED, limit=failed) if failed else []
    causes = _by_cause(rows, await store.previews([row.id for row in rows]))
    chosen = next((cause for cause in causes if cause.pattern == visit.given("cause")), None)
    return visit.render(
        "batch.html",
        batch=found,
        cost_of=_cost,
        causes=causes,
        grouped=len(rows),
        chosen=chosen,
        page=visit.page_of(chosen.rows if chosen else []),
    )


async def download(visit: Visit) -> Response:
    map_id, kind = (await _batch(visit.store, visit.needed("id"))).id, visit.given("format") or "csv"
    if kind not in _FORMATS:
        raise UsageError(f"a format is one of {', '.join(_FORMATS)}")

    async def lines() -> AsyncIterator[bytes]:
        dialect = Dialect()
        if kind == "csv":
            yield dialect.header(_COLUMNS)
        async for rows in _rows_of(visit.store, map_id):
            if kind == "csv":
                yield b"".join(map(dialect.record, rows))
            else:
                yield b"".join(encode(dict(zip(_COLUMNS, row, strict=True))) + b"\n" for row in rows)

    name = re.sub(r"[^A-Za-z0-9_-]+", "-", map_id)
    headers = {"Content-Disposition": f'attachment; filename="{name}.{kind}"'}
    return StreamingResponse(lines(), media_type=_FORMATS[kind], headers=headers)


async def comparison(visit: Visit) -> Response:
    a, b, field = visit.needed("a"), visit.needed("b"), visit.given("field")
    for map_id in (a, b):
        if not await visit.store.summaries(map_id=map_id, limit=1):
            raise _no_batch(map_id)

    async def work() -> tuple[BatchComparison | None, list[str]]:
        notes: list[str] = []
        try:
            return await compare(visit.store, a, b, field=field, warn=notes.append), notes
        except InputError as error:
            return None, [message_of(error)]

    report = await report_for(visit, ("compare", a, b, field), work)
    found, notes = report.value if report.is_ready else (None, [])
    page = visit.page_of(found.changed if found else ())
    return visit.render("compare.html", a=a, b=b, report=report, found=found, notes=notes, page=page, dollars=_dollars)


async def _batch(store: Store, map_id: str) -> BatchSummary:
    if (found := await store.batch(map_id)) is None:
        raise _no_batch(map_id)
    return found


def _no_batch(map_id: str) -> NotFoundError:
    return NotFoundError(f"no batch has the id {map_id!r}")


def _dollars(usd: float) -> str:
    return format_cost(Decimal(usd))


def _cost(batch: BatchSummary) -> str:
    spent = batch.spent
    cost = format_cost(spent.amount.usd, is_estimated=spent.estimated > 0, has_unpriced=spent.unpriced > 0)
    return cost if spent.calls else "\u2013"


def _by_cause(rows: Iterable[Summary], previews: dict[str, Preview]) -> list[Cause]:
    """The commonest first."""
    causes: dict[str, Cause] = {}
    for row in rows:
        preview = previews.get(row.id, Preview())
        name, colon, message = preview.outcome(None, row.error).partition(":")
        pattern = name + colon + _PARTICULARS.sub("…", message)
        causes.setdefault(pattern, Cause(pattern, [])).rows.append((row, preview))
    return sorted(causes.values(), key=lambda cause: -len(cause.rows))


async def _rows_of(store: Store, map_id: str) -> AsyncIterator[list[tuple[Any, ...]]]:
    """The cells of `_COLUMNS`, some rows at a time, in the order in which they started."""
    summaries: list[Summary] = []
    while page := await store.summaries(map_id=map_id, before=summaries[-1].id if summaries else None, limit=1000):
        summaries += page
    summaries.reverse()
    for first in range(0, len(summaries), _ROWS_AT_ONCE):
        page = await with_open_calls(store, summaries[first : first + _ROWS_AT_ONCE])
        ends = await store.read_ends([row.id for row in page])
        yield [_cells(row, ends[row.id].values() if row.id in ends else (None, None, "")) for row in page]


def _cells(row: Summary, values: tuple[object, object, str]) -> tuple[Any, ...]:
    input, output, cause = values
    usd = None if row.has_unpriced_calls else row.spend.usd
    seconds = round(row.updated_at - row.started_at, 3) if row.status.has_ended else None
    spend = usd, row.is_spend_estimated, row.spend.tokens, row.spend.calls
    return row.id, row.status.value, input, output, row.finish, cause or row.error, *spend, seconds
