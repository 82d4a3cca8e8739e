"""`quoral run --each`: one execution for each row of a file."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

from msgspec import Struct

from quoral.app.batch import Keyed
from quoral.app.batch_changes import OnChange, changes_in
from quoral.app.batch_inputs import InputLog, LoggedInputs
from quoral.cli.hosting import ROWS_AT_ONCE, CommandJob, result_errors
from quoral.cli.output import FAILED, PAUSED, command_line, console, say
from quoral.cli.run.ids import check_keys, default_batch_id
from quoral.cli.run.output import BatchOutput, batch_output
from quoral.cli.run.rows import BatchRows
from quoral.cli.stores import store_option
from quoral.core.error_records import ErrorRecord
from quoral.core.errors import BudgetExceededError, ExecutionConflictError, InputError
from quoral.core.money import Amount
from quoral.core.redaction import redact_json
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.dispatcher import plans_below
from quoral.journal.index import map_pool
from quoral.results.render.wording import count_of, format_cost, format_seconds, one_line
from quoral.results.result import Result
from quoral.stores.texts import preview_of
from quoral.tables.cells import DecimalMark
from quoral.tables.table import Row

_MOST_FAILURES = 10
_MOST_NUMBERS = 200
_CHANGED = "its key has a result for another input; give the row a new key, or the batch a new --id"


class EachOptions(Struct, frozen=True):
    """The options that go with `--each`."""

    source: Path
    output: Path | None
    id: str | None
    key: str | None
    decimal: DecimalMark | None
    max_concurrency: int
    on_change: OnChange = "raise"

    def words(self) -> list[str]:
        """As they are written on the command line."""
        at_once = None if self.max_concurrency == ROWS_AT_ONCE else self.max_concurrency
        values = self.source, self.output, self.id, self.key, self.decimal, at_once
        names = "--each", "--output", "--id", "--key", "--decimal", "--max-concurrency"
        words = [str(word) for pair in zip(names, values, strict=True) if pair[1] for word in pair]
        return words if self.on_change == "raise" else [*words, f"--{self.on_change}"]


async def run_each(job: CommandJob, options: EachOptions) -> int:
    """Gives the exit code."""
    rows = BatchRows(job.workflow, options.source, options.key, options.decimal)
    for note in rows.table.notes:
        say(note)
    with batch_output(options.output, job.results, rows, job.workflow.plan) as output:
        async with job.app() as app:
            id = options.id
            if id is None:
                id = await default_batch_id(app.store, job.workflow.name, rows, output.written_ids)
            await check_keys(app.store, id, rows, output.written_ids())
            plan, choice = job.workflow.plan, options.on_change
            if choice == "redo":
                changes = await changes_in(app.store, app.models, id, plan, plans_below(plan), retry=job.retry)
                output.redo(changes.stale_rows)
                if changes.actions:
                    say(changes.repeats)
            await output.prepare(app.store, id, app.versions(plan), retry=job.retry or choice == "keep")
            go_on = job.command(app, *options.words())
            batch = _BatchRun(job, id, rows, output, go_on, options.output)
            batch.has_spent_before = bool((await app.store.spent(map_pool(id))).calls)
            results = app.map(
                job.workflow,
                LoggedInputs(batch.inputs(), batch.log),
                id=id,
                max_concurrency=options.max_concurrency,
                budget=job.budget,
                retry=job.retry,
                reuse=job.reuse,
                tags=job.tags,
                on_change=choice,
            )
            try:
                with _progress(batch, shows_rows=options.output is None and job.results.isatty()) as advance:
                    async with aclosing(results):
                        async for result in results:
                            batch.take(result)
                            advance()
            except asyncio.CancelledError:
                again = f"\ncontinue with: {go_on}{' --retry' * job.retry}" if go_on else ""
                say(f"\ninterrupted: {batch.summary()}{again}")
                raise
            mark = ("--decimal", "comma") if rows.table.dialect.has_decimal_comma else ()
            store, spent = store_option(app.store), await app.store.spent(map_pool(id))
    return batch.conclude(command_line("pauses", "--batch", id, "--output", "review.csv", *mark, store=store), spent)


class _BatchRun:
    def __init__(
        self, job: CommandJob, id: str, rows: BatchRows, output: BatchOutput, go_on: str | None, path: Path | None
    ) -> None:
        self.id = id
        self.total = rows.total
        self.log = InputLog(rows.total)
        self.counts = Counter({"finished": len(output.kept)})
        self.has_spent_before = False
        self._job, self._rows, self._output, self._go_on, self._path = job, rows, output, go_on, path
        self._in_flight: dict[str, Row] = {}
        self._more_invalid: list[int] = []
        self._began = time.time()
        self._done_before = len(output.kept)
        self._exceeded: ErrorRecord | None = None
        self._held_usd = Decimal(0)
        self._reused_calls = 0
        self._usd, self._is_estimated, self._has_unpriced, self._calls = Decimal(0), False, False, 0

    def inputs(self) -> Iterator[Keyed[Any]]:
        """The rows to run. `app.map` reads none until it accepts the batch, so a refusal leaves the output alone."""
        self._output.begin()
        for key, row in self._rows:
            if key in self._output.kept:
                continue
            try:
                value = self._rows.input_of(row)
            except InputError as error:
                cells = dict(zip(self._rows.table.columns, self._rows.table.cells(row), strict=False))
                shown = preview_of((redact_json(cells) if any(cells.values()) else row.text, None, "")).input
                self.log.refuse(self._rows.table.where(row.number), shown, str(error))
                self._refuse(row, str(error))
                continue
            assert key is not None
            if key in self._output.changed:
                self._refuse(row, _CHANGED)
            else:
                self._in_flight[key] = row
                yield Keyed(key, value)

    def take(self, result: Result[Any]) -> None:
        key, status, spend = result.id.removeprefix(f"{self.id}:"), result.status, result.spend
        row, error = self._in_flight.pop(key), result.error_record
        if error is not None and error.name in (InputError.__name__, ExecutionConflictError.__name__):
            is_changed = self._rows.key_column is not None and error.name == ExecutionConflictError.__name__
            self._refuse(row, _CHANGED if is_changed else error.message)
            return
        self.counts[status] += 1
        if (ended_at := result.span[1]) is not None and ended_at < self._began:
            self._done_before += 1
        else:
            spend = spend.since(self._began) if result.span[0] < self._began else spend
            self._usd += spend.known_usd
            self._held_usd += spend.held_usd if spend.is_estimated else 0
            self._calls += spend.calls
            self._reused_calls += spend.reused_calls
            self._is_estimated |= spend.is_estimated
            self._has_unpriced |= spend.usd is None
        if error is not None:
            self._exceeded = self._exceeded or error.find(BudgetExceededError)
            if self.counts[status] <= (1 if status is ExecutionStatus.INTERRUPTED else _MOST_FAILURES):
                self._report(row, error.message)
        if status is not ExecutionStatus.INTERRUPTED:
            with result_errors(self._path, self._go_on):
                self._output.add(row, result)

    def _refuse(self, row: Row, problem: str) -> None:
        self.counts["invalid"] += 1
        if self.counts["invalid"] <= _MOST_FAILURES:
            self._report(row, problem)
        elif len(self._more_invalid) < _MOST_NUMBERS:
            self._more_invalid.append(row.number)
        with result_errors(self._path, self._go_on):
            self._output.add_invalid(row, problem)

    def _report(self, row: Row, problem: str) -> None:
        say(f"{self._rows.table.where(row.number)}: {one_line(problem, 400)}")

    def summary(self) -> str:
        counts = [f"{count:,} {status}" for status, count in self.counts.items() if count]
        if left := self.total - self.counts.total():
            counts.append(f"{left:,} to go")
        cost = format_cost(self._usd, is_estimated=self._is_estimated, has_unpriced=self._has_unpriced)
        paid = f"; {cost}, {count_of(self._calls, 'call')}" if self._calls else ""
        paid += " in this run" if paid and self.has_spent_before else ""
        reused = f"; {count_of(self._reused_calls, 'call')} reused" if self._reused_calls else ""
        return ", ".join(counts or ["no rows"]) + paid + reused

    def conclude(self, review: str, spent: Amount) -> int:
        go_on = self._go_on
        if self._more_invalid:
            rest = ", …" if self.counts["invalid"] > _MOST_FAILURES + _MOST_NUMBERS else ""
            say(f"also invalid: {self._rows.table.unit} {', '.join(map(str, self._more_invalid))}{rest}")
        say(f"batch {self.id}: {self.summary()}; {format_seconds(time.time() - self._began)}")
        if self.has_spent_before and self._calls:
            cost = f"{format_cost(spent.usd)}, " if spent.usd else ""
            say(f"all runs of the batch, as a budget counts them: {cost}{count_of(spent.calls, 'call')}")
        if self._held_usd >= Decimal("0.01"):
            say(f"the budget holds ${self._held_usd:.2f} more for calls that were cut off or lost in a crash")
        if self._output.not_replaced:
            rows = count_of(self._output.not_replaced, "row")
            say(f"{self._path} keeps the earlier result of {rows} that could not be redone")
        if self._done_before:
            new = "--id and --output" if self._path else "--id"
            say(f"{count_of(self._done_before, 'row')} came from an earlier run; to run afresh, give a new {new}")
        if self.counts["interrupted"] and not self._exceeded:
            say("the batch stopped at the error above, and will stop there again until its cause is fixed")
        has_failed = bool(self.counts["failed"] or self.counts["cancelled"])
        if go_on is not None and (has_failed or self.counts["interrupted"]):
            how = f" again, with {self._job.larger_budget(self._exceeded)}" if self._exceeded else " again" * has_failed
            say(f"to run the rest{how}: {go_on}{' --retry' * (has_failed or self._job.retry)}")
        elif go_on is not None and self.counts["paused"]:
            say(f"to answer in a spreadsheet: {review}\nthen continue with: {go_on}")
        if has_failed or self.counts["invalid"] or self.counts["interrupted"]:
            return FAILED
        return PAUSED if self.counts["paused"] else 0


@contextmanager
def _progress(batch: _BatchRun, *, shows_rows: bool) -> Iterator[Callable[[], None]]:
    if shows_rows or not sys.stderr.isatty():  # Rows on the terminal would tear the bar, and show progress anyway.
        yield lambda: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(24), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=batch.total, completed=batch.counts.total())
        yield lambda: progress.update(task, completed=batch.counts.total(), description=batch.summary())
