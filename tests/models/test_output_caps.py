"""The cap that a budget puts on a call: large enough not to matter, and one that the model accepts."""

import random
from decimal import Decimal

import pytest
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.azure import AzureProvider

from quoral import Budget, BudgetExceededError, Price, ProviderLimits, Workflow, minutes, seconds, start
from quoral.core.errors import ModelError
from quoral.models.metering.output_limits import OutputLimits, other_field
from quoral.models.metering.retries import Fault
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.models.flows import SEVEN, Score, alone, app_for, fan_out, run, scorer
from tests.support.model_server import MODELS, Say

PRICE = Price(input=3, output=15)
ONE = Score(score=1)
LARGE = Budget(tokens=10_000_000)


def writing(length_of):
    """Each item is answered, after a second, with as many tokens as `length_of` gives for it."""
    return ScriptedModel(
        default=lambda request: Reply(ONE, output_tokens=length_of(request.input)), delay=seconds(1), price=PRICE
    )


@pytest.mark.parametrize(
    ("lengths", "usd"),
    [
        ([5000] * 20, "1.6"),
        ([5000] * 20, 100),
        ([20_000], 1),
        ([5000] * 3, "0.3"),
        ([9000] * 5, "0.9"),
        ([5000] * 8, "0.8"),
        ([5000] * 15, "1.5"),
        ([5] * 150 + [20_000], 100),
    ],
)
async def test_a_budget_that_is_large_enough_changes_neither_the_bill_nor_the_outcome(lengths, usd):
    workflow, items = fan_out(scorer()), [str(length) for length in lengths]
    free = await run(workflow, writing(int), items)
    bound = await run(workflow, writing(int), items, budget=Budget(usd=usd))
    assert (bound.output, bound.spend.usd, bound.spend.calls) == (free.output, free.spend.usd, len(lengths))


@pytest.mark.parametrize("seed", range(25))
async def test_no_mix_of_answers_passes_a_budget_and_one_with_twice_the_room_is_finished(seed):
    dice = random.Random(seed)
    lengths = [int(10 ** dice.uniform(0, 4.3)) for _ in range(dice.randint(1, 25))]
    needed, factor = sum(lengths) + 250 * len(lengths), dice.choice([0.3, 0.7, 1, 2.5])
    model, budget = writing(int), Budget(tokens=int(needed * factor))
    try:
        result = await run(fan_out(scorer()), model, list(map(str, lengths)), budget=budget)
    except BudgetExceededError as error:
        result = error.result
        assert factor < 2 and error.pool == result.id
    assert result.spend.tokens <= budget.tokens


async def test_short_answers_soon_run_side_by_side_and_reserve_half_of_what_is_left_at_most():
    open_caps, most = {}, []

    async def reply(request):
        open_caps[request.input] = request.max_tokens
        most.append((len(open_caps), sum(open_caps.values())))
        await app.clock.sleep(seconds(1))
        del open_caps[request.input]
        return ONE

    async with app_for(ScriptedModel(default=reply, price=PRICE)) as app:
        await app.execute(fan_out(scorer()), [str(n) for n in range(128)], budget=Budget(usd=1))
    assert max(calls for calls, _ in most) >= 40
    assert max(PRICE.most(0, tokens) for _, tokens in most) <= Decimal("0.5")


async def test_the_branches_of_a_quorum_do_not_wait_for_each_other_under_a_small_budget():
    flow = start(str).parallel(scorer().times(7)).join_quorum(min=7, deadline=seconds(90)).finish(list[Score])
    result = await run(Workflow("panel", flow), writing(lambda _: 500), budget=Budget(usd="0.5"))
    assert result.duration == seconds(1)


async def test_short_tool_calls_do_not_lower_the_cap_of_the_answer_after_them():
    def look_up() -> str:
        """Look it up."""
        return "found"

    def reply(request):
        return Reply(ONE, output_tokens=3000) if request.tool_results else CallTool("look_up")

    model = ScriptedModel(default=reply, delay=seconds(1), price=PRICE)
    result = await run(fan_out(scorer(tools=[look_up])), model, ["x"] * 30, budget=Budget(usd=2))
    assert result.spend.calls == 60


async def test_an_answer_far_longer_than_the_rest_is_asked_for_again_with_more_room():
    result = await run(fan_out(scorer()), writing(int), ["5"] * 90 + ["30000"] + ["5"] * 60, budget=Budget(usd=1))
    assert result.output == [ONE] * 151 and result.spend.usd < Decimal("0.65")


@pytest.mark.parametrize(
    ("settings", "thinking"),
    [({"anthropic_thinking": {"type": "enabled", "budget_tokens": 30_000}}, 30_000), ({"thinking": "high"}, 16_384)],
)
async def test_the_cap_stays_above_a_thinking_budget_which_is_never_lowered(server, settings, thinking):
    server.replies = Say(SEVEN)
    workflow = alone(scorer(settings=settings))
    await run(workflow, MODELS["anthropic"], budget=Budget(tokens=40_000))
    [seen] = server.requests
    assert seen.cap > seen.body["thinking"]["budget_tokens"] == thinking
    with pytest.raises(BudgetExceededError, match=f"thinking budget of {thinking:,} tokens"):
        await run(workflow, MODELS["anthropic"], budget=Budget(tokens=10_000))


async def test_a_models_limit_is_learned_from_one_refusal_which_costs_nothing(server):
    server.replies, server.output_limit = Say(SEVEN), 3000
    async with app_for(f"tiny@{server.url}") as app:
        spends = [(await app.execute(alone(scorer()), "cv", budget=LARGE)).spend for _ in range(2)]
    assert [seen.cap for seen in server.requests] == [128_000, 3000, 3000]
    assert [(spend.calls, spend.tokens) for spend in spends] == [(1, 30), (1, 30)]


async def test_a_small_context_window_is_learned_and_a_prompt_too_long_for_it_is_not_sent_again(server):
    server.replies, server.context_window = Say(SEVEN), 2000
    async with app_for(f"tiny@{server.url}") as app:
        for _ in range(2):
            await app.execute(alone(scorer(output=str)), "cv", budget=LARGE)
        assert len(server.requests) == 3
        with pytest.raises(ModelError, match="too large"):
            await app.execute(alone(scorer(output=str)), "word " * 9000, budget=LARGE)
    assert len(server.requests) == 4


@pytest.mark.parametrize("written", [3000, 100])
async def test_an_answer_cut_by_the_models_own_limit_is_not_blamed_on_the_budget(server, written):
    server.replies, server.output_limit = Say("{", stop="length", output_tokens=written), 3000
    with pytest.raises(ModelError, match="cut short by its output limit"):
        await run(alone(scorer()), f"tiny@{server.url}", budget=LARGE)
    assert len(server.requests) == 2


@pytest.mark.parametrize(("model", "field"), [("tiny@{}", "max_completion_tokens"), (MODELS["chat"], "max_tokens")])
async def test_the_name_of_the_cap_is_learned_from_a_refusal(server, model, field):
    server.replies, server.cap_field = Say(SEVEN), field
    async with app_for(model.format(server.url)) as app:
        for _ in range(2):
            await app.execute(alone(scorer()), "cv", budget=Budget(tokens=9000))
    assert [field in seen.body for seen in server.requests] == [False, True, True]


async def test_a_budget_does_not_fail_a_model_that_may_not_be_streamed(server):
    refusal = Say("Your organization must be verified to stream this model.", status=400)
    server.replies = lambda seen: refusal if seen.body.get("stream") else Say(SEVEN)
    assert (await run(alone(scorer()), MODELS["chat"], budget=Budget(tokens=9000))).output == Score(score=7)


@pytest.mark.parametrize(
    ("status", "said", "lower"),
    [
        (400, "max_tokens: 50000 > 8192, which is the maximum allowed number of output tokens for m", 8192),
        (400, "`max_tokens` must be less than or equal to `32768`", 32_768),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        (400, "maxOutputTokens is 50000 but the supported range is from 1 (inclusive) to 8193 (exclusive)", 8192),
        (400, "The maximum tokens you requested exceeds the model limit of 10,000", 10_000),
        (400, "'max_tokens' is too large. The maximum context length is 4096 tokens; you have 96 input tokens", 4000),
        (400, "input length and `max_tokens` exceed context limit: 190000 + 50000 > 200000", 10_000),
        (402, "This needs more credits, or fewer max_tokens. You can only afford 7000", 7000),
        (413, "Request too large on tokens per minute (TPM): Limit 6000, Requested 50100", 32_768),
        (400, "bad max_tokens", 32_768),
        (400, "prompt is too long: 250000 tokens > 200000 maximum", None),
        (400, "temperature must be at most 2", None),
        (500, "max_tokens must be at most 100", None),
    ],
)
def test_refusals_of_a_cap_are_told_from_other_errors(status, said, lower):
    fault = Fault.of_status(status, said, None)
    assert OutputLimits(None, None, counts_cap=False).learn(fault, 50_000) == lower
    assert other_field(fault) is None


async def test_on_azure_the_cap_is_modest_and_counts_towards_tokens_per_minute(server):
    provider = AzureProvider(azure_endpoint=f"http://{server.host}", api_version="2024-10-21", api_key="azure-key-1234")
    server.replies, limits = Say(SEVEN), {"azure": ProviderLimits(tokens_per_minute=8000)}
    model = OpenAIChatModel("gpt-4o-mini", provider=provider)
    result = await run(fan_out(scorer()), model, ["x"] * 17, budget=LARGE, limits=limits)
    assert max(seen.cap for seen in server.requests) == 1000
    assert result.duration >= minutes(2)


async def test_a_first_choice_is_not_passed_over_because_of_the_cap(server):
    server.replies = Say(SEVEN)
    await run(alone(scorer()), FallbackModel(MODELS["chat"], MODELS["anthropic"]), budget=LARGE)
    assert [seen.wire for seen in server.requests] == ["chat"]
