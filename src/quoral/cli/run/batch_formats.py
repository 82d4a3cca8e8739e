"""The rows of a batch's output, as JSON Lines and as CSV or TSV: how they are written, and read again by a rerun."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct
from pydantic import PydanticUserError

from quoral.analysis.plan import LaunchNode, Plan
from quoral.analysis.walk import all_nodes
from quoral.cli.output import json_text
from quoral.cli.run.batch_rows import content_of
from quoral.core.errors import UsageError
from quoral.core.joins import JoinVote
from quoral.core.statuses import ExecutionStatus
from quoral.results.export import outcome_json
from quoral.results.result import Result
from quoral.tables.cells import CellType
from quoral.tables.files import lines_of
from quoral.tables.headers import BrokenRecordError, find_header, records
from quoral.tables.schemas import Schema, fields_of, fold, options_of
from quoral.tables.table import Row, Table
from quoral.tables.writing import free_name, unguarded

_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")


class WrittenRow(Struct, frozen=True, array_like=True):
    """A row that an earlier run wrote."""

    id: str
    """Empty for an input that could not run."""
    is_finished: bool
    content: Any
    has_additions: bool = False
    """Whether a person has filled in a column of their own."""


class RowFormat(ABC):
    is_ordered = False
    """Whether the file has the input's order, once the run ends."""

    @abstractmethod
    def read(self, path: Path) -> Iterator[WrittenRow]:
        """Leaves out a last row that a kill cut short. Raises `UsageError` if the file holds anything else."""

    def header(self) -> bytes:
        return b""

    @abstractmethod
    def result(self, row: Row, result: Result[Any], earlier: WrittenRow | None) -> bytes: ...

    def invalid(self, row: Row, problem: str) -> bytes:
        return b""

    @abstractmethod
    def again(self, earlier: WrittenRow, row: Row | None) -> bytes:
        """An earlier row, for its input as that now stands. `row` is `None` if the input is gone."""

    @abstractmethod
    def has_input(self, earlier: WrittenRow, row: Row) -> bool: ...


class JsonLinesFormat(RowFormat):
    def read(self, path: Path) -> Iterator[WrittenRow]:
        for number, text in enumerate(lines_of(path), 1):
            try:
                row = json.loads(text.encode())
            except (ValueError, RecursionError):
                is_cut_short = not text.endswith("\n") and '{"line":'.startswith(text[:8])
                if is_cut_short or not text.strip():
                    continue
                row = None
            if not isinstance(row, dict) or not {"line", "id", "status"} <= row.keys():
                raise UsageError(f"line {number} of {path} is not a result of this command; choose another --output")
            yield WrittenRow(str(row["id"]), row["status"] == "finished", text)

    def result(self, row: Row, result: Result[Any], earlier: WrittenRow | None) -> bytes:
        given = Raw(row.text.encode()) if row.text else row.value
        return _json_line({"line": row.number, "input": given, **outcome_json(result)})

    def again(self, earlier: WrittenRow, row: Row | None) -> bytes:
        fields = msgspec.json.decode(earlier.content, type=dict[str, Raw])
        return _json_line({**fields, "line": None if row is None else row.number})

    def has_input(self, earlier: WrittenRow, row: Row) -> bool:
        return content_of(json.loads(earlier.content).get("input")) == content_of(row.value)


class SheetFormat(RowFormat):
    """The input's columns, the output's, how the run went, and then any that a person added to the file."""

    is_ordered = True

    def __init__(self, path: Path, table: Table, plan: Plan) -> None:
        self._table = table
        self._dialect = table.dialect.for_file(path)
        self._has_vote = any(isinstance(node, LaunchNode) and type(node.join) is JoinVote for node in all_nodes(plan))
        self._fields, self._has_rest = _output_fields(plan)
        own = ["status", "cost", *["tally"] * self._has_vote, "execution_id", "error"]
        taken = set(map(fold, table.columns))
        own = [_take(name, taken, "run_") for name in own]
        outputs = [_take(name, taken, "output_") for name in [*self._fields, *["output"] * self._has_rest]]
        self._results = outputs + own
        self._numeric = _numeric_outputs(plan, self._fields, self._has_rest)
        self._status = len(outputs)
        self._added: list[str] = []
        self._width = len(table.columns)

    def read(self, path: Path) -> Iterator[WrittenRow]:
        header = find_header(path, self._results)
        names, count = [unguarded(name) for name in header.names], len(self._results)
        start = next((at for at in range(len(names)) if names[at : at + count] == self._results), None)
        if start is None or header.rows_above:
            raise UsageError(
                f"{path} does not have this batch's columns ({', '.join(self._results)}); choose another --output"
            )
        spare = [at for at in range(len(names)) if not start <= at < start + count]
        inputs = [_pop_column(spare, names, name) for name in self._table.columns]
        self._added = [names[at] for at in spare]
        order = [*inputs, *range(start, start + count), *spare]
        for cells in _whole_records(path, header.separator, header.number, len(names)):
            content = ["" if at is None else cells[at] for at in order]
            id, status = unguarded(cells[start + count - 2]), cells[start + self._status]
            yield WrittenRow(id, status == "finished", content, any(cells[at] for at in spare))

    def header(self) -> bytes:
        return self._dialect.header([*self._table.columns, *self._results, *self._added])

    def result(self, row: Row, result: Result[Any], earlier: WrittenRow | None) -> bytes:
        error = None if result.error_record is None else result.error_record.message
        own = [result.status.value, result.spend.usd, *([_tally(result)] if self._has_vote else []), result.id, error]
        added = earlier.content[self._width + len(self._results) :] if earlier else [""] * len(self._added)
        return self._dialect.record([*self._table.cells(row), *self._outputs(result), *own, *added])

    def invalid(self, row: Row, problem: str) -> bytes:
        results = [""] * len(self._results)
        results[self._status], results[-1] = "invalid", problem
        return self._dialect.record([*self._table.cells(row), *results, *[""] * len(self._added)])

    def again(self, earlier: WrittenRow, row: Row | None) -> bytes:
        inputs = earlier.content[: self._width] if row is None else self._table.cells(row)
        return self._dialect.record([*inputs, *earlier.content[self._width :]])

    def has_input(self, earlier: WrittenRow, row: Row) -> bool:
        cells = self._table.cells(row)
        return all(
            self._dialect.cell(cells[at]).split() == earlier.content[at].split() for at in self._table.used_columns
        )

    def _outputs(self, result: Result[Any]) -> Sequence[object]:
        output = msgspec.json.decode(result.output_json) if result.status is ExecutionStatus.FINISHED else None
        cells = [output.pop(name, None) if isinstance(output, dict) else None for name in self._fields]
        if self._has_rest:
            cells.append(None if self._fields and output == {} else output)
        for at in self._numeric:  # A `Decimal` is text in JSON, but needs the file's decimal mark like any number.
            if isinstance(cell := cells[at], str) and _FRACTION.fullmatch(cell):
                cells[at] = Decimal(cell)
        return cells


def _json_line(fields: dict[str, Any]) -> bytes:
    return f"{json_text(fields)}\n".encode()


def _output_fields(plan: Plan) -> tuple[list[str], bool]:
    """The fields of the workflow's output, and whether an output may hold anything besides."""
    try:
        schema: Schema = plan.output.whole.json_schema(mode="serialization")
    except PydanticUserError:
        return [], True
    fields = fields_of(schema)
    has_values = any(option.get("type") not in ("object", "null") for option in options_of(schema))
    return list(fields.options), has_values or fields.others is not None or not fields.options


def _numeric_outputs(plan: Plan, names: list[str], has_rest: bool) -> list[int]:
    """The positions, among the output's columns, of those whose type takes numbers."""
    try:
        schema = plan.output.schema
    except PydanticUserError:
        return []
    fields = fields_of(schema).options
    columns = [*(fields.get(name, []) for name in names), *[options_of(schema)] * has_rest]
    return [at for at, options in enumerate(columns) if CellType(options).is_numeric]


def _take(name: str, taken: set[str], prefix: str) -> str:
    name = free_name(name, taken, prefix)
    taken.add(fold(name))
    return name


def _pop_column(spare: list[int], names: list[str], name: str) -> int | None:
    found = next((at for at in spare if fold(names[at]) == fold(name)), None)
    if found is not None:
        spare.remove(found)
    return found


def _whole_records(path: Path, separator: str, after: int, width: int) -> Iterator[list[str]]:
    cut_at = None
    try:
        for number, cells in records(path, separator, as_written=True):
            if cut_at is not None or any(cells[width:]):
                raise UsageError(f"row {cut_at or number} of {path} does not fit its header; choose another --output")
            if len(cells) < width:
                cut_at = number
            elif number > after:
                yield cells
    except BrokenRecordError as error:
        if not error.is_cut_short:
            raise


def _tally(result: Result[Any]) -> dict[str, float] | None:
    """That of the last vote to be decided, won or not."""
    votes = [launch for launch in result.launches if launch.join == "vote" and launch.is_decided]
    if not votes:
        return None
    tally: dict[str, float] = {}
    for key, weight in max(reversed(votes), key=lambda launch: launch.span[1] or 0).tally.items():
        name = key if isinstance(key, str) else json_text(key)
        tally[name] = tally.get(name, 0) + (int(weight) if weight == int(weight) else weight)
    return tally
