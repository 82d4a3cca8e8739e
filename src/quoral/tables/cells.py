"""A cell's text as the JSON value that its column's type asks for. Nothing is converted by how it looks."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property
from typing import Any, Literal, TypeVar

from quoral.core.json_schema import Schema, choices_of
from quoral.tables.notations import parse_date, parse_number

T = TypeVar("T")
DecimalMark = Literal["point", "comma"]

YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_PLAIN_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})")
_PLAIN_FRACTION = re.compile(r"-?[0-9]{1,17}\.(?:[0-9]{1,2}|[0-9]{4,17})")
_LEADING_ZERO = re.compile(r"\+|-?0[0-9]")
_EXACT = Context(prec=MAX_PREC)
_ROUNDED_FROM = 10**11
"""Spreadsheets show whole numbers from here up with an exponent, and save only the digits that they show."""
_WANTED = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "yes or no",
    "array": 'a JSON list, such as ["a", "b"]',
    "object": "a JSON object",
    "date": "a date, such as 2024-01-31",
}


class CellError(ValueError):
    """A cell does not fit its column's type."""


class AmbiguousCellError(CellError):
    """A cell has two interpretations, and nothing else in its file says which is meant."""


class CellType:
    """What a column takes, from the options of its JSON schema."""

    def __init__(self, options: Sequence[Schema]) -> None:
        self.choices = [choice for one in options for choice in choices_of(one)]
        self.kinds = {_kind(one) for one in options if not choices_of(one)} - {"null"}
        self.is_nullable = None in self.choices or any(one.get("type") == "null" for one in options)
        self.is_numeric = not self.kinds.isdisjoint(("integer", "number"))
        self.is_text = self.kinds == {"string"} and not self.choices

    def parse(self, cell: str) -> Mapping[str, object]:
        """Its interpretations as a number or a date, by convention."""
        return (self.numbers(cell) if self.is_numeric else {}) or (parse_date(cell) if "date" in self.kinds else {})

    def numbers(self, cell: str) -> Mapping[str, Decimal]:
        """Its interpretations as a number of this type."""
        candidates = parse_number(cell)
        return candidates if "number" in self.kinds else {mark: n for mark, n in candidates.items() if n == int(n)}


class CellReader:
    """Converts the cells of one file. A cell with two interpretations follows those that have only one.

    `cells` gives all of the file's typed cells, and is called only when that matters. `decimal` settles the mark.
    """

    def __init__(
        self, cells: Callable[[], Iterable[tuple[str, CellType]]], separator: str, decimal: DecimalMark | None = None
    ) -> None:
        self._cells = cells
        self._decimal = decimal
        self._usual_mark: DecimalMark = "comma" if separator == ";" else "point"

    @property
    def decimal_mark(self) -> DecimalMark:
        """The mark that the program which saved the file expects to read."""
        if self._decimal is None and self._usual_mark == "comma" and "point" in self._conventions:
            return "point"
        return self._decimal or self._usual_mark

    def value(self, cell: str, type: CellType) -> Any:
        """Convert a cell that is not blank. Raises `CellError`."""
        text = cell.strip()
        if type.is_text:
            return cell if "\n" in text else text  # The first of several lines keeps its indent.
        if type.choices and len(chosen := _chosen(text, type.choices)) == 1:
            return chosen[0]
        if type.is_numeric and (number := self._number(text, type)) is not None:
            return number
        if "boolean" in type.kinds and (truth := {**YES_OR_NO, "1": True, "0": False}.get(text.lower())) is not None:
            return truth
        if "date" in type.kinds and (candidates := parse_date(text)):
            return self._pick(text, candidates, "write the dates as in 2024-01-31")
        if ("array" in type.kinds and text[0] == "[") or ("object" in type.kinds and text[0] == "{"):
            with suppress(ValueError, RecursionError):
                return json.loads(text, parse_constant=str)
        if "string" in type.kinds:
            return text
        wanted = [*sorted(_WANTED.get(kind, kind) for kind in type.kinds), *map(str, type.choices)]
        raise CellError(f"{text[:40]!r} is not {' or '.join(wanted)}")

    def _number(self, text: str, type: CellType) -> int | float | str | None:
        if _PLAIN_INTEGER.fullmatch(text):
            return int(text)
        may_be_text = "string" in type.kinds
        if "number" in type.kinds and not may_be_text and _PLAIN_FRACTION.fullmatch(text):
            return int(text.partition(".")[0]) if text.rstrip("0").endswith(".") else float(text)
        candidates = {} if may_be_text and _LEADING_ZERO.match(text) else type.numbers(text)
        if self._decimal is not None:
            candidates = {mark: number for mark, number in candidates.items() if mark == self._decimal}
        elif self._usual_mark == "point" and "," not in text and "." in text and "comma" not in self._conventions:
            candidates = {mark: number for mark, number in candidates.items() if mark == "point"}
        if not candidates:
            return None
        number = self._pick(text, candidates, "say which decimal mark the file has, with --decimal point or comma")
        if "number" not in type.kinds and "e" in text.lower() and abs(number) >= _ROUNDED_FROM:
            raise CellError(f"{text!r} may have been rounded by a spreadsheet; write all its digits")
        if number == int(number):
            return int(number)
        number = number.normalize(_EXACT)  # Saving a sheet again drops trailing zeros, which must not make a new input.
        # A `Decimal` takes its digits as text, which keeps those that a float would lose.
        return str(number) if may_be_text and repr(float(number)) != str(number) else float(number)

    def _pick(self, text: str, candidates: Mapping[str, T], fix: str) -> T:
        values = list(dict.fromkeys(candidates.values()))
        if len(values) > 1:
            followed = [value for convention, value in candidates.items() if convention in self._conventions]
            if len(followed) != 1:
                raise AmbiguousCellError(f"{text!r} may mean {values[0]} or {values[1]}; {fix}")
            return followed[0]
        return values[0]

    @cached_property
    def _conventions(self) -> set[str]:
        """The decimal marks and date orders of the cells that can be read in only one way."""
        found: set[str] = set()
        for cell, type in self._cells():
            if not type.is_text and not cell.isdigit():
                candidates = parse_number(cell.strip()) if type.is_numeric else type.parse(cell.strip())
                if len(candidates) > 1 and "," in cell:  # In a column of whole numbers, 1,200 is not 1.2.
                    candidates = type.parse(cell.strip())
                if len(candidates) == 1:
                    found.update(candidates)
        return found


def _kind(option: Schema) -> str:
    return "date" if option.get("format") in ("date", "date-time") else str(option.get("type", "string"))


def _chosen(text: str, choices: list[Any]) -> list[Any]:
    spelled = [(choice if isinstance(choice, str) else json.dumps(choice), choice) for choice in choices]
    exact = [choice for name, choice in spelled if name == text]
    return exact[:1] or list(dict.fromkeys(choice for name, choice in spelled if name.casefold() == text.casefold()))
