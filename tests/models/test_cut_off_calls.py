"""Calls that end early: when they are given up, and what they are charged."""

import asyncio
import json
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic_ai.models import infer_model

from quoral import App, Budget, BudgetExceededError, Price, ProviderLimits, Workflow, seconds, start
from quoral.core.errors import ModelError, StepFailedError
from quoral.models import exchange
from quoral.models.metering.billing import stops_on_close
from quoral.testing import Reply, ScriptedModel, VirtualClock
from tests.models.flows import SEVEN, Score, alone, app_for, fan_out, run, scorer
from tests.support.model_server import MODELS, Say

LARGE = Budget(tokens=1_000_000)
MOMENT = timedelta(seconds=0.15)


def limited(**options):
    return dict.fromkeys(("openai", "anthropic"), ProviderLimits(**options))


@pytest.mark.parametrize("bills_whole", [False, True])
async def test_an_interrupted_batch_is_charged_by_what_arrived_unless_the_provider_goes_on(
    server, tmp_path, bills_whole
):
    options = {
        "store": f"sqlite:///{tmp_path}/q.db",
        "model": f"tiny@{server.url}",
        "prices": {"tiny": Price(input=3, output=15)},
        "limits": {server.host: ProviderLimits(bills_cancelled_calls=bills_whole or None)},
    }
    workflow, items = fan_out(scorer(output=str)), ["x"] * 3
    server.replies = Say("half an answer", cut="stall")
    async with App(**options) as app:
        await app.start(workflow, items, id="x", budget=Budget(usd=1))
        await server.has_seen(3)
    caps = sum(seen.cap for seen in server.requests)
    server.replies = Say("done")
    async with App(**options) as app:
        spend = (await app.execute(workflow, items, id="x")).spend
    assert spend.is_estimated
    most = sum(call.usage.most.usd for call in spend.by_call if call.usage.most)
    assert ("the budget holds $0." in str(spend)) == (spend.held_usd > 0.1) == bills_whole
    if bills_whole:
        assert caps * Decimal("15e-6") < most < Decimal("0.51") and spend.usd < Decimal("0.02")
    else:
        assert spend.usd < most < Decimal("0.005")


async def race(budget):
    script = {"quick": Reply("a", delay=seconds(1)), "slow": Reply("b", delay=seconds(9))}
    flow = start(str).parallel(*(scorer(name, output=str) for name in script)).join_quorum(min=1).finish(list[str])
    limits = {"scripted": ProviderLimits(bills_cancelled_calls=True)}
    model = ScriptedModel(script, price=Price(input=3, output=15))
    return (await run(Workflow("race", flow), model, budget=budget, limits=limits)).spend


@pytest.mark.parametrize("usd", [1, 100, 10_000])
async def test_the_spend_of_a_lost_race_does_not_grow_with_the_budget(usd):
    assert (await race(Budget(usd=usd))).usd == (await race(None)).usd


async def lost_race(server, winner, loser, budget, settings=None, **options):
    """The usage of the loser, which says `loser` and is cancelled once the other has said `winner`."""

    async def reply(seen):
        if seen is server.requests[0]:
            return loser
        await server.has_seen(2)
        return winner

    server.replies = reply
    flow = start(str).parallel(scorer(output=str, settings=settings).times(2)).join_quorum(min=1).finish(list[str])
    async with App(store="memory", model=MODELS["anthropic"], **options) as app:
        spend = (await app.execute(Workflow("race", flow), "x", budget=budget)).spend
    return next(call.usage for call in spend.by_call if call.usage.is_estimated)


async def test_a_loser_is_charged_for_thinking_that_only_the_answers_reveal_but_not_beyond_its_cap(server):
    winner, loser = Say("yes", output_tokens=1000), Say("y", cut="stall")
    usage = await lost_race(server, winner, loser, LARGE, {"max_tokens": 1200})
    assert 500 < usage.output_tokens <= 1200
    assert 1000 < usage.most.tokens <= 1200 + 400


async def test_a_loser_that_may_have_run_built_in_tools_is_charged_for_each_use(server):
    tools = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 2}]
    settings, budget = {"extra_body": {"tools": tools}}, Budget(usd=1000)
    usage = await lost_race(server, Say("yes"), Say("y", cut="stall"), budget, settings)
    assert usage.most.tokens >= 3 * 200_000


async def test_the_estimate_for_long_thinking_stays_within_what_the_model_can_write(server):
    server.replies, clock = Say("y", cut="stall"), VirtualClock()
    step = scorer(output=str, settings={"thinking": True}, timeout=seconds(36_000))
    async with App(store="memory", model=MODELS["anthropic"], clock=clock) as app:
        handle = await app.start(alone(step), "x")
        await server.has_seen(1)
        await clock.advance(seconds(36_000))
        with pytest.raises(StepFailedError) as caught:
            await handle.result()
    assert 10_000 < caught.value.result.spend.output_tokens <= server.requests[0].cap


async def test_a_budget_is_charged_the_whole_cap_of_a_call_that_the_provider_may_have_finished():
    script = {"quick": Reply("a", delay=seconds(1)), "slow": Reply("b", delay=seconds(9))}
    racers = (scorer(name, output=str, settings={"max_tokens": 4000}) for name in script)
    flow = Workflow("race", start(str).parallel(*racers).join_quorum(min=1).finish(list[str]))
    model, limits = ScriptedModel(script), {"scripted": ProviderLimits(bills_cancelled_calls=True)}
    async with app_for(model, limits=limits) as app:
        with suppress(BudgetExceededError):
            async for _ in app.map(flow, ["x"] * 20, budget=Budget(tokens=20_000), max_concurrency=1):
                pass
    assert 0 < sum(request.max_tokens for request in model.requests_of("slow")) <= 20_000


@pytest.mark.parametrize("budget", [None, LARGE])
async def test_a_stream_that_ends_neatly_but_early_is_not_an_answer_whoever_asked_for_it(server, budget):
    server.replies = [Say("Pay the invoice in full unless it is late " * 3, cut="neat"), Say("whole")]
    result = await run(alone(scorer(output=str)), MODELS["anthropic"], budget=budget)
    assert (result.output, result.spend.is_estimated) == ("whole", True)


@pytest.mark.parametrize(
    ("provider", "address", "stops"),
    [
        ("openai", "https://api.openai.com/v1/", True),
        ("azure", "https://acme.openai.azure.com/", True),
        ("anthropic", "https://api.anthropic.com", True),
        ("10.0.0.7:8000", "http://10.0.0.7:8000/v1", True),
        ("anthropic", "https://bedrock-runtime.us-east-1.amazonaws.com", False),
        ("openai", "https://api.groq.com/openai/v1", False),
        ("groq", "http://127.0.0.1:9000", False),
        ("google", "https://generativelanguage.googleapis.com/", False),
        ("mistral", "https://api.mistral.ai", False),
        ("openrouter", "https://openrouter.ai/api/v1", False),
        ("litellm", "http://localhost:4000", False),
        ("llm.example.com", "https://llm.example.com/v1", False),
    ],
)
def test_only_a_provider_that_is_known_to_stop_is_taken_to(provider, address, stops):
    assert stops_on_close(provider, address) is stops


async def test_an_overload_before_any_output_is_free_and_retried_as_often_as_a_529(server, wire):
    server.replies = [*[Say(stream_error=529)] * 5, Say(SEVEN)]
    spend = (await run(alone(scorer()), wire, budget=LARGE)).spend
    assert (spend.calls, spend.tokens, spend.is_estimated) == (1, 30, False)


async def test_an_overload_after_output_is_charged_and_tried_three_times(server, wire):
    server.replies = Say("half an answer", stream_error=529)
    with pytest.raises(ModelError, match="3 attempts") as caught:
        await run(alone(scorer()), wire, budget=LARGE)
    assert caught.value.result.spend.calls == 3


@pytest.mark.parametrize("cut", ["stall", "drip"])
async def test_a_stalled_stream_is_given_up_and_asked_again(server, cut):
    server.replies = [Say(SEVEN * 3, cut=cut), Say(SEVEN)]
    async with asyncio.timeout(20):
        result = await run(alone(scorer()), MODELS["anthropic"], budget=LARGE, limits=limited(stall_timeout=MOMENT * 4))
    assert result.output == Score(score=7) and result.spend.calls == 2


async def test_a_model_may_think_in_silence_until_the_timeout_and_the_wait_is_logged(server, caplog):
    server.replies = Say(hangs=True)
    limits = limited(stall_timeout=MOMENT, timeout=MOMENT * 4, attempts=1)
    with pytest.raises(ModelError, match=r"no complete response within 0\.6 s"):
        await run(alone(scorer(settings={"thinking": "low"})), MODELS["anthropic"], budget=LARGE, limits=limits)
    assert "scorer has waited" in caplog.text and "nothing has arrived" in caplog.text


async def test_an_endless_answer_is_read_no_further_than_the_size_limit_on_any_client(server, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_VALUE_BYTES", 2**18)
    choice = {"index": 0, "delta": {"content": "x" * 2**14}}
    chunk = {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    server.replies = Say("begun", cut="endless", filler=f"data: {json.dumps(chunk)}\n\n".encode())
    with pytest.raises(ModelError, match="over the limit of 262,144 bytes"):
        await run(alone(scorer(settings={"max_tokens": 99})), infer_model(MODELS["chat"]), budget=LARGE)
    [seen] = server.requests
    await seen.closed.wait()


@pytest.mark.parametrize("budget", [None, LARGE])
@pytest.mark.parametrize("setting", ["request_timeout", "first_event_timeout"])
async def test_pydantic_ais_deadlines_are_enforced(server, setting, budget):
    server.replies = Say(hangs=True)
    with pytest.raises(ModelError, match=r"timed out after 0\.1 seconds"):
        await run(
            alone(scorer(settings={setting: 0.1})), MODELS["anthropic"], budget=budget, limits=limited(attempts=1)
        )
    server.replies = Say(SEVEN)
    result = await run(alone(scorer(settings={setting: 60})), MODELS["anthropic"], budget=budget)
    assert result.output == Score(score=7)


@pytest.mark.parametrize("settings", [{"openai_background": True}, {"extra_body": {"background": True}}])
async def test_background_mode_is_refused_before_anything_is_sent(server, settings):
    with pytest.raises(StepFailedError, match="runs in the background"):
        await run(alone(scorer(settings=settings)), MODELS["responses"])
    assert not server.requests
