"""Finds what a branch contributed to a field that has a `Reducer`.

Every branch starts from the value at the launch, so folding their final values with `operator.add` would count that
value once for each branch. The fold takes each branch's contribution instead: the argument with which the reducer
leads from the value at the launch to the branch's. It is looked for among the ways to read a change, the narrowest
first, and one counts only if the reducer does lead there with it. If none does, the join is refused.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any

from quoral.core.encoding.equality import is_same
from quoral.engine.state.patch import ABSENT
from quoral.engine.state.tracking import members_of

Function = Callable[[Any, Any], Any]
_SEQUENCES = (str, bytes, list, tuple)
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What a reducer or an operator raises on an argument that is not of its kind."""


def contribution(function: Function, start: Any, value: Any) -> Any:
    """Raises `ValueError` if no contribution explains `value`."""
    if start is ABSENT or start is None or _chooses(function, start, value):
        return value
    for read in _readings(function):
        with suppress(*_MISFITS):
            part = read(value, start)
            if _is_close(function(deepcopy(start), deepcopy(part)), value, start):
                return part
    raise ValueError(
        "the function cannot lead from the value at the launch to what a branch left there. Change the field as the "
        "function would, or let the branches append to a list and combine it after the join"
    )


def _chooses(function: Function, start: Any, value: Any) -> bool:
    """Whether the function only picks one of its arguments, as `max` does."""
    with suppress(*_MISFITS):
        for pair in ((start, value), (value, start), (start, start), (value, value)):
            left, right = map(deepcopy, pair)
            picked = function(left, right)
            is_leaf = members_of(picked) is None and not isinstance(picked, set)
            if not any((is_leaf or picked is own) and is_same(picked, old) for own, old in zip((left, right), pair)):  # noqa: B905
                return False
        return not is_same(start, value) or members_of(value) is None
    return False


def _readings(function: Function) -> Iterator[Function]:
    def after_separator(value: Any, start: Any) -> Any:
        return value[len(function(deepcopy(start), value[:0])) :]

    def whole(value: Any, start: Any) -> Any:
        """It carries what it kept of `start` into the fold, so the function must ignore that part."""
        if not _is_close(function(deepcopy(value), deepcopy(start)), value, start):
            raise ValueError
        return value

    yield from (_added, _changed_leaves, _changed_keys, after_separator, _ratio, whole)


def _added(value: Any, start: Any) -> Any:
    return value[len(start) :] if isinstance(value, _SEQUENCES) else _difference(value, start)


def _difference(value: Any, start: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        return value[len(start) :] if value[: len(start)] == start else value
    if isinstance(value, dict):
        return _changed(value, start, _difference)
    members, old = members_of(value), members_of(start)
    if members is None or old is None:
        with suppress(TypeError):
            return value if isinstance(value, bool) else value - start
        return value
    difference = copy(value)
    for name in members.keys() & old.keys():
        object.__setattr__(difference, name, _difference(members[name], old[name]))
    return difference


def _changed(value: Any, start: Any, read: Function) -> Any:
    """The entries of a dict that are new, and `read` of those that differ."""
    changed = value.copy()
    for key, member in value.items():
        if key in start and is_same(member, start[key]):
            del changed[key]
        elif key in start:
            changed[key] = read(member, start[key])
    return changed


def _changed_leaves(value: Any, start: Any) -> Any:
    def read(new: Any, old: Any) -> Any:
        return _changed_leaves(new, old) if isinstance(new, dict) and isinstance(old, dict) else new

    return _changed(value, start, read)


def _changed_keys(value: Any, start: Any) -> Any:
    return _changed(value, start, lambda new, old: new)


def _ratio(value: Any, start: Any) -> Any:
    is_whole = isinstance(value, int) and isinstance(start, int) and value % start == 0
    return (operator.floordiv if is_whole else operator.truediv)(value, start)


def _is_close(found: Any, expected: Any, start: Any) -> bool:
    """Equal but for rounding, which grows with the size of `start`."""
    if is_same(found, expected):
        return True
    if isinstance(expected, float):
        scale = abs(start) if isinstance(start, float | int) else 0
        return math.isclose(found, expected, rel_tol=1e-12, abs_tol=scale * 1e-15)
    ours, theirs, old = members_of(found), members_of(expected), members_of(start) or {}
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return False
    return all(_is_close(ours[key], theirs[key], old.get(key)) for key in ours)
