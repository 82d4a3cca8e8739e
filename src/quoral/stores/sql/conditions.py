"""Pieces of SQL that operations and queries share."""

NOBODY = 0
"""The owner of what was abandoned. It is never live."""

IS_HELD = f"coalesce(owner, {NOBODY}) IN (SELECT id FROM owners WHERE expires_at > [now])"
HAS_ENDED = "status IN ('finished', 'failed', 'cancelled')"
IS_WAITING = "status = 'waiting'"
MAY_BE_TAKEN = f"(stands_alone AND NOT {HAS_ENDED})"
IS_ABANDONED = f"owner IS NOT NULL AND {MAY_BE_TAKEN} AND NOT {IS_HELD}"
IS_LIVE_HOLD = f"EXISTS (SELECT 1 FROM executions WHERE id = holds.execution_id AND epoch = holds.epoch AND {IS_HELD})"
HAS_WORK_LEFT = f"(NOT {HAS_ENDED} OR {IS_HELD} OR id IN (SELECT recipient FROM inbox))"
IS_WANTED = """(CAST(:workflows AS text) IS NULL OR workflow [in [items :workflows]])
    AND (CAST(:flows AS text) IS NULL OR flow [in [items :flows]]) AND root_id = coalesce(:root_id, root_id)"""
"""The filters on ready executions and on timers."""


def thread_head(thread: str) -> str:
    """A query for the id of the first execution in the queue of the thread that the parameter `thread` names."""
    return f"SELECT execution_id FROM thread_queue WHERE thread = {thread} ORDER BY number + 0 LIMIT 1"


def ready_numbers(lock: str = "", *, only_waiting: bool = False) -> str:
    """A query for the oldest ready executions. Each way of being ready has an index of its own.

    `number + 0` keeps a planner from reading the whole table in key order to save itself a sort.
    """
    ways = {
        "wake_at <= :now": "number + 0",
        f"id [in SELECT recipient FROM inbox WHERE wakes] AND NOT {IS_HELD}": "number + 0",
    }
    wanted = IS_WANTED
    if only_waiting:
        wanted += f" AND {IS_WAITING}"
    else:
        ways |= {"is_ready": "number", IS_ABANDONED: "number + 0"}
    found = " UNION ".join(
        f"SELECT number FROM (SELECT number FROM executions WHERE {way} AND {wanted} "
        f"ORDER BY {order} LIMIT :limit {lock}) AS way"
        for way, order in ways.items()
    )
    return f"{found} ORDER BY number LIMIT :limit"
