"""The list of executions. It reads the store's indexes, and the journals only of what has an owner."""

import time
from collections import defaultdict

from starlette.responses import Response

from quoral.app.listing import parse_period, with_open_calls
from quoral.core.errors import UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import parse_tags
from quoral.stores.contract import Store
from quoral.stores.texts import Preview
from quoral.studio.visit import PAGE_SIZE, Visit

INDEXING_SECONDS = 0.04
"""After this long a search shows what it has, and says that more may come."""


async def executions(visit: Visit) -> Response:
    status = visit.given("status")
    if status is not None and status not in tuple(ExecutionStatus):
        raise UsageError(f"a status is one of {', '.join(ExecutionStatus)}")
    since, until = parse_period(visit.given("since"), visit.given("until"))
    text = (visit.given("search") or "").strip() or None
    is_indexing = text is not None and await _index_briefly(visit.store)
    found = await visit.store.summaries(
        text=text,
        id_prefix=(visit.given("id") or "").strip() or None,
        since=since,
        until=until,
        thread=visit.given("thread"),
        workflow=visit.given("workflow"),
        status=None if status is None else ExecutionStatus(status),
        map_id=visit.given("batch"),
        tags=parse_tags(filter(None, [visit.given("tag")])),
        with_children=visit.given("children") is not None,
        before=visit.given("before"),
        limit=PAGE_SIZE + 1,
    )
    return visit.render(
        "executions.html",
        summaries=await with_open_calls(visit.store, found[:PAGE_SIZE]),
        previews=defaultdict(Preview, await visit.store.previews([row.id for row in found[:PAGE_SIZE]])),
        is_indexing=is_indexing,
        has_more=len(found) > PAGE_SIZE,
        workflows=await visit.store.workflows(),
        statuses=ExecutionStatus,
    )


async def _index_briefly(store: Store) -> bool:
    """Whether some executions are still not searchable."""
    stop_at = time.monotonic() + INDEXING_SECONDS
    while await store.index_texts():
        if time.monotonic() >= stop_at:
            return True
    return False
