"""Checks of the options that steps and builders take."""

import math
from typing import Any, TypeVar

from quoral.core.checks import check_count

T = TypeVar("T")


def check_type(option: str, value: T, accepted: Any, expected: str) -> T:
    """Give `value` back if it is an instance of `accepted`, which `expected` puts into words."""
    if not isinstance(value, accepted):
        raise TypeError(f"{option} takes {expected}, not {value!r}")
    return value


def check_bound(option: str, count: int, *, least: int = 1, reason: str = "") -> int:
    """Give back a count that may not be `None`."""
    if count is None:
        raise TypeError(f"{option} takes a whole number, not None{reason and f': {reason}'}")
    check_count(option, count, least=least)
    return count


def check_positive(option: str, value: object) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{option} must be a number, not {value!r}")
    if not 0 < value < math.inf:
        raise ValueError(f"{option} must be above zero and finite, not {value}")


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} takes {' or '.join(map(repr, choices))}, not {value!r}")
