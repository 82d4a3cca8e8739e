"""`quoral run --each`: one execution for each line of a file."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from msgspec import Raw

from quoral.app.batch import Keyed
from quoral.app.inputs import parse_input
from quoral.cli.batch_files import Line, appending, keep_finished, read_lines
from quoral.cli.hosting import LINES_AT_ONCE, Job, result_errors
from quoral.cli.output import FAILED, PAUSED, console, json_text, say
from quoral.core.errors import BudgetExceededError, InputError, UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.journal.export import outcome_json
from quoral.journal.result import Result
from quoral.journal.wording import count_of, format_cost, format_seconds, one_line

_MOST_FAILURES = 10


async def run_each(job: Job, given_id: str | None, source: Path, output: Path | None, max_concurrency: int) -> int:
    """Gives the exit code."""
    _check_files(source, output)
    batch = _Batch(job, f"{job.workflow.name}-{source.stem}" if given_id is None else given_id, source)
    async with job.app() as app:
        at_once = None if max_concurrency == LINES_AT_ONCE else max_concurrency
        options = {"--each": source, "--output": output, "--id": given_id, "--max-concurrency": at_once}
        go_on = job.command(app, *(str(word) for pair in options.items() if pair[1] for word in pair))
        results = app.map(
            job.workflow,
            batch.inputs(),
            id=batch.id,
            max_concurrency=max_concurrency,
            budget=job.budget,
            retry=job.retry,
        )
        try:
            with batch.writing(output) as file, _progress(batch, file) as advance:
                async with aclosing(results):
                    async for result in results:
                        with result_errors(output, go_on):
                            batch.take(result, file)
                        advance()
        except asyncio.CancelledError:
            say(
                f"\ninterrupted: {batch.tally()}"
                + (f"\ncontinue with: {go_on}{' --retry' * job.retry}" if go_on else "")
            )
            raise
    return batch.conclude(go_on)


def _check_files(source: Path, output: Path | None) -> None:
    if not source.exists():
        raise UsageError(f"there is no file {source}")
    if not source.is_file():
        raise UsageError(f"--each needs a file that it can read again, which {source} is not")
    if output is not None and output.exists() and output.samefile(source):
        raise UsageError("--output is the input file; choose another")


class _Batch:
    def __init__(self, job: Job, id: str, source: Path) -> None:
        self.id = id
        self.total = 0
        self.counts: Counter[str] = Counter()
        self._job = job
        self._source = source
        self._numbers: dict[str, int] = {}
        self._kept: set[str] = set()
        self._in_flight: dict[str, Line] = {}
        self._began = time.time()
        self._done_before = 0
        self._is_over_budget = False
        self._usd, self._is_estimated, self._has_unpriced, self._calls = Decimal(0), False, False, 0
        for line in read_lines(source):
            self.total += 1
            if line.key is not None:
                self._numbers[line.key] = line.number

    @contextmanager
    def writing(self, output: Path | None) -> Iterator[TextIO]:
        if output is None:
            yield self._job.results
            return
        if output.is_file():
            with appending(output):  # This replaces the file, so the new one needs a lock of its own.
                self._kept, dropped = keep_finished(output, self.id, self._numbers)
            if dropped:
                say(f"{count_of(dropped, 'row')} left {output}, because the input changed; the store still has them")
        self.counts["finished"] = self._done_before = len(self._kept)
        with appending(output) as file:
            yield file

    def inputs(self) -> Iterator[Keyed[Any]]:
        for line in read_lines(self._source):
            if line.key in self._kept:
                continue
            try:
                if line.key is None:
                    raise InputError(line.problem)
                value = parse_input(self._job.workflow, line.text)
            except InputError as error:
                self.counts["invalid"] += 1
                say(f"{self._source}, line {line.number}: {one_line(str(error), 400)}")
            else:
                self._in_flight[f"{self.id}:{line.key}"] = line
                yield Keyed(line.key, value)

    def take(self, result: Result[Any], file: TextIO) -> None:
        line, status, spend = self._in_flight.pop(result.id), result.status, result.spend
        self.counts[status] += 1
        if (ended_at := result.span[1]) is not None and ended_at < self._began:
            self._done_before += 1
        else:
            self._usd += spend.known_usd
            self._calls += spend.calls
            self._is_estimated |= spend.is_estimated
            self._has_unpriced |= spend.usd is None
        most = 1 if status is ExecutionStatus.INTERRUPTED else _MOST_FAILURES
        if (error := result.error_record) is not None:
            self._is_over_budget |= error.find(BudgetExceededError) is not None
            if self.counts[status] <= most:
                say(f"{self._source}, line {line.number}: {one_line(error.message, 400)}")
        if status is not ExecutionStatus.INTERRUPTED:
            row = {"line": line.number, "input": Raw(line.text.encode()), **outcome_json(result)}
            print(json_text(row), file=file, flush=True)

    def tally(self) -> str:
        counts = [f"{count:,} {status}" for status, count in self.counts.items() if count]
        if left := self.total - self.counts.total():
            counts.append(f"{left:,} to go")
        cost = format_cost(self._usd, is_estimated=self._is_estimated, has_unpriced=self._has_unpriced)
        return ", ".join(counts or ["no lines"]) + (f"; {cost}, {count_of(self._calls, 'call')}" if self._calls else "")

    def conclude(self, go_on: str | None) -> int:
        say(f"batch {self.id}: {self.tally()}; {format_seconds(time.time() - self._began)}")
        if self._done_before:
            say(f"{count_of(self._done_before, 'row')} came from an earlier run; to run them afresh, give a new --id")
        has_failed = bool(self.counts["failed"] or self.counts["cancelled"])
        if go_on is not None and (has_failed or self.counts["interrupted"]):
            how = " again, with a larger budget" if self._is_over_budget else " again" * has_failed
            say(f"to run the rest{how}: {go_on}{' --retry' * (has_failed or self._job.retry)}")
        elif go_on is not None and self.counts["paused"]:
            say(f"answer what `quoral pauses` lists, then continue with: {go_on}")
        if has_failed or self.counts["invalid"] or self.counts["interrupted"]:
            return FAILED
        return PAUSED if self.counts["paused"] else 0


@contextmanager
def _progress(batch: _Batch, rows: TextIO) -> Iterator[Callable[[], None]]:
    if rows.isatty() or not sys.stderr.isatty():  # Rows on the terminal would tear the bar, and show progress anyway.
        yield lambda: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(24), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=batch.total, completed=batch.counts.total())
        yield lambda: progress.update(task, completed=batch.counts.total(), description=batch.tally())
