"""Tells, without reading them again, whether objects that a step was given can be given to the next step too.

They can if nothing in them has changed and nothing else refers to them, since they are then as good as a new copy. Both
checks run over flat lists, and cost a small part of what a copy would.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from operator import is_
from sys import getrefcount
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from quoral.core.encoding.classes import field_names
from quoral.core.encoding.equality import SCALARS

_IMMUTABLE = SCALARS | {bytes, Decimal, UUID, date, datetime, time, timedelta}


class ObjectSnapshot:
    """Each object inside some values, and what it held when it was added."""

    def __init__(self) -> None:
        self._instances: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._collections: list[Any] = []
        """With the dicts again, for their keys."""
        self._held: tuple[list[Any], ...] = [], [], []
        self._sizes: list[int] = []
        self._references: list[list[int]] = [[], []]
        self._is_complete = True

    def add(self, values: Iterable[Any]) -> None:
        """Take in new copies, which only the caller knows of."""
        instances: list[Any] = []
        dicts: list[dict[Any, Any]] = []
        collections: list[Any] = []
        pending = [value for value in values if type(value) not in _IMMUTABLE]
        for value in pending:
            if isinstance(value, dict) and not isinstance(value, defaultdict):
                dicts.append(value)
                collections.append(value)
                members = [*value, *value.values()]
            elif isinstance(value, list | set | tuple | frozenset):
                collections += [value] if value or isinstance(value, list | set) else []  # There is one empty tuple.
                members = list(value)
            elif isinstance(value, Enum):
                continue
            elif (attributes := _attributes_of(value)) is not None:
                instances.append(value)
                members = attributes
            else:
                self._is_complete = False
                return
            pending += [member for member in members if type(member) not in _IMMUTABLE]
        for held, members_now in zip(self._held, _contents(instances, dicts, collections), strict=True):
            held += members_now
        self._sizes += map(len, collections)
        self._instances += instances
        self._dicts += dicts
        self._collections += collections

    def is_unchanged(self) -> bool:
        """Whether each object holds the very same objects as it did. It is unsure of types that it cannot look into."""
        if not self._is_complete or list(map(len, self._collections)) != self._sizes:
            return False
        now = _contents(self._instances, self._dicts, self._collections)
        try:
            return all(all(map(is_, members, held)) for members, held in zip(now, self._held, strict=True))
        except RuntimeError:  # A thread is changing one of them.
            return False

    def is_free(self) -> bool:
        """Whether they are unchanged, and have as many references as before they were first handed out.

        Call it each time before they are handed out. If it says no, they must never be handed out again.
        """
        before = self._references
        self._references = [list(map(getrefcount, objects)) for objects in (self._instances, self._collections)]
        is_unshared = all(now[: len(old)] == old for now, old in zip(self._references, before, strict=True))
        return is_unshared and self.is_unchanged()


def _contents(instances: list[Any], dicts: list[dict[Any, Any]], collections: list[Any]) -> tuple[Iterator[Any], ...]:
    return map(vars, instances), chain.from_iterable(map(dict.values, dicts)), chain.from_iterable(collections)


def _attributes_of(value: Any) -> list[Any] | None:
    """The containers that an instance keeps its data in."""
    if isinstance(value, BaseModel):
        return [vars(value), value.__pydantic_fields_set__, value.__pydantic_extra__, value.__pydantic_private__]
    if is_dataclass(value) and hasattr(value, "__dict__") and vars(value).keys() >= set(field_names(value.__class__)):
        return [vars(value)]
    return None
