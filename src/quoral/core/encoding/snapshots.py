"""Tells, without reading them again, whether objects that a step was given can be given to the next step too.

They can if nothing in them has changed and nothing else refers to them, since they are then as good as a new copy. Both
checks run over flat lists, and cost a small part of what a copy would.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain, islice
from operator import attrgetter, is_
from sys import getrefcount
from typing import Any
from uuid import UUID
from weakref import getweakrefcount

from pydantic import BaseModel

from quoral.core.encoding.classes import field_names
from quoral.core.encoding.equality import SCALARS

_IMMUTABLE = SCALARS | {Decimal, UUID, date, datetime, time, timedelta}
_model_slots = attrgetter("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


class _Column:
    """Objects of one kind, and what `read` gave for them when they were added."""

    def __init__(self, read: Callable[[Iterable[Any]], Iterable[Any]], *, by_identity: bool = True) -> None:
        self.objects: list[Any] = []
        self._read = read
        self._by_identity = by_identity
        self._held: list[Any] = []
        self._noted = 0

    def note_new(self) -> None:
        self._held += self._read(islice(self.objects, self._noted, None))
        self._noted = len(self.objects)

    def is_unchanged(self) -> bool:
        now = self._read(self.objects)
        return all(map(is_, now, self._held)) if self._by_identity else list(now) == self._held


class ObjectSnapshot:
    """Each object inside some values, and what it held when it was added."""

    def __init__(self) -> None:
        self.has_bytes = False
        self._instances = _Column(lambda instances: map(vars, instances))
        self._classes = _Column(lambda instances: map(type, instances))
        self._models = _Column(lambda models: chain.from_iterable(map(_model_slots, models)))
        self._values = _Column(lambda dicts: chain.from_iterable(map(dict.values, dicts)))
        self._items = _Column(chain.from_iterable)
        self._sizes = _Column(lambda containers: map(len, containers), by_identity=False)
        self._columns = self._sizes, self._classes, self._instances, self._models, self._values, self._items
        self._given: list[set[str]] = []
        """Each model's set of given fields."""
        self._were_given: list[frozenset[str]] = []
        self._references: list[list[int]] = [[], [], []]
        self._is_complete = True

    def add(self, values: Iterable[Any]) -> None:
        """Take in new copies, which only the caller knows of."""
        pending = [value for value in values if type(value) not in _IMMUTABLE]
        for value in pending:
            if (members := self._enter(value)) is None:
                self._is_complete = False
                return
            pending += [member for member in members if type(member) not in _IMMUTABLE]
        for column in self._columns:
            column.note_new()

    def is_unchanged(self) -> bool:
        """Whether each object holds the very same objects as it did. It is unsure of types that it cannot look into."""
        try:
            return (
                self._is_complete and self._given == self._were_given and all(map(_Column.is_unchanged, self._columns))
            )
        except (AttributeError, RuntimeError):  # A slot was deleted, or a thread is changing one of them.
            return False

    def is_free(self) -> bool:
        """Whether they are unchanged, with no weak reference and as many others as before they were first handed out.

        Call it each time before they are handed out. If it says no, they must never be handed out again.
        """
        before, objects = self._references, (self._instances.objects, self._sizes.objects, self._given)
        self._references = [list(map(getrefcount, each)) for each in objects]
        is_unshared = all(now[: len(old)] == old for now, old in zip(self._references, before, strict=True))
        return is_unshared and not any(map(getweakrefcount, chain(*objects))) and self.is_unchanged()

    def _enter(self, value: Any) -> Iterable[Any] | None:
        """Put `value` in its columns, and give what it holds. `None` if that cannot be known."""
        if isinstance(value, Enum) or (type(value) in (tuple, frozenset) and not value):  # There is one of each.
            return ()
        if type(value) is bytes:
            self.has_bytes = True
            return ()
        if isinstance(value, list | set | tuple | frozenset | dict):
            if isinstance(value, defaultdict) or hasattr(value, "__dict__"):  # It holds more than its items.
                return None
            self._items.objects.append(value)
            self._sizes.objects.append(value)
            if not isinstance(value, dict):
                return value
            self._values.objects.append(value)
            return [*value, *value.values()]
        more: Iterable[Any] = ()
        if isinstance(value, BaseModel):
            self._given.append(value.__pydantic_fields_set__)
            self._were_given.append(frozenset(value.__pydantic_fields_set__))
            self._models.objects.append(value)
            more = value.__pydantic_extra__, value.__pydantic_private__
        elif not _is_open_dataclass(value):
            return None
        self._instances.objects.append(value)
        self._classes.objects.append(value)
        for column in self._items, self._values, self._sizes:
            column.objects.append(vars(value))
        return [*vars(value).values(), *more]


def _is_open_dataclass(value: Any) -> bool:
    """Whether it has no field in a slot."""
    return is_dataclass(value) and hasattr(value, "__dict__") and vars(value).keys() >= {*field_names(value.__class__)}
