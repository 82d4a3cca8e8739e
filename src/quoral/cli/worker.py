"""`quoral worker`."""

import asyncio
from collections import Counter
from datetime import timedelta
from typing import Annotated

import typer

from quoral.app.app import DEFAULT_GRACE
from quoral.cli.hosting import budget_of, choose_model, hosted_app, run_until_signal
from quoral.cli.loading import load_workflows
from quoral.cli.options import CallsOption, ModelOption, StoreOption, TokensOption, UsdOption
from quoral.cli.output import say


def worker(
    targets: Annotated[
        list[str], typer.Argument(metavar="FILE[:WORKFLOW]...", help="The workflows to serve.", show_default=False)
    ],
    model: ModelOption = None,
    store: StoreOption = None,
    max_executions: Annotated[int, typer.Option(metavar="N", min=1, help="How many to run at once.")] = 100,
    grace: Annotated[
        int, typer.Option(metavar="SECONDS", min=0, max=86_400, help="How long a stop waits for running work.")
    ] = DEFAULT_GRACE.seconds,
    temporal: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Take work from this Temporal server.")
    ] = None,
    max_usd: UsdOption = None,
    max_tokens: TokensOption = None,
    max_calls: CallsOption = None,
) -> None:
    """Take queued children, answered pauses, due timers, retries and abandoned executions, until stopped.

    Ctrl-C or SIGTERM lets running work end, for --grace seconds. What is left is handed to other workers.
    Several versions of a workflow may be listed. An execution that none of them fits is left alone.
    """
    budget = budget_of(max_usd, max_tokens, max_calls)
    choose_model(model)
    workflows = [workflow for target in targets for workflow in load_workflows(target)]
    counts = Counter(workflow.name for workflow in dict.fromkeys(workflows))
    names = [name if count == 1 else f"{name} ({count} versions)" for name, count in counts.items()]
    stop = asyncio.Event()

    async def serve() -> None:
        async with hosted_app(targets, workflows, model=model, store=store, temporal=temporal, budget=budget) as app:
            say(f"serving {', '.join(names)} from {app.store.address}")
            await app.serve(max_executions=max_executions, stop=stop, grace=timedelta(seconds=grace))

    def stop_gently() -> None:
        say(f"stopping; running work has {grace} s to end (Ctrl-C again to stop now)")
        stop.set()

    try:
        run_until_signal(serve(), gently=stop_gently)
    finally:
        if stop.is_set():
            say("stopped")
