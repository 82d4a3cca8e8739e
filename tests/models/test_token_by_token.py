"""Streams whose events arrive one by one, most of which listeners hear before Pydantic AI reads them."""

import asyncio
import json
import random
import re

import pytest

from quoral import Budget, ModelError
from quoral.models import exchange
from quoral.models.providers import deltas, transport
from quoral.models.providers.deltas import DeltaJoiner
from tests.models.flows import alone, app_for, scorer
from tests.models.test_http_client import CHUNKED, completion, replies, serving
from tests.support.model_server import MODELS, Say

ASK = alone(scorer(output=str))
STOP = b"data: %b\n\n" % completion(index=0, delta={}, finish_reason="stop")
WORDS = [*["a", " b", "é", "😀", '"', "\\"] * 4, " ", "\n", "<", ">", "<think>", "</think>", "\u200d", "<\u200d|", "|>"]


@pytest.fixture(autouse=True)
def one_event_per_read(monkeypatch):
    read = transport._ResponseBody.__aiter__

    async def one_by_one(body):
        async for chunk in read(body):
            for event in filter(None, re.split(rb"(?<=\n\n)", chunk)):
                yield event

    monkeypatch.setattr(transport._ResponseBody, "__aiter__", one_by_one)


def event(**delta):
    return b"data: %b\n\n" % completion(index=0, delta=delta)


async def heard_and_output(app):
    handle = await app.start(ASK, "cv")
    heard = [each.data.text async for each in handle.events() if each.type == "token"]
    return heard, (await handle.result()).output


async def test_each_token_is_heard_and_pydantic_ai_reads_few_events(server, wire, monkeypatch):
    read, pieces_of = [], DeltaJoiner.pieces_of
    monkeypatch.setattr(DeltaJoiner, "pieces_of", lambda *given, **kind: read.append(1) or pieces_of(*given, **kind))
    text = 'a"b\\é😀\nc' * 20
    server.replies = Say(text)
    async with app_for(wire) as app:
        assert await heard_and_output(app) == ([text[at : at + 4] for at in range(0, len(text), 4)], text)
    assert len(read) <= 3


async def test_a_token_is_heard_before_the_next_is_sent():
    words, heard = ["a", " b", " c", " d"], asyncio.Queue()

    async def answer(reader, writer):
        writer.write(CHUNKED)
        for word in words:
            writer.write(b"%x\r\n%b\r\n" % (len(event(content=word)), event(content=word)))
            assert await heard.get() == word
        writer.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(STOP), STOP))
        await reader.read()

    async with serving(answer) as (url, _), app_for(f"m@{url}/v1") as app:
        handle = await app.start(ASK, "cv")
        async for each in handle.events():
            if each.type == "token":
                heard.put_nowait(each.data.text)
        assert (await handle.result()).output == "a b c d"


@pytest.mark.parametrize("seed", range(3))
async def test_hearing_early_changes_neither_what_is_heard_nor_the_answer(seed, server, monkeypatch):
    draw = random.Random(seed)
    async with app_for(MODELS["chat"]) as app:
        for _ in range(10):
            words = [draw.choice(["a", "<think>", " ", "<"]), *draw.choices(WORDS, k=30), "</think>", "a", "b", "c"]
            fields = draw.choices(["content", "reasoning_content"], [15, 1], k=len(words) - 3) + ["content"] * 3
            events = [
                event(**{name: word}) + b": ping\n\n" * (draw.random() < 0.1)
                for name, word in zip(fields, words, strict=True)
            ]
            server.replies = Say(raw=b"".join(events) + STOP, headers={"content-type": "text/event-stream"})
            outcomes = []
            for most in (0, 5, 4096):
                monkeypatch.setattr(deltas, "_MAX_HELD_CHARACTERS", most)
                outcomes.append(await heard_and_output(app))
            assert outcomes[0] == outcomes[1] == outcomes[2], words


async def test_an_answer_that_passes_the_limit_while_it_is_held_is_refused(monkeypatch):
    monkeypatch.setattr(exchange, "MAX_VALUE_BYTES", 1_000)
    stream = event(content="a" * 100) * 12 + STOP
    async with (
        serving(replies(stream, b"content-type: text/event-stream\r\n")) as (url, _),
        app_for(f"m@{url}/v1") as app,
    ):
        with pytest.raises(ModelError, match="over the limit of 1,000 bytes"):
            await app.execute(ASK, "cv", budget=Budget(tokens=100_000))


def test_text_that_is_held_when_the_stream_ends_is_passed_on():
    heard = []
    joiner = DeltaJoiner(heard.append)
    assert joiner.join(event(content="a")) == event(content="a")
    assert joiner.pieces_of("a", is_answer_text=True) == ["a"]
    assert joiner.join(event(content="b")) == joiner.join(event(content="c")) == b"" and heard == ["b", "c"]
    assert json.loads(joiner.flush()[6:]) == json.loads(event(content="bc")[6:])
