"""One customer's requests neither reach nor hold up another's."""

import asyncio

import pytest

from quoral.engine.admission import CONNECTED_ID_PREFIX
from tests.server.shop import talk
from tests.server.test_chat import conversation, user
from tests.server.test_routes import ORDER, begin
from tests.support.model_server import Say


async def chat(served, name="talk", text="x", key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return await served.http.post(
        "/v1/chat/completions", json={"model": name, "messages": user(text), **body}, headers=headers
    )


def refusal(response):
    return response.status_code, response.json()["error"]["param"]


@pytest.mark.parametrize("own", [{"thread": "a"}, {"tags": {"plan": "a"}}, {"budget": {"calls": 9, "key": "a"}}])
async def test_a_repeat_that_leaves_something_out_gets_nobody_elses_answer(own, served):
    for ask in (
        lambda **body: chat(served, key="1", **body),
        lambda **body: begin(served, "talk", "x", id="1", **body),
    ):
        assert [(await ask(**body)).is_success for body in (own, own)] == [True, True]
        assert (await ask()).status_code == 409


async def test_an_id_does_not_give_an_answer_that_another_history_shaped(served):
    await begin(served, "talk", "x", id="1", history=user("secret"), wait=True)
    assert (await begin(served, "talk", "x", id="1")).status_code == 409


async def test_a_thread_is_not_read_by_another_customer(served, model):
    await chat(served, thread="t", tags={"customer": "a", "request": "1"})
    for tags in ({"customer": "b"}, None):
        assert refusal(await chat(served, thread="t", tags=tags)) == (409, "thread")
        assert refusal(await begin(served, "talk", "x", thread="t", tags=tags)) == (409, "thread")
    assert (await chat(served, thread="t", tags={"customer": "a", "request": "2"})).is_success
    assert len(model.requests) == 2


async def test_what_waits_behind_a_pause_takes_no_room_and_runs_later(serve, model):
    served = await serve(max_requests=2)
    (pause,) = (await begin(served, "approve", ORDER, thread="a", wait=True)).json()["pauses"]
    for id in "123":
        assert (await begin(served, "talk", id, id=id, thread="a", wait=True)).json()["status"] == "queued"
    assert refusal(await chat(served, text="refused", thread="a")) == (409, "thread")
    assert (await chat(served, text="other", thread="b")).is_success

    answered = await served.http.post(f"/v1/pauses/{pause['id']}/answer", json={"answer": True})
    await served.app.handle("3").result()
    assert answered.json()["status"] in ("running", "finished")
    assert [conversation(seen)[-1][1] for seen in model.requests] == ["other", "1", "2", "3"]


async def test_a_listing_refuses_a_filter_or_cursor_that_it_cannot_apply(served):
    for thread in "ab":
        await begin(served, "bill", ORDER, id=thread, thread=thread, wait=True)
    for query in (
        "executions?tags=c=b",
        "pauses?tags=c=b",
        "executions?thread=",
        "executions?before=x",
        "pauses?after=x",
    ):
        assert refusal(await served.http.get(f"/v1/{query}")) == (400, query.split("?")[1].split("=")[0])
    assert [row["id"] for row in (await served.http.get("/v1/executions?thread=b")).json()["data"]] == ["b"]


async def test_a_retry_with_a_larger_budget_pays_only_for_what_is_left(served, model):
    assert '"retry": true' in (await chat(served, "relay", key="k", budget={"calls": 1})).json()["error"]["message"]
    assert (await chat(served, "relay", key="k", budget={"calls": 5}, retry=True)).is_success
    await begin(served, "relay", "x", id="r", budget={"calls": 1}, wait=True)
    retried = await begin(served, "relay", "x", id="r", budget={"calls": 5}, retry=True)

    assert retried.json()["status"] in ("running", "finished")
    assert (await served.app.handle("r").result()).output == "Paris"
    assert len(model.requests) == 4


async def test_a_chat_that_lost_its_client_with_its_server_stays_out_of_its_thread(serve, model):
    first, model.replies = await serve(), [Say(hangs=True), Say("again")]
    request = asyncio.create_task(chat(first, thread="t"))
    await model.has_seen(1)
    first.stop.set()
    assert (await request).status_code == 503

    assert (await chat(await serve(), thread="t")).is_success
    assert [conversation(seen)[1:] for seen in model.requests] == [[("user", "x")]] * 2


async def test_a_worker_cancels_such_a_chat_if_its_server_could_not(served, model):
    model.replies, id = Say(hangs=True), CONNECTED_ID_PREFIX + "1"
    running = asyncio.create_task(served.app.execute(talk, "x", id=id, thread="t"))
    await model.has_seen(1)
    running.cancel()
    while not (result := await served.app.get(id)).status.has_ended:
        await asyncio.sleep(0.01)
    assert (result.status, len(model.requests)) == ("cancelled", 1)


async def test_a_chat_that_waited_in_its_thread_is_answered_while_its_server_lives(serve, model):
    first, second, release = await serve(), await serve(), asyncio.Event()

    async def reply(_):
        await release.wait()
        return Say("hello")

    model.replies = reply
    ahead = asyncio.create_task(chat(first, thread="t"))
    await model.has_seen(1)
    behind = asyncio.create_task(chat(second, thread="t"))
    while not any(each.status == "queued" for each in await first.app.store.summaries()):
        await asyncio.sleep(0.01)
    release.set()
    assert [(await request).status_code for request in (ahead, behind)] == [200, 200]


async def test_what_would_be_dropped_or_misread_is_refused_by_name(served):
    system = {"role": "system", "content": "Hush."}
    cases = [
        ("messages", {"model": "broken", "messages": [system, *user("x")]}),
        ("messages", {"messages": user("m1") + user("m2"), "thread": "t"}),
        ("messages[0].name", {"messages": [{"role": "user", "content": "x", "name": "ann"}]}),
        ("tags", {"metadata": {"customer": "a"}, "tags": {"customer": "b"}}),
        ("metadata", {"metadata": {"order id": "1"}}),
        ("thread", {"thread": ""}),
        ("budget", {"budget": {"usd": 1}}),
        ("retry", {"retry": True}),
    ]
    for param, body in cases:
        assert refusal(await chat(served, **body)) == (400, param)
    assert refusal(await begin(served, "talk", "x", id="..")) == (400, "id")
    assert "'customer'" in (await begin(served, "talk", "x", tags={"customer": 7})).json()["error"]["message"]
    assert await served.app.store.summaries() == []


async def test_listeners_cannot_lock_out_a_cancel(serve, model):
    served, model.replies = await serve(max_requests=1), Say(hangs=True)
    await begin(served, "talk", "x", id="a")
    async with served.http.stream("GET", "/v1/executions/a/events"):
        assert (await served.http.post("/v1/executions/a/cancel")).status_code == 200


async def test_the_openapi_document_types_chats_streams_and_answers(served):
    document = (await served.http.get("/openapi.json")).json()
    completion = document["paths"]["/v1/chat/completions"]["post"]
    schemas = document["components"]["schemas"]

    assert set(schemas["quoral.ChatCompletion"]["properties"]) == set((await chat(served)).json())
    assert set(completion["responses"]["200"]["content"]) == {"application/json", "text/event-stream"}
    assert completion["parameters"][0]["name"] == "Idempotency-Key"
    assert "text/event-stream" in document["paths"]["/v1/executions/{id}/events"]["get"]["responses"]["200"]["content"]
    assert {"title": "approve/ok", "type": "boolean"} in schemas["quoral.AnswerBody"]["properties"]["answer"]["anyOf"]


@pytest.mark.parametrize("name", ["cascade", "hedge"])
async def test_a_cascade_and_a_hedge_are_served(name, served, model):
    assert (await chat(served, name)).json()["choices"][0]["message"]["content"] == "Paris"
    assert len(model.requests) == 1


async def test_a_retry_with_a_budget_without_a_key_keeps_the_keyed_one(served, model):
    await begin(served, "panel", "x", id="r", budget={"calls": 2, "key": "acme"}, wait=True)
    retried = await begin(served, "panel", "x", id="r", budget={"calls": 50}, retry=True, wait=True)
    other = await begin(served, "panel", "x", id="r", budget={"calls": 50, "key": "initech"}, retry=True)

    assert "The budget of 'acme'" in retried.text
    assert other.status_code == 409 and len(model.requests) == 2
