"""Writes CSV and TSV that a spreadsheet opens as data: no cell becomes a formula."""

import csv
import io
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

import msgspec
from msgspec import Struct

from quoral.tables.files import BOM

_FORMULA_START = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_FRACTION = re.compile(r"-?(?:0|[1-9][0-9]*)\.[0-9]+")
_SIGNED_NUMBER = re.compile(r"[-+][0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?")


class Dialect(Struct, frozen=True):
    """How the records of a file are written."""

    separator: str = ","
    has_decimal_comma: bool = False

    def for_file(self, path: Path) -> "Dialect":
        """This dialect, with tabs if the name of `path` asks for them."""
        return self if path.suffix.lower() == ".csv" else Dialect("\t", self.has_decimal_comma)

    def header(self, names: Iterable[str]) -> bytes:
        """The first record, after the mark without which Excel does not read a file as UTF-8."""
        return BOM.encode() + self.record(names)

    def record(self, values: Iterable[object]) -> bytes:
        """One record with its line end. Each value is written as by `cell`."""
        text = io.StringIO()
        csv.writer(text, delimiter=self.separator).writerow(map(self.cell, values))
        return text.getvalue().encode(errors="backslashreplace")

    def cell(self, value: object) -> str:
        """Text as it is, `None` as nothing, and lists and objects as JSON.

        Text that a spreadsheet would take for a formula gets an apostrophe in front.
        """
        if isinstance(value, str):
            return f"'{value}" if _FORMULA_START.match(value) and not _SIGNED_NUMBER.fullmatch(value) else value
        if value is None:
            return ""
        text = f"{value:f}" if isinstance(value, Decimal) else msgspec.json.encode(value).decode()
        return text.replace(".", ",") if self.has_decimal_comma and isinstance(value, float | Decimal) else text


def as_number(value: object) -> object:
    """A `Decimal` is text in JSON. This turns such text back, so that it gets the file's decimal mark."""
    return Decimal(value) if isinstance(value, str) and _FRACTION.fullmatch(value) else value


def is_sheet_name(path: Path) -> bool:
    """Whether the name of `path` says CSV or TSV."""
    return path.suffix.lower() in (".csv", ".tsv", ".tab")


def unguarded(cell: str) -> str:
    """Text without the apostrophe that `Dialect.cell` put in front of it."""
    return cell[1:] if cell.startswith("'") and _FORMULA_START.match(cell, 1) else cell
