"""Tells a validator that normalizes a value, such as a clamp, from one that converts its unit.

Applying either twice can give the same as applying it once: `round(value / 100, 2)` takes 0.4 to 0, and 0 to 0.
But a conversion does so only for small numbers, so it is also tried on multiples of the value.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import is_dataclass
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pydantic import BaseModel

from quoral.core.encoding.equality import is_same, parts_of

_NUMBERS = (int, float, Decimal, Fraction, timedelta)
_FACTORS = (10, 100, 10**4, 10**9, -100, -(10**9))


def is_idempotent(validate: Callable[[Any], Any], value: Any, valid: Any) -> bool:
    """Whether `validate`, which made `valid` of `value`, changes nothing the second time, at any scale."""
    if not _leaves_alone(validate, valid):
        return False
    for factor in _FACTORS:
        with suppress(Exception):  # A multiple that the validator cannot take shows nothing.
            multiple = _scaled(value, factor)
            if not is_same(multiple, value) and not _leaves_alone(validate, validate(deepcopy(multiple))):
                return False
    return True


def differs_only_in_numbers(value: Any, valid: Any) -> bool:
    """Whether all that a validator did to make `valid` of `value` was to change numbers, as one of units does."""
    if is_same(value, valid) or (type(value) in _NUMBERS and type(valid) in _NUMBERS):
        return True
    ours, theirs = parts_of(value), parts_of(valid)
    if not ours or theirs is None or type(value) is not type(valid) or ours.keys() != theirs.keys():
        return False
    return all(differs_only_in_numbers(part, theirs[name]) for name, part in ours.items())


def _leaves_alone(validate: Callable[[Any], Any], valid: Any) -> bool:
    try:
        return is_same(validate(deepcopy(valid)), valid)
    except Exception:  # The user's validator may raise anything for a value that it has converted.
        return False


def _scaled(value: Any, factor: int) -> Any:
    """`value` with each number in it multiplied."""
    kind = type(value)
    if kind in _NUMBERS:
        return value * factor
    if kind in (list, tuple, set, frozenset):
        return kind(_scaled(part, factor) for part in value)
    if isinstance(value, dict):
        return {key: _scaled(part, factor) for key, part in value.items()}
    if isinstance(value, BaseModel) or is_dataclass(kind):
        multiple = copy(value)
        for name, part in (parts_of(value) or {}).items():
            object.__setattr__(multiple, name, _scaled(part, factor))
        return multiple
    return value
