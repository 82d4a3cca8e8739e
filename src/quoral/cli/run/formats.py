"""The rows of a batch's output, as JSON Lines and as CSV or TSV: how they are written, and read again by a rerun."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from quoral.analysis.plan import LaunchNode, Plan
from quoral.analysis.walk import all_nodes
from quoral.cli.output import json_text
from quoral.cli.run.rows import content_of, schema_of
from quoral.core.errors import UsageError
from quoral.core.json_schema import fields_of, options_of
from quoral.core.statuses import ExecutionStatus
from quoral.results.export import outcome_json
from quoral.results.result import Result
from quoral.results.tallies import last_tally
from quoral.tables.cells import CellType
from quoral.tables.files import lines_of
from quoral.tables.headers import BrokenRecordError, find_header, read_records
from quoral.tables.names import fold, take_name
from quoral.tables.notations import parse_number
from quoral.tables.table import Row, Table
from quoral.tables.writing import as_number, unguarded


class WrittenRow(Struct, frozen=True, array_like=True):
    """A row that an earlier run wrote."""

    id: str
    """Empty for an input that could not run."""
    is_finished: bool
    content: Any
    revision: str
    """Empty if the row does not say."""


class RowFormat(ABC):
    """How one kind of output file is written and read back."""

    is_ordered = False
    """Whether the file has the input's order, once the run ends."""
    replaced: Sequence[str] = ()
    """The earlier cells that gave way to another value."""

    @abstractmethod
    def read(self, path: Path) -> Iterator[WrittenRow]:
        """Leaves out a last row that a kill cut short. Raises `UsageError` if the file holds anything else."""

    def header(self) -> bytes:
        """What stands before the first row."""
        return b""

    @abstractmethod
    def result(self, row: Row, result: Result[Any], revision: str, earlier: WrittenRow | None) -> bytes:
        """The record of an execution, with what was typed into its `earlier` one."""

    def invalid(self, row: Row, problem: str, earlier: WrittenRow | None) -> bytes:
        """The record of an input that could not run, if this format has one."""
        return b""

    def has_edits(self, earlier: WrittenRow, row: Row | None) -> bool:
        """Whether a person has typed into `earlier`. `row` is its input, unless that is gone."""
        return False

    @abstractmethod
    def has_output(self, earlier: WrittenRow, output: Any) -> bool:
        """Whether `earlier` shows exactly this output, which is plain JSON."""

    @abstractmethod
    def again(self, earlier: WrittenRow, row: Row | None) -> bytes:
        """An earlier row, for its input as that now stands. `row` is `None` if the input is gone."""

    @abstractmethod
    def has_input(self, earlier: WrittenRow, row: Row) -> bool:
        """Whether `earlier` shows the input of `row`. For a row that the store no longer has."""


class JsonLinesFormat(RowFormat):
    """One JSON object for each result, in the order in which they end."""

    def read(self, path: Path) -> Iterator[WrittenRow]:
        for number, text in enumerate(lines_of(path), 1):
            try:
                row = json.loads(text.encode())
            except (ValueError, RecursionError):
                is_truncated = not text.endswith("\n") and '{"line":'.startswith(text[:8])
                if is_truncated or not text.strip():
                    continue
                row = None
            if not isinstance(row, dict) or not {"line", "id", "status"} <= row.keys():
                raise UsageError(f"line {number} of {path} is not a result of this command; choose another --output")
            yield WrittenRow(str(row["id"]), row["status"] == "finished", text, str(row.get("revision", "")))

    def result(self, row: Row, result: Result[Any], revision: str, earlier: WrittenRow | None) -> bytes:
        given = Raw(row.text.encode()) if row.text else row.value
        return _json_line({"line": row.number, "input": given, **outcome_json(result), "revision": revision})

    def again(self, earlier: WrittenRow, row: Row | None) -> bytes:
        fields = msgspec.json.decode(earlier.content, type=dict[str, Raw])
        return _json_line({**fields, "line": None if row is None else row.number})

    def has_input(self, earlier: WrittenRow, row: Row) -> bool:
        return content_of(json.loads(earlier.content).get("input")) == content_of(row.value)

    def has_output(self, earlier: WrittenRow, output: Any) -> bool:
        return content_of(json.loads(earlier.content).get("output")) == content_of(output)


class SheetFormat(RowFormat):
    """The input's columns, the output's, how the run went, and then any that a person added to the file."""

    is_ordered = True

    def __init__(self, path: Path, table: Table, plan: Plan) -> None:
        self._table = table
        self._dialect = table.dialect.for_file(path)
        self._has_vote = any(isinstance(node, LaunchNode) and node.join.kind == "vote" for node in all_nodes(plan))
        written, read = fields_of(schema_of(plan.output, for_output=True)), schema_of(plan.output)
        self._fields = list(written.options)
        self._has_rest = written.has_values or written.others is not None or not written.options
        own = ["status", "cost", *["tally"] * self._has_vote, "revision", "execution_id", "error"]
        taken = set(map(fold, table.columns))
        own = [take_name(name, taken, "run_") for name in own]
        outputs = [take_name(name, taken, "output_") for name in [*self._fields, *["output"] * self._has_rest]]
        self._results = outputs + own
        options = [*map(fields_of(read).options.get, self._fields), *[options_of(read)] * self._has_rest]
        self._numeric = [at for at, each in enumerate(options) if CellType(each or []).is_numeric]
        self._status = len(outputs)
        self.replaced: list[str] = []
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
            yield WrittenRow(id, status == "finished", content, cells[start + count - 3])

    def header(self) -> bytes:
        return self._dialect.header([*self._table.columns, *self._results, *self._added])

    def result(self, row: Row, result: Result[Any], revision: str, earlier: WrittenRow | None) -> bytes:
        error = None if result.error_record is None else result.error_record.message
        tally = [last_tally(result)] if self._has_vote else []
        own = [result.status.value, result.spend.usd, *tally, revision, result.id, error]
        output = msgspec.json.decode(result.output_json) if result.status is ExecutionStatus.FINISHED else None
        return self._record(row, [*self._outputs(output), *own], earlier)

    def invalid(self, row: Row, problem: str, earlier: WrittenRow | None) -> bytes:
        results = [""] * len(self._results)
        results[self._status], results[-1] = "invalid", problem
        return self._record(row, results, earlier)

    def again(self, earlier: WrittenRow, row: Row | None) -> bytes:
        if row is None:
            return self._dialect.record(earlier.content)
        return self._record(row, earlier.content[self._width :][: len(self._results)], earlier)

    def has_input(self, earlier: WrittenRow, row: Row) -> bool:
        added = zip(self._added, earlier.content[self._width + len(self._results) :], strict=True)
        if any(cell and fold(name) in map(fold, self._table.fields.options) for name, cell in added):
            return False  # The input had a column for this field, and has lost it.
        cells, used = self._table.cells(row), self._table.used_columns
        return all(self._is_alike(cells[at], earlier.content[at], used[at].is_numeric) for at in used)

    def has_output(self, earlier: WrittenRow, output: Any) -> bool:
        pairs = zip(self._outputs(output), earlier.content[self._width :], strict=False)
        return all(self._is_alike(value, cell, at in self._numeric) for at, (value, cell) in enumerate(pairs))

    def has_edits(self, earlier: WrittenRow, row: Row | None) -> bool:
        cells = earlier.content[self._width :]
        if any(cells[len(self._results) :]) or (not earlier.is_finished and any(cells[: self._status])):
            return True
        if row is not None:
            given = self._table.cells(row)
            return any(earlier.content[at] and given[at] in ("", None) for at in self._unused)
        fillable, known = self._unused_cells
        typed = tuple(earlier.content[at] for at in self._unused)
        return any(earlier.content[at] for at in fillable) and hash(typed) not in known

    @cached_property
    def _unused(self) -> list[int]:
        """The input's columns that the workflow does not read."""
        return [at for at in range(self._width) if at not in self._table.used_columns]

    @cached_property
    def _unused_cells(self) -> tuple[set[int], set[int]]:
        """The unused columns in which the input leaves room to type, and a hash of each row's unused cells."""
        fillable, known = set[int](), set()
        for cells in map(self._table.cells, self._table.rows()):
            fillable.update(at for at in self._unused if cells[at] in ("", None))
            known.add(hash(tuple(self._dialect.cell(cells[at]) for at in self._unused)))
        return fillable, known

    def _record(self, row: Row, results: Sequence[object], earlier: WrittenRow | None) -> bytes:
        """What was typed into `earlier` stays, wherever neither the input nor the run fills the cell."""
        cells = [*self._table.cells(row), *results, *[""] * len(self._added)]
        if earlier is not None:
            outputs = range(self._width, self._width + self._status)
            for at in (*self._unused, *outputs, *range(self._width + len(self._results), len(cells))):
                if cells[at] in ("", None):
                    cells[at] = earlier.content[at]
                elif earlier.content[at] and not self._is_alike(cells[at], earlier.content[at], is_numeric=True):
                    self.replaced.append(earlier.content[at][:40])
        return self._dialect.record(cells)

    def _is_alike(self, value: object, cell: str, is_numeric: bool) -> bool:
        """Whether `cell` is `value`, apart from spacing and a number's trailing zeros."""
        text = self._dialect.cell(value)
        if text.split() == cell.split():
            return True
        return is_numeric and bool(parse_number(text).items() & parse_number(cell).items())

    def _outputs(self, output: Any) -> Sequence[object]:
        cells = [output.pop(name, None) if isinstance(output, dict) else None for name in self._fields]
        if self._has_rest:
            cells.append(None if self._fields and output == {} else output)
        return [as_number(cell) if at in self._numeric else cell for at, cell in enumerate(cells)]


def _json_line(fields: dict[str, Any]) -> bytes:
    return f"{json_text(fields)}\n".encode()


def _pop_column(spare: list[int], names: list[str], name: str) -> int | None:
    found = next((at for at in spare if fold(names[at]) == fold(name)), None)
    if found is not None:
        spare.remove(found)
    return found


def _whole_records(path: Path, separator: str, after: int, width: int) -> Iterator[list[str]]:
    """Pads short records. The last one is left out if it is short and has no line end, as after a kill."""
    short = None
    try:
        for number, cells in read_records(path, separator, as_written=True):
            if any(cells[width:]):
                raise UsageError(f"row {number} of {path} does not fit its header; choose another --output")
            if short is not None:
                yield short
            short = cells + [""] * (width - len(cells)) if len(cells) < width else None
            if short is None and number > after:
                yield cells
    except BrokenRecordError as error:
        if not error.is_truncated:
            raise
    if short is not None and all(line.endswith("\n") for line in lines_of(path)):
        yield short
