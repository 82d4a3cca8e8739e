"""The reducer functions for which a branch's contribution is known."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from quoral.core.encoding.equality import is_same

Function = Callable[[Any, Any], Any]


def inverse_of(function: Function) -> Function | None:
    """What takes a branch's value and the value at the launch to its contribution. All these are associative."""
    return _INVERSES.get(_identify(function))


def unites(function: Function) -> bool:
    """Whether it is `|`, under which the later of two values for a key wins."""
    return inverse_of(function) is _united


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
        (lambda value, start: value, (max, min, lambda a, b: b)),
    )
    for function in functions
}
