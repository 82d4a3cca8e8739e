"""The unfinished executions in a store that a set of workflows could not go on with."""

from collections.abc import AsyncIterator

from msgspec import Struct

from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.fitting import find_match
from quoral.stores.contract import CorruptError, Store, Summary

_PAGE = 500


class Stranded(Struct, frozen=True):
    id: str
    workflow: str
    status: ExecutionStatus
    reason: str


class FitReport(Struct):
    """Which of a store's unfinished executions fit the given workflows."""

    fitting: int
    stranded: list[Stranded]
    others: dict[str, int]
    """How many unfinished executions each workflow has that is not among those given."""


async def check_unfinished(store: Store, catalog: Catalog) -> FitReport:
    """Test each unfinished root, and so its children. A child is tested itself if its root's workflow is not given."""
    found = FitReport(0, [], {})
    async for summary in _unfinished(store):
        root = summary if summary.parent_id is None else await store.summary(summary.root_id)
        if root is not summary and (root is None or root.workflow in catalog or summary.workflow not in catalog):
            continue
        if summary.workflow not in catalog:
            found.others[summary.workflow] = found.others.get(summary.workflow, 0) + 1
        elif reason := await _find_reason(store, catalog, summary):
            found.stranded.append(Stranded(summary.id, summary.workflow, summary.status, reason))
        else:
            found.fitting += 1
    found.stranded.reverse()
    return found


async def _unfinished(store: Store) -> AsyncIterator[Summary]:
    """Newest first. One that has ended counts if it has been asked to retry."""
    before = None
    while page := await store.summaries(with_children=True, before=before, limit=_PAGE):
        for summary in page:
            if not summary.status.has_ended or summary.is_ready:
                yield summary
        before = page[-1].id


async def _find_reason(store: Store, catalog: Catalog, summary: Summary) -> str:
    if catalog.versions(summary.workflow, summary.flow)[0].digest == summary.flow:
        return ""
    try:
        events = await store.read(summary.id)
        return (await find_match(store, catalog, events)).problem if events else ""
    except CorruptError as error:
        return str(error)
