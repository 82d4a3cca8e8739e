"""A form for an answer, and what has been typed into it.

The form changes no value. What is untouched is left out, so that the type's own default applies. Where it cannot be
left out, it is the value that was shown, and is not read back from its text.
"""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import UNSET

from quoral.core.errors import InputError
from quoral.core.json_schema import Schema
from quoral.studio.fields import Field, field_for, label_of
from quoral.studio.values import FieldValues, as_typed, is_same

_MEMBER = "member"
"""Keeps the chosen member of a union while the answer is written as JSON."""


class Form:
    """The fields for an answer of `schema`, with their text and errors."""

    def __init__(self, schema: Schema, *, as_json: bool = False) -> None:
        self.root = field_for(schema, as_json=as_json)
        self.is_json = as_json
        self.errors: dict[str, str] = {}
        """By the field's name."""
        self._schema = schema
        self._values = FieldValues(schema)
        self._typed: dict[str, list[str]] = {}
        self._defaults: dict[str, Any] = self._show(self.root, UNSET)
        self._untouched = dict(self._typed)

    def fill(self, sent: Iterable[tuple[str, object]]) -> None:
        """Replace the text with the names and values that the browser `sent`."""
        self._typed = {}
        for name, text in sent:
            self._typed.setdefault(name, []).append(_as_sent(str(text)))

    def text(self, field: Field) -> str:
        return (self._typed.get(field.name) or [""])[0]

    def is_chosen(self, field: Field, option: Field) -> bool:
        return option.name in self._typed.get(field.name, ())

    def is_emptied(self, field: Field) -> bool:
        return f"{field.name}.empty" in self._typed

    def default_of(self, field: Field) -> str:
        """In words, or nothing if there is none to tell."""
        if field.name in self._defaults and field.kind != "object":
            default = self._defaults[field.name]
            return "null" if default is None else "empty" if default in ("", [], {}) else label_of(default)
        return "set by the workflow" if field.has_unknown_default and field.kind != "choice" else ""

    @property
    def member(self) -> str:
        """The title of the chosen model, if the answer is a union."""
        if self.is_json:
            return self._typed.get(_MEMBER, [""])[0]
        chosen = self._chosen(self.root)
        return str(chosen[0].schema.get("title", "")) if chosen and chosen[0].kind == "object" else ""

    def answer(self) -> Any:
        """Raises `InputError`, after setting `errors` for every field that is wrong."""
        self.errors = {}
        answer = self._read(self.root, keeps_defaults=False)
        if self.errors:
            raise InputError("correct the marked fields")
        return answer

    def switched(self) -> "Form":
        """The same answer, finished or not, as JSON or as fields. Raises `InputError` if that would lose a part."""
        other = Form(self._schema, as_json=not self.is_json)
        value = self._draft()
        if not self.is_json:
            other.fill([(_MEMBER, self.member), ("answer", "" if value is UNSET else as_typed(other.root, value))])
        elif self.text(self.root).strip():
            if self._cannot_parse():
                raise InputError("correct the JSON first")
            other._show(other.root, value, self.member)
            if not _is_within(value, other._draft()):
                raise InputError("the form cannot show this answer without changing it, so it stays JSON")
        return other

    def _draft(self) -> Any:
        """The answer so far, with its defaults. What cannot be read stays text."""
        value = self._read(self.root, keeps_defaults=True)
        self.errors = {}
        return value

    def _cannot_parse(self) -> bool:
        try:
            self._values.parse(self.root, self.text(self.root))
        except ValueError as error:
            self.errors[self.root.name] = str(error)
        return bool(self.errors)

    def _read(self, field: Field, *, keeps_defaults: bool) -> Any:
        """Gives `UNSET` for a field that is left out."""
        if field.kind == "fixed":
            return field.default
        if field.name in self._defaults and self._is_untouched(field):
            default = self._defaults[field.name]
            if not keeps_defaults and not field.is_required and is_same(default, field.default):
                return UNSET
            return default
        if field.kind == "object":
            if not field.is_required and not keeps_defaults and self._is_untouched(field):
                return UNSET
            parts = ((part.key, self._read(part, keeps_defaults=keeps_defaults)) for part in field.parts)
            return {key: value for key, value in parts if value is not UNSET}
        if field.kind == "choice":
            return self._read_choice(field)
        return self._read_input(field)

    def _read_choice(self, field: Field) -> Any:
        if not (chosen := self._chosen(field)):
            return self._refuse(field, "Choose one.") if field.is_required else UNSET
        # The names of a member's fields, those with defaults too, are what tells it from the other members.
        value = self._read(chosen[0], keeps_defaults=True)
        if field is not self.root and isinstance(value, dict):
            twin = self._option_for(field, value)
            if twin is not None and twin is not chosen[0] and _keys(twin) == _keys(chosen[0]):
                self._refuse(field, f"This would be read as {twin.label}. Their types need a field that differs.")
        return value

    def _read_input(self, field: Field) -> Any:
        text = self.text(field)
        if field.kind == "several":
            value = [option.default for option in self._chosen(field)] or self._blank(field)
        elif not text or (text.isspace() and (field.kind != "text" or field.is_required)):
            value = self._blank(field)
        else:
            try:
                value = self._values.parse(field, text)
            except ValueError as error:
                self._refuse(field, str(error))
                return text
        is_absent = value is UNSET or (value is None and field.is_nullable)
        if not is_absent and (problems := self._values.problems(field, value)):
            self._refuse(field, "\n".join(problems))
        return value

    def _blank(self, field: Field) -> Any:
        if field.has_unknown_default and field.name not in self._defaults and not self.is_emptied(field):
            return UNSET
        if field.is_nullable:
            return None
        if field.kind in ("lines", "several"):
            return []
        if field.is_required:
            return self._refuse(field, "Fill this in.")
        return "" if field.kind == "text" and field.schema.get("format", "password") == "password" else UNSET

    def _refuse(self, field: Field, message: str) -> Any:
        self.errors[field.name] = message
        return UNSET

    def _chosen(self, field: Field) -> list[Field]:
        return [option for option in field.parts if self.is_chosen(field, option)]

    def _is_untouched(self, field: Field) -> bool:
        now, before = ([text for text in each.get(field.name, ()) if text] for each in (self._typed, self._untouched))
        inner = field.parts if field.kind == "object" else self._chosen(field)
        return now == before and not self.is_emptied(field) and all(map(self._is_untouched, inner))

    def _show(self, field: Field, value: Any, member: str = "") -> dict[str, Any]:
        """Show `value`, or else the field's own default. Gives what each field now shows, by its name."""
        if field.kind == "fixed":
            return {}
        value = field.default if value is UNSET else value
        shown = {} if value is UNSET else {field.name: value}
        if field.kind == "object":
            for part in field.parts:
                shown |= self._show(part, value.get(part.key, UNSET) if isinstance(value, dict) else UNSET)
        elif field.kind == "choice":
            chosen = self._option_for(field, value, member)
            self._typed[field.name] = [chosen.name] if chosen else []
            for option in field.parts:
                shown |= self._show(option, value if option is chosen else UNSET)
        elif field.kind == "several":
            wanted = value if isinstance(value, list) else []
            self._typed[field.name] = [o.name for o in field.parts if any(is_same(o.default, one) for one in wanted)]
        else:
            is_blank = value is UNSET or (value is None and (field.is_nullable or field.kind != "json"))
            self._typed[field.name] = ["" if is_blank else _as_sent(as_typed(field, value))]
        if field.can_be_emptied and value in ("", [], None):
            self._typed[f"{field.name}.empty"] = ["on"]
        return shown

    def _option_for(self, field: Field, value: Any, member: str = "") -> Field | None:
        """The option that `value` is, or else the one that it is closest to."""
        for option in field.parts:
            if option.kind == "fixed" and is_same(value, option.default):
                return option

        def distance(option: Field) -> tuple[bool, int, bool, int]:
            is_object = isinstance(value, dict)
            strangers = len(value.keys() - _keys(option)) if is_object and option.kind == "object" else 0
            is_other_shape = option.kind != "json" and is_object != (option.kind == "object")
            is_other_shape |= option.kind == "number" and isinstance(value, str)
            return is_other_shape, strangers, option.label != member, len(self._values.problems(option, value))

        options = [option for option in field.parts if option.kind != "fixed"]
        return None if value is UNSET else min(options, key=distance, default=None)


def _as_sent(text: str) -> str:
    """As a browser gives it back."""
    return re.sub(r"\r\n?", "\n", text).replace("\0", "\ufffd")


def _keys(field: Field) -> set[str]:
    return {part.key for part in field.parts}


def _is_within(part: Any, whole: Any) -> bool:
    """Whether `whole` is `part`, with at most some defaults added."""
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and _is_within(value, whole[key]) for key, value in part.items())
    if type(part) is int and isinstance(whole, float | str):
        return whole in (part, str(part))
    return is_same(part, whole)
