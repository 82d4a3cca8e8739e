"""CSV and TSV files: which column goes to which field, and each row as a value."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import median_low
from typing import Any

from quoral.core.errors import InputError
from quoral.core.json_schema import Schema, fields_of, options_of
from quoral.tables.cells import AmbiguousCellError, CellError, CellReader, CellType, DecimalMark
from quoral.tables.headers import Record, find_header, read_records, width_of
from quoral.tables.names import fold, listing
from quoral.tables.notations import parse_number
from quoral.tables.table import VALUE_COLUMN, Row, Table
from quoral.tables.writing import Dialect

Synonyms = Mapping[str, str] | None
_TOTALS = {"total", "totals", "sum", "grandtotal"}
_VALUE_HEADERS = {"text", "question", "prompt", "query", "message", "content", "value"}


class Sheet(Table):
    """See `read_table`."""

    unit = "row"
    _has_noted_quotes = False

    def __init__(
        self, path: Path, schemas: Sequence[Schema], key: str | None, decimal: DecimalMark | None, synonyms: Synonyms
    ) -> None:
        super().__init__(path, fields := fields_of(*schemas))
        self._synonyms = synonyms or {}
        wanted = [*fields.options, *self._synonyms] if fields.is_object else [VALUE_COLUMN]
        self._header = find_header(path, wanted if key is None else [*wanted, key], fields.required)
        self.separator = self._header.separator
        self._reader = CellReader(self._typed_cells, self.separator, decimal)
        self._bindings: list[tuple[str, int, CellType]] = []
        """Each field that has a column, with that column's position."""
        if self._header.names and fields.is_object:
            self._bind_fields(key)
        elif self._header.names:
            type = CellType([option for schema in schemas for option in options_of(schema)])
            self._bindings.append((self.columns[at := self._value_column(key, type)].strip(), at, type))
        if self._header.rows_above:
            self.notes.append(f"{self.where(self._header.number)} is the header; what stands above it is left out")

    @property
    def columns(self) -> Sequence[str]:
        return self._header.names

    @cached_property
    def used_columns(self) -> Mapping[int, CellType]:
        return {at: type for _, at, type in self._bindings}

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(";", self._reader.decimal_mark == "comma") if self.separator == ";" else Dialect()

    def cells(self, row: Row) -> Sequence[object]:
        return row.cells

    def json(self, row: Row) -> str:
        return json.dumps(row.value)

    def rows(self) -> Iterator[Row]:
        last = None
        for record in self._records():
            if last is not None:
                yield self._row(*last)
            last = record
        if last is not None and _is_total(last[1]):
            problem = "this looks like a row of totals; remove it, or move it up if it is data"
            yield Row(last[0], problem=problem, cells=last[1][: len(self.columns)])
        elif last is not None:
            yield self._row(*last)

    def _records(self) -> Iterator[Record]:
        names, first = list(self.columns), self._header.number
        for number, cells in read_records(self.path, self.separator, is_quoted=self._header.is_quoted):
            if number > first and (cells != names or len(names) == 1):  # Joining files repeats the header.
                yield number, cells + [""] * (len(names) - len(cells))

    def _row(self, number: int, cells: list[str]) -> Row:
        width = len(self.columns)
        if len(cells) > width:
            # A stray separator shifts the cells after it, even if the one that it pushes out is blank.
            found, cells = width_of(cells) if len(cells) == self._usual_length else len(cells), cells[:width]
            if found > width:
                problem = (
                    f"it has {found} cells and the header {width}; put a cell that has {self.separator!r} in quotes"
                )
                return Row(number, problem=problem, cells=cells)
        if self.separator == "\t" and not self._has_noted_quotes and any("\t" in c and "\n" in c for c in cells):
            self._has_noted_quotes = True
            self.notes.append(f"{self.where(number)} has a cell with tabs and line ends; a stray quote may join rows")
        value: dict[str, Any] = {}
        for name, at, type in self._bindings:
            try:
                if cells[at].strip():
                    value[name] = self._reader.value(cells[at], type)
                elif name in self.fields.required or not self.fields.is_object:
                    if not type.is_nullable:
                        raise CellError("the cell is empty")
                    value[name] = None
            except AmbiguousCellError as error:
                raise InputError(f"{self.where(number)}, column {self.columns[at]!r}: {error}") from None
            except CellError as error:
                return Row(number, problem=f"column {self.columns[at]!r}: {error}", cells=cells)
        return Row(number, value if self.fields.is_object else value.popitem()[1], cells=cells)

    @cached_property
    def _usual_length(self) -> int:
        return median_low(len(cells) for _, cells in self._records())

    def _typed_cells(self) -> Iterator[tuple[str, CellType]]:
        typed = [(at, type) for _, at, type in self._bindings if not type.is_text]
        return ((cells[at], type) for _, cells in self._records() for at, type in typed) if typed else iter(())

    def _bind_fields(self, key: str | None) -> None:
        fields, names = self.fields, [name.strip() for name in self.columns]
        found = {name: self.find(name) for name in fields.options}
        for synonym, name in self._synonyms.items():
            if found.get(name, 0) is None:
                found[name] = self.find(synonym)
        # Of two fields that differ only in case, each has only the column that is spelled like it.
        placed = {
            name: at for name, at in found.items() if at is not None and (names[at] == name or names[at] not in found)
        }
        absent = [name for name in fields.options if name not in placed]
        missing = [name for name in absent if name in fields.required]
        if missing or (not placed and fields.others is None):
            raise InputError(
                f"{self.path} has no column for {listing(missing or absent)}; "
                f"its header, in row {self._header.number}, has {listing(names)}"
            )
        self._bindings = [(name, at, CellType(fields.options[name])) for name, at in placed.items()]
        used = set(placed.values())
        unused = [name for at, name in enumerate(names) if name and at not in used]
        if fields.others is not None:
            self._bindings += [(name, self.position(name), CellType(fields.others)) for name in unused]
        elif absent and (unused := [name for name in unused if fold(name) != fold(key or "")]):
            self.notes.append(f"{self.path} has no column for {listing(absent)}; not read: {listing(unused)}")

    def _value_column(self, key: str | None, type: CellType) -> int:
        if (named := self.find(VALUE_COLUMN)) is not None:
            return named
        key_at = None if key is None else self.position(key)
        others = [at for at, name in enumerate(self.columns) if name.strip() and at != key_at]
        if key_at is not None and len(others) < 2:
            return (others or [key_at])[0]
        if len(others) > 1:
            raise InputError(
                f"each input is a single value, but {self.path} has the columns {listing(self.columns)}; "
                f"name the one to read {VALUE_COLUMN!r}"
            )
        name, below = self.columns[others[0]].strip(), next(self._records(), None)
        is_name = fold(name) in _VALUE_HEADERS or not _may_be_value(name, type)
        if not is_name or (below is not None and below[0] > self._header.number + 1):
            raise InputError(
                f"{self.where(self._header.number)}: {name[:40]!r} may be a title, a header or the first input; "
                f"put a row that says {VALUE_COLUMN} right above the inputs"
            )
        self.notes.append(f"{self.where(self._header.number)}, {name!r}, is taken as the header")
        return others[0]


def _may_be_value(cell: str, type: CellType) -> bool:
    try:
        CellReader(lambda: (), ",").value(cell, type)
    except CellError:
        return any(map(str.isdigit, cell))
    return True


def _is_total(cells: list[str]) -> bool:
    label, *rest = (cell.strip() for cell in cells if cell.strip())
    return fold(label).rstrip(":") in _TOTALS and bool(rest) and all(map(parse_number, rest))
