"""Builds a value from the tree that `stored` describes.

Models and dataclasses are filled in directly, so that no validator, `__init__` or `__post_init__` runs again.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import lru_cache, partial
from typing import Any

from msgspec import json
from pydantic_core import to_json

from quoral.core.encoding.classes import SUBCLASSED, Classes, new_instance
from quoral.core.encoding.exact_writer import DEFAULT_FACTORIES, ConstantFactory, own_adapter
from quoral.core.encoding.scalars import read_scalar
from quoral.core.encoding.stored import HEADER, TAG

_COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    **{f"defaultdict {name}": partial(defaultdict, factory) for name, factory in DEFAULT_FACTORIES.items()},
}
_NESTED = frozenset({list, dict})


def read_tree(tree: Any, classes: Classes) -> Any:
    """Raises `ValueError` if the tree names a kind or a class that is not here."""
    if type(tree) is list:
        if _NESTED.isdisjoint(map(type, tree)):
            return tree.copy()
        return [read_tree(item, classes) if type(item) in _NESTED else item for item in tree]
    if type(tree) is not dict:
        return tree
    tag = tree.get(TAG)
    if tag is None:
        return _members(tree, classes)
    kind, _, name = tag.partition(" ")
    if kind in ("model", "root", "dataclass"):
        return _instance(tree, kind, name, classes)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](_members(tree, classes))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](read_tree(tree["value"], classes))
    if tag == "deque":
        return deque(read_tree(tree["value"], classes), tree["maxlen"])
    if kind == "defaultdict":
        return defaultdict(ConstantFactory(read_tree(json.decode(name), classes)), _members(tree, classes))
    if kind == "json":
        return _from_own_json(tree, classes, classes.find(kind, name, frozenset(), lambda cls: True))
    if kind == "subclass":
        cls = classes.find(kind, name, frozenset(), lambda cls: True)
        base: Any = next(base for base in SUBCLASSED if issubclass(cls, base))
        return base.__new__(cls, read_tree(tree["value"], classes))
    if kind == "enum":
        value = read_tree(tree["value"], classes)
        return classes.find(kind, name, frozenset(), partial(_has_member, value))(value)
    if kind == "namedtuple":
        items = read_tree(tree["value"], classes)
        return tuple.__new__(classes.find(kind, name, frozenset(), lambda cls: len(cls._fields) == len(items)), items)
    return read_scalar(tree)


def _members(tree: dict[str, Any], classes: Classes, owner: Any = None) -> dict[Any, Any]:
    members = {}
    for key, member in tree.items():
        if key[:1] == TAG:
            if key in HEADER:
                continue
            key = read_tree(json.decode(key[1:]), classes)
        if type(member) not in _NESTED:
            members[key] = member
        elif owner is not None and type(member) is dict and member.get(TAG) == "field":
            members[key] = _from_own_json(member, classes, owner, key)
        else:
            members[key] = read_tree(member, classes)
    return members


def _from_own_json(tree: dict[str, Any], classes: Classes, cls: Any, field: str | None = None) -> Any:
    data = to_json(read_tree(tree["value"], classes))
    return own_adapter(cls, field).validate_json(data, by_alias=False, by_name=True)


def _has_member(value: Any, cls: Any) -> bool:
    try:
        cls(value)
    except (TypeError, ValueError):
        return False
    return True


def _instance(tree: dict[str, Any], kind: str, name: str, classes: Classes) -> Any:
    names = frozenset(tree.keys() - HEADER)
    cls = classes.find(kind, name, names, lambda cls: _required(cls) <= names)
    members = _members(tree, classes, cls)
    if kind == "dataclass":
        return new_instance(cls, _dataclass_defaults(cls, members) | members)
    return new_instance(cls, _model_attributes(cls, members, tree))


@lru_cache(maxsize=1024)
def _required(cls: Any) -> set[str]:
    if hasattr(cls, "__pydantic_fields__"):
        return {name for name, field in cls.__pydantic_fields__.items() if field.is_required()}
    return {each.name for each in fields(cls) if each.init and each.default is each.default_factory is MISSING}


def _dataclass_defaults(cls: Any, members: dict[str, Any]) -> dict[str, Any]:
    """For the fields that were added after the value was stored."""
    absent = [field for field in fields(cls) if field.name not in members]
    made = {field.name: field.default_factory() for field in absent if field.default_factory is not MISSING}
    return made | {field.name: field.default for field in absent if field.default is not MISSING}


def _model_attributes(cls: Any, members: dict[str, Any], tree: dict[str, Any]) -> dict[str, Any]:
    private = {name: members.pop(name) for name in cls.__private_attributes__ if name in members}
    given = set(members).difference(tree.get("$unset", ()))
    own: dict[str, Any] = {}
    for name, field in cls.__pydantic_fields__.items():
        is_stored = name in members
        own[name] = members.pop(name) if is_stored else field.get_default(call_default_factory=True, validated_data=own)
    for name, attribute in cls.__private_attributes__.items():
        if name not in private and (make := attribute.default_factory) is not None:
            takes_data = getattr(attribute, "default_factory_takes_validated_data", False)
            private[name] = make(own | private) if takes_data else make()
    attributes = {"__dict__": own, "__pydantic_fields_set__": given}
    if cls.__pydantic_root_model__:
        return attributes | ({"__pydantic_private__": private} if cls.__pydantic_post_init__ else {})
    return attributes | {
        "__pydantic_extra__": members if members or cls.model_config.get("extra") == "allow" else None,
        "__pydantic_private__": private if cls.__private_attributes__ else None,
    }
