"""Finds the steps that an execution may still reach, and that another flow lacks.

Nothing tells a release that has removed a step from an earlier one that never had it, such as an old worker in a
rolling deploy. But only the later one can know the step's name. So a flow may lack a coming step only if it lists the
name in `removed_steps`.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec import json

from quoral.analysis.plan import Plan
from quoral.analysis.shape import CHILD, Places
from quoral.core.paths import StepPath, prefixes, split, step_name
from quoral.engine.fit.records import FlowMismatchError


class _Occurrence(NamedTuple):
    """What identifies a step or an arbiter, even after it has moved along its path, or into a launch or a loop."""

    name: str
    is_question: bool
    conditions: tuple[str, ...]
    """Its workflow, and the cases, routes and side paths that lead to it."""


def check_omissions(plan: Plan, shape: bytes, ahead: frozenset[str]) -> None:
    """`ahead` has the places of `shape` that may still be reached. Raises `FlowMismatchError`."""
    old, removed = _places_of(shape), _removed_steps(plan)
    missing = [(place, name) for place, name in _missing_steps(shape, plan.shape) if name not in removed]
    reached = ahead | _workflows_ahead(old, ahead) if missing else ahead
    for place, name in missing:
        if not reached.isdisjoint(prefixes(StepPath(place))):
            successor = _successor(StepPath(place), old, _places_of(plan.shape))
            instead = f"has {successor} instead" if successor else "lacks it"
            raise FlowMismatchError(
                f"{name} is still to come at {place}, and this code {instead} "
                f"(to go on without it, give the workflow removed_steps=[{name!r}])"
            )


def _successor(place: StepPath, old: Places, new: Places) -> str | None:
    """The name of a new step that stands where `place` stood, as after a renaming."""
    position = split(place)[0], old[place].get("after")
    added = (StepPath(each) for each in new if each not in old and place not in new and "kind" in new[each])
    return next((step_name(each) for each in added if (split(each)[0], new[each].get("after")) == position), None)


@lru_cache(maxsize=64)
def _places_of(shape: bytes) -> Places:
    return json.decode(shape, type=Places)


def _removed_steps(plan: Plan) -> frozenset[str]:
    return plan.removed_steps.union(*map(_removed_steps, plan.children.values()))


@lru_cache(maxsize=64)
def _missing_steps(old_shape: bytes, new_shape: bytes) -> list[tuple[str, str]]:
    """Each place and name of a step that the new shape has fewer times. A child that is gone counts as one step."""
    old, new = _places_of(old_shape), _places_of(new_shape)
    before = [(place, each) for place, each in _occurrences(old) if not place.startswith(CHILD) or _top(place) in new]
    fewer = Counter(each for _, each in before) - Counter(each for _, each in _occurrences(new))
    return [(place, each.name) for place, each in before if each in fewer]


def _occurrences(places: Places) -> Iterator[tuple[str, _Occurrence]]:
    for place, facts in places.items():
        if "kind" in facts:
            yield (
                place,
                _Occurrence(step_name(StepPath(place)), facts["kind"] == "question", _conditions(places, place)),
            )
        for either in facts.get("arbiters", ()):
            yield from ((place, _Occurrence(name, False, _conditions(places, place))) for name in either)


def _conditions(places: Places, place: str) -> tuple[str, ...]:
    found = [_top(place)] if place.startswith(CHILD) else []
    for prefix in prefixes(StepPath(place)):
        above, key = split(prefix)
        facts = places.get(above, {})
        branches = [branch.rpartition(" x")[0] for branch in facts.get("branches", ())]
        if prefix not in places and facts and key not in ("body", *branches):
            found.append(key)
    return tuple(found)


def _workflows_ahead(places: Places, ahead: frozenset[str]) -> set[str]:
    """The top places of the workflows that may still be started. The shape does not say which agent has a tool."""
    calls = [place for place, facts in places.items() if facts.get("kind") == "workflow"]
    tops = {place for place in places if place == _top(place)}
    found = {top for top in tops if top.startswith(CHILD)} - {CHILD + step_name(StepPath(place)) for place in calls}
    while True:
        reached = ahead | found
        called = {
            CHILD + step_name(StepPath(place)) for place in calls if not reached.isdisjoint(prefixes(StepPath(place)))
        }
        more = (called if called <= tops else tops) - found  # A name that is no child's may be a recursion.
        if not more:
            return found
        found |= more


def _top(place: str) -> str:
    *_, top, _root = prefixes(StepPath(place))
    return top
