"""Reads stored executions a page at a time."""

import json
from collections.abc import AsyncIterator

from quoral.journal.events import ChildStarted, Event
from quoral.results.result import Result
from quoral.stores.contract import Store

_PAGE = 200


async def stored_results(
    store: Store, *, workflow: str | None = None, batch: str | None = None, with_children: bool, limit: int
) -> AsyncIterator[Result]:
    """The newest first, each with its descendants."""
    before = None
    while limit > 0:
        page = await store.summaries(
            workflow=workflow, map_id=batch, with_children=with_children, before=before, limit=min(limit, _PAGE)
        )
        if not page:
            return
        journals = await _with_descendants(store, [row.id for row in page])
        for row in page:
            if row.id in journals:
                yield Result(row.id, journals)
        before, limit = page[-1].id, limit - len(page)


def identity(input: object) -> str:
    """The same text for the same input."""
    return json.dumps(input, sort_keys=True, default=str)


async def _with_descendants(store: Store, ids: list[str]) -> dict[str, list[Event]]:
    journals: dict[str, list[Event]] = {}
    while ids:
        found = await store.read_many(ids)
        journals |= found
        started = {event.child_id for events in found.values() for event in events if isinstance(event, ChildStarted)}
        ids = list(started - journals.keys())
    return journals
