"""Cancelling and retrying in a browser, on each store and dispatcher."""

import asyncio
import secrets

import pytest
from playwright.async_api import expect

from quoral import App, Question, Workflow, action, start
from tests.support.servers import Postgres, Temporal, shared


@pytest.fixture(
    params=[
        pytest.param("sqlite", marks=pytest.mark.browser),
        pytest.param("postgres", marks=pytest.mark.fleet),
        pytest.param("temporal", marks=pytest.mark.fleet),
    ]
)
def backend(request):
    return request.param


@pytest.fixture
def address(backend, address):
    return address if backend == "sqlite" else shared(Postgres).fresh_address()


@pytest.fixture
def studio_options(backend, monkeypatch, tmp_path):
    if backend != "temporal":
        return {}
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", f"queue-{secrets.token_hex(6)}")
    return {"temporal": shared(Temporal).address}


async def test_an_execution_and_its_pending_retry_are_cancelled_and_a_later_retry_runs(page, address, studio_options):
    runs = []

    @action
    async def wait(text: str) -> str:
        runs.append(text)
        if len(runs) == 1:
            await asyncio.Event().wait()
        return text

    flow = Workflow("waiting", start(str).to(wait).to(Question("go_on", input=str, output=bool)).finish(bool))
    status = page.locator("h1 .badge")

    async def cancel(what):
        await page.get_by_text("Cancel…").click()
        await page.get_by_role("button", name=f"Cancel the {what}").click()
        await expect(status).to_have_text(["cancelled"])

    async with App(store=address, workflows=[flow], **studio_options) as app:
        worker = asyncio.create_task(app.serve(stop=(stop := asyncio.Event())))
        await app.start(flow, "go", id="run")
        await page.goto("execution?id=run")
        await expect(page.locator(".q-step .q-state")).to_have_text(["running"])
        await cancel("execution")
        stop.set()
        await worker

    await page.get_by_role("button", name="Retry").click()
    await expect(status).to_have_text(["cancelled", "retry pending"])
    await cancel("retry")

    async with App(store=address, workflows=[flow], **studio_options) as app:
        assert (await app.store.summary("run")).is_at_rest
        worker = asyncio.create_task(app.serve(stop=(stop := asyncio.Event())))
        await page.get_by_role("button", name="Retry").click()
        await expect(status).to_have_text(["paused"])
        stop.set()
        await worker
    assert runs == ["go", "go"]
