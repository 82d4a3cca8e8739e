"""Reads JSON schemas for tables, prompts and forms: references, unions, fields and fixed choices."""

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
    has_values: bool
    """Whether the schema also allows something that is neither an object nor null."""


def resolve(schema: Schema | bool, root: Schema) -> Schema:
    """`schema` with its reference followed in `root`. Its own keywords override those of the definition."""
    if not isinstance(schema, dict):
        return {}
    definition = root.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], {})
    return {**definition, **{keyword: value for keyword, value in schema.items() if keyword != "$ref"}}


def options_of(schema: Schema | bool, root: Schema | None = None) -> list[Schema]:
    """The members of a union, or the schema alone, with references followed in `root`."""
    root = root or resolve(schema, {})
    found, followed, waiting = [], set(), [schema]
    while waiting:
        member = waiting.pop()
        if isinstance(member, dict) and "$ref" in member:
            if member["$ref"] not in followed:
                followed.add(member["$ref"])
                waiting.append(resolve(member, root))
        elif members := (member := resolve(member, root)).get("anyOf") or member.get("oneOf"):
            waiting += reversed(members)
        else:
            found.append(member)
    return found


def choices_of(option: Schema) -> list[Any]:
    """The values of an `enum` or a `const`; none for any other option."""
    return [option["const"]] if "const" in option else list(option.get("enum", ()))


def is_decimal(options: list[Schema]) -> bool:
    """Whether these are the options of a `Decimal`. Pydantic gives `float | str` the same ones."""
    return [one.get("type") for one in options if one.get("type") != "null" and not choices_of(one)] == [
        "number",
        "string",
    ]


def fields_of(*schemas: Schema) -> Fields:
    """The fields of a value that fits any one of `schemas`."""
    options: dict[str, list[Schema]] = {}
    others: list[Schema] | None = None
    members = [(one, root) for root in schemas for one in options_of(root) if one.get("type") != "null"]
    objects = [(one, root) for one, root in members if one.get("type") == "object"]
    for one, root in objects:
        for name, field in one.get("properties", {}).items():
            options.setdefault(name, []).extend(options_of(field, root))
        if more := one.get("additionalProperties", "properties" not in one):
            others = options_of(more, root)
    required = [name for name in options if all(name in one.get("required", ()) for one, _ in objects)]
    return Fields(options, tuple(required), others, bool(objects), len(objects) < len(members))
