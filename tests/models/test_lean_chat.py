"""A model given by name takes a shorter path through the SDK. It must answer as Pydantic AI's own path does."""

import json
import random

import pytest
from pydantic_ai.models import infer_model

from quoral import ModelError, minutes
from quoral.journal.events import CallEnded, PartRecorded
from tests.models.flows import alone, app_for, scorer
from tests.support.model_server import KEY, MODELS, Say

USAGE = {"prompt_tokens": 900, "completion_tokens": 70, "total_tokens": 970}
CALL = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "look", "arguments": ""}}


def chunk(finish=None, *, top=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **(top or {})}


def words(*pieces):
    return [chunk(content=piece) for piece in pieces]


def sse(*chunks):
    envelope = {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o-mini"}
    lines = [json.dumps(envelope | each) for each in (chunk(role="assistant", content=""), *chunks)]
    return Say(raw="".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"]).encode())


def ending(finish="stop", **top):
    return [chunk(finish), {"choices": [], "usage": USAGE, **top}]


def shuffled(seed):
    choose = random.Random(seed).choice
    pieces = ["\n\n", " ", "word", " two", "<think>", "</think>", "<", "think>", "", "é"]
    return [*words(*(choose(pieces) for _ in range(choose([4, 9, 40]))), "end"), *ending()]


STREAMS = {
    "long": [*words(*["word "] * 50), *ending()],
    "leading whitespace": [*words("\n\n", " ", "Hello", " ", "there"), *ending()],
    "reasoning": [chunk(reasoning_content="Hm"), chunk(reasoning="m."), *words("\n", "So", " yes"), *ending()],
    "thinking tags": [*words("<think>", "\n", "Hmm", "</think>", "\n\n", "So", " yes"), *ending()],
    "refusal": [chunk(refusal="I can"), chunk(refusal="not"), *ending()],
    "filtered": [*words("Once", " upon"), *ending("content_filter")],
    "cut short": [*words("Once", " upon"), *ending("length")],
    "tool call": [
        *words("\n\n", "Let me", " look"),
        chunk(tool_calls=[CALL]),
        *(chunk(tool_calls=[{"index": 0, "function": {"arguments": piece}}]) for piece in ('{"at":', '"it"}')),
        *ending("tool_calls"),
    ],
    "usage with the last text": [*words("a"), chunk("stop", content="b", top={"usage": USAGE})],
    "usage on every chunk": [*(chunk(content="a", top={"usage": USAGE}) for _ in range(3)), *ending()],
    "no usage": [*words("a", "b"), chunk("stop")],
    "late tier": [*words("a", "b"), *ending(service_tier="priority")],
    "late model": [*words("a", "b"), *ending(model="gpt-4o")],
    "empty first chunk": [{"choices": [], "model": ""}, *words("a", "b"), *ending()],
    "error after text": [*words("a", "b"), {"error": {"message": "slow down", "code": "rate_limit_exceeded"}}],
    **{f"seed {seed}": shuffled(seed) for seed in range(12)},
}


def look(at: str) -> str:
    return "a cat"


async def outcome(app, server, stream):
    """What was sent, recorded and charged."""
    server.requests.clear()
    server.replies = [sse(*stream), sse(*words("done"), *ending())]
    try:
        result = await app.execute(alone(scorer(output=str, tools=[look], timeout=minutes(9))), "cv")
    except ModelError as error:
        result = error.result
    parts = [event for event in result.events if isinstance(event, PartRecorded)]
    turns = [json.loads(bytes(part.data)) for part in parts if part.kind == "turn"]
    return (
        [seen.body for seen in server.requests],
        [(turn.get("text"), turn.get("calls"), turn.get("stop")) for turn in turns],
        [(event.outcome, event.usage) for event in result.events if isinstance(event, CallEnded)],
        result.status,
    )


@pytest.mark.parametrize("name", [MODELS["chat"], "vllm:qwen3"])
async def test_a_stream_gives_the_same_requests_answers_and_charges_as_on_the_plain_path(server, monkeypatch, name):
    monkeypatch.setenv("VLLM_BASE_URL", server.url)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    plain = infer_model(name)
    assert plain.base_url.startswith(server.url)
    async with app_for(name) as by_name, app_for(plain) as by_object:
        for case, stream in STREAMS.items():
            assert await outcome(by_name, server, stream) == await outcome(by_object, server, stream), case
