"""`quoral compare`: is the new batch better?"""

import asyncio
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quoral import tuning
from quoral.cli.options import JsonOption, StoreOption
from quoral.cli.output import FAILED, json_text, print_json, print_table, say
from quoral.cli.stores import existing_store
from quoral.core.errors import UsageError
from quoral.results.render.wording import count_of, format_cost, format_seconds, one_line, plain
from quoral.tables.files import file_errors
from quoral.tables.writing import Dialect, is_sheet_name

if TYPE_CHECKING:
    from quoral.tuning.batches import BatchComparison, BatchFigures, BatchRow

_ROWS_SHOWN = 20
_COLUMNS = ["change", "input", "gold", "a", "b", "a_status", "b_status", "a_execution_id", "b_execution_id"]
_VERDICTS = {"better": "B is better", "worse": "B is worse", "unclear": "The difference may be chance"}


def compare(
    a: Annotated[str, typer.Argument(metavar="BATCH_A", help="The id of the batch to compare against.")],
    b: Annotated[str, typer.Argument(metavar="BATCH_B", help="The id of the new batch.")],
    gold: Annotated[Path | None, typer.Option(help="A table with gold, and an id or the input.")] = None,
    field: Annotated[str | None, typer.Option(metavar="NAME", help="Compare only this field of the output.")] = None,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1 if B is worse beyond the 95% interval.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the changed rows to a .csv or .tsv.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the changed rows as CSV.")] = False,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Compare two batches of the same inputs: accuracy, cost, latency and the rows that changed."""
    if fail_on_regression and gold is None:
        raise UsageError("--fail-on-regression needs --gold: without labels, a change is neither better nor worse")
    if as_csv and as_json:
        raise UsageError("--csv and --json both go to standard output; give one, or write the rows with --output")
    if output and not is_sheet_name(output):
        raise UsageError(f"--output takes a name that ends in .csv or .tsv, not {output}")
    if output and output.exists() and not _is_earlier_output(output):
        raise UsageError(f"{output} exists and is not an earlier comparison; give --output another name")

    async def read() -> "BatchComparison":
        async with existing_store(store) as opened:
            return await tuning.compare(opened, a, b, gold=gold, field=field, warn=say)

    found = asyncio.run(read())
    if output:
        with file_errors(output, "write"):
            output.write_bytes(_sheet(found, Dialect().for_file(output)))
        say(f"Wrote {output}")
    if as_json:
        print_json(found)
    elif as_csv:
        sys.stdout.write(plain(_sheet(found, Dialect()).decode("utf-8-sig").replace("\r\n", "\n")))
    else:
        _print_report(found)
    if fail_on_regression and found.verdict == "worse":
        say(f"regression: {b} broke {count_of(found.broken, 'row')} and fixed {found.fixed:,}")
        raise typer.Exit(FAILED)


def _is_earlier_output(file: Path) -> bool:
    header = Dialect().for_file(file).header(_COLUMNS)
    with file_errors(file, "read"), file.open("rb") as content:
        return content.read(len(header)) in (header, b"")


def _sheet(found: "BatchComparison", dialect: Dialect) -> bytes:
    rows = (
        [row.change, row.input, row.gold, row.a.answer(found.field), row.b.answer(found.field), *ends]
        for row in found.changed
        for ends in [(row.a.status, row.b.status, row.a.execution_id, row.b.execution_id)]
    )
    return dialect.header(_COLUMNS) + b"".join(map(dialect.record, rows))


def _print_report(found: "BatchComparison") -> None:
    measures: dict[str, Callable[[BatchFigures], str]] = {
        "accuracy": lambda batch: "no labels" if batch.accuracy is None else f"{batch.accuracy:.1f}%",
        "failed rows": lambda batch: f"{batch.failed:,}",
        "cost of a row": lambda batch: "unknown" if batch.usd is None else format_cost(Decimal(batch.usd)),
        "tokens": lambda batch: f"{batch.tokens:,.0f}",
        "calls": lambda batch: f"{batch.calls:.1f}",
        "latency, median": lambda batch: format_seconds(batch.median_seconds),
        "latency, p95": lambda batch: format_seconds(batch.p95_seconds),
    }
    headers = [count_of(found.paired, "row"), f"A: {found.a.id}", f"B: {found.b.id}"]
    print_table(headers, [[name, show(found.a), show(found.b)] for name, show in measures.items()])
    if found.verdict and found.interval:
        print(
            f"\n{_VERDICTS[found.verdict]}: {found.difference:+.1f} points (95% interval {found.interval[0]:+.1f} to "
            f"{found.interval[1]:+.1f}) on {found.labelled:,} labelled rows. "
            f"B fixed {found.fixed:,} and broke {found.broken:,}."
        )
    print(plain(f"\n{count_of(len(found.changed), 'row')} changed" + (f" in {found.field}" if found.field else "")))

    def shown(row: "BatchRow") -> str:
        return _brief(row.answer(found.field)) if row.status == "finished" else f"({row.status})"

    rows = [
        [row.change, _brief(row.input), _brief(row.gold), shown(row.a), shown(row.b)]
        for row in found.changed[:_ROWS_SHOWN]
    ]
    if rows:
        print_table(_COLUMNS[:5], rows)
    if len(found.changed) > len(rows):
        print(f"and {len(found.changed) - len(rows):,} more; --output FILE.csv has them all")


def _brief(value: Any) -> str:
    return "" if value is None else one_line(value if isinstance(value, str) else json_text(value), 48)
