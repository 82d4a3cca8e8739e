"""Names a user's class in a stored value, and finds it again among the classes that are loaded. It imports nothing.

A class that the declared type mentions is stored under its bare name, since one file is `__main__` in one process and
`flow` in the next. Any other is stored as `module:name`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

from pydantic import BaseModel, RootModel
from typing_extensions import is_typeddict

SUBCLASSED = (str, int, float)
"""A subclass of these that defines its own schema is rebuilt from its base's value."""
_latest: WeakValueDictionary[tuple[str, str, frozenset[str] | None], type] = WeakValueDictionary()
"""Which of several classes of one name was stored last, as happens when a notebook's cell runs again."""


def kind_of(cls: type) -> str | None:
    """How the instances of `cls` are taken apart, if they can be."""
    if issubclass(cls, BaseModel):
        return "root" if issubclass(cls, RootModel) else "model"
    if issubclass(cls, Enum):
        return "enum"
    if is_dataclass(cls):
        return "dataclass"
    return "namedtuple" if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def field_names(cls: Any) -> list[str]:
    if issubclass(cls, BaseModel):
        return list(cls.__pydantic_fields__)
    return [field.name for field in fields(cls)] if is_dataclass(cls) else []


def has_fields(cls: Any) -> bool:
    """Whether `cls` is a model, a dataclass or a `TypedDict`."""
    return is_dataclass(cls) or is_typeddict(cls) or (isinstance(cls, type) and issubclass(cls, BaseModel))


def new_instance(cls: type, attributes: Mapping[str, Any]) -> Any:
    """An instance that is filled in directly, so that none of its class's code runs."""
    instance: object = object.__new__(cls)
    for name, attribute in attributes.items():
        object.__setattr__(instance, name, attribute)
    return instance


class Classes:
    """The classes that the values of one type may hold."""

    def __init__(self, declared: Collection[type]) -> None:
        self._declared = declared
        self._found: dict[tuple[str, str, frozenset[str]], type] = {}

    def name(self, cls: type, kind: str) -> str:
        namesakes = [each for each in self._declared if each.__qualname__ == cls.__qualname__]
        if namesakes == [cls]:
            return cls.__qualname__
        name = f"{cls.__module__}:{cls.__qualname__}"
        _latest[kind, name, frozenset(field_names(cls))] = _latest[kind, name, None] = cls
        return name

    def find(self, kind: str, name: str, members: frozenset[str], fits: Callable[[Any], bool]) -> Any:
        """The class that `name` stands for. Raises `ValueError` if it is not loaded, or not the only one."""
        key = kind, name, members
        if ":" in name and (latest := _latest.get(key) or _latest.get((kind, name, None))) and fits(latest):
            return latest
        if key not in self._found:
            self._found[key] = self._search(kind, name, members, fits)
        return self._found[key]

    def _search(self, kind: str, name: str, members: frozenset[str], fits: Callable[[Any], bool]) -> type:
        module, _, bare = name.rpartition(":")
        for candidates in self._candidates(module, bare):
            found = [cls for cls in candidates if _is_of_kind(cls, kind) and fits(cls)]
            found = [cls for cls in found if members == set(field_names(cls))] or found
            if len(found) == 1 or len({(cls.__module__, cls.__qualname__) for cls in found}) == 1:
                return found[-1]
        raise ValueError(f"it holds a {bare}, and no one class of that name and shape is loaded; import {name}")

    def _candidates(self, module: str, bare: str) -> Iterator[Iterable[type]]:
        """Groups of classes, the likeliest first."""
        if not module:
            yield (cls for cls in self._declared if cls.__qualname__ == bare)
            yield self._declared  # A class may be renamed while executions are under way.
            return
        related = _with_subclasses(self._declared)
        yield (cls for cls in related if (cls.__module__, cls.__qualname__) == (module, bare))
        loaded = _with_subclasses([object])
        for wanted in (bare, bare.partition("[")[0]):  # `Box[int]` exists only once some code has spelled it.
            yield (cls for cls in loaded if cls.__qualname__ == wanted and cls.__module__ == module)
            yield (cls for cls in related if cls.__qualname__ == wanted)
            yield (cls for cls in loaded if cls.__qualname__ == wanted and _may_be_moved(cls, module))


def _may_be_moved(cls: type, module: str) -> bool:
    """Whether the two may be one file, once run as a script and once imported."""
    return "__main__" in (module, cls.__module__) or module.rpartition(".")[2] == cls.__module__.rpartition(".")[2]


def _is_of_kind(cls: type, kind: str) -> bool:
    if kind == "subclass":
        return issubclass(cls, SUBCLASSED) and kind_of(cls) is None and hasattr(cls, "__get_pydantic_core_schema__")
    if kind == "json":
        return is_dataclass(cls) or hasattr(cls, "__get_pydantic_core_schema__")
    return kind_of(cls) == kind and "_quoral_assigned" not in vars(cls)


def _with_subclasses(roots: Iterable[type]) -> list[type]:
    found = list(roots)
    seen = set(map(id, found))
    for cls in found:
        below: list[type] = type.__subclasses__(cls)
        new = [each for each in below if id(each) not in seen]
        seen.update(map(id, new))
        found += new
    return found
