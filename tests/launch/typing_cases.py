"""Read by both type checkers and never run. A line that ends in `# refused` must be an error, and no other."""

from functools import partial
from typing import assert_type

from quoral import Ranking, Reject, Veto, Vote, best, quorum, seconds, vote


async def ask() -> str:
    return "yes"


async def count(text: str) -> int:
    return len(text)


def blocking() -> str:
    return "yes"


def is_short(answer: str) -> bool | Reject:
    return len(answer) < 9 or Reject("too long")


async def is_safe(answer: str) -> bool | Veto:
    return answer != "rm" or Veto("unsafe")


def is_even(answer: int) -> bool:
    return answer % 2 == 0


async def right() -> None:
    assert_type(await quorum(ask, ask, min=1, accept=is_short, deadline=seconds(1)), list[str])
    assert_type(await quorum(*[ask] * 3, min=1, max=2, accept=is_safe, launch="as_needed"), list[str])
    assert_type(await quorum(partial(count, "a"), lambda: count("b"), min=2, accept=lambda n: n > 0), list[int])
    assert_type(await vote(ask, ask, key=str.lower, lead=2, weights=[1, 0.5]), Vote[str])
    assert_type((await vote(ask, ask, key=lambda answer: answer.strip(), hedge_after=seconds(1))).answer, str)
    assert_type(await best(ask, ask, score=len, enough=3), Ranking[str])
    assert_type((await best(ask, ask, score=count, accept=is_short)).answer, str)


async def wrong() -> None:
    await quorum(ask, ask)  # refused
    await quorum(ask(), min=1)  # refused
    await quorum(blocking, min=1)  # refused
    await quorum(count, min=1)  # refused
    await quorum(ask, min=1, accept=is_even)  # refused
    await quorum(ask, min=1, deadline=30)  # refused
    await quorum(ask, min=1, launch="later")  # refused
    await best(ask)  # refused
    await best(ask, score=str.lower)  # refused
    await best(ask, score=is_even)  # refused
    await vote(ask, key=is_even)  # refused
    await vote(ask, key=lambda answer: answer.label)  # refused
    await vote(ask, losers="finish")  # refused
