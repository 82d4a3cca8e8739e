"""Chat Completions, through the real OpenAI SDK and LangChain."""

import asyncio
import json

import openai
import pytest
from pydantic import BaseModel, Field

from quoral.server import chat, streams
from tests.support.model_server import Say


class Bill(BaseModel):
    netTotal: int
    grossTotal: int


def user(text):
    return [{"role": "user", "content": text}]


def held(release, text="Paris"):
    async def reply(_):
        await release.wait()
        return Say(text)

    return reply


def conversation(seen):
    return [(message["role"], message["content"]) for message in seen.body["messages"]]


async def test_each_workflow_is_a_model(served):
    assert [model.id async for model in served.sdk.models.list()][:2] == ["vote", "panel"]
    assert (await served.sdk.models.retrieve("bill")).object == "model"
    with pytest.raises(openai.NotFoundError, match="there are: vote") as caught:
        await served.sdk.chat.completions.create(model="gpt", messages=user("x"))
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


async def test_the_usage_is_the_sum_of_all_calls(served):
    reply = await served.sdk.chat.completions.create(model="panel", messages=user("Capital?"))

    assert json.loads(reply.choices[0].message.content) == ["Paris"] * 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (60, 30, 90)
    assert (await served.app.get(reply.id)).input == "Capital?"


@pytest.mark.parametrize("head_seconds", [0, 60])
async def test_a_stream_has_only_the_winners_answer(head_seconds, served, model, monkeypatch):
    monkeypatch.setattr(chat, "HEAD_SECONDS", head_seconds)
    model.replies = [Say("Lyon"), Say("Paris"), Say("Paris")]
    stream = await served.sdk.chat.completions.create(
        model="vote", messages=user("Capital?"), stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]

    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Paris"
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert last.usage.total_tokens == (await served.app.get(last.id)).spend.tokens > 0


async def test_a_silent_stream_is_kept_alive(served, model, monkeypatch):
    monkeypatch.setattr(chat, "HEAD_SECONDS", 0)
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    model.replies = held(release := asyncio.Event())
    body, lines = {"model": "talk", "messages": user("x"), "stream": True}, []
    async with served.http.stream("POST", "/v1/chat/completions", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith(":"):
                release.set()
            lines += [line] if line else []
    assert lines[-1] == "data: [DONE]"


async def test_earlier_messages_and_the_system_one_are_the_history(served, model):
    earlier = [("system", "Be French."), ("assistant", "Bonjour"), ("user", "Hi"), ("assistant", "Salut")]
    messages = [{"role": role, "content": text} for role, text in earlier]
    await served.sdk.chat.completions.create(model="relay", messages=messages + user([{"type": "text", "text": "So?"}]))
    reader, other = map(conversation, model.requests)

    assert [message for message in reader if message[1] != "Answer briefly."] == [*earlier, ("user", "So?")]
    assert other == [("system", "Polish it."), ("user", "Paris")]


@pytest.mark.parametrize("text", ['"quoted"', "42", '{"a": 1}', "null", " line\n\u2028", "{braces}"])
async def test_text_stays_text_both_ways(text, served, model):
    model.replies = Say(f"<{text}>")
    reply = await served.sdk.chat.completions.create(model="talk", messages=user(text))

    assert (await served.app.get(reply.id)).input == text
    assert reply.choices[0].message.content == f"<{text}>"


async def test_a_typed_workflow_takes_json_and_gives_its_types_own_json(served):
    reply = await served.sdk.chat.completions.create(model="bill", messages=user('{"unitPrice": 3, "count": 2}'))
    assert json.loads(reply.choices[0].message.content) == {"netTotal": 6, "grossTotal": 12}

    with pytest.raises(openai.BadRequestError, match=r"unitPrice.*as JSON"):
        await served.sdk.chat.completions.create(model="bill", messages=user("{}"))


async def test_a_response_format_is_honoured_only_if_the_output_meets_it(served):
    class Other(BaseModel):
        colour: str

    class Retyped(Bill):
        netTotal: str

    class Large(Bill):
        netTotal: int = Field(ge=100)

    parse, order = served.sdk.chat.completions.parse, user('{"unitPrice": 3}')
    for name, wanted in (("bill", Other), ("vote", Bill), ("bill", Retyped)):
        with pytest.raises(openai.BadRequestError, match="response_format"):
            await parse(model=name, messages=order, response_format=wanted)
    assert await served.app.store.summaries() == []

    assert (await parse(model="bill", messages=order, response_format=Bill)).choices[0].message.parsed.grossTotal == 6
    with pytest.raises(openai.BadRequestError, match="netTotal"):
        await parse(model="bill", messages=order, response_format=Large)


async def test_what_cannot_be_honoured_is_refused_by_name_before_anything_runs(served):
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    cases = {
        "temperature": {"temperature": 0},
        "max_completion_tokens": {"max_completion_tokens": 5},
        "n": {"n": 2},
        "tools": {"tools": [{"type": "function", "function": {"name": "f"}}]},
        "store": {"store": False},
        "made_up": {"made_up": 1},
        "stream": {"stream": "yes"},
        "budget": {"budget": {}},
        "messages": {"messages": [*user("x"), {"role": "assistant", "content": "The"}]},
        "messages[0].role": {"messages": [{"role": "tool", "content": "1"}, *user("x")]},
        "messages[0].content[0]": {"messages": user(picture)},
    }
    for name, extra in cases.items():
        with pytest.raises(openai.BadRequestError) as caught:
            await served.sdk.chat.completions.create(model="vote", messages=user("x"), extra_body=extra)
        assert caught.value.param == name
    assert await served.app.store.summaries() == []

    await served.sdk.chat.completions.create(model="talk", messages=user("x"), n=1, temperature=None, tools=[])


@pytest.mark.parametrize(("stream", "head_seconds"), [(False, 60), (True, 60), (True, 0)])
async def test_a_failure_has_openais_shape_and_the_sdk_does_not_pay_for_it_again(
    stream, head_seconds, served, monkeypatch
):
    monkeypatch.setattr(chat, "HEAD_SECONDS", head_seconds)
    with pytest.raises(openai.APIError, match="out of stock") as caught:
        async for _ in await served.sdk.chat.completions.create(model="broken", messages=user("x"), stream=stream):
            pass

    assert caught.value.code == "step.failed" and "shop.py" not in str(caught.value.body)
    assert len(await served.app.store.summaries()) == 1


async def test_a_providers_refusal_is_a_502_and_no_worker_goes_on_for_a_client_that_has_its_error(served, model):
    model.replies = Say("no such key", status=401)
    with pytest.raises(openai.InternalServerError, match="no such key") as caught:
        await served.sdk.chat.completions.create(model="talk", messages=user("x"))
    while not (await served.app.get(caught.value.request_id)).status.has_ended:
        await asyncio.sleep(0.01)

    assert (caught.value.status_code, len(model.requests)) == (502, 1)


async def test_a_pause_is_an_error_and_a_keyed_repeat_gets_the_answer_later(served):
    request = {"model": "approve", "messages": user('{"unitPrice": 1}'), "extra_headers": {"Idempotency-Key": "k"}}
    with pytest.raises(openai.ConflictError, match="waits for a person") as caught:
        await served.sdk.chat.completions.create(**request)
    await served.app.answer((await served.app.get(caught.value.request_id)).pauses[0].id, True)

    assert (await served.sdk.chat.completions.create(**request)).choices[0].message.content == "sent"


@pytest.mark.parametrize(("stream", "head_seconds"), [(False, 60), (True, 60), (True, 0)])
async def test_a_client_that_leaves_stops_the_spending(stream, head_seconds, served, model, monkeypatch):
    monkeypatch.setattr(chat, "HEAD_SECONDS", head_seconds)
    model.replies = Say(hangs=True)
    body = {"model": "relay", "messages": user("x"), "stream": stream}
    request = asyncio.create_task(served.http.post("/v1/chat/completions", json=body))
    await model.has_seen(1)
    request.cancel()
    await model.requests[0].closed.wait()

    assert (await served.only_execution()).status == "cancelled"
    assert len(model.requests) == 1


async def test_with_a_key_the_execution_outlives_its_client_and_repeats_join_it(served, model):
    model.replies = held(release := asyncio.Event())

    def ask(messages):
        key = {"Idempotency-Key": "order-1"}
        return served.sdk.chat.completions.create(model="relay", messages=messages, extra_headers=key)

    first = asyncio.create_task(ask(user("x")))
    await model.has_seen(1)
    first.cancel()
    await asyncio.wait([first])
    repeats = asyncio.gather(ask(user("x")), ask(user("x")))
    for other in (user("y"), [{"role": "system", "content": "Hush."}, *user("x")]):
        with pytest.raises(openai.ConflictError):
            await ask(other)
    release.set()
    replies = [*await repeats, await ask(user("x"))]

    assert len({(reply.id, reply.choices[0].message.content, reply.usage.total_tokens) for reply in replies}) == 1
    assert len(model.requests) == 2


async def test_a_key_does_not_give_an_answer_that_another_history_shaped(served):
    request = {"model": "talk", "extra_headers": {"Idempotency-Key": "k"}}
    await served.sdk.chat.completions.create(messages=[{"role": "system", "content": "Hush."}, *user("x")], **request)
    with pytest.raises(openai.ConflictError, match="history"):
        await served.sdk.chat.completions.create(messages=user("x"), **request)


async def test_user_and_metadata_are_tags(served):
    reply = await served.sdk.chat.completions.create(
        model="talk", messages=user("x"), user="ann", metadata={"customer": "acme"}
    )
    assert (await served.app.get(reply.id)).tags == {"user": "ann", "customer": "acme"}


async def test_an_exhausted_keyed_budget_is_a_429_that_says_when_it_renews(served, model):
    budget = {"budget": {"calls": 1, "key": "acme", "per": "day"}}
    await served.sdk.chat.completions.create(model="talk", messages=user("x"), extra_body=budget)
    with pytest.raises(openai.RateLimitError) as caught:
        await served.sdk.chat.completions.create(model="talk", messages=user("x"), extra_body=budget)

    assert 0 < int(caught.value.response.headers["retry-after"]) <= 86_400
    assert len(model.requests) == 1


async def test_a_thread_keeps_the_conversation_on_the_server(served, model):
    for text in ("one", "two"):
        await served.sdk.chat.completions.create(model="talk", messages=user(text), extra_body={"thread": "t"})

    assert conversation(model.requests[1])[1:] == [("user", "one"), ("assistant", "Paris"), ("user", "two")]


async def test_a_client_that_leaves_while_it_waits_for_its_thread_runs_nothing(served, model):
    model.replies = held(release := asyncio.Event())

    def ask(text):
        request = served.sdk.chat.completions.create(model="talk", messages=user(text), extra_body={"thread": "t"})
        return asyncio.create_task(request)

    first = ask("one")
    await model.has_seen(1)
    leaver = ask("two")
    while len(await served.app.store.summaries()) < 2:
        await asyncio.sleep(0.01)
    leaver.cancel()
    while not await served.app.store.summaries(status="cancelled"):
        await asyncio.sleep(0.01)
    last = ask("three")
    release.set()
    await asyncio.gather(first, last)

    assert [conversation(seen)[-1][1] for seen in model.requests] == ["one", "three"]


async def test_langchain_invokes_streams_and_parses(served, model):
    from langchain_openai import ChatOpenAI

    def llm(name, **options):
        return ChatOpenAI(model=name, base_url=f"{served.url}/v1", api_key=served.sdk.api_key, **options)

    def use():
        reply = llm("relay").invoke([("system", "Be brief."), ("human", "Capital?")])
        first, *rest = llm("relay", stream_usage=True).stream("Capital?")
        return reply, sum(rest, first), llm("bill").with_structured_output(Bill).invoke('{"unitPrice": 2}')

    reply, streamed, parsed = await asyncio.to_thread(use)

    assert (reply.content, reply.usage_metadata["total_tokens"]) == ("Paris", 60)
    assert (streamed.content, streamed.usage_metadata["total_tokens"]) == ("Paris", 60)
    assert parsed == Bill(netTotal=2, grossTotal=4)
    assert ("system", "Be brief.") in conversation(model.requests[0])
