"""A form for an answer, and what has been typed into it. The app, not the form, checks the answer's schema."""

from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from math import isfinite
from typing import Any
from uuid import UUID

from msgspec import UNSET, json
from pydantic import TypeAdapter, ValidationError

from quoral.core.errors import InputError
from quoral.core.json_schema import Schema
from quoral.studio.fields import Field, field_for

_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID}
"""JSON Schema validation ignores these formats, so the form checks them; otherwise the question is asked again."""


class Form:
    """The fields for an answer of `schema`, with their text and errors."""

    def __init__(self, schema: Schema, *, as_json: bool = False) -> None:
        self.root = field_for(schema, as_json=as_json)
        self.errors: dict[str, str] = {}
        """By the field's name."""
        self._typed: dict[str, list[str]] = {}
        self._prefill(self.root, UNSET)

    def fill(self, sent: Iterable[tuple[str, object]]) -> None:
        """Replace the text with the names and values that the browser `sent`."""
        self._typed = {}
        for name, text in sent:
            self._typed.setdefault(name, []).append(str(text).replace("\r\n", "\n"))

    def text(self, field: Field) -> str:
        return self._typed.get(field.name, [""])[0]

    def is_chosen(self, field: Field, option: Field) -> bool:
        return option.name in self._typed.get(field.name, ())

    def answer(self) -> Any:
        """Raises `InputError`, after setting `errors`, if a field cannot be read."""
        answer = self._read(self.root)
        if self.errors:
            raise InputError("correct the marked fields")
        return answer

    def _read(self, field: Field) -> Any:
        """Gives `UNSET` for a field that is left out."""
        chosen = [option for option in field.parts if self.is_chosen(field, option)]
        match field.kind:
            case "fixed":
                return field.default
            case "object":
                return {part.key: value for part in field.parts if (value := self._read(part)) is not UNSET}
            case "several":
                return [option.default for option in chosen]
            case "choice" if chosen:
                return self._read(chosen[0])
            case "choice":
                return self._refuse(field, "Choose one.") if field.is_required else UNSET
        if not self.text(field).strip():
            return self._blank(field)
        try:
            return _parse(field, self.text(field))
        except ValidationError:
            return self._refuse(field, f"Enter a valid {field.format}.")
        except (ValueError, RecursionError) as error:
            expected = {"integer": "Enter a whole number.", "number": "Enter a number."}
            return self._refuse(field, expected.get(field.kind, f"{error}."))

    def _blank(self, field: Field) -> Any:
        if field.is_nullable:
            return None
        if field.kind == "lines":
            return []
        if field.is_required:
            return self._refuse(field, "Fill this in.")
        was_cleared = field.kind == "text" and field.default is not UNSET
        return "" if was_cleared else UNSET

    def _refuse(self, field: Field, message: str) -> Any:
        self.errors[field.name] = message
        return UNSET

    def _prefill(self, field: Field, value: Any) -> None:
        """Show `value`, which comes from a default further out, or else the field's own default."""
        value = field.default if value is UNSET else value
        if field.kind == "object":
            for part in field.parts:
                self._prefill(part, value.get(part.key, UNSET) if isinstance(value, dict) else UNSET)
        elif field.kind in ("choice", "several"):
            wanted = value if field.kind == "several" and isinstance(value, list) else [value]
            fixed = (option for option in field.parts if option.kind == "fixed")
            self._typed[field.name] = [option.name for option in fixed if option.default in wanted]
            for option in field.parts:
                self._prefill(option, UNSET)
        elif field.kind != "fixed" and value is not UNSET and value is not None:
            self._typed[field.name] = [_as_typed(field, value)]


def _parse(field: Field, text: str) -> Any:
    match field.kind:
        case "integer":
            return int(text)
        case "number":
            if not isfinite(number := float(text)):
                raise ValueError(text)
            return number
        case "lines":
            return [line for line in text.split("\n") if line.strip()]
        case "json":
            return json.decode(text)
        case "text" if field.format in _FORMATS:
            TypeAdapter(_FORMATS[field.format]).validate_python(text)
    return text


def _as_typed(field: Field, value: Any) -> str:
    if field.kind == "lines":
        return "\n".join(value)
    return value if field.kind == "text" and isinstance(value, str) else json.format(json.encode(value)).decode()
