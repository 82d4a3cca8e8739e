"""From an answer's JSON schema to the fields of a form. What no field can express is typed as JSON.

Booleans, enums, unions and objects that may be left out are all one kind of field: a choice among
options, each of which is a fixed value or a field of its own. Fields are named by position, so that no
property's name can collide with another's.
"""

from typing import Any, Literal

from msgspec import UNSET, Struct, json
from msgspec.structs import replace

from quoral.core.json_schema import Schema, choices_of, is_decimal, options_of, resolve

Kind = Literal["fixed", "text", "integer", "number", "decimal", "lines", "json", "object", "choice", "several"]

_MAX_DEPTH = 4
_TYPED: tuple[Kind, ...] = ("text", "integer", "number", "decimal", "lines", "json")
_LABELS = {
    "text": "Text",
    "integer": "A whole number",
    "number": "A number",
    "decimal": "A number",
    "lines": "A list",
    "several": "A list",
}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
}
_EXAMPLES = {"date": "2030-01-31", "date-time": "2030-01-31T09:30:00Z", "time": "09:30", "duration": "PT1H30M"}


class Field(Struct, frozen=True):
    """One input of a form, or a group of them."""

    kind: Kind
    name: str
    label: str = ""
    description: str = ""
    hint: str = ""
    schema: Schema = {}
    """What a value must satisfy."""
    key: str = ""
    """The property that it fills in the object around it."""
    default: Any = UNSET
    """For a fixed field, its value. `UNSET` leaves the property out."""
    is_required: bool = True
    is_nullable: bool = False
    parts: tuple["Field", ...] = ()
    """An object's properties, or the options of a choice."""

    @property
    def is_prose(self) -> bool:
        """Whether it takes text that may run over several lines."""
        return self.kind == "text" and "format" not in self.schema and self.schema.get("maxLength", 1000) > 200

    @property
    def has_unknown_default(self) -> bool:
        """Whether only the workflow's code knows what it is when left out, as with a `default_factory`."""
        return not self.is_required and self.default is UNSET and self.kind != "fixed"

    @property
    def can_be_emptied(self) -> bool:
        """Whether blank leaves it out, so that an empty value has to be asked for."""
        is_plain_text = self.kind == "text" and "format" not in self.schema
        has_empty_value = self.is_nullable or is_plain_text or self.kind in ("lines", "several")
        return self.has_unknown_default and self.kind != "choice" and has_empty_value


def field_for(schema: Schema, *, as_json: bool = False) -> Field:
    """The root field for an answer of `schema`. With `as_json` it is one box for JSON."""
    if as_json:
        return Field("json", "answer", "Answer", hint="JSON", schema=schema)
    field = _FieldBuilder(schema).field(schema, "answer", is_required=True, depth=0)
    if field.kind == "fixed":
        field = Field("choice", "answer", parts=(replace(field, label=label_of(field.default)),))
    return replace(field, label=field.label if field.kind == "object" else "Answer")


class _FieldBuilder:
    def __init__(self, root: Schema) -> None:
        self._root = root

    def field(self, schema: Schema | bool, name: str, *, is_required: bool, depth: int) -> Field:
        schema = resolve(schema, self._root)
        members = with_decimals_joined(options_of(schema, self._root))
        options = [
            option for at, member in enumerate(members) for option in self._options(member, f"{name}.{at}", depth)
        ]
        if is_decimal(members):  # Format 1 did not mark a `Decimal`, so this number may be one.
            options = [replace(one, schema={"anyOf": members}) if one.kind == "number" else one for one in options]
        others = [option for option in options if option.kind != "fixed" or option.default is not None]
        is_nullable = len(others) < len(options)
        default = _shown_default(schema, members)
        is_one = len(others) == 1
        if is_one and (others[0].kind in _TYPED or (not is_nullable and (is_required or others[0].kind != "object"))):
            field = others[0]
        else:
            if not is_required and default is UNSET:
                options.append(Field("fixed", f"{name}.out", "Its default"))
            field = Field("choice", name, parts=tuple(options))
        return replace(
            field,
            label=str(schema.get("title", "")),
            description=_summary(schema),
            default=field.default if field.kind == "fixed" else default,
            is_required=is_required,
            is_nullable=is_nullable,
        )

    def _options(self, schema: Schema, name: str, depth: int) -> list[Field]:
        if values := _values(schema):
            return [Field("fixed", f"{name}.{at}", label_of(value), default=value) for at, value in enumerate(values)]
        field = self._typed(schema, name, depth)
        label = schema.get("title") or _LABELS.get(field.kind, "JSON")
        return [replace(field, label=str(label), description=_summary(schema), schema=schema)]

    def _typed(self, schema: Schema, name: str, depth: int) -> Field:
        kind, items = schema.get("type"), resolve(schema.get("items", False), self._root)
        hints = [text.format(schema[bound]) for bound, text in _BOUNDS.items() if bound in schema]
        if schema.get("format") == "decimal":
            return Field("decimal", name, hint=", ".join(["a number", *hints]))
        if kind == "string":
            if format_ := schema.get("format"):
                hints.append(f"such as {_EXAMPLES[format_]}" if format_ in _EXAMPLES else format_)
            return Field("text", name, hint=", ".join(hints))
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


def with_decimals_joined(members: list[Schema]) -> list[Schema]:
    """A `Decimal` is a number or text. Make it one member: text, which keeps its digits, with the number's bounds."""
    joined: list[Schema] = []
    for member in members:
        is_pair = member.get("format") == "decimal" and joined and joined[-1].get("type") == "number"
        joined.append({**joined.pop(), **member} if is_pair else member)
    return joined


def _shown_default(schema: Schema, members: list[Schema]) -> Any:
    """The schema holds only stars for the default of a secret."""
    return UNSET if any(member.get("writeOnly") for member in members) else schema.get("default", UNSET)


def _summary(schema: Schema) -> str:
    """A description may be a class's docstring, whose `Args` are for programmers."""
    return str(schema.get("description", "")).partition("\n\nArgs:")[0]


def _values(schema: Schema) -> list[Any]:
    """All that a schema allows, if they can be listed."""
    by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return choices_of(schema) or by_type.get(str(schema.get("type")), [])


def label_of(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {True: "Yes", False: "No", None: "None"}[value]
    return value if isinstance(value, str) else json.encode(value).decode()
