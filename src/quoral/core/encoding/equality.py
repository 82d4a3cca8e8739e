"""Compares values where `==` is not enough: NaN is itself, and an array's `==` is no answer."""

import cmath
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

SCALARS = frozenset({str, int, float, bool, type(None)})
Ignored = Callable[[Any, Any], set[str]]


def is_equal(first: Any, second: Any) -> bool:
    """`==`, where a comparison that fails counts as a difference."""
    try:
        return first is second or bool(first == second)
    except (ArithmeticError, TypeError, ValueError):
        return False


def is_same(first: Any, second: Any, ignored: Ignored = lambda first, second: set()) -> bool:
    """Whether they hold the same data, apart from the attributes of instances that `ignored` names."""
    if is_equal(first, second):
        return True
    if first.__class__ is not second.__class__:
        return False
    if (numpy := sys.modules.get("numpy")) and isinstance(first, numpy.ndarray):
        return first.shape == second.shape and is_same(first.tolist(), second.tolist())
    ours, theirs = parts_of(first), parts_of(second)
    if ours is None or theirs is None:
        return _is_nan(first) and _is_nan(second)
    skipped = ignored(first, second) if isinstance(first, BaseModel) or is_dataclass(first) else set()
    names = ours.keys() - skipped
    return names == theirs.keys() - skipped and all(is_same(ours[name], theirs[name], ignored) for name in names)


def descendants(value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """`value` and all that it holds, each with its path, apart from scalars and what is inside a model."""
    pending: list[tuple[tuple[Any, ...], Any]] = [((), value)]
    seen = set()
    while pending:
        path, value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            parts = dict(enumerate(value)) if isinstance(value, set | frozenset) else parts_of(value)
            if parts and not isinstance(value, BaseModel):
                pending += [((*path, key), part) for key, part in parts.items() if type(part) not in SCALARS]


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """The members of a model, dataclass, sequence or mapping, by name, position or key."""
    if isinstance(value, BaseModel):
        own = {name: value.__dict__.get(name) for name in value.__pydantic_fields__}
        return own | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def _is_nan(value: Any) -> bool:
    return value.is_nan() if isinstance(value, Decimal) else isinstance(value, float | complex) and cmath.isnan(value)
