"""`best()`, on plain async functions."""

import math

import pytest

from quoral import ArbiterError, QuorumNotReachedError, Ranking, best, seconds
from quoral.testing import VirtualClock


def calls_of(clock, *answers):
    async def call(answer, delay):
        await clock.sleep(seconds(delay))
        return answer

    return [lambda pair=pair: call(*pair) for pair in answers]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Ranking("ccc", 3, [3, 1, 3, 2])),
        ({"enough": 2}, Ranking("bb", 2, [None, 1, None, 2])),
        ({"enough": 2, "launch": "as_needed"}, Ranking("ccc", 3, [3, None, None, None])),
        ({"deadline": seconds(3.5)}, Ranking("ddd", 3, [None, 1, 3, 2])),
        ({"accept": lambda answer: len(answer) < 3}, Ranking("bb", 2, [None, 1, None, 2])),
    ],
)
async def test_it_gives_the_ranking(options, expected):
    async def score(answer):
        return len(answer)

    clock = VirtualClock(autojump=True)
    calls = calls_of(clock, ("ccc", 4), ("a", 1), ("ddd", 3), ("bb", 2))
    assert await best(*calls, score=score, clock=clock, **options) == expected


async def ask():
    return "yes"


@pytest.mark.parametrize("bad", [math.nan, "3", None])
async def test_a_bad_score_names_the_scorer(bad):
    def measure(answer):
        return bad

    with pytest.raises(ArbiterError, match=r"measure failed on the answer of call 1 \(ask\): .*it returned"):
        await best(ask, score=measure)


async def test_it_needs_an_accepted_answer_and_a_function():
    with pytest.raises(QuorumNotReachedError, match="needs 1 scored answer"):
        await best(ask, score=len, accept=lambda answer: False)
    with pytest.raises(TypeError, match="score takes a function"):
        await best(ask, score=3)
    with pytest.raises(ValueError, match="number of calls is 0"):
        await best(score=len)
