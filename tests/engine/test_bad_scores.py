"""Scores that a float would round, and judges whose answer cannot be ranked."""

import math

import pytest

from quoral import Agent, App, ArbiterError, Context, Workflow, action, best, start
from quoral.testing import Reply, ScriptedModel

NANOSECONDS = 1_800_000_000_000_000_000


@action
async def count(text: str, context: Context) -> int:
    return context.step.copy_number


async def test_large_whole_scores_are_compared_exactly():
    async def one():
        return 1

    async def two():
        return 2

    joined = start(str).parallel(count.times(2)).join_best(score=lambda number: NANOSECONDS + number)
    async with App(store="memory") as app:
        assert (await app.execute(Workflow("newest", joined.finish(int)), "")).output == 2
    assert (await best(one, two, score=lambda number: NANOSECONDS + number)).answer == 2


async def test_a_retry_asks_a_judge_again_after_its_nan_or_bool():
    judge = Agent("judge", input=int, output=float)
    flow = Workflow("judged", start(str).parallel(count).join_best(score=judge).finish(int))
    async with App(store="memory", model=ScriptedModel({judge: [Reply(math.nan), Reply(True), 3.0]})) as app:
        with pytest.raises(ArbiterError, match="NaN"):
            await app.execute(flow, "", id="x")
        with pytest.raises(ArbiterError, match="not true or false"):
            await app.execute(flow, "", id="x", retry=True)
        result = await app.execute(flow, "", id="x", retry=True)
    assert result.launches[0].branches[0].score == 3


async def test_a_scorers_error_names_the_copy():
    joined = start(str).parallel(count.times(2)).join_best(score=lambda number: 1 / (number - 2))
    async with App(store="memory") as app:
        with pytest.raises(ArbiterError, match=r"the answer of count \(copy 2\)"):
            await app.execute(Workflow("judged", joined.finish(int)), "")
