"""What every kind of file gives its readers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from quoral.core.errors import InputError
from quoral.core.json_schema import Fields
from quoral.tables.cells import CellType
from quoral.tables.names import fold, listing
from quoral.tables.writing import Dialect

VALUE_COLUMN = "input"
"""The column of a row that is one value, not an object."""


class Row(Struct, frozen=True):
    """One row of a table. With a `problem` it has no value."""

    number: int
    """From 1, as an editor or a spreadsheet counts."""
    value: Any = None
    """As plain JSON."""
    problem: str = ""
    text: str = ""
    """The JSON as it was written, in a JSON file."""
    cells: Sequence[str] = ()
    """The cells as they were written, in a CSV or TSV file."""


class Table(ABC):
    """A file of rows, which is read anew, and lazily, each time."""

    unit = "line"
    """What `Row.number` counts."""

    def __init__(self, path: Path, fields: Fields) -> None:
        self.path = path
        self.fields = fields
        self.notes: list[str] = []
        """What a person should know about how it is read."""

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """The rows that are not blank. Raises `InputError` where the file as a whole is broken or ambiguous."""

    @property
    @abstractmethod
    def columns(self) -> Sequence[str]:
        """The names, as they were written."""

    @abstractmethod
    def cells(self, row: Row) -> Sequence[object]:
        """What `row` has in each of the `columns`."""

    @property
    def dialect(self) -> Dialect:
        """How to write a CSV file for the program that saved this one."""
        return Dialect()

    @property
    @abstractmethod
    def used_columns(self) -> Mapping[int, CellType]:
        """The columns that the values are made from, by position."""

    @abstractmethod
    def json(self, row: Row) -> str:
        """The value of `row` as JSON, with its fields spelled as the schema spells them."""

    def where(self, number: int) -> str:
        """A row's place, for a message."""
        return f"{self.path}, {self.unit} {number}"

    def position(self, name: str) -> int:
        """The position of a column. Raises `InputError` unless exactly one has that name."""
        found = self.find(name)
        if found is None:
            raise InputError(f"{self.path} has no column {name!r}; it has {listing(self.columns)}")
        return found

    def find(self, name: str) -> int | None:
        """Like `position`, but `None` for a column that is not there."""
        found = self._positions.get(fold(name), [])
        found = [at for at in found if self.columns[at].strip() == name] or found
        if len(found) > 1:
            numbers = " and ".join(str(at + 1) for at in found[:2])
            raise InputError(f"{self.path} has {name!r} twice, in columns {numbers}; rename or remove one")
        return found[0] if found else None

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for at, column in enumerate(self.columns):
            positions.setdefault(fold(column), []).append(at)
        return positions
