"""`quoral studio`."""

import asyncio
from contextlib import AsyncExitStack, suppress
from importlib.util import find_spec
from typing import Annotated

import typer

from quoral.cli.options import StoreOption
from quoral.cli.output import say
from quoral.cli.stores import NO_STORE_YET, existing_app, wait_for_default_store
from quoral.core.errors import ConfigurationError, QuoralError

_NEEDED = ("jinja2", "python_multipart", "starlette", "uvicorn")


def studio(
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65_535, help="On 127.0.0.1; 0 takes any free one.")
    ] = 7867,
    store: StoreOption = None,
) -> None:
    """Watch executions, answer pauses and compare steps in a browser."""
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise ConfigurationError(f"the studio needs {', '.join(missing)}: install Quoral with its extra 'studio'")
    from quoral.studio.server import Studio
    from quoral.web.listening import listen

    async def serve() -> None:
        with listen(port) as listener:
            async with existing_app(store, or_empty=True) as app, AsyncExitStack() as later:
                server = Studio(app, listener)

                async def show_first_run() -> None:
                    await wait_for_default_store()
                    try:
                        server.show(await later.enter_async_context(existing_app(None)))
                    except QuoralError as error:
                        say(f"{error}. Start the studio again once that is mended")

                if app.store.address == NO_STORE_YET:
                    later.callback(asyncio.create_task(show_first_run()).cancel)
                say(f"serving {app.store.address} until Ctrl-C, at:")
                print(server.address, flush=True)
                collector = asyncio.create_task(server.collect_garbage_between_requests())
                try:
                    await server.serve()
                finally:
                    collector.cancel()

    with suppress(KeyboardInterrupt):
        asyncio.run(serve())
