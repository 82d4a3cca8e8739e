"""Finds the other Pydantic AI agents that the code of a user's agent may run.

Pydantic AI hands no capability down to a run that a tool starts, so each such agent has to be given one beforehand. The
search follows what the user's code names: globals, closures, defaults and attributes, and the members of collections.
It reads no library's code, and calls nothing. What it misses is booked from the usage that is reported.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from pydantic_ai import AbstractToolset, Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model

MAX_OBJECTS = 10_000
MAX_MEMBERS = 200
"""Of one collection."""
_PLAIN = (str, bytes, int, float, type(None))
_LIBRARIES = frozenset({"pydantic", "pydantic_core", "pydantic_ai", "quoral", *sys.stdlib_module_names})


class AgentSearch:
    """What can be reached from the functions of `agent`, which are given `deps`."""

    def __init__(self, agent: object, deps: object) -> None:
        self.agents: list[Agent[Any, Any]] = []
        self._names = {"__call__", "__init__", "__wrapped__"}
        """Those that the user's code reads, as globals or as attributes of anything."""
        self._unread: defaultdict[str, list[object]] = defaultdict(list)
        """The attributes of what has been reached, under the names that no code has read yet."""
        self._packages: set[str] = set()
        """Those that gave an agent a function. They are the user's even if they are installed."""
        seen: dict[int, object] = {}
        queue = deque([*self._fields_of(agent), deps])
        while queue and len(seen) < MAX_OBJECTS:
            if not issubclass(type(value := queue.popleft()), _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                queue.extend(self._inside(value))

    def _inside(self, value: Any) -> Iterable[object]:
        kind = type(value)  # `isinstance` would run the code of a proxy.
        if kind is FunctionType:
            return self._read_by(value)
        if kind in (MethodType, staticmethod, classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if kind is property:
            return (value.fget,)
        if kind is partial:
            return value.func, value.args, value.keywords
        for collection in (list, tuple, set, frozenset, dict):
            if issubclass(kind, collection):
                members = dict.values(value) if collection is dict else collection.__iter__(value)
                return list(islice(members, MAX_MEMBERS))
        if issubclass(kind, Agent):
            self.agents.append(value)
        if issubclass(kind, Agent | AbstractToolset | AbstractCapability):
            return [*self._fields_of(value), *(found for _, found in self._attributes_of(kind, value))]
        if _package_of(kind.__module__) == "pydantic_ai":
            return () if issubclass(kind, Model) else self._fields_of(value)
        if kind is ModuleType and not self._is_own(value.__name__):
            return ()
        if issubclass(kind, type):
            return self._named(self._attributes_of(value))
        return self._named([*_own_attributes(value).items(), *self._attributes_of(kind, value)])

    def _fields_of(self, value: object) -> list[object]:
        """All that one of Pydantic AI's objects holds."""
        fields = list(_own_attributes(value).values())
        self._packages.update(_package_of(each.__module__) for each in fields if type(each) is FunctionType)
        return fields

    def _attributes_of(self, kind: type, instance: object = None) -> Iterator[tuple[str, object]]:
        """What the user's classes define, with the value that `instance` has in each slot."""
        for base in filter(lambda base: self._is_own(base.__module__), kind.__mro__):
            for name, found in tuple(vars(base).items()):
                with suppress(AttributeError):  # An empty slot.
                    yield name, found.__get__(instance, kind) if type(found) is MemberDescriptorType else found

    def _read_by(self, function: FunctionType) -> Iterator[object]:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Its variable has no value yet.
                yield cell.cell_contents
        if self._is_own(function.__globals__.get("__name__")):
            yield from (function.__defaults__, function.__kwdefaults__)
            for name in _names_in(function.__code__):
                self._names.add(name)
                yield from self._named((name, each) for each in self._unread.pop(name, ()))
                yield from self._named([(name, function.__globals__.get(name))])

    def _named(self, attributes: Iterable[tuple[str, object]]) -> Iterator[object]:
        """The values whose names the code reads. The others are kept until it does."""
        for name, value in attributes:
            if name in self._names:
                yield value
            else:
                self._unread[name].append(value)

    def _is_own(self, module: object) -> bool:
        if (package := _package_of(module)) in _LIBRARIES:
            return False
        file = _own_attributes(sys.modules.get(str(module))).get("__file__")
        return package in self._packages or not any(part in str(file) for part in ("site-packages", "dist-packages"))


def _own_attributes(value: object) -> dict[str, object]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]
