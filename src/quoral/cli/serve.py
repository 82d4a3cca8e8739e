"""`quoral serve`."""

import asyncio
import gc
from datetime import timedelta
from importlib.util import find_spec
from typing import Annotated

import typer

from quoral.app.app import DEFAULT_GRACE
from quoral.cli.hosting import budget_of, choose_model, hosted_app, run_until_signal
from quoral.cli.loading import load_workflows
from quoral.cli.options import CallsOption, ModelOption, StoreOption, TokensOption, UsdOption
from quoral.cli.output import say
from quoral.core.errors import ConfigurationError
from quoral.web.limits import MAX_BODY_BYTES, MAX_REQUESTS

_NEEDED = ("fastapi", "uvicorn")


def serve(
    targets: Annotated[
        list[str], typer.Argument(metavar="FILE[:WORKFLOW]...", help="The workflows to serve.", show_default=False)
    ],
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65_535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    model: ModelOption = None,
    store: StoreOption = None,
    max_requests: Annotated[int, typer.Option(metavar="N", min=1, help="How many may be in flight.")] = MAX_REQUESTS,
    max_body_bytes: Annotated[int, typer.Option(metavar="N", min=1, help="The largest request.")] = MAX_BODY_BYTES,
    grace: Annotated[
        int, typer.Option(metavar="SECONDS", min=0, max=86_400, help="How long a stop waits for running work.")
    ] = DEFAULT_GRACE.seconds,
    max_usd: UsdOption = None,
    max_tokens: TokensOption = None,
    max_calls: CallsOption = None,
) -> None:
    """Serve workflows over HTTP, as models for OpenAI clients and as executions, until stopped.

    Requests need the bearer token in QUORAL_API_TOKEN. Without that variable, a new token is printed.
    """
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise ConfigurationError(f"the server needs {', '.join(missing)}: install Quoral with its extra 'server'")
    from quoral.server.process import serve_site
    from quoral.server.site import create_app
    from quoral.web.listening import listen, url_of

    budget = budget_of(max_usd, max_tokens, max_calls)
    choose_model(model)
    workflows = [workflow for target in targets for workflow in load_workflows(target)]
    stop, patience = asyncio.Event(), timedelta(seconds=grace)

    async def run() -> None:
        with listen(port, host) as listener:
            async with hosted_app(targets, workflows, model=model, store=store, budget=budget) as app:
                site = create_app(app, max_requests=max_requests, max_body_bytes=max_body_bytes, grace=patience)

                def announce() -> None:
                    gc.freeze()  # All that is loaded by now stays, and need not be scanned again.
                    names = ", ".join(dict.fromkeys(workflow.name for workflow in app.workflows))
                    say(f"serving {names} from {app.store.address}, at:")
                    print(f"{url_of(listener)}/v1", flush=True)

                await serve_site(site, listener, stop=stop, grace=patience, on_ready=announce)

    def stop_gently() -> None:
        say(f"stopping; running work has {grace} s to end (Ctrl-C again to stop now)")
        stop.set()

    try:
        run_until_signal(run(), gently=stop_gently)
    finally:
        gc.unfreeze()  # Otherwise a file that the user's module keeps open would never be flushed.
