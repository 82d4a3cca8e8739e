"""The output file of `quoral run --each`.

A run first reads what earlier runs wrote, and changes nothing. When the batch is sure to begin, it rewrites the file
with the rows that need no more work, and then appends a row as each execution ends. A row leaves the file only if the
store can give it again.
"""

import tempfile
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

import msgspec

from quoral.analysis.plan import Plan
from quoral.cli.output import say
from quoral.cli.run.batch_formats import JsonLinesFormat, RowFormat, SheetFormat, WrittenRow
from quoral.cli.run.batch_rows import BatchRows
from quoral.core.errors import InputError, UsageError
from quoral.results.render.wording import count_of
from quoral.results.result import Result
from quoral.stores.contract import Store
from quoral.tables.files import OutputFile, file_errors, version_of
from quoral.tables.table import Row
from quoral.tables.writing import is_sheet_name

_LAST = 2**62
"""The place of a row whose input is gone."""
_IDS_AT_ONCE = 200
_OTHER_KINDS = (".xlsx", ".xls", ".ods", ".parquet")


class BatchOutput:
    """Rows on standard output."""

    def __init__(self, stream: TextIO) -> None:
        self.kept: set[str] = set()
        """The keys of the rows that are finished, and need not be written again."""
        self.changed: set[str] = set()
        """The keys whose row has the only copy of the result of another input."""
        self._format: RowFormat = JsonLinesFormat()
        self._stream = stream

    def written_ids(self) -> Iterator[str]:
        return iter(())

    async def prepare(self, store: Store, batch_id: str) -> None:
        """Raises `UsageError` for an output that this batch may not replace."""

    def begin(self) -> None:
        """Called once, when nothing stands in the way of the batch."""

    def add(self, key: str, row: Row, result: Result[Any]) -> None:
        print(self._format.result(row, result, None).decode(), end="", file=self._stream, flush=True)

    def add_invalid(self, row: Row, problem: str) -> None:
        """A table shows the rows that could not run. JSON Lines has only results."""


class FileOutput(BatchOutput):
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
        self._irreplaceable: list[str] = []
        self._dropped = 0
        self._numbers, self._ends = array("q"), array("q")
        """The place in the input of each record, the header too, and where in the file it ends."""

    def written_ids(self) -> Iterator[str]:
        return (row.id for row in self._read())

    async def prepare(self, store: Store, batch_id: str) -> None:
        self._spool_earlier(batch_id)
        if self._earlier and not self._rows.total:
            raise InputError(f"{self._rows.table.path} has no rows, so {self._path} is left as it is")
        stale = [key for key in self._earlier if key not in self._rows.numbers]
        if self._rows.has_key_column and self._earlier:
            for key, row in self._rows:
                if key in self._earlier and (row.problem or not self._format.has_input(self._load(key), row)):
                    stale.append(key)
        self.kept.difference_update(stale)
        for first in range(0, len(stale), _IDS_AT_ONCE):
            ids = {f"{batch_id}:{key}": key for key in stale[first : first + _IDS_AT_ONCE]}
            stored = {id for id in await store.read_many(ids) if not self._load(ids[id]).has_additions}
            self._irreplaceable += [key for id, key in ids.items() if id not in stored]
            self._dropped += sum(ids[id] not in self._rows.numbers for id in stored)
        self.changed = {key for key in self._irreplaceable if key in self._rows.numbers}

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
            say(f"{rows} left {self._path}, because the input changed; the store still has them")
        if self._irreplaceable:
            rows = count_of(len(self._irreplaceable), "row")
            say(f"{self._path} keeps {rows} whose input is gone, because the store cannot give them again")

    def add(self, key: str, row: Row, result: Result[Any]) -> None:
        self._append(row.number, self._format.result(row, result, self._load(key) if key in self._earlier else None))

    def add_invalid(self, row: Row, problem: str) -> None:
        self._append(row.number, self._format.invalid(row, problem))

    def _read(self) -> Iterator[WrittenRow]:
        return iter(()) if self._version is None else self._format.read(self._path)

    def _spool_earlier(self, batch_id: str) -> None:
        with file_errors(self._path, "rewrite"):
            for row in self._read():
                if row.id and not row.id.startswith(f"{batch_id}:"):
                    owner = row.id.rpartition(":")[0]
                    raise UsageError(
                        f"{self._path} holds the results of the batch {owner!r}, not {batch_id!r}; "
                        f"continue that one with --id {owner}, or choose another --output"
                    )
                key = row.id.removeprefix(f"{batch_id}:")
                if key and key not in self.kept:
                    self._earlier[key] = self._spool.tell()
                    self._spool.write(msgspec.json.encode(row) + b"\n")
                    if row.is_finished:
                        self.kept.add(key)
            self._spool.flush()

    def _load(self, key: str) -> WrittenRow:
        self._spool.seek(self._earlier[key])
        return msgspec.json.decode(self._spool.readline(), type=WrittenRow)

    def _records_to_keep(self) -> Iterator[tuple[int, bytes]]:
        yield 0, self._format.header()
        for key, row in self._rows if self.kept else ():
            if key in self.kept:
                yield row.number, self._format.again(self._load(key), row)
        for key in self._irreplaceable:
            yield _LAST, self._format.again(self._load(key), None)

    def _append(self, number: int, record: bytes) -> None:
        assert self._file is not None
        self._file.file.write(record)
        self._file.file.flush()
        self._note(number, record)

    def _note(self, number: int, record: bytes) -> None:
        if self._format.is_ordered:
            self._numbers.append(number)
            self._ends.append(len(record) + (self._ends[-1] if self._ends else 0))

    def _put_in_order(self, file: OutputFile) -> None:
        if all(one <= other for one, other in pairwise(self._numbers)) or not self._path.is_file():
            return
        with file.replacing() as content:
            for at in sorted(range(len(self._numbers)), key=self._numbers.__getitem__):
                start = self._ends[at - 1] if at else 0
                file.file.seek(start)
                content.write(file.file.read(self._ends[at] - start))


@contextmanager
def batch_output(path: Path | None, stream: TextIO, rows: BatchRows, plan: Plan) -> Iterator[BatchOutput]:
    """The file at `path`, or else `stream`. Leaving puts a table's rows in the order of the input."""
    if path is not None and path.exists() and path.samefile(rows.table.path):
        raise UsageError("--output is the input file; choose another")
    if path is not None and path.suffix.lower() in _OTHER_KINDS:
        raise UsageError(f"--output writes CSV, TSV or JSON Lines, not {path.suffix}; name it {path.stem}.csv")
    with ExitStack() as stack:
        yield BatchOutput(stream) if path is None else FileOutput(stream, path, rows, plan, stack)
