"""When calls stream, and that the work saved on a call changes nothing that is sent, heard or charged."""

import json

import pytest
from pydantic_ai.models import Model

from quoral import Budget, ProviderLimits, Workflow, minutes, start
from quoral.flow.tools import ANSWER_TOOL
from quoral.models.metering.allowance import SHORT_ANSWERS_TO_TRUST
from quoral.models.providers.deltas import DeltaJoiner
from tests.models.flows import SEVEN, alone, app_for, fan_out, scorer
from tests.support.model_server import MODELS, Say

CHAT = MODELS["chat"]
ENOUGH = ["cv"] * SHORT_ANSWERS_TO_TRUST


async def streams_next(server, app, flow, **options):
    await app.execute(flow, ["cv", "cv"], **options)
    [is_streamed] = {bool(seen.body.get("stream")) for seen in server.requests[-2:]}
    return is_streamed


async def test_a_plain_join_streams_until_its_answers_are_known_to_be_short(server):
    server.replies, flow = Say(SEVEN), fan_out(scorer())
    async with app_for(CHAT) as app:
        await app.execute(flow, ENOUGH)
        assert all(seen.body["stream"] for seen in server.requests)
        assert not await streams_next(server, app, flow)
        server.replies = Say(SEVEN, output_tokens=513)
        await app.execute(flow, ["cv"])
        assert await streams_next(server, app, flow)


async def test_a_failure_hangs_up_on_an_unstreamed_call_which_is_charged_whole_and_streaming_resumes(server):
    async def fail_last(seen):
        if "slow" in seen.text:
            return Say(hangs=True)
        await server.has_seen(len(ENOUGH) + 2)
        return Say("no", status=400)

    server.replies, flow = Say(SEVEN, output_tokens=100), fan_out(scorer())
    async with app_for(CHAT) as app:
        await app.execute(flow, ENOUGH)
        server.replies = fail_last
        with pytest.raises(Exception, match="HTTP 400") as caught:
            await app.execute(flow, ["slow", "bad"])
        await next(seen for seen in server.requests if "slow" in seen.text).closed.wait()
        assert caught.value.result.spend.output_tokens == 100
        server.replies = Say(SEVEN)
        assert await streams_next(server, app, flow)


@pytest.mark.parametrize("reason", ["quorum", "timeout", "budget", "stall_timeout"])
async def test_short_answers_go_on_streaming_where_a_stream_is_of_use(server, reason):
    server.replies, step = Say(SEVEN), scorer(timeout=minutes(1) if reason == "timeout" else None)
    flow = fan_out(step)
    if reason == "quorum":
        flow = Workflow("w", start(list[str]).for_each(step).join_quorum(min=2).finish(list[step.output]))
    limits = {"openai": ProviderLimits(stall_timeout=minutes(1))} if reason == "stall_timeout" else {}
    options = {"budget": Budget(usd=10)} if reason == "budget" else {}
    async with app_for(CHAT, limits=limits) as app:
        for _ in range(SHORT_ANSWERS_TO_TRUST // 2 + 1):
            assert await streams_next(server, app, flow, **options)


async def test_a_template_is_prepared_once_and_each_call_sends_the_same(server, wire, monkeypatch):
    def lookup(name: str) -> str:
        """Look a name up."""
        return name

    prepared, prepare = [], Model.prepare_request
    monkeypatch.setattr(Model, "prepare_request", lambda *given: prepared.append(1) or prepare(*given))
    server.replies, flow = Say(calls=[(ANSWER_TOOL, {"score": 7})]), alone(scorer(tools=[lookup]))
    async with app_for(wire) as app:
        await app.execute(flow, "cv")
        prepared.clear()
        await app.execute(flow, "cv")
        assert not prepared and server.requests[0].body == server.requests[1].body
        await app.execute(flow, "cv", budget=Budget(tokens=5_000))
    assert prepared and server.requests[2].cap < 5_000
    assert server.requests[2].body["tools"] == server.requests[0].body["tools"]


async def test_deltas_that_arrive_together_are_joined_and_heard_as_they_were_sent(server, wire, monkeypatch):
    read, pieces_of = [], DeltaJoiner.pieces_of
    monkeypatch.setattr(DeltaJoiner, "pieces_of", lambda *given, **kind: read.append(1) or pieces_of(*given, **kind))
    text = 'a"b\\é😀\nc' * 5
    server.replies = Say(text)
    async with app_for(wire) as app:
        handle = await app.start(alone(scorer(output=str)), "cv")
        heard = [event.data.text async for event in handle.events() if event.type == "token"]
        assert (await handle.result()).output == text
    assert heard == [text[at : at + 4] for at in range(0, len(text), 4)] and len(read) <= 2


def chat(text, delta=(), choice=(), **fields):
    choices = [{"index": 0, "delta": {"content": text, **dict(delta)}, "finish_reason": None, **dict(choice)}]
    return b"data: %b\n\n" % json.dumps({"id": "1", "choices": choices, **fields}).encode()


def test_joining_ignores_padding_and_leaves_the_events_around_a_run_as_they_are():
    before, after = b'ta: "cut"}\n\n: keep-alive\n\n', chat("", choice={"finish_reason": "stop"}) + b"data: [DO"
    joined = DeltaJoiner().join(before + chat("a", obfuscation="x") + chat(" b", obfuscation="yz") + after)
    assert joined.startswith(before) and joined.endswith(after)
    assert json.loads(joined[len(before) + 6 : -len(after)]) == json.loads(chat("a b", obfuscation="yz")[6:])


@pytest.mark.parametrize(
    "stream",
    [
        chat("a", usage={"completion_tokens": 1}) * 2,
        chat("a", choice={"logprobs": {"content": [{"token": "a"}]}}) * 2,
        chat("a", choice={"finish_reason": "stop"}) * 2,
        chat("a", delta={"reasoning": "b"}) * 2,
        chat("a", delta={"tool_calls": [{"index": 0}]}) * 2,
        chat("a", error={"message": "down"}) * 2,
        chat("a") + chat("b", choice={"index": 1}),
        chat("", delta={"reasoning": "a"}) + chat("b"),
        chat("</think>\n") + chat("\n") + chat("a"),
        chat("\ud83d") + chat("\ude00"),
        chat(7) * 2,
        b"data: \xff\n\ndata: %b\n\n" % (b"[" * 100_000),
        (chat("a") * 2).replace(b"\n", b"\r\n"),
    ],
    ids=range(13),
)
def test_events_that_hold_more_than_one_runs_text_pass_unchanged(stream):
    assert DeltaJoiner().join(stream) == stream


def test_events_with_equal_text_are_each_heard_in_their_own_pieces():
    joiner = DeltaJoiner()
    thought = chat("", delta={"reasoning": "ab"}) + chat("", delta={"reasoning": " "})
    joiner.join(
        thought + chat("ab ", usage={"completion_tokens": 1}) + b"".join(map(chat, ["a", "b", " ", "ab ", "a", "b "]))
    )
    heard = ["|".join(joiner.pieces_of("ab ")) for _ in range(6)]
    assert heard == ["ab| ", "ab ", "a|b| ", "ab ", "a|b ", "ab "]
