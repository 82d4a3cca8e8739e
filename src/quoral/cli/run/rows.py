"""The input of `quoral run --each`: each row with the key that names its execution.

A row is known by its content, or by its `--key` cell, and never by its place. So inserting, moving or re-saving rows
never pairs a result with another input and never pays twice.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Raw
from msgspec.structs import replace
from pydantic import PydanticUserError

from quoral.analysis.workflow import Workflow
from quoral.app.inputs import parse_input
from quoral.core.encoding.codec import Codec, CodecError
from quoral.core.errors import InputError
from quoral.core.json_schema import Schema, fields_of
from quoral.engine.starts import pick_start, same_input
from quoral.journal.events import ExecutionStarted
from quoral.results.render.wording import count_of
from quoral.tables.cells import DecimalMark
from quoral.tables.names import fold
from quoral.tables.reading import read_table
from quoral.tables.table import Row

_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d+")


class BatchRows:
    """Reads the whole file once, so that one that is ambiguous, or of no use, is refused before anything runs."""

    def __init__(self, workflow: Workflow[Any, Any], path: Path, key: str | None, decimal: DecimalMark | None) -> None:
        codecs = [start.output.codec for start in workflow.plan.starts]
        synonyms = {name: alias for codec in codecs for name, alias in _aliases(codec)}
        self.table = read_table(path, *map(schema_of, codecs), key=key, decimal=decimal, synonyms=synonyms)
        self.total = 0
        self.numbers: dict[str, int] = {}
        """The number of the row that has each key."""
        self._workflow = workflow
        self._paired: Mapping[int, str] = {}
        self.key_column = None if key is None or not self.table.columns else self.table.position(key)
        self._check_rows()

    def __iter__(self) -> Iterator[tuple[str | None, Row]]:
        """A row with a problem has no key, unless a column gives it one. Equal rows are numbered in order."""
        seen: Counter[str] = Counter()
        for row in self.table.rows():
            if self.key_column is not None:
                yield self._key_cell(row, self.key_column), row
            elif row.problem:
                yield None, row
            else:
                digest = hashlib.blake2b(content_of(row.value).encode(), digest_size=10).hexdigest()
                seen[digest] += 1
                yield self._paired.get(row.number) or numbered(digest, seen[digest]), row

    def pair(self, keys: Mapping[int, str]) -> None:
        """Give the rows with these numbers other keys of the same digest."""
        self._paired = keys
        self.numbers = {keys.get(number, key): number for key, number in self.numbers.items()}

    def stored_input(self, row: Row) -> bytes | None:
        """The input of `row` as an execution would store it, if it can run."""
        try:
            return pick_start(self._workflow.plan, self.input_of(row))[2]
        except (InputError, CodecError):
            return None

    def input_of(self, row: Row) -> Any:
        """Raises `InputError` for a row that does not fit the workflow."""
        if row.problem:
            raise InputError(row.problem)
        try:
            return parse_input(self._workflow, self.table.json(row))
        except InputError as error:
            named = (at for at in self.table.used_columns if f":{fold(self.table.columns[at])}:" in fold(str(error)))
            if not row.cells or (at := next(named, None)) is None:
                raise
            column = self.table.columns[at]
            *_, field, finding = str(error).split(": ", 3)  # The workflow and the type come first.
            reason = finding if fold(field) == fold(column) else error
            raise InputError(f"column {column!r}: {row.cells[at][:40]!r} is not valid: {reason}") from None

    def is_input_of(self, row: Row, started: ExecutionStarted) -> bool:
        """Whether `row` has the input of a stored execution, by the test that the app applies."""
        try:
            start, variant, data, _ = pick_start(self._workflow.plan, self.input_of(row))
        except (InputError, CodecError):
            return False
        return same_input(self._workflow.plan, started, replace(started, start=start, variant=variant, input=Raw(data)))

    def _key_cell(self, row: Row, column: int) -> str | None:
        cell = self.table.cells(row)[column]
        key = "" if cell is None else cell.strip() if isinstance(cell, str) else content_of(cell)
        if not key and not row.problem:
            raise InputError(
                f"{self.table.where(row.number)}: its {self.table.columns[column]!r} is empty, so --key cannot name it"
            )
        if _ROUNDED.fullmatch(key):
            raise InputError(
                f"{self.table.where(row.number)}: the --key value {key!r} is a number that a spreadsheet has rounded; "
                "restore its digits, and format the column as text"
            )
        return key or None

    def _check_rows(self) -> None:
        first_problem, has_input = "", False
        for key, row in self:
            self.total += 1
            if key is not None and (earlier := self.numbers.setdefault(key, row.number)) != row.number:
                raise InputError(
                    f"{self.table.where(row.number)}: {self.table.unit} {earlier} has the value {key[:40]!r} too; "
                    "--key needs a column that is different in every row"
                )
            if not has_input:
                try:
                    self.input_of(row)
                    has_input = True
                except InputError as error:
                    first_problem = first_problem or f"{self.table.where(row.number)}: {error}"
        if first_problem and not has_input:
            advice = "; if it is a table with a header, name it .csv" if ": not JSON" in first_problem else ""
            raise InputError(f"{first_problem}. Of {count_of(self.total, self.table.unit)}, none can run{advice}")


def numbered(digest: str, count: int) -> str:
    """The key of the `count`th row with one input."""
    return digest if count == 1 else f"{digest}-{count}"


def content_of(value: object) -> str:
    """The same text for the same JSON, however it was laid out."""
    return json.dumps(value, sort_keys=True)


def schema_of(codec: Codec, *, for_output: bool = False) -> Schema:
    """The JSON schema of what `codec` reads, or of what it writes."""
    try:
        return codec.whole.json_schema(mode="serialization") if for_output else codec.schema
    except PydanticUserError:  # A type without a JSON schema can still be read from JSON.
        return {}


def _aliases(codec: Codec) -> Iterator[tuple[str, str]]:
    """The name in Python and the name in JSON of each field."""
    if aliases := fields_of(schema_of(codec)).options:
        names = fields_of(codec.whole.json_schema(by_alias=False)).options
        if len(names) == len(aliases):
            yield from ((name, alias) for name, alias in zip(names, aliases, strict=True) if name not in aliases)
