"""The cap that a budget puts on a call: large enough not to matter, and one that the model accepts."""

import random
from contextlib import nullcontext
from decimal import Decimal

import pytest
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.azure import AzureProvider

from quoral import Budget, BudgetExceededError, Price, ProviderLimits, Workflow, minutes, seconds, start
from quoral.core.errors import ModelError
from quoral.models.exchange import Fault
from quoral.models.metering.output_limits import CapSearch, OutputLimits, other_field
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
        ([5] * 300 + [6000] * 10, 10),
        ([5] * 300 + [6000] * 10, 3),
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
        (400, "temperature must be at most 2", 32_768),
        (400, "The maximum context length is 16384 tokens. You requested 50010 (10 in your prompt)", 16_374),
        (400, "The maximum context length is 4096 tokens; you have 9000 input tokens", None),
        (500, "max_tokens must be at most 100", 100),
        (500, "Something broke", None),
        (403, "Flagged", None),
    ],
)
def test_refusals_of_a_cap_are_told_from_other_errors(status, said, lower):
    fault = Fault.of_status(status, said, None)
    search = CapSearch(OutputLimits(None, None))
    assert (search.lowers(fault, 50_000), search.ceiling) == (lower is not None, lower)
    assert other_field(fault) is None


async def test_on_azure_the_cap_is_modest_and_counts_towards_tokens_per_minute(server):
    provider = AzureProvider(azure_endpoint=f"http://{server.host}", api_version="2024-10-21", api_key="azure-key-1234")
    server.replies, limits = Say(SEVEN), {"azure": ProviderLimits(tokens_per_minute=8000)}
    model = OpenAIChatModel("gpt-4o-mini", provider=provider)
    result = await run(fan_out(scorer()), model, ["x"] * 17, budget=Budget(tokens=300_000), limits=limits)
    assert max(seen.cap or 0 for seen in server.requests) == 1000
    assert result.duration >= minutes(2)


async def test_a_first_choice_is_not_passed_over_because_of_the_cap(server):
    server.replies = Say(SEVEN)
    await run(alone(scorer()), FallbackModel(MODELS["chat"], MODELS["anthropic"]), budget=LARGE)
    assert [seen.wire for seen in server.requests] == ["chat"]


def writing_up_to_the_cap(tokens, **say):
    def reply(seen):
        written = min(tokens, seen.cap or tokens)
        return Say(seen.body["model"], output_tokens=written, stop="done" if written == tokens else "length", **say)

    return reply


async def test_no_cap_is_sent_when_the_budget_holds_all_that_the_model_can_write(server):
    server.replies, prompt = writing_up_to_the_cap(10_000), "The quick brown fox jumps over a lazy dog. " * 8000
    await run(alone(scorer(output=str)), MODELS["chat"], prompt, budget=Budget(usd=1000))
    assert [seen.cap for seen in server.requests] == [None]


async def test_a_long_prompt_leaves_the_answer_the_rest_of_the_window(server):
    server.replies, prompt = writing_up_to_the_cap(10_000), "The quick brown fox jumps over a lazy dog. " * 8000
    result = await run(alone(scorer(output=str)), MODELS["chat"], prompt, budget=Budget(usd="0.12"))
    assert result.spend.calls == 1 and server.requests[-1].cap > 10_000


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (400, "Invalid request"),
        (413, "Too big"),
        (422, "Unprocessable"),
        (500, "max_tokens is too large"),
        (500, "Something broke"),
        (400, "Requested token count exceeds the model's maximum context length of 8192 tokens"),
    ],
)
async def test_a_cap_that_is_refused_in_any_words_is_lowered(server, status, said):
    answer = writing_up_to_the_cap(6000)
    server.replies = lambda seen: Say(said, status=status) if (seen.cap or 0) > 8192 else answer(seen)
    result = await run(alone(scorer(output=str)), f"tiny@{server.url}", budget=LARGE)
    assert (result.output, result.spend.calls) == ("tiny", 1)


@pytest.mark.parametrize("said", ["Unrecognized request argument supplied: stream_options", "Invalid request"])
async def test_a_stream_that_is_refused_in_any_words_is_dropped_and_the_cap_kept(server, said):
    server.replies = lambda seen: Say(said, status=400) if "stream_options" in seen.body else Say(SEVEN)
    async with app_for(f"tiny@{server.url}") as app:
        await app.execute(alone(scorer()), "cv", budget=LARGE)
        server.requests.clear()
        await app.execute(alone(scorer()), "cv", budget=LARGE)
    assert [seen.cap for seen in server.requests] == [128_000]


@pytest.mark.parametrize("budget", [LARGE, Budget(tokens=12_000)])
@pytest.mark.parametrize("prompt_tokens", [200, 9000])
async def test_a_refusal_whose_numbers_follow_the_cap_takes_a_few_requests(server, budget, prompt_tokens):
    def reply(seen):
        if prompt_tokens + (seen.cap or 0) <= 8192:
            return Say(SEVEN)
        least = max(8193 - (seen.cap or 0), 0)
        said = f"This model's maximum context length is 8192 tokens. Your prompt has at least {least} input tokens"
        return Say(said, status=400)

    server.replies = reply
    with pytest.raises(ModelError, match="too large") if prompt_tokens > 8192 else nullcontext():
        await run(alone(scorer()), f"tiny@{server.url}", budget=budget)
    assert len(server.requests) <= 5


async def test_what_an_account_can_afford_at_one_moment_is_not_remembered(server):
    refusal, answer = Say("Needs fewer max_tokens: you can only afford 60", status=402), writing_up_to_the_cap(500)
    server.replies = lambda seen: refusal if len(server.requests) == 1 else answer(seen)
    async with app_for(f"tiny@{server.url}") as app:
        calls = [(await app.execute(alone(scorer(output=str)), "cv", budget=LARGE)).spend.calls for _ in range(2)]
    assert calls == [2, 1]


@pytest.mark.parametrize("options", [{}, {"timeout": minutes(5)}], ids=["whole", "streamed"])
@pytest.mark.parametrize("budget", [Budget(usd=1000), Budget(usd=3)])
async def test_a_budget_does_not_change_which_model_of_a_fallback_answers(server, budget, options):
    refusal, answer = Say("Invalid request", status=400), writing_up_to_the_cap(3000)
    server.replies = lambda seen: refusal if "mini" in seen.body["model"] and (seen.cap or 0) > 4096 else answer(seen)
    model = FallbackModel("openai-chat:gpt-4o-mini", "openai-chat:gpt-4o")
    result = await run(alone(scorer(output=str, **options)), model, budget=budget)
    assert (result.output, result.spend.calls) == ("gpt-4o-mini", 1)


@pytest.mark.parametrize("store", ["memory", "sqlite"])
@pytest.mark.parametrize("usd", [1, 5])
async def test_the_quorums_of_a_batch_do_not_wait_for_a_roomy_budget_while_their_deadlines_run(usd, store, tmp_path):
    flow = start(str).parallel(scorer().times(5)).join_quorum(min=2, deadline=seconds(3)).finish(list[Score])
    model = ScriptedModel(default=ONE, delay=seconds(2), price=Price(input=1, output=5))
    async with app_for(model, store=store.replace("sqlite", f"sqlite:///{tmp_path}/q.db")) as app:
        results = [each async for each in app.map(Workflow("panel", flow), ["x"] * 20, budget=Budget(usd=usd))]
    assert [result.status for result in results] == ["finished"] * 20


async def test_a_tight_budget_is_not_spent_on_caps_too_low_for_a_model_that_thinks(server):
    server.replies, prices = writing_up_to_the_cap(3000), {"tiny": Price(input=0, output=5)}
    workflow = fan_out(scorer(output=str, settings={"openai_reasoning_effort": "high"}))
    with pytest.raises(BudgetExceededError) as caught:
        await run(workflow, f"tiny@{server.url}", ["x"] * 20, budget=Budget(usd="0.095"), prices=prices)
    assert (caught.value.result.spend.calls, caught.value.result.spend.output_tokens) == (6, 18_000)


@pytest.mark.parametrize("said", ["flagged", "The prompt triggered our content management policy", "content_filter"])
async def test_content_that_is_refused_is_sent_once_under_a_budget(server, said):
    server.replies = Say(said, status=400)
    with pytest.raises(ModelError, match=f"{said}$"):
        await run(alone(scorer()), f"tiny@{server.url}", budget=LARGE)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (500, 6)])
@pytest.mark.parametrize("first_prompt_tokens", [10, 9000])
async def test_no_cap_is_blamed_that_the_model_has_accepted_with_as_much_input(
    server, status, attempts, first_prompt_tokens
):
    server.replies = Say(SEVEN, input_tokens=first_prompt_tokens)
    async with app_for(f"tiny@{server.url}") as app:
        await app.execute(alone(scorer()), "cv", budget=LARGE)
        server.requests.clear()
        server.replies = Say("No", status=status)
        with pytest.raises(ModelError) as caught:
            await app.execute(alone(scorer()), "cv", budget=LARGE)
    may_be_longer = first_prompt_tokens == 10
    assert [seen.cap for seen in server.requests] == [128_000] * attempts + [32_768] * may_be_longer
    assert ("sent again 1 time with another output cap" in str(caught.value)) == may_be_longer
