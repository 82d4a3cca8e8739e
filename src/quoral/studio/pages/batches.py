"""The batches in the store: one's progress and failures, and two side by side."""

from contextlib import suppress
from decimal import Decimal

from starlette.responses import Response

from quoral.app.listing import batches_with_open_calls
from quoral.core.error_records import message_of
from quoral.core.errors import InputError, NotFoundError, UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.journal.index import NO_UNITS
from quoral.results.render.wording import format_cost
from quoral.stores.contract import BatchSummary, Store
from quoral.studio.causes import Cause, by_cause
from quoral.studio.progress import BatchProgress
from quoral.studio.reports import report_for
from quoral.studio.visit import Visit
from quoral.tuning import BatchComparison, compare

FAILURES_GROUPED = 1000


async def latest(visit: Visit) -> Response:
    store = visit.store
    found = [await _summary(store, map_id) for map_id in await store.map_ids()]
    batches = await batches_with_open_calls(store, list(filter(None, found)))
    progresses = {each.id: BatchProgress(each, await store.batch_inputs(each.id)) for each in batches}
    return visit.render("batches.html", batches=batches, progresses=progresses, cost_of=_cost)


async def batch(visit: Visit) -> Response:
    store = visit.store
    [found] = await batches_with_open_calls(store, [await find_batch(store, visit.needed("id"))])
    causes, inputs = await _causes(store, found), await store.batch_inputs(found.id)
    chosen = next((cause for cause in causes if cause.key == visit.given("cause")), None)
    return visit.render(
        "batch.html",
        batch=found,
        progress=BatchProgress(found, inputs),
        questions=await store.count_pauses(now=visit.now, map_id=found.id),
        cost_of=_cost,
        causes=causes,
        grouped=sum(len(cause.rows) for cause in causes),
        chosen=chosen,
        page=visit.page_of(chosen.rows if chosen else inputs.invalid),
    )


async def retry_cause(visit: Visit) -> Response:
    found, key = await find_batch(visit.store, visit.needed("id")), visit.needed("cause")
    for cause in await _causes(visit.store, found):
        for execution_id in cause.retriable if cause.key == key else ():
            with suppress(UsageError):  # It was retried elsewhere in the meantime.
                await visit.app.retry(execution_id)
    return visit.go_to("batch", id=found.id, cause=key)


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


async def find_batch(store: Store, map_id: str) -> BatchSummary:
    if (found := await _summary(store, map_id)) is None:
        raise _no_batch(map_id)
    return found


async def _summary(store: Store, map_id: str) -> BatchSummary | None:
    """A batch whose rows were all invalid has no executions, which are what tell its workflow and its times."""
    found = await store.batch(map_id)
    if found is None and (await store.batch_inputs(map_id)).invalid_count:
        return BatchSummary(id=map_id, workflow="", started_at=0, updated_at=0, statuses={}, spent=NO_UNITS)
    return found


async def _causes(store: Store, batch: BatchSummary) -> list[Cause]:
    failed = min(batch.statuses.get(ExecutionStatus.FAILED, 0), FAILURES_GROUPED)
    rows = await store.summaries(map_id=batch.id, status=ExecutionStatus.FAILED, limit=failed) if failed else []
    return by_cause(rows, await store.previews([row.id for row in rows]))


def _no_batch(map_id: str) -> NotFoundError:
    return NotFoundError(f"no batch has the id {map_id!r}")


def _dollars(usd: float) -> str:
    return format_cost(Decimal(usd))


def _cost(batch: BatchSummary) -> str:
    spent = batch.spent
    cost = format_cost(spent.amount.usd, is_estimated=spent.estimated > 0, has_unpriced=spent.unpriced > 0)
    return cost if spent.calls else "\u2013"
