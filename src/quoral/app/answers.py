"""Checks an answer to a pause, with the question's own type if its code is here and by its stored schema if not."""

from typing import Any

from msgspec import Raw, json
from pydantic_core import PydanticSerializationError, to_json

from quoral.analysis.plan import Plan
from quoral.app.reading import question_in
from quoral.core.codec import MAX_VALUE_BYTES, CodecError
from quoral.core.errors import InputError, PauseClosedError
from quoral.journal.events import PauseAnswered
from quoral.journal.records import Records
from quoral.stores.contract import Store, StoredPause

MAX_DUE_CHECKED = 1000
"""A listing looks into this many overdue trees at most. An answer is always checked."""

_WHY_CLOSED = {
    "answered": "it has been answered",
    "expired": "it has expired",
    "withdrawn": "it was withdrawn",
    "invalid": "its answer was not valid, and it has been asked again under a new id",
    "open": "its time is up",
}


async def open_pauses(
    store: Store, *, now: float, root_id: str | None = None, after: str | None = None, limit: int | None = None
) -> list[StoredPause]:
    """`Store.pauses`, less those under a deadline that has passed with no owner there to apply it."""
    due = set(await store.list_ready(await store.workflows(), now=now, limit=MAX_DUE_CHECKED))
    journals = _Journals(store, now)
    found: list[StoredPause] = []
    while True:
        rows = await store.pauses(now=now, root_id=root_id, after=after, limit=limit)
        found += [row for row in rows if row.root_id not in due or not await journals.is_past_deadline(row)]
        if limit is None or len(rows) < limit or len(found) >= limit:
            return found[:limit]
        after = rows[-1].id


async def check_open(store: Store, pause: StoredPause, now: float) -> None:
    """Refuse a late answer, even if no owner has applied the deadline yet."""
    is_late = pause.closes_at is not None and now >= pause.closes_at
    if pause.state != "open" or is_late or await _Journals(store, now).is_past_deadline(pause):
        raise PauseClosedError(f"pause {pause.id} ({pause.name}) takes no answer: {_WHY_CLOSED[pause.state]}")


class _Journals:
    """In a tree, queue time moves deadlines, so `closes_at` leaves them out and the journals must say."""

    def __init__(self, store: Store, now: float) -> None:
        self._store = store
        self._now = now
        self._records: dict[str, Records] = {}

    async def is_past_deadline(self, pause: StoredPause) -> bool:
        started = await self._store.read_start(pause.execution_id)
        above = [(link.execution_id, link.path) for link in started.ancestors if link.has_deadline] if started else []
        for execution_id, path in (*above, (pause.execution_id, pause.path)):
            launches = (await self._read(execution_id)).timed_above(path).values()
            if any(launch.deadline is not None and self._now >= launch.deadline for launch in launches):
                return True
        return False

    async def _read(self, execution_id: str) -> Records:
        """Nothing for an execution whose owner is there to apply its deadlines."""
        if execution_id not in self._records:
            summary = await self._store.summary(execution_id)
            is_left = summary is not None and not summary.is_held
            self._records[execution_id] = Records(await self._store.read(execution_id) if is_left else ())
        return self._records[execution_id]


def answer_event(pause: StoredPause, answer: Any, plan: Plan | None, now: float) -> PauseAnswered:
    question = None if plan is None else question_in(plan, pause.name)
    try:
        if question is not None and pause.name == pause.path.rpartition("/")[2].partition("#")[0]:
            variant, data, _ = question.output.codec.encode(answer)
            return PauseAnswered(now, pause.path, pause.id, Raw(data), variant)
        return PauseAnswered(now, pause.path, pause.id, Raw(_checked_json(answer, pause.schema)))
    except (CodecError, PydanticSerializationError) as error:
        raise InputError(f"the answer does not fit {pause.name}: {error}") from None


def _checked_json(answer: Any, schema: Raw) -> bytes:
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    data = to_json(answer, by_alias=True, inf_nan_mode="strings")
    if len(data) > MAX_VALUE_BYTES:
        raise CodecError(f"it takes {len(data):,} bytes, and the limit is {MAX_VALUE_BYTES:,}")
    # With an empty registry, a `$ref` in a stored schema can never fetch anything.
    validator = Draft202012Validator(json.decode(schema), registry=Registry())
    problem = best_match(validator.iter_errors(json.decode(data)))
    if problem is not None:
        where = ".".join(map(str, problem.absolute_path))
        raise CodecError(f"{where}{': ' if where else ''}{problem.message[:300]}")
    return data
