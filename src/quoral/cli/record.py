"""`quoral record`: runs every branch of a vote on a sample of a file, for `quoral tune`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from quoral.cli.hosting import CommandJob, budget_of, choose_model, run_until_signal
from quoral.cli.inputs import DecimalOption
from quoral.cli.loading import load_workflow
from quoral.cli.options import CallsOption, ModelOption, StoreOption, TargetArgument, TokensOption, UsdOption


def record(
    target: TargetArgument,
    each: Annotated[Path, typer.Option(metavar="FILE", help="The rows: CSV, TSV, JSON Lines or a JSON array.")],
    sample: Annotated[int, typer.Option(metavar="N", min=1, help="How many rows; those with a gold cell first.")] = 200,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Accept the stated cost without being asked.")] = False,
    key: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that names a row.")] = None,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Name the batch. One that exists goes on.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run again what failed; keep what succeeded.")] = False,
    decimal: DecimalOption = None,
    model: ModelOption = None,
    store: StoreOption = None,
    max_usd: UsdOption = None,
    max_tokens: TokensOption = None,
    max_calls: CallsOption = None,
) -> None:
    """Record answers for `quoral tune`: run every branch of a workflow's vote on a random sample of rows.

    It states the cost first, and asks. Nothing after the vote runs.
    """
    from quoral.cli.run.rows import BatchRows
    from quoral.cli.run.sample import record_sample
    from quoral.tuning.recording import recording_of

    budget, results = budget_of(max_usd, max_tokens, max_calls), sys.stdout
    choose_model(model)
    with redirect_stdout(sys.stderr):
        job = CommandJob(target, recording_of(load_workflow(target)), model, store, budget, retry, results)
        rows = BatchRows(job.workflow, each, key, decimal)
        raise typer.Exit(run_until_signal(record_sample(job, rows, sample, id, is_accepted=yes)))
