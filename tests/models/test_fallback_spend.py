"""What a `FallbackModel` is billed for the answers that it passes over."""

from contextlib import suppress

import pytest
from pydantic_ai import ModelResponse
from pydantic_ai.models.fallback import FallbackModel

from quoral import Budget, BudgetExceededError, StepFailedError
from tests.models.flows import alone, fan_out, run, scorer
from tests.support.model_server import MODELS, Say

WRITER = scorer(output=str, settings={"max_tokens": 1000})


def is_unsure(response: ModelResponse) -> bool:
    return response.text == "unsure"


def cascade():
    return FallbackModel(MODELS["chat"], MODELS["anthropic"], fallback_on=is_unsure)


async def test_an_answer_that_is_passed_over_is_booked_at_its_own_models_price(server):
    server.replies = Say("sure")
    apart = [(await run(alone(WRITER), MODELS[wire])).spend.usd for wire in ("chat", "anthropic")]
    server.replies = [Say("unsure"), Say("sure")]
    spend = (await run(alone(WRITER), cascade())).spend
    assert (spend.tokens, spend.usd) == (60, sum(apart))


async def test_answers_are_booked_when_all_are_passed_over(server):
    server.replies = Say("unsure")
    with pytest.raises(StepFailedError) as caught:
        await run(alone(WRITER), cascade())
    assert caught.value.result.spend.tokens == 30 * len(server.requests)


async def test_a_budget_holds_an_answer_from_each_member(server):
    server.replies = lambda seen: Say("unsure" if seen.wire == "chat" else "sure", output_tokens=1000)
    with suppress(BudgetExceededError):
        await run(fan_out(WRITER), cascade(), ["x"] * 9, budget=Budget(tokens=5500))
    assert len(server.requests) == 4
