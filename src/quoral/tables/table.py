"""What every kind of file gives its readers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from quoral.core.errors import InputError
from quoral.tables.schemas import fold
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

    def __init__(self, path: Path) -> None:
        self.path = path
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
    def used_columns(self) -> Sequence[int]:
        """The positions of the columns that the values are made from."""
        return range(len(self.columns))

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
        found = [at for at, column in enumerate(self.columns) if column.strip() == name]
        found = found or [at for at, column in enumerate(self.columns) if fold(column) == fold(name)]
        if len(found) > 1:
            numbers = " and ".join(str(at + 1) for at in found[:2])
            raise InputError(f"{self.path} has {name!r} twice, in columns {numbers}; rename or remove one")
        return found[0] if found else None


def listing(names: Sequence[str], most: int = 12) -> str:
    """The first of `names`, quoted, for a message."""
    return (", ".join(repr(name[:40]) for name in names[:most]) or "none") + (", …" if len(names) > most else "")
