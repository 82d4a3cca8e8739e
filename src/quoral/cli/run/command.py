"""`quoral run`: its options, and which of its two forms they ask for."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from quoral.cli.hosting import ROWS_AT_ONCE, CommandJob, budget_of, choose_model, run_until_signal
from quoral.cli.inputs import DecimalOption, given_text
from quoral.cli.loading import load_workflow
from quoral.cli.options import (
    BudgetKeyOption,
    BudgetPerOption,
    CallsOption,
    ModelOption,
    StoreOption,
    TagsOption,
    TargetArgument,
    TokensOption,
    UsdOption,
)
from quoral.core.errors import UsageError
from quoral.core.tags import parse_tags


def run(
    target: TargetArgument,
    input: Annotated[str | None, typer.Option("--input", "-i", metavar="JSON", help="The input.")] = None,
    input_file: Annotated[
        Path | None, typer.Option("--input-file", "-f", metavar="FILE", help="Read the input from a file; - is stdin.")
    ] = None,
    model: ModelOption = None,
    store: StoreOption = None,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Name the execution or batch. One that exists goes on.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run again what failed; keep what succeeded.")] = False,
    reuse: Annotated[
        str | None, typer.Option(metavar="ID", help="Answer unchanged model requests from this execution or batch.")
    ] = None,
    max_usd: UsdOption = None,
    max_tokens: TokensOption = None,
    max_calls: CallsOption = None,
    budget_key: BudgetKeyOption = None,
    budget_per: BudgetPerOption = None,
    tag: TagsOption = None,
    thread: Annotated[
        str | None, typer.Option(metavar="ID", help="Go on with this conversation, after its earlier executions.")
    ] = None,
    each: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run once for each row of CSV, TSV, JSON Lines or a JSON array.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="COLUMN", help="With --each: the column that names a row.")] = None,
    decimal: DecimalOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="With --each: write the rows to a .csv, .tsv or .jsonl."),
    ] = None,
    max_concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, help="With --each: rows run at once.")
    ] = ROWS_AT_ONCE,
    redo: Annotated[
        bool, typer.Option("--redo", help="With --each: run rows from before a change again; pay for what differs.")
    ] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="With --each: keep rows from before a change, and go on with the rest.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result, not only the output.")] = False,
) -> None:
    """Run a workflow. The output goes to standard output as JSON; the decision, time and cost to standard error.

    The input may also be piped in. Exit codes: 0 finished, 1 failed, 2 misuse, 3 paused, 130 interrupted.
    """
    if each is None and output is not None:
        raise UsageError("--output goes with --each; to keep a single output, redirect it with > FILE")
    if each is None and (key is not None or decimal is not None):
        raise UsageError("--key and --decimal go with --each")
    if each is None and (redo or keep):
        raise UsageError(
            "--redo and --keep go with --each; to run one input again, give a new --id and --reuse the old"
        )
    if redo and keep:
        raise UsageError("--redo runs changed rows again and --keep leaves them; choose one")
    if each is None and retry and id is None:
        raise UsageError("--retry needs the --id of the execution that failed")
    if each is not None and (input is not None or input_file is not None):
        raise UsageError("--each reads the inputs from its file, so leave out --input and --input-file")
    if each is not None and thread is not None:
        raise UsageError("the rows of --each run side by side, so they cannot share a --thread")
    budget = budget_of(max_usd, max_tokens, max_calls, budget_key, None if budget_per is None else budget_per.period)
    tags, results = parse_tags(tag), sys.stdout
    choose_model(model)
    with redirect_stdout(sys.stderr):  # What the user's code prints must not break the JSON.
        job = CommandJob(target, load_workflow(target), model, store, budget, retry, results, tags, thread, reuse=reuse)
        if each is None:
            from quoral.cli.run.one import run_one

            execution_id = os.urandom(10).hex() if id is None else id
            work = run_one(job, execution_id, given_text(input, input_file), as_json=as_json)
        else:
            from quoral.cli.run.each import EachOptions, run_each

            options = EachOptions(
                each, output, id, key, decimal, max_concurrency, "redo" if redo else "keep" if keep else "raise"
            )
            work = run_each(job, options)
        raise typer.Exit(run_until_signal(work))
