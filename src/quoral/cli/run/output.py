"""The output file of `quoral run --each`.

A run first reads what earlier runs wrote, and changes nothing. When the batch is sure to begin, it rewrites the file
with the rows that need no more work, and then appends a row as each execution ends. A row leaves the file only if the
store can give it again and nobody has typed into it. An unfinished row that was typed into stays until its
successor is written; the two are merged when the table is put in order. So does a finished row that is redone, and
no failure replaces it.
"""

import tempfile
from array import array
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby, pairwise
from os import SEEK_END
from pathlib import Path
from typing import Any, TextIO

import msgspec

from quoral.analysis.plan import Plan
from quoral.app.batch_changes import CHOICES
from quoral.cli.output import say
from quoral.cli.run.formats import JsonLinesFormat, RowFormat, SheetFormat, WrittenRow
from quoral.cli.run.pairing import pair_equal_rows
from quoral.cli.run.revision import Versions, revision_of
from quoral.cli.run.rows import BatchRows
from quoral.core.errors import FlowChangedError, InputError, UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.results.render.wording import count_of
from quoral.results.result import Result
from quoral.stores.contract import Store
from quoral.tables.files import OutputFile, file_errors, version_of
from quoral.tables.names import listing
from quoral.tables.table import Row
from quoral.tables.writing import is_sheet_name

_LAST = 2**62
"""The rows whose input is gone are numbered from here."""
_OTHER_KINDS = (".xlsx", ".xls", ".ods", ".parquet")


class BatchOutput:
    """Rows on standard output."""

    def __init__(self, stream: TextIO) -> None:
        self.kept: set[str] = set()
        """The keys of the rows that are finished, and need not be written again."""
        self.changed: set[str] = set()
        """The keys whose row has the only copy of the result of another input."""
        self.not_replaced = 0
        """How many rows keep their earlier result, because their redo failed."""
        self._format: RowFormat = JsonLinesFormat()
        self._stream = stream
        self._versions: Versions = {}
        self._redone: Container[str] | None = None

    def redo(self, ids: Container[str]) -> None:
        """Before `prepare`: replace the rows that have these ids, and those of another revision."""
        self._redone = ids

    def written_ids(self) -> Iterator[str]:
        """The execution ids in the output of earlier runs."""
        return iter(())

    async def prepare(self, store: Store, batch_id: str, versions: Versions, *, retry: bool) -> None:
        """Raises `UsageError` for an output that this batch may not replace or continue."""
        self._versions = versions

    def begin(self) -> None:
        """Called once, when nothing stands in the way of the batch."""

    def add(self, row: Row, result: Result[Any]) -> None:
        """Write the `result` of `row`."""
        record = self._format.result(row, result, revision_of(self._versions, result), None)
        print(record.decode(), end="", file=self._stream, flush=True)

    def add_invalid(self, row: Row, problem: str) -> None:
        """A table shows the rows that could not run. JSON Lines has only results."""


class FileOutput(BatchOutput):
    """Rows in a file, which a rerun brings up to date. Earlier rows wait in a temporary spool file."""

    def __init__(self, stream: TextIO, path: Path, rows: BatchRows, plan: Plan, stack: ExitStack) -> None:
        super().__init__(stream)
        if is_sheet_name(path):
            self._format = SheetFormat(path, rows.table, plan)
        self._path, self._rows, self._stack = path, rows, stack
        self._file: OutputFile | None = None
        self._version = version_of(path)
        with file_errors(path, "write"):
            self._spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._earlier: dict[str, int] = {}
        """Where in the spool the earlier row of each key is."""
        self._unfinished: dict[int, int] = {}
        """The same for the unfinished rows that were typed into, by the number of their input."""
        self._redoing: set[str] = set()
        """The keys of the finished rows that run again."""
        self._standing: dict[int, int] = {}
        """Where in the spool those are whose input is the same, by the number of that input."""
        self._irreplaceable: list[int] = []
        self._outdated: list[str] = []
        """The ids of the finished rows of another revision. The app checks those that the store still has."""
        self._dropped = 0
        self._numbers, self._ends = array("q"), array("q")
        """The place in the input of each record, the header too, and where in the file it ends."""

    def written_ids(self) -> Iterator[str]:
        return (row.id for row in self._read())

    async def prepare(self, store: Store, batch_id: str, versions: Versions, *, retry: bool) -> None:
        self._versions = versions
        invalid = self._spool_earlier(batch_id)
        if self._earlier and not self._rows.total:
            raise InputError(f"{self._rows.table.path} has no rows, so {self._path} is left as it is")
        pruned = []
        for id in () if retry else self._outdated:
            if (summary := await store.summary(id)) is None:
                pruned.append(id)
            elif summary.status is not ExecutionStatus.FINISHED:  # Its redo has begun.
                self.kept.discard(redone := id.removeprefix(f"{batch_id}:"))
                self._redoing.add(redone)
        if pruned:
            raise FlowChangedError(
                f"the flow, a prompt or a model has changed since {self._path} got {count_of(len(pruned), 'row')} that "
                f"the store no longer has, such as {pruned[0]!r} (settings, tools and schemas count too). {CHOICES}. "
                "A row that was pruned has no answers to reuse"
            )
        if self._format.is_ordered and self._rows.key_column is None:
            pair_equal_rows(self._rows, self._earlier, lambda key: self._load(self._earlier[key]).content)
        stale = [key for key in self._earlier if key not in self._rows.numbers]
        for key, row in self._rows if self._earlier or invalid else ():
            if key is not None and key in self.kept:
                if await self._is_result_of(store, key, row):
                    continue
                stale.append(key)
            if key is not None and key in self._earlier and key not in self.kept:
                offsets = [self._earlier[key]]
                if key in self._redoing and await self._is_result_of(store, key, row):
                    self._standing[row.number] = offsets[0]
            else:
                offsets = invalid.get(self._identity(self._rows.table.cells(row)), []) if invalid else []
            if offsets and self._format.has_edits(self._load(offset := offsets.pop(0)), row):
                self._unfinished[row.number] = offset
        self.kept.difference_update(stale)
        for key in stale:
            if await self._can_rebuild(store, self._load(self._earlier[key])):
                self._dropped += key not in self._rows.numbers
            else:
                self._irreplaceable.append(self._earlier[key])
                if key in self._rows.numbers:
                    self.changed.add(key)
        unmatched = (offset for offsets in invalid.values() for offset in offsets)
        self._irreplaceable += [offset for offset in unmatched if self._format.has_edits(self._load(offset), None)]

    async def _is_result_of(self, store: Store, key: str, row: Row) -> bool:
        if self._rows.key_column is None:
            return True
        earlier = self._load(self._earlier[key])
        started = await store.read_start(earlier.id)
        if started is None:
            return not row.problem and self._format.has_input(earlier, row)
        return self._rows.is_input_of(row, started)

    async def _can_rebuild(self, store: Store, earlier: WrittenRow) -> bool:
        journals = await store.read_many([earlier.id])
        if not journals or self._format.has_edits(earlier, None):
            return False
        result = Result[Any](earlier.id, journals)
        return not earlier.is_finished or (
            result.status is ExecutionStatus.FINISHED
            and self._format.has_output(earlier, msgspec.json.decode(result.output_json))
        )

    def _identity(self, cells: Sequence[object]) -> tuple[str, ...]:
        """What matches an invalid row, which has no execution id, to its input: its key, or else its cells."""
        table, key = self._rows.table, self._rows.key_column
        return tuple(table.dialect.cell(cells[at]).strip() for at in (table.used_columns if key is None else [key]))

    def begin(self) -> None:
        file = OutputFile(self._path)
        self._stack.callback(file.close)
        if version_of(self._path) != self._version:
            raise UsageError(f"another run is writing {self._path}; wait for it, or choose another --output")
        with file.replacing() as content:
            for number, record in self._records_to_keep():
                content.write(record)
                self._note(number, record)
        self._file = file
        self._stack.callback(self._put_in_order, file)
        if self._dropped:
            rows = count_of(self._dropped, "row")
            say(f"{rows} left {self._path}, because the input changed; the store still has the results")
        if self._irreplaceable:
            rows = count_of(len(self._irreplaceable), "row")
            say(f"{self._path} keeps {rows} whose input is gone or changed, with cells that the store does not have")

    def add(self, row: Row, result: Result[Any]) -> None:
        if row.number in self._standing and result.status in (ExecutionStatus.FAILED, ExecutionStatus.CANCELLED):
            self.not_replaced += 1
            return
        revision = revision_of(self._versions, result)
        self._append(row.number, self._format.result(row, result, revision, self._edited(row)))

    def add_invalid(self, row: Row, problem: str) -> None:
        self._append(row.number, self._format.invalid(row, problem, self._edited(row)))

    def _edited(self, row: Row) -> WrittenRow | None:
        return self._load(self._unfinished[row.number]) if row.number in self._unfinished else None

    def _read(self) -> Iterator[WrittenRow]:
        return iter(()) if self._version is None else self._format.read(self._path)

    def _spool_earlier(self, batch_id: str) -> dict[tuple[str, ...], list[int]]:
        """Copies the earlier rows to the spool. Gives the offsets of the invalid ones, by identity."""
        invalid: dict[tuple[str, ...], list[int]] = {}
        today = revision_of(self._versions)
        with file_errors(self._path, "rewrite"):
            for row in self._read():
                if row.id and not row.id.startswith(f"{batch_id}:"):
                    owner = row.id.rpartition(":")[0]
                    raise UsageError(
                        f"{self._path} holds the results of the batch {owner!r}, not {batch_id!r}; "
                        f"continue that one with --id {owner}, or choose another --output"
                    )
                key = row.id.removeprefix(f"{batch_id}:")
                if not key:
                    invalid.setdefault(self._identity(row.content), []).append(self._spool.tell())
                elif key not in self.kept or (row.is_finished and row.revision != self._revision_at(key)):
                    self.kept.discard(key)  # A redo that was killed leaves a row and its successor.
                    self._redoing.discard(key)
                    self._earlier[key] = self._spool.tell()
                    is_outdated = row.revision not in ("", today)
                    is_redone = self._redone is not None and (is_outdated or row.id in self._redone)
                    if row.is_finished and not (is_redone and key in self._rows.numbers):
                        self.kept.add(key)
                        if key in self._rows.numbers and is_outdated:
                            self._outdated.append(row.id)
                    elif row.is_finished:
                        self._redoing.add(key)
                self._spool.write(msgspec.json.encode(row) + b"\n")
            self._spool.flush()
        return invalid

    def _revision_at(self, key: str) -> str:
        """That of the key's spooled row, while the spool is still being written."""
        revision = self._load(self._earlier[key]).revision
        self._spool.seek(0, SEEK_END)
        return revision

    def _load(self, offset: int) -> WrittenRow:
        self._spool.seek(offset)
        return msgspec.json.decode(self._spool.readline(), type=WrittenRow)

    def _records_to_keep(self) -> Iterator[tuple[int, bytes]]:
        yield 0, self._format.header()
        for key, row in self._rows if self.kept or self._unfinished or self._standing else ():
            stays = key in self.kept or row.number in self._standing
            if earlier := self._load(self._earlier[key]) if key and stays else self._edited(row):
                yield row.number, self._format.again(earlier, row)
        for number, offset in enumerate(self._irreplaceable, _LAST):
            yield number, self._format.again(self._load(offset), None)

    def _append(self, number: int, record: bytes) -> None:
        assert self._file is not None
        self._file.file.write(record)
        self._file.file.flush()
        self._note(number, record)

    def _note(self, number: int, record: bytes) -> None:
        if self._format.is_ordered or self._standing:
            self._numbers.append(number)
            self._ends.append(len(record) + (self._ends[-1] if self._ends else 0))

    def _put_in_order(self, file: OutputFile) -> None:
        if replaced := self._format.replaced:
            cells = count_of(len(replaced), "cell")
            say(f"the input or a new result replaced {cells} of {self._path}: {listing(replaced)}")
        if all(one < other for one, other in pairwise(self._numbers)) or not self._path.is_file():
            return
        with file.replacing() as content:
            in_order = sorted(range(len(self._numbers)), key=self._numbers.__getitem__)
            # A row's last record supersedes the others.
            for _, (*_, at) in groupby(in_order, self._numbers.__getitem__):
                start = self._ends[at - 1] if at else 0
                file.file.seek(start)
                content.write(file.file.read(self._ends[at] - start))


@contextmanager
def batch_output(path: Path | None, stream: TextIO, rows: BatchRows, plan: Plan) -> Iterator[BatchOutput]:
    """The file at `path`, or else `stream`. Leaving puts a table's rows in the order of the input."""
    if path is not None and path.exists() and path.samefile(rows.table.path):
        raise UsageError("--output is the input file; choose another")
    if path is not None and (path.suffix.lower() in _OTHER_KINDS or (path.suffix == ".json" and not path.exists())):
        raise UsageError(
            f"--output writes CSV, TSV or JSON Lines, not {path.suffix}; name it {path.stem}.csv or .jsonl"
        )
    with ExitStack() as stack:
        yield BatchOutput(stream) if path is None else FileOutput(stream, path, rows, plan, stack)
