"""The token, the limits and stopping."""

import asyncio
import re

import httpx2
import openai
import pytest

from quoral import App, ConfigurationError
from quoral.server import create_app
from tests.server.shop import bill, vote
from tests.support.model_server import Say

CHAT = "/v1/chat/completions"
ASK = {"model": "talk", "messages": [{"role": "user", "content": "x"}]}


async def test_every_route_needs_the_token(served):
    paths = (await served.http.get("/openapi.json")).json()["paths"]
    routes = [(method, re.sub(r"\{\w+\}", "x", path)) for path, methods in paths.items() for method in methods]
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/nothing")]:
        for given in ("", "Bearer wrong", served.sdk.api_key):
            response = await served.http.request(method, path, headers={"authorization": given})
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        await served.sdk.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("variable", [None, "", "from-the-environment"])
async def test_without_the_variable_a_token_is_made_and_printed(variable, monkeypatch, capsys):
    monkeypatch.delenv("QUORAL_API_TOKEN", raising=False)
    if variable is not None:
        monkeypatch.setenv("QUORAL_API_TOKEN", variable)
    site = create_app(App(store="memory", workflows=[bill]))
    printed = re.findall(r"QUORAL_API_TOKEN=(\S{32})", capsys.readouterr().err)

    assert bool(printed) != bool(variable)
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(site), base_url="http://site") as http:
        assert (await http.get("/v1/models", headers={"authorization": "Bearer "})).status_code == 401
        assert (await http.get("/v1/models", headers={"authorization": f"Bearer {variable or printed[0]}"})).is_success


async def test_a_site_that_cannot_work_is_refused_at_its_start(monkeypatch):
    monkeypatch.delenv("QUORAL_MODEL", raising=False)
    with pytest.raises(ConfigurationError, match="nothing to serve"):
        create_app(App(store="memory"), token="t")
    with pytest.raises(ConfigurationError, match="token"):
        create_app(App(store="memory", workflows=[bill]), token="")
    site = create_app(App(store="memory", workflows=[vote]), token="t")
    with pytest.raises(ConfigurationError, match="model"):
        async with site.router.lifespan_context(site):
            pass


async def test_a_large_body_is_refused_whether_or_not_it_states_its_length(serve):
    async def pieces():
        for _ in range(20):
            yield b" " * 100

    served = await serve(max_body_bytes=1000)
    for content in (b" " * 1001, pieces()):
        response = await served.http.post(CHAT, content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


async def test_requests_past_the_limit_are_refused_until_one_ends(serve, model):
    served, model.replies = await serve(max_requests=1), Say(hangs=True)
    request = asyncio.create_task(served.http.post(CHAT, json=ASK))
    await model.has_seen(1)
    refused = await served.http.get("/v1/models")
    request.cancel()
    await model.requests[0].closed.wait()

    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert (await served.http.get("/v1/models")).is_success


async def test_executions_in_the_background_are_limited_and_can_still_be_cancelled(serve, model):
    served, model.replies = await serve(max_requests=2), Say(hangs=True)
    path = "/v1/workflows/talk/executions"
    statuses = [(await served.http.post(path, json={"input": "x", "id": id})).status_code for id in "abc"]

    assert statuses == [202, 202, 429]
    assert (await served.http.post("/v1/executions/a/cancel")).status_code == 200


async def test_an_unexpected_error_is_logged_and_not_shown(served, monkeypatch, caplog):
    monkeypatch.setattr(served.app.store, "summary", lambda _: {}["private detail"])
    response = await served.http.get("/v1/executions/x")

    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "private detail" in caplog.text and "private detail" not in response.text


async def test_a_stop_lets_requests_end_and_closes_event_streams(serve, model):
    release = asyncio.Event()

    async def reply(_):
        await release.wait()
        return Say("late")

    served, model.replies = await serve(grace=60), reply
    request = asyncio.create_task(served.http.post(CHAT, json=ASK))
    await model.has_seen(1)
    (row,) = await served.app.store.summaries()
    async with served.http.stream("GET", f"/v1/executions/{row.id}/events") as events:
        served.stop.set()
        await events.aread()
    release.set()

    assert (await request).json()["choices"][0]["message"]["content"] == "late"


async def test_what_outlasts_the_grace_gets_a_503_and_is_finished_by_the_next_server(serve, model):
    first, model.replies = await serve(), [Say(hangs=True), Say("again")]
    request = asyncio.create_task(first.http.post(CHAT, json=ASK))
    await model.has_seen(1)
    first.stop.set()
    response = await request
    second = await serve()
    await model.has_seen(2)

    assert (response.status_code, response.json()["error"]["code"]) == (503, "interrupted")
    assert (await second.only_execution()).output == "again"
