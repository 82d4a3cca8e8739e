"""Turns a field's text into its value and back, and checks a value against its part of the answer's schema."""

import re
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from functools import partial
from math import isfinite
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import best_match
from msgspec import UNSET, json
from referencing import Registry

from quoral.core.answer_schemas import CHECKED_FORMATS
from quoral.core.encoding.codec import CodecError, codec_for
from quoral.core.json_schema import Schema, is_decimal, options_of
from quoral.studio.fields import Field

_MOST_PROBLEMS = 10
_EXPECTED = {"integer": "Enter a whole number.", "number": "Enter a number.", "decimal": "Enter a number."}
_NO_COMMA = " Leave out commas: write 1250 for thousands, and 12.5 for a fraction."
_SHAPES = {"date": r"\d{4}-\d\d-\d\d", "date-time": r"\d{4}-\d\d-\d\d([Tt ].+)?"}
"""Pydantic would take any number as a Unix time."""

_decode_exactly = json.Decoder(float_hook=Decimal).decode


def _has_format(name: str, kind: type, value: object) -> bool:
    if not isinstance(value, str):
        return True
    codec_for(kind).parse(json.encode(value))
    return name not in _SHAPES or re.fullmatch(_SHAPES[name], value) is not None


def _format_checker() -> FormatChecker:
    checker = FormatChecker(())
    for name, kind in {**CHECKED_FORMATS, "duration": timedelta}.items():
        checker.checks(name, raises=CodecError)(partial(_has_format, name, kind))
    return checker


class FieldValues:
    """The values of the fields of one answer."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        # With an empty registry, a `$ref` in a stored schema can never fetch anything.
        self._validator = Draft202012Validator(schema, registry=Registry(), format_checker=_format_checker())

    def parse(self, field: Field, text: str) -> Any:
        """Raises `ValueError`, with words for the person who typed `text`."""
        try:
            return self._parse(field, text)
        except (ValueError, InvalidOperation, RecursionError) as error:
            hint = _NO_COMMA if field.kind in _EXPECTED and "," in text else ""
            raise ValueError(_EXPECTED.get(field.kind, f"{error}.") + hint) from None

    def problems(self, field: Field, value: Any) -> list[str]:
        schema = field.schema
        if field.kind == "decimal" and isinstance(value, str) and _has_number(value):
            bounds = {key: Decimal(str(bound)) for key, bound in schema.items() if key.lower().endswith("imum")}
            schema, value = bounds, Decimal(value)
        found: list[str] = []
        for error in self._validator.evolve(schema=schema).iter_errors(value):
            cause = best_match([error])
            message = f"Enter a valid {cause.validator_value}" if cause.validator == "format" else cause.message
            message = re.sub(r"Decimal\('(.*?)'\)", r"\1", message[:300])
            where = ".".join(map(str, cause.absolute_path))
            found.append(f"{where}: {message}." if where else f"{message}.")
            if len(found) == _MOST_PROBLEMS:
                break
        return found

    def _parse(self, field: Field, text: str) -> Any:
        match field.kind:
            case "integer":
                return int(text)
            case "number" | "decimal":
                return self._with_numbers(Decimal(text), [field.schema])
            case "lines":
                return [line for line in text.split("\n") if line.strip()]
            case "json":
                return self._with_numbers(_decode_exactly(text), [field.schema])
        return text.strip() if field.schema.get("format", "password") != "password" else text

    def _with_numbers(self, value: Any, schemas: list[Any]) -> Any:
        """`value` with each `Decimal` as text where `schemas` want a decimal, and as a float elsewhere."""
        if not isinstance(value, Decimal | list | dict):
            return value
        options = [option for schema in schemas for option in options_of(schema, self._root)]
        if isinstance(value, list):
            return [self._with_numbers(item, [_item(one, at) for one in options]) for at, item in enumerate(value)]
        if isinstance(value, dict):
            return {
                key: self._with_numbers(item, [_member(one, key) for one in options]) for key, item in value.items()
            }
        if value.is_finite() and any(option.get("format") == "decimal" for option in options):
            return str(value)
        if not isfinite(number := float(value)):
            raise ValueError(f"{value} is out of range")
        # A schema that was stored in format 1 does not mark its decimals.
        return str(value) if is_decimal(options) and Decimal(repr(number)) != value else number


def _item(schema: Schema, position: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[position] if position < len(first) else schema.get("items", False)


def _member(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", False))


def _has_number(text: str) -> bool:
    try:
        return Decimal(text).is_finite()
    except InvalidOperation:
        return False


def as_typed(field: Field, value: Any) -> str:
    """The text that shows `value` in `field`."""
    if field.kind == "lines" and isinstance(value, list):
        return "\n".join(map(str, value))
    return value if field.kind != "json" and isinstance(value, str) else json.format(json.encode(value)).decode()


def is_same(one: Any, other: Any) -> bool:
    """Equality as JSON has it, in which `true` is not 1."""
    if one is UNSET or other is UNSET:
        return one is other
    return json.encode(one, order="sorted") == json.encode(other, order="sorted")
