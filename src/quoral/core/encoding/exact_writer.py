"""Takes a value apart into the tree that `stored` describes."""

import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from functools import cached_property, lru_cache
from typing import Any

from msgspec import json
from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import from_json

from quoral.core.encoding.classes import Classes, field_names, kind_of
from quoral.core.encoding.equality import is_equal, is_same
from quoral.core.encoding.scalars import scalar_tree
from quoral.core.encoding.stored import TAG

SECRETS = (Secret, SecretBytes, SecretStr)
DEFAULT_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, frozenset, tuple, int, float, str, bool, Counter)}
_PLAIN = frozenset({str, int, bool, type(None)})
_kind_of = lru_cache(maxsize=1024)(kind_of)


class UnstorableError(ValueError):
    """`path` leads from the whole value to the part that cannot be stored."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.path: list[object] = []

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'it'} {self.cause}"


def as_number(value: Any) -> Any:
    """A NumPy scalar as the Python number that it stands for. Anything else stays as it is."""
    numpy = sys.modules.get("numpy") if type(value).__module__ == "numpy" else None
    if numpy is None or not isinstance(value, numpy.generic):
        return value
    convert: Any = {"b": bool, "i": int, "u": int, "f": float, "c": complex}.get(value.dtype.kind)
    return value if convert is None else convert(value)


@lru_cache(maxsize=1024)
def own_adapter(cls: Any, field: str | None = None) -> TypeAdapter[Any]:
    """Reads and writes the JSON that a class, or the annotation of one field of a model, defines for itself."""
    if field is None:
        return TypeAdapter(cls)
    return TypeAdapter(cls.__pydantic_fields__[field].rebuild_annotation(), config={"arbitrary_types_allowed": True})


class TreeWriter:
    """Writes one value. `keeps_unset` says whether a model's `model_fields_set` is part of it."""

    def __init__(self, classes: Classes, *, keeps_unset: bool = True) -> None:
        self._classes = classes
        self._keeps_unset = keeps_unset
        self._tags: dict[tuple[type, str], str] = {}

    def write(self, value: Any) -> Any:
        """Raises `UnstorableError`."""
        cls = value.__class__
        if cls in _PLAIN or (cls is float and math.isfinite(value)):
            return value
        if isinstance(value, list):
            return self._items(value)
        kind = None if cls is dict else _kind_of(cls)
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
            return self._members(value.items(), _header_of(value))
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
        if (tree := self._own_json(value)) is not None:
            return tree
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int):
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if (tree := scalar_tree(value)) is not None:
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

    def _members(self, members: Iterable[tuple[Any, Any]], tree: dict[str, Any], owner: Any = None) -> dict[str, Any]:
        for key, member in members:
            try:
                written = member if type(member) in _PLAIN else self.write(member)
            except UnstorableError as error:
                written = _field_json(owner, key, member)
                if written is None:
                    error.path.insert(0, key if isinstance(key, str | int) else f"<{type(key).__name__}>")
                    raise
            tree[key if type(key) is str and key[:1] != TAG else self._key(key)] = written
        return tree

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
            if self._keeps_unset and (unset := [name for name in names if name not in value.__pydantic_fields_set__]):
                tree["$unset"] = unset
        else:
            members = {name: getattr(value, name) for name in names if hasattr(value, name)}
            added = {name: each for name, each in getattr(value, "__dict__", {}).items() if _is_added(cls, name)}
            members, hidden = members | added, [*hidden, *added]
        if hidden:
            tree["$hidden"] = hidden
        return self._members(members.items(), tree, cls)

    def _own_json(self, value: Any) -> dict[str, Any] | None:
        cls = value.__class__
        if not is_dataclass(cls) and not hasattr(cls, "__get_pydantic_core_schema__"):
            return None
        return _faithful_json(value, self._tag(cls, "json"), cls)

    def _tag(self, cls: type, kind: str) -> str:
        if (tag := self._tags.get((cls, kind))) is None:
            tag = f"{kind} {self._classes.name(cls, kind)}"
            if any(tag == taken and _is_twin(cls, other) for (other, _), taken in self._tags.items()):
                raise UnstorableError(f"is one of two different classes named {cls.__qualname__}; rename one")
            self._tags[cls, kind] = tag
        return tag


def _is_twin(cls: type, other: type) -> bool:
    return set(field_names(cls)) == set(field_names(other))


@lru_cache(maxsize=1024)
def _layout(cls: Any) -> tuple[list[str], list[str]]:
    """The fields of a class, and the attributes that its own JSON leaves out."""
    excluded = [name for name, field in getattr(cls, "__pydantic_fields__", {}).items() if field.exclude]
    return field_names(cls), [*excluded, *getattr(cls, "__private_attributes__", ())]


def _is_added(cls: Any, name: str) -> bool:
    """Whether an attribute of a dataclass is data beside its fields, as `__post_init__` may set."""
    is_known = name in _layout(cls)[0] or name.startswith("__")
    return not is_known and not isinstance(getattr(cls, name, None), cached_property)


def _header_of(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    if isinstance(mapping, defaultdict) and mapping.default_factory in DEFAULT_FACTORIES.values():
        return {TAG: f"defaultdict {mapping.default_factory.__name__}"}  # type: ignore[union-attr]
    return next(({TAG: cls.__name__} for cls in (Counter, OrderedDict) if isinstance(mapping, cls)), {})


def _field_json(owner: Any, name: Any, value: Any) -> dict[str, Any] | None:
    is_field = owner is not None and name in getattr(owner, "__pydantic_fields__", ())
    return _faithful_json(value, "field", owner, name) if is_field else None


def _faithful_json(value: Any, tag: str, cls: Any, field: str | None = None) -> dict[str, Any] | None:
    """The JSON that the user's own code gives `value`, if their code also makes an equal value from it."""
    try:
        adapter = own_adapter(cls, field)
        data = adapter.dump_json(value, by_alias=False, round_trip=True, warnings=False)
        if is_same(adapter.validate_json(data, by_alias=False, by_name=True), value):
            return {TAG: tag, "value": from_json(data, allow_inf_nan=False)}
    except Exception:  # The caller reports the part that has no stored form.
        return None
    return None
