import asyncio
import shutil
from contextlib import suppress

import httpx2
import pytest

from quoral import App, QuoralError
from quoral.studio.server import Studio
from quoral.studio.site import make_site
from quoral.testing import VirtualClock
from quoral.web.listening import listen
from tests.studio.samples import script

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def address(tmp_path):
    return f"sqlite:///{tmp_path}/quoral.db"


@pytest.fixture
def run(address):
    """Runs a workflow in an app of its own, as another process would, and gives its result however it ends."""

    async def run(workflow, input, id="run", **options):
        async with App(store=address, model=script(), clock=VirtualClock(autojump=True)) as app:
            with suppress(QuoralError):
                await app.execute(workflow, input, id=id, **options)
            return await app.get(id)

    return run


@pytest.fixture
async def viewer(address):
    """An app with no workflow's code."""
    async with App(store=address, clock=VirtualClock()) as app:
        yield app


@pytest.fixture
async def client(viewer):
    transport = httpx2.ASGITransport(make_site(viewer, "token"))
    async with httpx2.AsyncClient(
        transport=transport, base_url="http://127.0.0.1:7867/token/", follow_redirects=True
    ) as client:
        yield client


@pytest.fixture
def studio_options():
    """More options for the app behind `page`."""
    return {}


@pytest.fixture
async def page(address, studio_options):
    """A browser on the studio. The test fails on a script error, a breach of the policy or a request elsewhere."""
    from playwright.async_api import async_playwright, expect

    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on the PATH"
    expect.set_options(timeout=30_000)
    async with App(store=address, **studio_options) as app, async_playwright() as playwright:
        studio, faults = Studio(app, listen(0)), []
        serving = asyncio.create_task(studio.serve())
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = await browser.new_page(base_url=studio.address, viewport={"width": 1100, "height": 400})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(studio.address) or faults.append(request.url))
        yield page
        await browser.close()
        studio.stop()
        await serving
    assert faults == []
