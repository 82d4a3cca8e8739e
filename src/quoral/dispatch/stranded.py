"""The unfinished executions in a store that a set of workflows could not go on with."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from msgspec import Struct

from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.fitting import find_match, own_version
from quoral.journal.events import Event
from quoral.stores.contract import CorruptError, Store, Summary

_PAGE = 50
"""The journals of a page are in memory together."""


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
    async for summary, events in _unfinished(store, catalog):
        root = summary if summary.parent_id is None else await store.summary(summary.root_id)
        if root is not summary and (root is None or root.workflow in catalog or summary.workflow not in catalog):
            continue
        if summary.workflow not in catalog:
            found.others[summary.workflow] = found.others.get(summary.workflow, 0) + 1
        elif reason := await _find_reason(store, catalog, summary, events):
            found.stranded.append(Stranded(summary.id, summary.workflow, summary.status, reason))
        else:
            found.fitting += 1
    found.stranded.reverse()
    return found


async def _unfinished(store: Store, catalog: Catalog) -> AsyncIterator[tuple[Summary, Sequence[Event] | None]]:
    """Newest first. The journals of roots that need a test are read together, and are `None` if one is corrupt."""
    before = None
    while page := await store.summaries(is_unfinished=True, with_children=True, before=before, limit=_PAGE):
        roots = (summary for summary in page if summary.parent_id is None and summary.workflow in catalog)
        journals: dict[str, list[Event]] = {}
        with suppress(CorruptError):
            journals = await store.read_many([root.id for root in roots if own_version(catalog, root) is None])
        for summary in page:
            yield summary, journals.get(summary.id)
        before = page[-1].id


async def _find_reason(store: Store, catalog: Catalog, summary: Summary, events: Sequence[Event] | None) -> str:
    if own_version(catalog, summary) is not None:
        return ""
    try:
        events = events or await store.read(summary.id)
        return (await find_match(store, catalog, events)).problem if events else ""
    except CorruptError as error:
        return str(error)
