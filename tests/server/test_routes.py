"""Executions, events, pauses and the OpenAPI document."""

import asyncio
import json

import pytest
from fastapi.openapi.models import OpenAPI
from jsonschema import Draft202012Validator

from tests.support.model_server import Say

ORDER = {"unitPrice": 3, "count": 2}
INVOICE = {"netTotal": 6, "grossTotal": 12}


async def begin(served, name, input, **body):
    return await served.http.post(f"/v1/workflows/{name}/executions", json={"input": input, **body})


async def events_of(served, id, **headers):
    text = (await served.http.get(f"/v1/executions/{id}/events", headers=headers)).text
    fields = [dict(line.split(": ", 1) for line in block.split("\n")) for block in text.split("\n\n") if block]
    return [{**each, "data": json.loads(each["data"])} for each in fields]


async def test_an_execution_is_started_read_and_cancelled(served, model):
    model.replies = Say(hangs=True)
    started = await begin(served, "talk", "x")
    path = f"/v1/executions/{started.json()['id']}"
    await model.has_seen(1)

    assert (started.status_code, (await served.http.get(path)).json()["status"]) == (202, "running")
    assert (await served.http.post(f"{path}/cancel")).json()["status"] == "cancelled"
    await model.requests[0].closed.wait()


async def test_values_are_their_types_own_json_in_results_and_events(served):
    response = await begin(served, "bill", ORDER, id="b", wait=True)
    events = {event["event"]: event["data"]["data"] for event in await events_of(served, "b")}

    assert (response.status_code, response.json()["output"]) == (200, INVOICE)
    assert events["execution_started"]["input"] == ORDER
    assert events["step_finished"]["output"] == events["execution_stopped"]["output"] == INVOICE


async def test_the_same_id_or_key_joins_and_another_input_conflicts(served, model):
    for _ in range(2):
        assert (await begin(served, "talk", "x", id="a", wait=True)).json()["output"] == "Paris"
        body, key = {"input": "x", "wait": True}, {"idempotency-key": "k"}
        assert (await served.http.post("/v1/workflows/talk/executions", json=body, headers=key)).is_success

    assert len(model.requests) == 2
    assert (await begin(served, "talk", "y", id="a")).status_code == 409


async def test_a_listing_is_filtered_and_paged(served):
    for number in range(5):
        await begin(served, "bill", ORDER, id=f"e{number}", tags={"customer": "ab"[number % 2]}, wait=True)
    first = (await served.http.get("/v1/executions?tag=customer=a&status=finished&limit=2")).json()
    second = (await served.http.get(f"/v1/executions?tag=customer=a&limit=2&before={first['next']}")).json()

    assert [row["id"] for row in first["data"] + second["data"]] == ["e4", "e2", "e0"]
    assert (second["next"], second["data"][0]["tags"]) == (None, {"customer": "a"})
    assert (await served.http.get("/v1/executions?workflow=vote")).json()["data"] == []


async def test_events_go_on_from_the_last_event_id(served):
    await begin(served, "relay", "x", id="r", wait=True)
    whole = await events_of(served, "r")

    assert [int(event["id"]) for event in whole] == list(range(1, len(whole) + 1))
    assert await events_of(served, "r", **{"last-event-id": "3"}) == whole[3:]


async def test_live_events_hold_the_tokens(served, model):
    release = asyncio.Event()

    async def reply(_):
        await release.wait()
        return Say("A long answer")

    model.replies, text = reply, ""
    await begin(served, "talk", "x", id="t")
    async with served.http.stream("GET", "/v1/executions/t/events") as response:
        async for line in response.aiter_lines():
            release.set()
            if line.startswith("data: ") and (event := json.loads(line[6:]))["type"] == "token":
                assert event["data"]["offset"] == len(text)
                text += event["data"]["text"]
    assert text == "A long answer"


async def test_no_traceback_reaches_a_client(served):
    response = await begin(served, "broken", "x", id="b", wait=True)
    everything = json.dumps(
        [response.json(), await events_of(served, "b"), (await served.http.get("/v1/executions")).json()]
    )

    assert response.json()["status"] == "failed" and "out of stock" in response.json()["error"]["message"]
    assert "shop.py" in (await served.app.get("b")).error_record.format_traceback()
    assert "shop.py" not in everything


async def test_the_reply_to_an_answer_is_the_listed_root_and_not_its_whole_result(served):
    (pause,) = (await begin(served, "approve", ORDER, id="a", wait=True)).json()["pauses"]
    reply = (await served.http.post(f"/v1/pauses/{pause['id']}/answer", json={"answer": True})).json()
    (row,) = (await served.http.get("/v1/executions")).json()["data"]

    assert (reply.keys(), reply["id"]) == (row.keys(), "a") and reply["status"] in ("running", "finished")


async def test_a_pause_is_listed_and_answered_once(served):
    await begin(served, "approve", ORDER, id="other", wait=True)
    paused = (await begin(served, "approve", ORDER, id="a", tags={"customer": "acme"}, wait=True)).json()
    (pause,) = (await served.http.get("/v1/pauses?tag=customer=acme")).json()["data"]

    async def answer(value):
        return (await served.http.post(f"/v1/pauses/{pause['id']}/answer", json={"answer": value})).status_code

    assert paused["pauses"] == [pause] and pause["input"] == INVOICE
    assert await answer("perhaps") == 400
    assert await answer(True) in (200, 202)
    assert await answer(False) == 409
    assert (await events_of(served, "a"))[-1]["data"]["data"]["output"] == "sent"


async def test_bad_requests_are_refused_in_one_shape_that_names_the_cause(served):
    start = "/v1/workflows/bill/executions"
    cases = [
        ("GET", "/v1/executions/nope", None, 404, "nope"),
        ("GET", "/v1/executions/nope/events", None, 404, "nope"),
        ("POST", "/v1/executions/nope/cancel", None, 404, "nope"),
        ("POST", "/v1/pauses/nope/answer", b'{"answer": 1}', 404, "nope"),
        ("GET", "/v1/executions/a%00b", None, 400, "control"),
        ("GET", "/v1/executions?limit=0", None, 400, "limit"),
        ("GET", "/v1/executions?tag=plain", None, 400, "NAME=VALUE"),
        ("GET", "/v1/executions/x/events?after=soon", None, 400, "after"),
        ("POST", "/v1/workflows/nope/executions", b"{}", 404, "openapi.json"),
        ("POST", start, b"{", 400, "JSON"),
        ("POST", start, b'{"id": "\xff"}', 400, "JSON"),
        ("POST", start, b"{}", 400, "input"),
        ("POST", start, b'{"input": {"count": 1}}', 400, "unitPrice"),
        ("POST", start, b'{"input": {"unitPrice": 1}, "tgas": {}}', 400, "tgas"),
        ("POST", start, b'{"input": {"unitPrice": 1}, "id": ""}', 400, "id"),
        ("POST", start, b'{"input": {"unitPrice": 1}, "thread": ""}', 400, "thread"),
        ("POST", start, b'{"input": {"unitPrice": 1}, "tags": {"a b": "c"}}', 400, "tag"),
        ("POST", "/v1/chat/completions", b'{"a":' * 100_000, 400, "JSON"),
    ]
    for method, path, body, status, cause in cases:
        response = await served.http.request(method, path, content=body)
        assert (path, response.status_code) == (path, status), response.text
        assert cause in response.json()["error"]["message"] and "q.db" not in response.text
    assert await served.app.store.summaries() == []


@pytest.mark.parametrize(("name", "status"), [("bill", "finished"), ("approve", "paused")])
async def test_the_openapi_document_is_typed_from_the_workflows(name, status, served):
    document = (await served.http.get("/openapi.json")).json()
    operation = document["paths"][f"/v1/workflows/{name}/executions"]["post"]

    def fits(part, value):
        return Draft202012Validator(document | part["content"]["application/json"]["schema"]).is_valid(value)

    OpenAPI.model_validate(document)
    body = (await begin(served, name, ORDER, wait=True)).json()
    described = document["components"]["schemas"]["quoral.ExecutionBody"]["properties"]
    assert fits(operation["requestBody"], {"input": ORDER}) and not fits(operation["requestBody"], {"input": {}})
    assert fits(operation["responses"]["200"], body) and not fits(operation["responses"]["200"], body | {"output": 1})
    assert (body["status"], set(body)) == (status, set(described))
    assert set(body["spend"]) == set(document["components"]["schemas"]["quoral.SpendBody"]["properties"])
    for path in ("/v1/executions", "/v1/pauses"):
        assert fits(document["paths"][path]["get"]["responses"]["200"], (await served.http.get(path)).json())
