"""Idempotency keys, and those that a redone row keeps, so that a service can tell that it has done the work before.

A key is kept for an action with the same place, arguments and state, and for a tool call of the same turn, unless that
work was undone. Kept keys are named by the path from the root and a digest of the work.
"""

from collections.abc import Mapping, Sequence
from hashlib import blake2b

from msgspec import json

from quoral.core.paths import ROOT, StepPath, below, split
from quoral.journal import events as ev
from quoral.journal.replay import ReplayState
from quoral.journal.requests import content_digest


def execution_digest(id: str, started: ev.ExecutionStarted, *parts: object) -> str:
    """A short name that is the same whenever this execution gives the same parts."""
    if source := started.terms.reuse:  # A row that is redone has the id, and perhaps the time, of its source.
        parts = (*parts, source)
    return blake2b(repr((id, started.at, *parts)).encode(), digest_size=10).hexdigest()


def own_key(id: str, started: ev.ExecutionStarted, replay: ReplayState, path: StepPath) -> str:
    """The key of new work at `path`. It changes only when that work was undone and runs again."""
    generation = replay.effects.generation(path)
    return execution_digest(id, started, path, *(("generation", generation) if generation else ()))


def kept_key(started: ev.ExecutionStarted, events: Sequence[ev.Event], replay: ReplayState, path: StepPath) -> str:
    """The key that an earlier run of the row had for the work that has begun at `path`, or else `""`."""
    if replay.effects.generation(path):
        return ""
    if split(path)[1].startswith("tool.") and (turn := replay.parts.get(_turn_of(path))) is not None:
        work = content_digest(bytes(turn.data))
    else:
        starts = (each for each in reversed(events) if type(each) is ev.StepStarted and each.path == path)
        work = next((each.arguments for each in starts), "")
    return started.terms.kept_keys.get(_name(started.ancestors, path, work), "")


def keys_to_keep(journals: Mapping[str, Sequence[ev.Event]], row_id: str) -> dict[str, str]:
    """From a row's run and its descendants. `row_id` is the id that it ran under, which may have changed since."""
    keys: dict[str, str] = {}
    undone: set[str] = set()
    for id, events in journals.items():
        started, replay = events[0], ReplayState(events)
        assert isinstance(started, ev.ExecutionStarted)
        if not started.ancestors:
            keys = started.terms.kept_keys | keys
        for path, work in _work_in(events, replay).items():
            name = _name(started.ancestors, path, work)
            kept = "" if replay.effects.generation(path) else started.terms.kept_keys.get(name)
            keys[name] = kept or own_key(id if started.ancestors else row_id, started, replay, path)
        standing = {effect.started.key for effect in replay.effects.standing_below(ROOT)}
        undone |= {event.key for event in events if type(event) is ev.EffectStarted} - standing
    return {name: key for name, key in keys.items() if key not in undone}


def keys_below(keys: Mapping[str, str], ancestors: Sequence[ev.Link]) -> dict[str, str]:
    """The part of `keys` that a child needs."""
    prefix = _prefix(ancestors)
    return {name: key for name, key in keys.items() if name.startswith(prefix)}


def _work_in(events: Sequence[ev.Event], replay: ReplayState) -> dict[StepPath, str]:
    work = {each.path: each.arguments for each in events if type(each) is ev.StepStarted and each.arguments}
    for path, part in replay.parts.items():
        step, name = split(path)
        if part.kind == "turn":
            digest = content_digest(bytes(part.data))
            for position in range(1, len(json.decode(bytes(part.data)).get("calls", ())) + 1):
                work[below(step, f"tool{name.removeprefix('turn')}.{position}")] = digest
    return {path: digest for path, digest in work.items() if path not in replay.children}  # A child's key is its id.


def _turn_of(call: StepPath) -> StepPath:
    step, part = split(call)
    return below(step, "turn" + part.removeprefix("tool").rpartition(".")[0])


def _name(ancestors: Sequence[ev.Link], path: StepPath, work: str) -> str:
    return f"{_prefix(ancestors)}{path} {work}"


def _prefix(ancestors: Sequence[ev.Link]) -> str:
    return "".join(f"{link.path}/" for link in ancestors)
