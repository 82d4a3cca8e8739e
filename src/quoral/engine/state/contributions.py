"""Combines what several branches left in a field that has a `Reducer`.

Every branch starts from the value at the launch, so folding their final values with `operator.add` would count that
value once for each branch. There are two exact ways to count it once, and the join is refused if neither applies:

- The function has a known inverse, from `core.inverses` or from the user. It gives each branch's contribution, which is
  folded in place of the branch's value.
- The function is known or declared to be associative, and ignores the value at the launch beside each value.
  `f(merged, f(start, part))` then equals `f(merged, part)`, so the values themselves are folded.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from quoral.core.encoding.equality import is_same, parts_of
from quoral.core.inverses import inverse_of
from quoral.core.reducer import Reducer
from quoral.engine.state.patch import ABSENT


def combine(reducer: Reducer, branches: Sequence[tuple[Any, Any]]) -> Any:
    """Fold the branches, each the value that it started from and the one that it left.

    Raises `ValueError` if their contributions cannot be known.
    """
    function, ((start, merged), *others) = reducer.function, branches
    is_whole = start is ABSENT or start is None or function in (max, min)
    if not is_whole:
        _contribution(reducer, start, merged, merged)  # The first branch, too, must have written as the function would.
    for start, value in others:
        merged = function(merged, value if is_whole else _contribution(reducer, start, value, merged))
    return merged


def _contribution(reducer: Reducer, start: Any, value: Any, merged: Any) -> Any:
    def gives(expected: Any, left: Any, right: Any) -> bool:
        return _is_close(reducer.function(deepcopy(left), deepcopy(right)), expected, start)

    known = inverse_of(reducer.function)
    if inverse := reducer.contribution or known:
        with suppress(ArithmeticError, TypeError):  # As for a class that has `+` and no `-`.
            if gives(value, start, part := inverse(deepcopy(value), deepcopy(start))):
                return part
    if (known or reducer.associative) and gives(value, start, value) and gives(merged, merged, start):
        return value
    if inverse:
        raise ValueError(
            "the function cannot lead from the value at the launch to what a branch left there. Change the field as "
            "the function would, or let the branches append to a list and combine it after the join"
        )
    raise ValueError(
        "what each branch contributed is not known, unless the function is associative and the field empty. Pass "
        "Reducer(function, contribution=lambda value, start: ...), or let the branches append to a list"
    )


def _is_close(found: Any, expected: Any, start: Any) -> bool:
    """Equal but for rounding, which grows with the size of `start`."""
    if is_same(found, expected):
        return True
    if isinstance(expected, float):
        scale = abs(start) if isinstance(start, float | int) else 0
        return math.isclose(found, expected, rel_tol=1e-12, abs_tol=scale * 1e-15)
    ours, theirs, old = parts_of(found), parts_of(expected), parts_of(start) or {}
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return False
    return all(_is_close(ours[key], theirs[key], old.get(key)) for key in ours)
