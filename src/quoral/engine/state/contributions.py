"""Combines what several branches left in a field that has a `Reducer`.

Every branch starts from the value at the launch, so folding their final values with `operator.add` would count that
value once for each branch. There are two exact ways to count it once, and the join is refused if neither applies:

- The function has a known inverse, from the table here or from the user. It gives each branch's contribution, which is
  folded in place of the branch's value.
- The value at the launch is neutral: the function ignores it beside each value. For an associative function,
  `f(merged, f(start, part))` then equals `f(merged, part)`, so the values themselves are folded.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from quoral.core.encoding.equality import is_same, parts_of
from quoral.core.reducer import Reducer
from quoral.engine.state.patch import ABSENT

Function = Callable[[Any, Any], Any]


def combine(reducer: Reducer, start: Any, values: Sequence[Any]) -> Any:
    """Fold the branches' `values`. Raises `ValueError` if their contributions cannot be known."""
    function, (merged, *others) = reducer.function, values
    is_whole = start is ABSENT or start is None or function in (max, min)
    if not is_whole:
        _contribution(reducer, start, merged, merged)  # The first branch, too, must have written as the function would.
    for value in others:
        merged = function(merged, value if is_whole else _contribution(reducer, start, value, merged))
    return merged


def _contribution(reducer: Reducer, start: Any, value: Any, merged: Any) -> Any:
    def gives(expected: Any, left: Any, right: Any) -> bool:
        return _is_close(reducer.function(deepcopy(left), deepcopy(right)), expected, start)

    if inverse := reducer.contribution or _INVERSES.get(_identify(reducer.function)):
        with suppress(ArithmeticError, TypeError):  # As for a class that has `+` and no `-`.
            if gives(value, start, part := inverse(deepcopy(value), deepcopy(start))):
                return part
    if gives(value, start, value) and gives(merged, merged, start):
        return value
    if inverse:
        raise ValueError(
            "the function cannot lead from the value at the launch to what a branch left there. Change the field as "
            "the function would, or let the branches append to a list and combine it after the join"
        )
    raise ValueError(
        "the field was not empty at the launch, so what each branch contributed is not known. Pass "
        "Reducer(function, contribution=lambda value, start: ...), or let the branches append to a list"
    )


def _added(value: Any, start: Any) -> Any:
    return value[len(start) :] if isinstance(value, Sequence) else value - start


def _united(value: Any, start: Any) -> Any:
    if not isinstance(value, dict) or isinstance(value, Counter):
        return value
    return {key: member for key, member in value.items() if key not in start or not is_same(member, start[key])}


def _factor(value: Any, start: Any) -> Any:
    is_whole = isinstance(value, int) and isinstance(start, int) and value % start == 0
    return value // start if is_whole else value / start


def _identify(function: Function) -> object:
    """A Python function goes by its instructions, so that every `lambda a, b: a + b` is the same one."""
    code = getattr(function, "__code__", None)
    return id(function) if code is None or code.co_argcount != 2 else code.co_code


_INVERSES: dict[object, Function] = {
    _identify(function): inverse
    for inverse, functions in (
        (_added, (operator.add, operator.iadd, operator.concat, lambda a, b: a + b)),
        (_united, (operator.or_, operator.ior, lambda a, b: a | b, lambda a, b: {**a, **b})),
        (_factor, (operator.mul, operator.imul, lambda a, b: a * b)),
        (lambda value, start: value, (lambda a, b: b,)),
    )
    for function in functions
}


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
