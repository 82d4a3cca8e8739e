"""Names the differences between the shapes of two plans."""

from typing import Any

from msgspec import json

from quoral.core.paths import StepPath, below, relative_to, split


def describe_changes(old_shape: bytes, new_shape: bytes) -> list[str]:
    """One line for each difference. A place that was added or removed is named without what is inside it."""
    old, new = json.decode(old_shape), json.decode(new_shape)
    kept = old.keys() & new.keys()
    changes = [f"{place} was removed" for place in _only_in(old, new)]
    changes += [f"{place} was added" for place in _only_in(new, old)]
    for place in (place for place in old if place in new):
        for fact in old[place] | new[place]:
            before, after = old[place].get(fact), new[place].get(fact)
            if before == after:
                continue
            if fact != "after":
                changes.append(describe_change(place, fact, before, after))
            elif all(key is None or below(split(place)[0], key) in kept for key in (before, after)):
                changes.append(f"{place} moved from {_position(before)} to {_position(after)}")
    return changes or (["the order of the steps changed"] if old != new else [])


def describe_version_changes(old_shape: bytes, new_shape: bytes) -> list[str]:
    """One line for each workflow that is in both shapes with another `version`."""
    old, new = json.decode(old_shape), json.decode(new_shape)
    versions = ((place, old[place].get("version"), new[place].get("version")) for place in old if place in new)
    return [describe_change(place, "version", before, after) for place, before, after in versions if before != after]


def describe_change(place: str, fact: str, before: Any, after: Any) -> str:
    return f"{place}: {fact} changed from {_show(before)} to {_show(after)}"


def _only_in(these: dict[str, Any], others: dict[str, Any]) -> list[str]:
    found: list[str] = []
    for place in these:
        if place not in others and not (found and relative_to(StepPath(place), StepPath(found[-1]))):
            found.append(place)
    return found


def _position(previous: str | None) -> str:
    return f"after {previous}" if previous else "first"


def _show(fact: Any) -> str:
    if isinstance(fact, list):
        return f"[{', '.join(map(_show, fact))}]"
    return "none" if fact in (None, "") else str(fact)
