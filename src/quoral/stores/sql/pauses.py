"""Counts the open pauses, and lists the answered ones."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from quoral.core.tags import written_tags
from quoral.journal.index import StoredPause
from quoral.stores.filters import PauseFilters, SummaryFilters
from quoral.stores.sql.database import Row
from quoral.stores.sql.listings import EXECUTION_LISTING, IS_OPEN, MAX_COUNTED, PAUSE_FILTERS, PAUSES, pause_of

Fetch = Callable[..., Awaitable[Sequence[Row]]]

_CURSOR = "(SELECT {} FROM pauses WHERE id = :after)"
_HAS_TAG = """(SELECT TRUE FROM execution_tags
    WHERE tag = :{} AND number = (SELECT number FROM executions WHERE id = pauses.execution_id))"""
_MAP_SIZE = f"SELECT count(*) FROM (SELECT 1 FROM executions WHERE map_id = :map_id LIMIT {MAX_COUNTED}) AS counted"
_TAGGED_ROOTS = "SELECT root_id FROM executions WHERE number [in SELECT number FROM execution_tags WHERE tag = :{}]"


async def planned(fetch: Fetch, filters: PauseFilters | SummaryFilters) -> dict[str, Any]:
    """The filters, changed so that a query for a small map starts from its rows, and not from all that there are."""
    given: dict[str, Any] = dict(filters)
    map_id = filters.get("map_id")
    if map_id is not None and (await fetch(_MAP_SIZE, map_id=map_id))[0][0] < MAX_COUNTED:
        given["small_map_id"] = given.pop("map_id")
    return given


async def count_open(fetch: Fetch, now: float, filters: PauseFilters) -> int:
    where, given, tags = _conditions(await planned(fetch, filters))
    tagged = [f"SELECT number FROM pause_tags WHERE tag = :{name}" for name in tags]
    where.append(IS_OPEN)
    if tagged:
        where.append(f"number [in {' INTERSECT '.join(tagged)}]")
    if "after" in given:
        where.append(f"number > {_CURSOR.format('number')}")
    rows = await fetch(f"SELECT count(*) FROM pauses WHERE {' AND '.join(where)}", now=now, **given, **tags)
    return int(rows[0][0])


async def list_answered(fetch: Fetch, limit: int, filters: PauseFilters) -> list[StoredPause]:
    """Starts from a given tree, small map or rare tag, and otherwise walks the answers until the page is full."""
    where, given, tags = _conditions(await planned(fetch, filters))
    rare = [
        name for name, tag in tags.items() if (await fetch(EXECUTION_LISTING.tag_count, tag=tag))[0][0] < MAX_COUNTED
    ]
    where += [f"root_id [in {_TAGGED_ROOTS.format(name)}]" for name in rare[:1]]
    where += map(_HAS_TAG.format, tags)
    # The empty text keeps the planner from the index of all answers.
    is_narrow = rare or "root_id" in given or "small_map_id" in given
    where.append("state || '' = 'answered'" if is_narrow else "state = 'answered'")
    if "after" in given:
        where.append(f"(answered_at, number) < {_CURSOR.format('answered_at, number')}")
    order = "ORDER BY answered_at DESC, number DESC"
    numbers = f"SELECT number FROM pauses WHERE {' AND '.join(where)} {order} LIMIT :limit"
    rows = await fetch(f"{PAUSES} WHERE number [in {numbers}] {order}", limit=limit, **given, **tags)
    return list(map(pause_of, rows))


def _conditions(filters: dict[str, Any]) -> tuple[list[str], dict[str, str], dict[str, str]]:
    """The conditions on a pause's own row, the values given, and the tags, each by the name of its parameter."""
    given = {name: str(value) for name, value in filters.items() if value is not None and name != "tags"}
    tags = {"tag" + "_" * position: tag for position, tag in enumerate(written_tags(filters.get("tags") or {}))}
    return [PAUSE_FILTERS[name] for name in given if name != "after"], given, tags
