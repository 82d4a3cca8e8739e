"""Notices assignments to a copy of the state.

Comparing values is not enough, because writing the value that a leaf already has is a write too. The copy
stays an instance of the user's types: dicts, lists, dataclasses and a model's set of given fields are swapped for
subclasses that note assignments, and whose copies are plain again.
"""

from collections.abc import Iterable, Set
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, Self

from msgspec import Struct
from pydantic import BaseModel

from quoral.core.encoding.classes import new_instance
from quoral.core.encoding.equality import SCALARS


class Watch(Struct):
    """One container of the state, and what it held when the step received it."""

    container: Any
    members: Any
    """What it held: a list's items, or else a dict by key or field."""
    watches: dict[Any, "Watch | None"]

    assigned: set[Any]
    """The keys, fields or positions that the step has assigned so far."""

    def has_assignments(self) -> bool:
        """Whether the step assigned anything in it, at any depth."""
        if self.assigned:
            return True
        return any(below and below.has_assignments() for below in self.watches.values()) if self.watches else False

    @property
    def was_added_to(self) -> bool:
        """Whether it is a list that stood on the left of `+` or `+=`."""
        return isinstance(self.container, _List) and bool(self.container._quoral_operands)

    @property
    def united(self) -> Set[Any]:
        """The keys on the right of `|`, if it is a dict that stood on the left."""
        return self.container._quoral_operands if isinstance(self.container, _Dict) else frozenset()

    @property
    def marks(self) -> list[set[Any]]:
        """The sets that stay empty until the step does something that is noted."""
        is_operand = isinstance(self.container, _List | _Dict)
        return [self.assigned, self.container._quoral_operands] if is_operand else [self.assigned]


class _FieldsSet(set[str]):
    """A model's `model_fields_set`, to which Pydantic adds the name of each field that is assigned."""

    __slots__ = ("_quoral_assigned",)
    _quoral_assigned: set[str]

    def add(self, name: str) -> None:
        self._quoral_assigned.add(name)
        super().add(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (set(self),)


class _Dict(dict[Any, Any]):
    __slots__ = ("_quoral_assigned", "_quoral_operands")

    def __init__(self, *items: Any, **named: Any) -> None:
        super().__init__(*items, **named)
        self._quoral_assigned: set[Any] = set()
        self._quoral_operands: set[Any] = set()

    def __setitem__(self, key: Any, value: Any) -> None:
        # Making an empty container to fill is no claim on it: several branches may do the same.
        if key in self or not isinstance(value, list | dict | set) or value:
            self._quoral_assigned.add(key)
        super().__setitem__(key, value)

    def update(self, *items: Any, **named: Any) -> None:
        for key, value in dict(*items, **named).items():
            self[key] = value

    def __or__(self, other: Any) -> Any:
        if isinstance(other, dict):
            self._quoral_operands.update(other)
        return super().__or__(other)

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _List(list[Any]):
    __slots__ = ("_quoral_assigned", "_quoral_operands")

    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self._quoral_assigned: set[int] = set()
        self._quoral_operands: set[str] = set()

    def __setitem__(self, where: Any, value: Any) -> None:
        super().__setitem__(where, value)
        positions = range(len(self))[where]
        self._quoral_assigned.update(positions if isinstance(positions, range) else (positions,))

    def __add__(self, other: list[Any]) -> list[Any]:
        self._quoral_operands.add("+")
        return super().__add__(other)

    def __iadd__(self, other: Iterable[Any]) -> Self:
        self._quoral_operands.add("+")
        return super().__iadd__(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _members_of(value: Any) -> dict[Any, Any] | None:
    """What a dict, model or dataclass holds."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, BaseModel):
        own = {name: member for name, member in value.__dict__.items() if name[0] != "_"}
        return own | (value.__pydantic_extra__ or {})
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return None


def watch(value: Any) -> tuple[Any, Watch | None]:
    """The tracking version of a value that nothing else refers to, and its watch. The value may be changed."""
    if isinstance(value, set):
        return value, Watch(value, {}, {}, set())
    members: Any = list(value) if isinstance(value, list) else _members_of(value)
    if members is None:
        return value, None
    watches: dict[Any, Watch | None] = {}
    if not SCALARS.issuperset(map(type, members if isinstance(value, list) else members.values())):
        for key, member in enumerate(members) if isinstance(value, list) else members.items():
            if type(member) not in SCALARS:
                members[key], watches[key] = watch(member)
    if isinstance(value, BaseModel):
        extra = value.__pydantic_extra__ or {}
        for name in watches:
            (extra if name in extra else value.__dict__)[name] = members[name]
        given = _FieldsSet(value.__pydantic_fields_set__)
        # Under `validate_assignment` Pydantic bypasses `add`, so only a set that began empty shows each assignment.
        given._quoral_assigned = set()
        object.__setattr__(value, "__pydantic_fields_set__", given)
        return value, Watch(value, members, watches, given._quoral_assigned if given else given)
    container = _watched(value, members)
    return container, Watch(container, members, watches, getattr(container, "_quoral_assigned", set()))


def _watched(value: Any, members: Any) -> Any:
    if type(value) is dict:
        return _Dict(members)
    if type(value) is list:
        return _List(members)
    if is_dataclass(value):
        attributes = {**getattr(value, "__dict__", {}), **members, "_quoral_assigned": set()}
        return new_instance(_watching_class(value.__class__), attributes)
    for key, member in enumerate(members) if isinstance(value, list) else members.items():
        value[key] = member
    return value


@lru_cache(maxsize=1024)
def _watching_class(cls: Any) -> type:
    def assign(self: Any, name: str, value: Any) -> None:
        cls.__setattr__(self, name, value)
        self._quoral_assigned.add(name)

    def plain_copy(self: Any, protocol: int) -> tuple[Any, ...]:
        return new_instance, (cls, {**getattr(self, "__dict__", {}), **(_members_of(self) or {})})

    namespace = {
        "__slots__": ("_quoral_assigned",),
        "__qualname__": cls.__qualname__,
        "__setattr__": assign,
        "__reduce_ex__": plain_copy,
        # A dataclass equals only instances whose `__class__` is its own.
        "__class__": property(lambda self: cls),
    }
    return type(cls.__name__, (cls,), namespace)
