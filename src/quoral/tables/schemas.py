"""What a JSON schema says about the columns of a table."""

import unicodedata
from typing import Any

from msgspec import Struct

Schema = dict[str, Any]


class Fields(Struct, frozen=True):
    """The fields of the objects that a schema allows, each with the options for its value."""

    options: dict[str, list[Schema]]
    required: tuple[str, ...]
    """Those that every kind of object needs."""
    others: list[Schema] | None
    """The options for the value of any other field, if the schema has a place for those."""
    is_object: bool


def options_of(schema: Schema, root: Schema | None = None) -> list[Schema]:
    """The members of a union, or the schema alone, with references followed in `root`."""
    definitions, found, followed = (root or schema).get("$defs", {}), [], set()
    waiting = [schema]
    while waiting:
        member = waiting.pop()
        name = member.get("$ref", "").rpartition("/")[2]
        if name not in definitions:
            members = member.get("anyOf") or member.get("oneOf")
            waiting += reversed(members or [])
            found += [] if members else [member]
        elif name not in followed:
            followed.add(name)
            waiting.append(definitions[name])
    return found


def fields_of(*schemas: Schema) -> Fields:
    """The fields of a value that fits any one of `schemas`."""
    options: dict[str, list[Schema]] = {}
    others: list[Schema] | None = None
    objects = [(one, root) for root in schemas for one in options_of(root) if one.get("type") == "object"]
    for one, root in objects:
        for name, field in one.get("properties", {}).items():
            options.setdefault(name, []).extend(options_of(field, root))
        if more := one.get("additionalProperties", "properties" not in one):
            others = [{}] if more is True else options_of(more, root)
    required = [name for name in options if all(name in one.get("required", ()) for one, _ in objects)]
    return Fields(options, tuple(required), others, bool(objects))


def fold(name: str) -> str:
    """A column's name without what people vary: case, spaces, underscores and hyphens."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split())
