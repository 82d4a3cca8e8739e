from contextlib import suppress

import httpx2
import pytest

from quoral import App, QuoralError
from quoral.studio.site import make_site
from quoral.testing import VirtualClock
from tests.studio.samples import script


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
