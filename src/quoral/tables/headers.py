"""Splits a CSV or TSV file into records, and finds its separator and its header.

Each likely separator is tried on the first rows. Under each, the header is the row with the most wanted names, and the
separator whose header fits best wins. If rows that look like data stand above that header, the file is ambiguous.
"""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median_low

from msgspec import Struct
from msgspec.structs import replace

from quoral.core.encoding.codec import MAX_VALUE_BYTES
from quoral.core.errors import InputError
from quoral.tables.files import is_utf8, lines_of
from quoral.tables.names import fold, listing

_ROWS_SEARCHED = 50
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')
Record = tuple[int, list[str]]


class BrokenRecordError(InputError):
    """A quote is out of place. `is_truncated` says that the file ended inside a quoted cell."""

    is_truncated = False


class Header(Struct, frozen=True):
    """The record that names the columns."""

    separator: str
    number: int = 0
    """0 in a file that has only blank rows."""
    names: Sequence[str] = ()
    rows_above: int = 0
    """How many records with some text it stands below."""
    is_quoted: bool = True
    """False for a TSV file whose quotes are part of the text."""


def read_records(path: Path, separator: str, *, as_written: bool = False, is_quoted: bool = True) -> Iterator[Record]:
    """The records that are not blank, each with its row number. Raises `InputError`.

    Spaces after a separator are dropped, unless `as_written`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_VALUE_BYTES))
    number = 0
    quote = '"' if is_quoted else None
    reader = csv.reader(
        _lines(path), delimiter=separator, quotechar=quote, skipinitialspace=not as_written, strict=True
    )
    try:
        for number, cells in enumerate(reader, 1):
            if any(map(str.strip, cells)):
                yield number, cells
    except csv.Error as error:
        is_truncated = "end of data" in str(error)
        cause = "a quoted cell is never closed" if is_truncated else f"a quoted cell is broken ({error})"
        broken = BrokenRecordError(f'{path}, row {number + 1}: {cause}; write a quote inside such a cell as ""')
        broken.is_truncated = is_truncated
        raise broken from None


def find_header(path: Path, wanted: Collection[str], required: Collection[str] = ()) -> Header:
    """The first row that has the most of the `wanted` names, or else the first that is as wide as the table.

    An earlier row that has the `required` names and data below it comes first. Raises `InputError` if in doubt.
    """
    named = _SEPARATOR_LINE.fullmatch(next(lines_of(path), ""))
    separators = named[1] if named else "\t,;" if path.suffix.lower() in (".tsv", ".tab") else ",;\t|"
    folded, candidates = set(map(fold, wanted)), []
    for separator in separators:
        sample = [record for record in _sample(path, separator) if not (named and record[0] == 1)]
        if sample:
            candidates.append((*_best(separator, sample, folded), sample))
    if not candidates:
        list(islice(read_records(path, separators[0]), 1))  # If the first record is broken, that is the cause.
        return Header(separators[0])
    _, header, sample = max(candidates, key=lambda candidate: candidate[0])
    header = _topmost(path, header, sample, folded, set(map(fold, required)))
    if len(header.names) == 1:
        # One column shows no separator, so it is one that no cell is split by.
        whole = (each for each in separators if _all_records(path, each, header.number, lambda cells: len(cells) == 1))
        return replace(header, separator=next(whole, header.separator))
    return replace(header, is_quoted=header.separator != "\t" or not _has_bare_quotes(path, header))


def width_of(cells: Sequence[str]) -> int:
    """How many cells there are up to the last that is not blank."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def _lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(lines_of(path), 1):
        if not line.isascii() and not is_utf8(line):
            raise InputError(f'{path} is not UTF-8 text (see line {number}); save it as UTF-8, in Excel "CSV UTF-8"')
        yield line


def _sample(path: Path, separator: str) -> list[Record]:
    sample: list[Record] = []
    with suppress(BrokenRecordError):  # The wrong separator puts quotes out of place.
        sample.extend(islice(read_records(path, separator), _ROWS_SEARCHED))
    return sample


def _best(separator: str, sample: list[Record], wanted: set[str]) -> tuple[tuple[int, ...], Header]:
    """The header under one separator, and how well it fits: by the names that it has, then by its shape."""
    usual = median_low(width_of(cells) for _, cells in sample)

    def fit(cells: list[str]) -> tuple[int, bool]:
        matches = len(wanted.intersection(fold(cell) for cell in cells if len(cell) < 200))
        return matches, width_of(cells) >= (min(usual, 2) if matches else usual)

    above = max(range(len(sample)), key=lambda at: fit(sample[at][1]))
    number, names = sample[above]
    alike = sum(len(cells) == len(names) for _, cells in sample[above:])
    # Without a name to go by, commas in a few cells of one column must not pass for a table under a title.
    is_table = width_of(names) > 1 and (not above or alike == len(sample) - above)
    score = fit(names)[0], is_table, alike if is_table else -above, width_of(names)
    return score, Header(separator, number, names, above)


def _topmost(path: Path, header: Header, sample: list[Record], wanted: set[str], required: set[str]) -> Header:
    """Guards against a row of data that happens to hold a field's name."""
    wide = [
        (at, number, cells)
        for at, (number, cells) in enumerate(sample[: header.rows_above])
        if width_of(cells) >= width_of(header.names)
    ]
    found = len(wanted.intersection(map(fold, header.names)))
    above = [(at, number, cells) for at, number, cells in wide if header.number - number == header.rows_above - at]
    if found == 1:  # A blank row sets off a title, but not a table with one name to go by.
        above = wide
    if not above:
        return header
    at, number, cells = above[0]
    matches = wanted.intersection(map(fold, cells))
    if matches and required <= matches and number + 1 < header.number:
        return Header(header.separator, number, cells, at)
    if len(matches) + 1 < found:
        return header
    raise InputError(
        f"{path}: the header may be row {number} ({listing(cells)}) or row {header.number} ({listing(header.names)}); "
        "name the columns in the first, or delete the rows above the second"
    )


def _has_bare_quotes(path: Path, header: Header) -> bool:
    """Whether each line is a whole row, while quoting would break or join cells. Many TSV exports never quote."""
    lines = filter(str.strip, islice(lines_of(path), header.number, None))
    is_even = all(line.count("\t") == len(header.names) - 1 for line in lines)
    return is_even and not _all_records(path, "\t", header.number + 1, lambda cells: "\n" not in "".join(cells))


def _all_records(path: Path, separator: str, first: int, holds: Callable[[list[str]], bool]) -> bool:
    """Whether no record is broken, and `holds` is true of each from row `first` on."""
    try:
        return all(holds(cells) for number, cells in read_records(path, separator) if number >= first)
    except BrokenRecordError:
        return False
