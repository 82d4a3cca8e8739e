import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import httpx2
import openai
import pytest

from quoral import App, seconds
from quoral.server import create_app
from quoral.server.process import serve_site
from quoral.web.listening import listen, url_of
from tests.server.shop import WORKFLOWS
from tests.support.model_server import ModelServer, Say

TOKEN = "token-of-the-tests-0123456789"


@dataclass
class Served:
    app: App
    url: str
    http: httpx2.AsyncClient
    sdk: openai.AsyncOpenAI
    stop: asyncio.Event

    async def only_execution(self):
        """Its result, once it has stopped."""
        (row,) = await self.app.store.summaries()
        async for _ in self.app.handle(row.id).events():
            pass
        return await self.app.get(row.id)


@pytest.fixture
async def model():
    async with ModelServer(Say("Paris")) as server:
        yield server


@pytest.fixture
async def serve(model, tmp_path):
    """Starts a server on loopback, whose agents call `model`."""

    @asynccontextmanager
    async def running(grace=0, **limits):
        app = App(store=f"sqlite:///{tmp_path}/q.db", model=f"small@{model.url}", workflows=WORKFLOWS)
        site, stop, ready = (
            create_app(app, token=TOKEN, grace=seconds(grace), **limits),
            asyncio.Event(),
            asyncio.Event(),
        )
        with listen(0) as listener:
            url = url_of(listener)
            task = asyncio.create_task(serve_site(site, listener, stop=stop, grace=seconds(grace), on_ready=ready.set))
            await ready.wait()
            async with (
                httpx2.AsyncClient(base_url=url, headers={"authorization": f"Bearer {TOKEN}"}, trust_env=False) as http,
                openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=TOKEN) as sdk,
            ):
                yield Served(app, url, http, sdk, stop)
            stop.set()
            await task

    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(running(**options))


@pytest.fixture
async def served(serve):
    return await serve()
