"""JSON Lines, and files that are one JSON array."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import msgspec

from quoral.core.errors import InputError
from quoral.core.json_schema import Fields
from quoral.tables.cells import CellType
from quoral.tables.files import is_utf8, lines_of
from quoral.tables.names import fold
from quoral.tables.table import VALUE_COLUMN, Row, Table

_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_SYNTAX_ONLY = json.JSONDecoder(object_hook=len, parse_int=len)
"""Builds no objects and refuses no number, so that a bad one is left to the row that has it."""


class JsonTable(Table):
    """`may_be_list` says whether a file whose only line is a list may be one row."""

    def __init__(self, path: Path, fields: Fields, *, may_be_list: bool) -> None:
        super().__init__(path, fields)
        self._names = {fold(name): name for name in fields.options} if fields.others is None else {}
        first, *more = [*islice(filter(None, map(str.strip, lines_of(path))), 2)] or [""]
        if first.startswith("["):
            is_one_row = may_be_list and path.suffix.lower() != ".json"
            is_spread = more and not is_json(first) and not (may_be_list and more[0][0] == "[" and is_json(more[0]))
            if is_spread or not (more or is_one_row):
                self.unit = "item"
        elif first == "{" or (first.startswith("{") and first.endswith("[")):
            raise InputError(
                f"{path} is a JSON object spread over many lines; write one whole value a line, or one JSON array"
            )

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._items() if self.unit == "item" else lines_of(self.path), 1):
            if text := line.strip():
                yield _row(number, text)

    @cached_property
    def columns(self) -> Sequence[str]:
        return list({name: None for row in self.rows() for name in _by_column(row)})

    def cells(self, row: Row) -> Sequence[object]:
        return list(map(_by_column(row).get, self.columns))

    @cached_property
    def used_columns(self) -> Mapping[int, CellType]:
        return {
            at: CellType([]) for at, name in enumerate(self.columns) if not self._names or fold(name) in self._names
        }

    def json(self, row: Row) -> str:
        unknown = [name for name in _by_column(row) if name not in self.fields.options and fold(name) in self._names]
        if not unknown or not isinstance(row.value, dict):
            return row.text
        members = msgspec.json.decode(row.text, type=dict[str, msgspec.Raw])
        for name in unknown:
            if self._names[fold(name)] not in members:
                members[self._names[fold(name)]] = members.pop(name)
        return msgspec.json.encode(members).decode()

    def _items(self) -> Iterator[str]:
        text = "".join(lines_of(self.path))
        if not is_utf8(text):
            raise InputError(f"{self.path} is not UTF-8 text; save it as UTF-8")
        try:
            _SYNTAX_ONLY.decode(text)
        except json.JSONDecodeError as error:
            fault = f"is not JSON: {error.msg.lower()} at line {error.lineno}, column {error.colno}"
            raise InputError(f"{self.path} starts as a JSON array, but {fault}") from None
        except RecursionError:
            raise InputError(f"{self.path} starts as a JSON array, but has too deep a nesting") from None
        end = text.index("[") + 1
        while (gap := _BETWEEN_ITEMS.match(text, end)) and text[gap.end()] != "]":
            end = _SYNTAX_ONLY.raw_decode(text, gap.end())[1]
            yield text[gap.end() : end]


def is_json(text: str) -> bool:
    """Whether `text` is one whole JSON value."""
    return not _row(0, text).problem


def _by_column(row: Row) -> dict[str, object]:
    return row.value if isinstance(row.value, dict) else {} if row.problem else {VALUE_COLUMN: row.value}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _row(number: int, text: str) -> Row:
    if not is_utf8(text):
        return Row(number, problem="not UTF-8 text; save the file as UTF-8")
    try:
        return Row(number, _DECODER.decode(text), text=text)
    except json.JSONDecodeError as error:
        return Row(number, problem=f"not JSON: {error.msg.lower()} at column {error.colno}")
    except ValueError:
        return Row(number, problem="a number is NaN, infinite or too long")
    except RecursionError:
        return Row(number, problem="the JSON is nested too deeply")
