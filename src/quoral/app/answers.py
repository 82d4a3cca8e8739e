"""Checks an answer to a pause, with the question's own type if its code is here and by its stored schema if not."""

from typing import Any

from msgspec import Raw, json
from pydantic_core import PydanticSerializationError, to_json

from quoral.analysis.plan import Plan
from quoral.app.reading import question_in
from quoral.core.codec import MAX_VALUE_BYTES, CodecError
from quoral.core.errors import InputError, PauseClosedError
from quoral.journal.events import ExecutionStarted, PauseAnswered
from quoral.journal.records import Records
from quoral.stores.contract import Store, StoredPause

_WHY_CLOSED = {
    "answered": "it has been answered",
    "expired": "it has expired",
    "withdrawn": "it was withdrawn",
    "invalid": "its answer was not valid, and it has been asked again under a new id",
    "open": "its time is up",
}


async def check_open(store: Store, pause: StoredPause, started: ExecutionStarted, now: float) -> None:
    """Refuse a late answer, even if no owner has applied the deadline yet."""
    is_late = pause.closes_at is not None and now >= pause.closes_at
    if pause.state != "open" or is_late or await _is_past_deadline(store, pause, started, now):
        raise PauseClosedError(f"pause {pause.id} ({pause.name}) takes no answer: {_WHY_CLOSED[pause.state]}")


async def _is_past_deadline(store: Store, pause: StoredPause, started: ExecutionStarted, now: float) -> bool:
    """In a tree, queue time moves deadlines, so `closes_at` leaves them out and the journals must say."""
    places = [(link.execution_id, link.path) for link in started.ancestors if link.has_deadline]
    for execution_id, path in (*places, (pause.execution_id, pause.path)):
        summary = await store.summary(execution_id)
        if summary is not None and not summary.is_held:
            launches = Records(await store.read(execution_id)).timed_above(path).values()
            if any(launch.deadline is not None and now >= launch.deadline for launch in launches):
                return True
    return False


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
