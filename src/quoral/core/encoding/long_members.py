"""Finds the long lists, dicts and texts of a value that can be checked and written a part at a time.

That holds when the type says nothing about such a member as a whole: no limit, validator, serializer or choice between
types lies on the way to it. The value is then valid if it is with only the new part of that member.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import is_dataclass
from heapq import nlargest
from typing import Any

from msgspec import Struct
from pydantic import BaseModel

from quoral.core.encoding.codec import Codec, Validated
from quoral.core.encoding.schemas import Schema
from quoral.core.encoding.stored import TAG

MemberPath = tuple[str, ...]
"""The names of fields and the keys of dicts."""

LONG: dict[type, int] = {list: 16, dict: 64, str: 16_384}
"""The length from which it pays."""
_MOST_MEMBERS = 8
_DEEPEST = 4
_ANY: Schema = {"type": "any"}
_HARMLESS = frozenset({"type", "ref", "metadata", "strict", "items_schema", "keys_schema", "values_schema"})


class LongMember(Struct, frozen=True):
    path: MemberPath
    value: Any
    is_simple: bool
    """Whether it is declared to hold `int`s or `str`s, under `str` keys if any."""


def long_members(codec: Codec, value: Any) -> list[LongMember]:
    """The longest few."""
    if type(codec.validated(value)) is Validated:  # Its validators would see only a part.
        return []
    adapter = codec.adapters[codec.variants.index(type(value))] if type(value) in codec.variants else codec.whole
    schema: Schema = adapter.core_schema
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    found = _search(value, schema, (), definitions, {})
    return nlargest(_MOST_MEMBERS, found, key=lambda member: len(member.value) / LONG[type(member.value)])


def members_of(value: Any) -> Mapping[Any, Any]:
    """What a dict, a model or a dataclass holds, to follow a `MemberPath` by."""
    if isinstance(value, dict):
        return value
    return getattr(value, "__dict__", {}) if isinstance(value, BaseModel) or is_dataclass(value) else {}


def with_member(value: Any, path: MemberPath, member: Any) -> Any:
    """A copy of `value` that has `member` at `path`, and shares all else with it."""
    if not path:
        return member
    changed = copy(value)
    members: Any = members_of(changed)
    members[path[0]] = with_member(members[path[0]], path[1:], member)
    return changed


def _search(
    value: Any, schema: Schema, path: MemberPath, definitions: Mapping[str, Schema], config: Mapping[str, Any]
) -> Iterator[LongMember]:
    kind, members = type(value), members_of(value)
    is_long = kind in LONG and len(value) >= LONG[kind]
    if not is_long and (not members or len(path) == _DEEPEST):
        return
    schema = _inner(schema, definitions)
    is_free = schema["type"] in ("any", kind.__name__) and _HARMLESS.issuperset(schema)
    if is_long:
        if is_free and not (kind is str and any(name.startswith("str_") for name in config)):
            held = schema.get("items_schema") or schema.get("values_schema", _ANY)
            has_text_keys = kind is not dict or schema.get("keys_schema", _ANY)["type"] == "str"
            yield LongMember(path, value, has_text_keys and held["type"] in ("int", "str"))
        return
    fields = _fields(value, schema)
    below = schema.get("values_schema", _ANY) if is_free and kind is dict else None
    for key, member in members.items():
        if type(key) is str and key[:1] != TAG and (declared := fields.get(key, below)) is not None:
            yield from _search(member, declared, (*path, key), definitions, schema.get("config", config))


def _inner(schema: Schema, definitions: Mapping[str, Schema]) -> Schema:
    while "serialization" not in schema:
        if schema["type"] == "definition-ref":
            schema = definitions[schema["schema_ref"]]
        elif schema["type"] in ("definitions", "default", "nullable"):
            schema = schema["schema"]
        else:
            break
    return schema


def _fields(value: Any, schema: Schema) -> dict[str, Schema]:
    if "serialization" in schema or schema.get("root_model"):
        return {}
    if schema["type"] in ("model", "dataclass") and type(value) is schema["cls"]:
        fields = schema["schema"].get("fields", {})
    else:
        fields = schema["fields"] if schema["type"] == "typed-dict" and type(value) is dict else {}
    named = fields.items() if isinstance(fields, dict) else ((field["name"], field) for field in fields)
    return {name: field["schema"] for name, field in named}
