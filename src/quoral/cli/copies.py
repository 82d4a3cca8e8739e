"""`quoral runs fork` and `quoral runs import`. They load the engine only when they run, so `runs list` starts fast."""

import asyncio
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from quoral.cli.options import (
    CallsOption,
    JsonOption,
    ModelOption,
    StoreOption,
    TargetArgument,
    TokensOption,
    UsdOption,
)
from quoral.cli.output import print_json, say


def fork(
    id: Annotated[str, typer.Argument(metavar="ID", help="The execution to fork.", show_default=False)],
    target: TargetArgument,
    from_step: Annotated[
        str, typer.Option("--from", metavar="STEP", help="The name or path of the first step to run again.")
    ],
    new_id: Annotated[str | None, typer.Option("--new-id", "--id", metavar="ID", help="Name the fork.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say which actions would run again.")] = False,
    model: ModelOption = None,
    store: StoreOption = None,
    max_usd: UsdOption = None,
    max_tokens: TokensOption = None,
    max_calls: CallsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result, not only the output.")] = False,
) -> None:
    """Run a new execution that keeps an old one's results up to a step. Unchanged model requests are reused.

    Its output and exit codes are those of `quoral run`.
    """
    from quoral.cli.forks import run_fork
    from quoral.cli.hosting import CommandJob, budget_of, choose_model, run_until_signal
    from quoral.cli.loading import load_workflow

    budget, results = budget_of(max_usd, max_tokens, max_calls), sys.stdout
    choose_model(model)
    with redirect_stdout(sys.stderr):  # What the user's code prints must not break the JSON.
        job = CommandJob(target, load_workflow(target), model, store, budget, False, results, reuse=id)
        new_id = os.urandom(10).hex() if new_id is None else new_id
        raise typer.Exit(run_until_signal(run_fork(job, new_id, from_step, dry_run=dry_run, as_json=as_json)))


def import_run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="JSON from `quoral runs export`.", show_default=False)],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Load an exported execution and its children, to read, fork or reuse. Nothing is run or charged."""
    from quoral.app.app import App
    from quoral.app.exports import import_export, read_export

    export = read_export(file)

    async def load() -> bool:
        async with App(store=store) as app:
            return await import_export(app.store, export)

    is_new = asyncio.run(load())
    if as_json:
        print_json({"id": export.id, "executions": len(export.journals), "is_new": is_new})
    else:
        say(f"imported {export.id}" if is_new else f"{export.id} is already in the store")
