"""The queries that list executions and pauses, and how their rows are read.

A listing by tags walks the index of one tag in order, checks each row against the other filters, and stops when its
page is full. So its time depends on how many rows have that tag at most, and never on the size of the store. Within
one thread, tree or small map, it walks those rows instead and looks each tag up.
"""

from collections.abc import Mapping

from msgspec import Raw
from msgspec.json import decode

from quoral.core.statuses import ExecutionStatus
from quoral.journal.index import StoredPause, Units
from quoral.stores.contract import Summary
from quoral.stores.sql.conditions import HAS_ENDED, IS_HELD, MAY_BE_TAKEN
from quoral.stores.sql.database import Row

MAX_COUNTED = 5_000
"""To find the rarest of several tags, this many rows of each are counted at most."""

_STATUS = f"CASE WHEN status = 'running' AND NOT {IS_HELD} THEN 'interrupted' ELSE status END"
_SPENT = ", ".join(f"(SELECT sum({unit}) FROM spend WHERE pool = executions.id)" for unit in Units.__struct_fields__)
_IS_READY = f"""is_ready OR (owner IS NOT NULL AND {MAY_BE_TAKEN})
    OR EXISTS (SELECT 1 FROM inbox WHERE recipient = executions.id AND wakes)"""
SUMMARIES = f"""
    SELECT id, root_id, parent_id, map_id, workflow, {_STATUS}, started_at, updated_at, finish, error, {IS_HELD},
        {_IS_READY}, wake_at, tags, thread, flow, {_SPENT}
    FROM executions"""
BATCH = f"""
    SELECT min(workflow), min(started_at), max(updated_at), {_STATUS} AS shown, count(*),
        count(CASE WHEN status = 'finished' OR {IS_HELD} THEN NULL WHEN {_IS_READY} THEN 1 END)
    FROM executions WHERE map_id = :map_id AND parent_id IS NULL GROUP BY shown"""
MAP_IDS = """
    SELECT map_id FROM (
        SELECT maps.map_id, started_at AS at, newest FROM (
            SELECT map_id, max(number) AS newest FROM executions WHERE map_id IS NOT NULL GROUP BY map_id) AS maps
        JOIN executions AS latest ON latest.number = newest
        WHERE CAST(:workflow AS text) IS NULL OR :workflow = (SELECT workflow FROM executions WHERE id = latest.root_id)
        UNION ALL
        SELECT map_id, at, 0 FROM map_inputs WHERE CAST(:workflow AS text) IS NULL
            AND NOT EXISTS (SELECT 1 FROM executions WHERE executions.map_id = map_inputs.map_id)) AS listed
    ORDER BY at DESC, newest DESC LIMIT :limit"""
OWNED = """
    SELECT id FROM executions
    WHERE owner IS NOT NULL AND (root_id IN ([items :root_ids]) OR map_id || '' IN ([items :map_ids]))"""
QUEUED = f"""
    SELECT id FROM executions WHERE id [in SELECT execution_id FROM thread_queue WHERE thread = :thread]
    AND status = 'queued' AND wake_at IS NULL AND NOT ({IS_HELD} OR {_IS_READY})"""
PAUSES = """
    SELECT id, execution_id, root_id, workflow, path, name, input, answer_schema, opened_at, closes_at, state,
        refused_answer, refusal, answer, answered_at, answer_member,
        (SELECT tags FROM executions WHERE executions.id = pauses.execution_id)
    FROM pauses"""
_SUMMARY_FILTERS = {
    "workflow": "workflow = :workflow",
    "status": f"{_STATUS} = :status",
    "map_id": "map_id = :map_id",
    "small_map_id": "map_id = :small_map_id",
    "thread": "thread = :thread",
    "text": "[matches :text]",
    "id_prefix": "substr(id, 1, length(CAST(:id_prefix AS text))) = :id_prefix",
    "since": "started_at >= :since",
    "until": "started_at < :until",
    "is_unfinished": f"(NOT {HAS_ENDED} OR (({_IS_READY}) AND NOT {IS_HELD})) = CAST(:is_unfinished AS boolean)",
}
IS_OPEN = "state = 'open' AND coalesce(closes_at > :now, TRUE)"
PAUSE_FILTERS = {
    "workflow": "workflow = :workflow",
    "name": "name = :name",
    "root_id": "root_id = :root_id",
    "map_id": "(SELECT map_id FROM executions WHERE id = pauses.root_id) = :map_id",
    "small_map_id": "root_id [in SELECT id FROM executions WHERE map_id = :small_map_id]",
}
_NARROW_FILTERS = frozenset({"thread", "root_id", "small_map_id"})
_FROM_TEXT_INDEX = {"text": "number [in [matching :text]]"}
"""For a search that has no other index to start from."""


class Listing:
    """A table that is listed in the order of its numbers, a page at a time."""

    def __init__(self, select: str, table: str, tag_table: str, filters: Mapping[str, str], *, is_newest_first: bool):
        self._select, self._table, self._tag_table, self._filters = select, table, tag_table, filters
        self._cursor, self._follows, self._order = ("before", "<", "DESC") if is_newest_first else ("after", ">", "ASC")
        self.tag_count = f"""SELECT count(*) FROM (
            SELECT 1 FROM {tag_table} WHERE tag = :tag ORDER BY number LIMIT {MAX_COUNTED}) AS counted"""

    def query(self, where: str, given: Mapping[str, object], tags: list[str]) -> tuple[str, dict[str, object]]:
        """The query for `where` and the `given` filters, and its parameters but `limit`. The rarest tag is first."""
        table, order, page = self._table, self._order, "TRUE"
        is_narrow = not _NARROW_FILTERS.isdisjoint(given)
        filters = self._filters if tags or is_narrow or "map_id" in given else {**self._filters, **_FROM_TEXT_INDEX}
        where += "".join(f" AND {filters[name]}" for name in given if name != self._cursor)
        if self._cursor in given:
            page = f"number {self._follows} (SELECT number FROM {table} WHERE id = :{self._cursor})"
        # A parameter's name is made of letters.
        named = {"tag" + "_" * position: tag for position, tag in enumerate(tags)}
        has_tag = f" AND (SELECT TRUE FROM {self._tag_table} WHERE tag = :{{}} AND number = {{}}.number)"
        if is_narrow or not tags:
            where += "".join(has_tag.format(name, table) for name in named)
            return f"{self._select} WHERE {where} AND {page} ORDER BY number {order} LIMIT :limit", {**given, **named}
        page += "".join(has_tag.format(name, "tagged") for name in list(named)[1:])
        numbers = f"""SELECT number FROM {self._tag_table} AS tagged
            WHERE tag = :tag AND {page} AND (SELECT {where} FROM {table} WHERE number = tagged.number)
            ORDER BY number {order} LIMIT :limit"""
        return f"{self._select} WHERE number [in {numbers}] ORDER BY number + 0 {order}", {**given, **named}


EXECUTION_LISTING = Listing(SUMMARIES, "executions", "execution_tags", _SUMMARY_FILTERS, is_newest_first=True)
PAUSE_LISTING = Listing(PAUSES, "pauses", "pause_tags", PAUSE_FILTERS, is_newest_first=False)


def summary_of(row: Row) -> Summary:
    """The columns are in the order of `Summary`'s fields, and end with those of `Units`."""
    width = len(row) - len(Units.__struct_fields__)
    fields = dict(zip(Summary.__struct_fields__[:width], row[:width], strict=True))
    spent, is_held = units_of(row[width:]), bool(fields["is_held"])
    fields.update(status=ExecutionStatus(fields["status"]), is_held=is_held, tags=decode(fields["tags"] or "{}"))
    fields.update(is_ready=bool(fields["is_ready"]) and not is_held, spend=spent.amount)
    return Summary(**fields, is_spend_estimated=spent.estimated > 0, has_unpriced_calls=spent.unpriced > 0)


def pause_of(row: Row) -> StoredPause:
    fields = dict(zip(StoredPause.__struct_fields__, row, strict=True))
    fields.update(input=Raw(fields["input"]), schema=Raw(fields["schema"]), tags=decode(fields["tags"] or "{}"))
    fields.update(refused_answer=Raw(fields["refused_answer"] or b"null"), refusal=decode(fields["refusal"] or b"null"))
    return StoredPause(**fields)


def units_of(sums: Row) -> Units:
    return Units(*(int(total or 0) for total in sums))
