"""From an answer's JSON schema to the fields of a form. What no field can express is typed as JSON.

Booleans, enums, unions and objects that may be left out are all one kind of field: a choice among
options, each of which is a fixed value or a field of its own. Fields are named by position, so that no
property's name can collide with another's.
"""

from typing import Any, Literal

from msgspec import UNSET, Struct, json
from msgspec.structs import replace

from quoral.core.json_schema import Schema, choices_of, options_of, resolve

Kind = Literal["fixed", "text", "integer", "number", "lines", "json", "object", "choice", "several"]

_MAX_DEPTH = 4
_TYPED: tuple[Kind, ...] = ("text", "integer", "number", "lines", "json")
_LABELS = {"text": "Text", "integer": "A whole number", "number": "A number", "lines": "A list", "several": "A list"}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
}
_FORMATS = {"date": "such as 2030-01-31", "date-time": "such as 2030-01-31T09:30:00Z", "time": "such as 09:30"}


class Field(Struct, frozen=True):
    """One input of a form, or a group of them."""

    kind: Kind
    name: str
    label: str = ""
    description: str = ""
    hint: str = ""
    format: str = ""
    key: str = ""
    """The property that it fills in the object around it."""
    default: Any = UNSET
    """For a fixed field, its value. `UNSET` leaves the property out."""
    is_required: bool = True
    is_nullable: bool = False
    is_long: bool = False
    parts: tuple["Field", ...] = ()
    """An object's properties, or the options of a choice."""


def field_for(schema: Schema, *, as_json: bool = False) -> Field:
    """The root field for an answer of `schema`. With `as_json` it is one box for JSON."""
    if as_json:
        return Field("json", "answer", "Answer", hint="JSON")
    field = _FieldBuilder(schema).field(schema, "answer", is_required=True, depth=0)
    if field.kind == "fixed":
        field = Field("choice", "answer", parts=(replace(field, label=_label_of(field.default)),))
    return replace(field, label=field.label if field.kind == "object" else "Answer")


class _FieldBuilder:
    def __init__(self, root: Schema) -> None:
        self._root = root

    def field(self, schema: Schema | bool, name: str, *, is_required: bool, depth: int) -> Field:
        schema = resolve(schema, self._root)
        members = options_of(schema, self._root)
        options = [
            option for at, member in enumerate(members) for option in self._options(member, f"{name}.{at}", depth)
        ]
        others = [option for option in options if option.kind != "fixed" or option.default is not None]
        is_nullable = len(others) < len(options)
        is_one = len(others) == 1
        if is_one and (others[0].kind in _TYPED or (not is_nullable and (is_required or others[0].kind != "object"))):
            field = others[0]
        else:
            if not is_required and "default" not in schema:
                options.append(Field("fixed", f"{name}.out", "Leave out"))
            field = Field("choice", name, parts=tuple(options))
        return replace(
            field,
            label=str(schema.get("title", "")),
            description=str(schema.get("description", "")),
            default=field.default if field.kind == "fixed" else schema.get("default", UNSET),
            is_required=is_required,
            is_nullable=is_nullable,
        )

    def _options(self, schema: Schema, name: str, depth: int) -> list[Field]:
        if values := _values(schema):
            return [Field("fixed", f"{name}.{at}", _label_of(value), default=value) for at, value in enumerate(values)]
        field = self._typed(schema, name, depth)
        label = schema.get("title") or _LABELS.get(field.kind, "JSON")
        return [replace(field, label=str(label), description=str(schema.get("description", "")))]

    def _typed(self, schema: Schema, name: str, depth: int) -> Field:
        kind, items = schema.get("type"), resolve(schema.get("items", False), self._root)
        hints = [text.format(schema[bound]) for bound, text in _BOUNDS.items() if bound in schema]
        if kind == "string":
            hints += [_FORMATS.get(schema["format"]) or schema["format"]] if "format" in schema else []
            is_long = "format" not in schema and schema.get("maxLength", 1000) > 200
            return Field("text", name, hint=", ".join(hints), format=schema.get("format", ""), is_long=is_long)
        if kind in ("integer", "number"):
            return Field(kind, name, hint=", ".join([_LABELS[kind].lower(), *hints]))
        if kind == "object" and schema.get("properties") and depth < _MAX_DEPTH:
            return Field("object", name, parts=self._properties(schema, name, depth + 1))
        if kind == "array" and "enum" in items:
            return Field("several", name, parts=tuple(self._options(items, name, depth)))
        if kind == "array" and items.get("type") == "string":
            return Field("lines", name, hint="one on each line")
        return Field("json", name, hint=f"a JSON {kind}" if kind in ("array", "object") else "JSON")

    def _properties(self, schema: Schema, name: str, depth: int) -> tuple[Field, ...]:
        required, fields = schema.get("required", ()), []
        for at, (key, member) in enumerate(schema["properties"].items()):
            field = self.field(member, f"{name}.{at}", is_required=key in required, depth=depth)
            # A referenced schema's title names the type, and says less than the property's own name.
            title = member.get("title") if isinstance(member, dict) else None
            fields.append(replace(field, key=key, label=title or key.replace("_", " ").title()))
        return tuple(fields)


def _values(schema: Schema) -> list[Any]:
    """All that a schema allows, if they can be listed."""
    by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return choices_of(schema) or by_type.get(str(schema.get("type")), [])


def _label_of(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {True: "Yes", False: "No", None: "None"}[value]
    return value if isinstance(value, str) else json.encode(value).decode()
