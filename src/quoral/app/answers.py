"""Checks an answer to a pause, with the question's own type if its code is here and by its stored schema if not."""

from functools import partial
from math import inf
from typing import Any, Unpack

from msgspec import Raw, Struct, json
from pydantic_core import PydanticSerializationError, to_json

from quoral.analysis.plan import Plan
from quoral.app.reading import question_in
from quoral.core.answer_schemas import CHECKED_FORMATS
from quoral.core.encoding.codec import MAX_VALUE_BYTES, CodecError, codec_for
from quoral.core.errors import InputError, PauseClosedError
from quoral.core.paths import branches_above, step_name
from quoral.engine.variants import variant_names
from quoral.journal.events import BranchEnded, PauseAnswered
from quoral.journal.replay import LaunchRecord, ReplayState
from quoral.stores.contract import Store, StoredPause
from quoral.stores.filters import PauseFilters

MAX_DUE_CHECKED = 1000
"""A listing looks into this many overdue trees at most. An answer is always checked."""

_WHY_CLOSED = {
    "answered": "it has been answered",
    "expired": "it has expired",
    "withdrawn": "it was withdrawn",
    "invalid": "its answer was not valid, and it has been asked again under a new id",
    "open": "its time is up, or its launch no longer needs it",
}


class MemberAnswer(Struct, frozen=True):
    """JSON data for one member of a union, which the data alone may not tell from another."""

    member: str
    data: Any


async def open_pauses(
    store: Store, *, now: float, limit: int | None = None, **filters: Unpack[PauseFilters]
) -> list[StoredPause]:
    """`Store.pauses`, less those whose launch is over, with no owner there to see it."""
    due = set(await store.list_ready(None, now=now, limit=MAX_DUE_CHECKED))
    journals = _UnownedLaunches(store, now)
    found: list[StoredPause] = []
    while True:
        rows = await store.pauses(now=now, limit=limit, **filters)
        found += [row for row in rows if row.root_id not in due or not await journals.is_moot(row)]
        if limit is None or len(rows) < limit or len(found) >= limit:
            return found[:limit]
        filters["after"] = rows[-1].id


async def check_open(store: Store, pause: StoredPause, now: float) -> None:
    """Refuse a late answer, even if no owner has applied the deadline yet."""
    is_late = pause.closes_at is not None and now >= pause.closes_at
    if pause.state != "open" or is_late or await _UnownedLaunches(store, now).is_moot(pause):
        raise PauseClosedError(f"pause {pause.id} ({pause.name}) takes no answer: {_WHY_CLOSED[pause.state]}")


class _UnownedLaunches:
    """Says what an owner would find: a deadline has passed, or answers and expiries have settled a launch."""

    def __init__(self, store: Store, now: float) -> None:
        self._store = store
        self._now = now
        self._replays: dict[str, ReplayState] = {}
        self._settled: dict[tuple[str, str], bool] = {}

    async def is_moot(self, pause: StoredPause) -> bool:
        started = await self._store.read_start(pause.execution_id)
        above = [(link.execution_id, link.path) for link in started.ancestors if link.may_cancel] if started else []
        for execution_id, path in (*above, (pause.execution_id, pause.path)):
            replay = await self._read(execution_id)
            for launch, index in branches_above(replay.launches, path):
                if launch.decided is not None:
                    continue
                key = execution_id, launch.started.path
                if key not in self._settled:
                    self._settled[key] = await self._is_settled(pause.root_id, replay, launch)
                if self._settled[key] or self._now >= launch.deadline_of(index):
                    return True
        return False

    async def _is_settled(self, root_id: str, replay: ReplayState, launch: LaunchRecord) -> bool:
        started = launch.started
        if not started.fewest:
            return False
        ended = [event for event in launch.history if isinstance(event, BranchEnded)]
        counted = sum(event.verdict == "counted" for event in ended)
        lost = {event.index for event in ended if event.status != "finished" or event.rejected_by}
        asked = [replay.pauses[path].opened for path in replay.open_below(started.path) if path in replay.pauses]
        if any(opened.expires_at or (opened.is_final and started.enough) for opened in asked):
            still_open = await self._open_ids(root_id)
            for opened in (each for each in asked if each.id not in still_open):
                own, index = next(branches_above(replay.launches, opened.path))
                has_expired = self._now >= (opened.expires_at or inf)
                row = await self._store.pause(opened.id) if own is launch and has_expired else None
                if row is not None and row.state != "answered":
                    lost.update([index] * opened.is_required)
                elif own is launch:
                    counted += opened.is_final
        width = sum(copies for _, copies in started.branches)
        return counted >= (started.enough or inf) or width - len(lost) < started.fewest

    async def _open_ids(self, root_id: str) -> set[str]:
        return {row.id for row in await self._store.pauses(now=self._now, root_id=root_id)}

    async def _read(self, execution_id: str) -> ReplayState:
        """Nothing for an execution whose owner is there to apply its deadlines."""
        if execution_id not in self._replays:
            summary = await self._store.summary(execution_id)
            is_left = summary is not None and not summary.is_held
            self._replays[execution_id] = ReplayState(await self._store.read(execution_id) if is_left else ())
        return self._replays[execution_id]


def answer_event(pause: StoredPause, answer: Any, plan: Plan | None, now: float) -> PauseAnswered:
    question = None if plan is None else question_in(plan, pause.name)
    try:
        if isinstance(answer, MemberAnswer):
            checked = Raw(_checked_json(answer.data, pause.schema))
            return PauseAnswered(now, pause.path, id=pause.id, answer=checked, variant_name=answer.member)
        if question is not None and pause.name == step_name(pause.path):
            variant, data, _ = question.output.codec.encode(answer)
            name = variant_names(question.output.codec)[variant]
            return PauseAnswered(now, pause.path, id=pause.id, answer=Raw(data), variant=variant, variant_name=name)
        return PauseAnswered(now, pause.path, id=pause.id, answer=Raw(_checked_json(answer, pause.schema)))
    except (CodecError, PydanticSerializationError) as error:
        raise InputError(f"the answer does not fit {pause.name}: {error}") from None


def _checked_json(answer: Any, schema: Raw) -> bytes:
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from referencing import Registry

    data = to_json(answer, by_alias=True, inf_nan_mode="strings")
    if len(data) > MAX_VALUE_BYTES:
        raise CodecError(f"it takes {len(data):,} bytes, and the limit is {MAX_VALUE_BYTES:,}")
    formats = FormatChecker(())
    for name, kind in CHECKED_FORMATS.items():
        formats.checks(name, raises=CodecError)(partial(_parses, kind))
    # With an empty registry, a `$ref` in a stored schema can never fetch anything.
    validator = Draft202012Validator(json.decode(schema), registry=Registry(), format_checker=formats)
    problem = best_match(validator.iter_errors(json.decode(data)))
    if problem is not None:
        where = ".".join(map(str, problem.absolute_path))
        raise CodecError(f"{where}{': ' if where else ''}{problem.message[:300]}")
    return data


def _parses(kind: type, value: object) -> bool:
    return not isinstance(value, str) or codec_for(kind).parse(to_json(value)) is not None
