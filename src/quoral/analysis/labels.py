"""Switches on the values of a `Literal`, an enum or a `bool`.

Such a type is stored as one variant, so the scope cannot tell its values apart. A code router does.
"""

from collections.abc import Awaitable, Callable, Mapping
from enum import Enum, Flag
from typing import Any, Literal, get_args, get_origin

from quoral.analysis.annotations import Variants


def labels_of(variant: Any) -> tuple[Any, ...]:
    """Every value of a type that lists its values, and nothing for any other."""
    if get_origin(variant) is Literal:
        return get_args(variant)
    if variant is bool:
        return True, False
    is_enum = isinstance(variant, type) and issubclass(variant, Enum) and not issubclass(variant, Flag)
    return tuple(variant) if is_enum else ()


def outcomes_of(*variants: Any) -> Variants:
    """The finest things that a case can ask for: a `Literal` for each label, and other variants whole."""
    return frozenset(one for variant in variants for one in [*map(_literal, labels_of(variant))] or [variant])


def case_picker(cases: Mapping[Any, str]) -> Callable[[Any], Awaitable[str]]:
    """A router's function, from the key of the case for each outcome."""

    async def pick(label: Any) -> str:
        return cases[_literal(label)]

    return pick


def _literal(label: Any) -> Any:
    return Literal[label]
