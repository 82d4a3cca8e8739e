"""Takes a value apart into the tree that `stored` describes."""

import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import is_dataclass
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any

from msgspec import Struct, json
from pydantic import BaseModel, ConfigDict, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import from_json

from quoral.core.encoding.classes import SUBCLASSED, Classes, field_names, kind_of
from quoral.core.encoding.equality import SCALARS, is_equal, is_same
from quoral.core.encoding.scalars import has_changing_offset, scalar_tree
from quoral.core.encoding.schemas import has_json_form, imports
from quoral.core.encoding.stored import TAG

SECRETS = (Secret, SecretBytes, SecretStr)
DEFAULT_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, frozenset, tuple, int, float, str, bool, Counter)}
_PLAIN = SCALARS - {float}
_FIELD_CONFIG = ConfigDict(arbitrary_types_allowed=True, ser_json_inf_nan="constants")
_kind_of = lru_cache(maxsize=1024)(kind_of)


class UnstorableError(ValueError):
    """`path` leads from the whole value to the part that cannot be stored."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.path: list[object] = []

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'it'} {self.cause}"


class ConstantFactory(Struct):
    """The `default_factory` of a `defaultdict` that was stored with one such as `lambda: 5`."""

    default: Any

    def __call__(self) -> Any:
        return deepcopy(self.default)


def as_number(value: Any) -> Any:
    """A NumPy scalar as the Python number that it stands for. Anything else stays as it is."""
    numpy = sys.modules.get("numpy") if type(value).__module__ == "numpy" else None
    if numpy is None or not isinstance(value, numpy.generic):
        return value
    convert: Any = {"b": bool, "i": int, "u": int, "f": float, "c": complex}.get(value.dtype.kind)
    return value if convert is None else convert(value)


@lru_cache(maxsize=1024)
def own_adapter(cls: Any, field: str | None = None) -> TypeAdapter[Any]:
    """Reads and writes the JSON that a class, or the annotation of one field of a model, defines for itself.

    This is the only way in which a record can make a validator run. Raises `ValueError` for a type that would import
    what the record names, and for a model or dataclass whose validators have no serializer to go with them.
    """
    annotation = cls if field is None else cls.__pydantic_fields__[field].rebuild_annotation()
    has_config = field is None and kind_of(cls) is not None
    adapter = TypeAdapter(annotation, config=None if has_config else _FIELD_CONFIG)
    if imports(adapter.core_schema) or (kind_of(cls) and not has_json_form(adapter.core_schema)):
        raise ValueError(f"a {cls.__name__} is never stored as its own JSON")
    return adapter


class TreeWriter:
    """Writes one value."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._tags: dict[tuple[type, str], str] = {}

    def write(self, value: Any) -> Any:
        """Raises `UnstorableError`."""
        cls = value.__class__
        if cls in _PLAIN or (cls is float and math.isfinite(value)):
            return value
        if isinstance(value, list):
            return list(value) if _PLAIN.issuperset(map(type, value)) else self._items(value)
        if isinstance(value, dict) and not isinstance(value, Counter | OrderedDict | defaultdict):
            return self._members(value, {})
        kind = _kind_of(cls)
        if kind == "enum":
            return {TAG: self._tag(cls, kind), "value": self.write(value.value)}
        if kind == "namedtuple":
            return {TAG: self._tag(cls, kind), "value": self._items(value)}
        if kind is not None:
            tag = self._tag(cls, kind)
            try:
                return self._instance(value, tag)
            except UnstorableError:
                if (tree := self._own_json(value)) is None:
                    raise
                return tree
        if isinstance(value, dict) or (isinstance(value, Mapping) and is_equal(dict(value), value)):
            return self._members(value, self._header_of(value))
        if isinstance(value, set | frozenset):
            items = sorted(self._items(value), key=repr)
            return {TAG: "set" if isinstance(value, set) else "frozenset", "value": items}
        if isinstance(value, tuple):
            return {TAG: "tuple", "value": self._items(value)}
        if isinstance(value, deque):
            return {TAG: "deque", "value": self._items(value), "maxlen": value.maxlen}
        return self._leaf(value)

    def _leaf(self, value: Any) -> Any:
        if (number := as_number(value)) is not value:
            return self.write(number)
        if isinstance(value, SECRETS):
            raise UnstorableError(f"is a {type(value).__name__}, and a secret is never stored; use App(deps=)")
        base = None
        if isinstance(value, SUBCLASSED) and type(value) is not float:
            base = str.__str__(value) if isinstance(value, str) else (int if isinstance(value, int) else float)(value)
            if not hasattr(value, "__get_pydantic_core_schema__"):
                return self.write(base)
            if value.__getstate__() is None:
                return {TAG: self._tag(type(value), "subclass"), "value": self.write(base)}
        if (tree := self._own_json(value)) is not None:
            return tree
        if base is not None:
            return self.write(base)
        if (tree := scalar_tree(value)) is not None:
            if tree[TAG] == "datetime" and "zone" not in tree and has_changing_offset(value):
                raise UnstorableError("has a time zone with summer time and no known name; use a ZoneInfo")
            return tree
        raise UnstorableError(
            f"has the type {type(value).__name__}, which has no stored form; convert it to plain data"
        )

    def _items(self, items: Iterable[Any]) -> list[Any]:
        trees: list[Any] = []
        try:
            for item in items:
                trees.append(item if type(item) in _PLAIN else self.write(item))
        except UnstorableError as error:
            error.path.insert(0, len(trees))
            raise
        return trees

    def _members(self, members: Mapping[Any, Any], tree: dict[str, Any], owner: Any = None) -> dict[str, Any]:
        for key, member in members.items():
            try:
                written = member if type(member) in _PLAIN else self.write(member)
            except UnstorableError as error:
                if not error.path and _is_rebuilt(owner, key, member):
                    continue
                is_field = key in getattr(owner, "__pydantic_fields__", ())
                if not is_field or (written := self._faithful_json(member, "field", owner, key)) is None:
                    error.path.insert(0, key if isinstance(key, str | int) else f"<{type(key).__name__}>")
                    raise
            tree[key if type(key) is str and key[:1] != TAG else self._key(key)] = written
        return tree

    def _header_of(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        factory: Any = mapping.default_factory if isinstance(mapping, defaultdict) else None
        if factory in DEFAULT_FACTORIES.values():
            return {TAG: f"defaultdict {factory.__name__}"}
        if _is_constant(factory):
            return {TAG: f"defaultdict {json.encode(self.write(factory())).decode()}"}
        return next(({TAG: cls.__name__} for cls in (Counter, OrderedDict) if isinstance(mapping, cls)), {})

    def _key(self, key: Any) -> str:
        try:
            return TAG + json.encode(self.write(key)).decode()
        except UnstorableError as error:
            raise UnstorableError(f"has a key that {error.cause}") from None

    def _instance(self, value: Any, tag: str) -> dict[str, Any]:
        cls = value.__class__
        names, hidden = _layout(cls)
        tree: dict[str, Any] = {TAG: tag}
        if isinstance(value, BaseModel):
            held = value.__dict__
            members = {name: held[name] for name in names if name in held}
            members |= (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
            if unset := [name for name in names if name not in value.__pydantic_fields_set__]:
                tree["$unset"] = unset
        else:
            members = {name: getattr(value, name) for name in names if hasattr(value, name)}
            added = {name: each for name, each in getattr(value, "__dict__", {}).items() if _is_added(cls, name)}
            members, hidden = members | added, [*hidden, *added]
        if hidden:
            tree["$hidden"] = hidden
        return self._members(members, tree, cls)

    def _own_json(self, value: Any) -> dict[str, Any] | None:
        cls = value.__class__
        if not is_dataclass(cls) and not hasattr(cls, "__get_pydantic_core_schema__"):
            return None
        return self._faithful_json(value, self._tag(cls, "json"), cls)

    def _faithful_json(self, value: Any, tag: str, cls: Any, field: str | None = None) -> dict[str, Any] | None:
        """The JSON that the user's own code gives `value`, if their code also makes an equal value from it."""
        with suppress(Exception):  # The caller reports the part that has no stored form.
            adapter = own_adapter(cls, field)
            data = adapter.dump_json(value, by_alias=False, round_trip=True, warnings=False)
            if is_same(adapter.validate_json(data, by_alias=False, by_name=True), value):
                return {TAG: tag, "value": self.write(from_json(data))}
        return None

    def _tag(self, cls: type, kind: str) -> str:
        if (tag := self._tags.get((cls, kind))) is None:
            tag = f"{kind} {self._classes.name(cls, kind)}"
            namesakes = (other for (other, _), taken in self._tags.items() if taken == tag)
            if any(set(field_names(cls)) == set(field_names(other)) for other in namesakes):
                raise UnstorableError(f"is one of two different classes named {cls.__qualname__}; rename one")
            self._tags[cls, kind] = tag
        return tag


@lru_cache(maxsize=1024)
def _layout(cls: Any) -> tuple[list[str], list[str]]:
    """The fields of a class, and the attributes that its own JSON leaves out."""
    excluded = [name for name, field in getattr(cls, "__pydantic_fields__", {}).items() if field.exclude]
    return field_names(cls), [*excluded, *getattr(cls, "__private_attributes__", ())]


def _is_added(cls: Any, name: str) -> bool:
    """Whether an attribute of a dataclass is data beside its fields, as `__post_init__` may set."""
    is_known = name in _layout(cls)[0] or name.startswith("__")
    return not is_known and not isinstance(getattr(cls, name, None), cached_property)


def _is_rebuilt(owner: Any, name: Any, value: Any) -> bool:
    """Whether a live object, such as a lock, is a private attribute that its `default_factory` makes again."""
    attribute = getattr(owner, "__private_attributes__", {}).get(name)
    return attribute is not None and attribute.default_factory is not None and not isinstance(value, SECRETS)


def _is_constant(factory: object) -> bool:
    """Whether a factory uses only literals and standard containers, so that calling it has no effect."""
    if not isinstance(factory, FunctionType):
        return isinstance(factory, ConstantFactory)
    names = {*DEFAULT_FACTORIES, "collections", "defaultdict"}
    return not factory.__closure__ and not factory.__defaults__ and names.issuperset(factory.__code__.co_names)
