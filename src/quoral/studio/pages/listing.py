"""The list of executions. It reads the store's indexes, and the journals only of what has an owner."""

import time
from collections import defaultdict
from typing import Any

from starlette.responses import Response

from quoral.app.batch_inputs import MAX_INVALID_KEPT
from quoral.app.listing import parse_period, with_open_calls
from quoral.core.error_records import message_of
from quoral.core.errors import UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import parse_tags
from quoral.stores.contract import InvalidInput, Store
from quoral.stores.texts import Preview, has_words, query_words, words_of
from quoral.studio.visit import PAGE_SIZE, Visit

INDEXING_SECONDS = 0.04
"""After this long a search shows what it has, and says that more may come."""


async def executions(visit: Visit) -> Response:
    try:
        status, found = 200, await _find(visit)
    except UsageError as error:
        status, found = 400, {"problem": message_of(error)}
    workflows = await visit.store.workflows()
    return visit.render("executions.html", status, workflows=workflows, statuses=ExecutionStatus, **found)


async def _find(visit: Visit) -> dict[str, Any]:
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
    is_plain_search = all(name in ("search", "batch") for name, value in visit.request.query_params.items() if value)
    return {
        "problem": None,
        "summaries": await with_open_calls(visit.store, found[:PAGE_SIZE]),
        "previews": defaultdict(Preview, await visit.store.previews([row.id for row in found[:PAGE_SIZE]])),
        "invalid": await _invalid_rows(visit.store, text, visit.given("batch")) if text and is_plain_search else {},
        "is_indexing": is_indexing,
        "has_more": len(found) > PAGE_SIZE,
    }


async def _invalid_rows(store: Store, text: str, map_id: str | None) -> dict[str, list[InvalidInput]]:
    """The matching rows that never ran, by batch. They are in no index, so only the latest are looked at."""
    found, query, left = dict[str, list[InvalidInput]](), query_words(text), MAX_INVALID_KEPT
    for each in [map_id] if map_id else await store.map_ids():
        rows = (await store.batch_inputs(each)).invalid[:left]
        if matching := [row for row in rows if has_words(words_of([[row.place, row.input, row.problem]]), query)]:
            found[each] = matching[:PAGE_SIZE]
        if not (left := left - len(rows)):
            break
    return found


async def _index_briefly(store: Store) -> bool:
    """Whether some executions are still not searchable."""
    stop_at = time.monotonic() + INDEXING_SECONDS
    while await store.index_texts():
        if time.monotonic() >= stop_at:
            return True
    return False
