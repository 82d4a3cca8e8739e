import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest

from quoral import ArbiterError, QuorumNotReachedError, Reject, Veto, VetoError, Vote, quorum, seconds, vote
from quoral.launch import standalone
from quoral.testing import VirtualClock


class Calls:
    def __init__(self):
        self.clock = VirtualClock(autojump=True)
        self.began = self.clock.time()
        self.started, self.cleaned = [], []

    @property
    def elapsed(self):
        return self.clock.time() - self.began

    def __call__(self, answer, duration=1):
        async def ask():
            self.started.append(answer)
            try:
                await self.clock.sleep(seconds(duration))
            finally:
                for _ in range(5):
                    await asyncio.sleep(0)
                self.cleaned.append(answer)
            if isinstance(answer, BaseException):
                raise answer
            return answer

        return ask


@pytest.fixture
async def call(monkeypatch):
    monkeypatch.setattr(standalone, "CLEANUP_SECONDS", 30)
    before = asyncio.all_tasks()
    yield Calls()
    assert asyncio.all_tasks() - {asyncio.current_task()} <= before


async def test_a_quorum_gives_answers_in_counting_order_and_its_losers_have_ended(call):
    assert await quorum(call("slow", 9), call("b", 2), call("a", 1), min=2, clock=call.clock) == ["a", "b"]
    assert (call.elapsed, call.cleaned) == (2, ["a", "b", "slow"])
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_quorum_works_on_real_time():
    assert await quorum(asyncio.Event().wait, lambda: asyncio.sleep(0, "a"), min=1, max=2, deadline=seconds(0.3)) == [
        "a"
    ]


async def test_failed_and_rejected_calls_are_replaced_as_needed(call):
    async def accept(answer):
        return answer != "bad" or Reject("no")

    calls = call(OSError("down")), call(asyncio.CancelledError()), call("bad"), call("good"), call("spare")
    assert await quorum(*calls, min=1, accept=accept, launch="as_needed", clock=call.clock) == ["good"]
    assert "spare" not in call.started


async def test_a_missed_quorum_has_the_calls_error_as_its_cause(call):
    down = OSError("down")
    with pytest.raises(QuorumNotReachedError, match=r"needs 2 answers.*OSError: down") as caught:
        await quorum(call(down), call("a", 9), min=2, clock=call.clock)
    assert (caught.value.__cause__, caught.value.min, caught.value.counted, call.elapsed) == (down, 2, 0, 1)


async def test_an_answer_at_the_deadline_is_too_late(call):
    with pytest.raises(QuorumNotReachedError, match="deadline"):
        await quorum(call("a", 5), min=1, deadline=seconds(5), clock=call.clock)


async def test_a_hedge_overtakes_a_hung_call(call):
    assert await quorum(call("hung", 999), call("a"), min=1, hedge_after=seconds(2), clock=call.clock) == ["a"]
    assert call.elapsed == 3


async def test_max_concurrency_starts_calls_in_listed_order(call):
    assert await quorum(call("a", 3), call("b", 1), min=2, max_concurrency=1, clock=call.clock) == ["a", "b"]


@pytest.mark.parametrize(
    ("accept", "error"), [(lambda a: Veto("unsafe"), VetoError), (lambda a: None, ArbiterError), (int, ArbiterError)]
)
async def test_a_veto_or_a_broken_check_ends_the_race_at_once(call, accept, error):
    with pytest.raises(error, match=r"call 1 \(ask\)"):
        await quorum(call("a"), call("b", 9), min=1, accept=accept, clock=call.clock)
    assert call.elapsed == 1


async def test_cancelling_the_caller_ends_every_call(call):
    task = asyncio.create_task(quorum(call("a"), call("b"), min=1, clock=call.clock))
    await call.clock.idle()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert call.cleaned == ["a", "b"]


async def test_a_loser_that_swallows_its_cancellation_is_cancelled_again_and_never_judged(call, monkeypatch):
    monkeypatch.setattr(standalone, "CLEANUP_SECONDS", 0.05)
    judged = []

    async def deaf():
        for _ in range(2):
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        return "late"

    assert await quorum(deaf, call("a"), min=1, accept=lambda a: not judged.append(a), clock=call.clock) == ["a"]
    assert judged == ["a"]


async def test_a_loser_that_never_stops_is_reported_and_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(standalone, "CLEANUP_SECONDS", 0.01)
    release = asyncio.Event()

    async def deaf():
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await release.wait()

    with pytest.warns(RuntimeWarning, match="still running"):
        assert await quorum(deaf, lambda: asyncio.sleep(0, "a"), min=1) == ["a"]
    release.set()
    await asyncio.sleep(0)


async def test_a_vote_makes_only_the_calls_that_it_needs(call):
    calls = call("Yes", 2), call("no"), call(""), call("YES"), call("spare")
    outcome = await vote(*calls, key=lambda answer: answer.lower() or None, agree=2, clock=call.clock)
    assert outcome == Vote("Yes", "yes", {"yes": 2, "no": 1}, abstained=1, is_plurality=False)
    assert "spare" not in call.started


async def test_a_vote_weighs_calls_by_position_and_takes_answers_that_cannot_be_hashed(call):
    outcome = await vote(call([1]), call([1]), call([2]), weights=[1, 1, 3], clock=call.clock)
    assert (outcome.answer, outcome.key, outcome.tally) == ([2], [2], {"[2]": 3, "[1]": 2})


async def test_a_split_vote_fails_unless_the_plurality_will_do(call):
    with pytest.raises(QuorumNotReachedError, match="majority"):
        await vote(call("a"), call("b"), clock=call.clock)
    assert (await vote(call("a", 2), call("b"), or_plurality=True, clock=call.clock)).answer == "a"


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda ask: quorum(ask(), ask(), min=1), TypeError, "not a coroutine"),
        (lambda ask: quorum([ask, ask], min=1), TypeError, "unpack it"),
        (lambda ask: quorum(lambda: 1, min=1), TypeError, "is not async"),
        (lambda ask: quorum(ask, min=2), ValueError, "min is 2"),
        (lambda ask: quorum(ask, min=1, deadline=30), TypeError, "seconds"),
        (lambda ask: quorum(ask, min=1, losers="finish"), TypeError, "no option losers="),
        (lambda ask: quorum(ask, min=1, max_concurrency=0), ValueError, "at least 1"),
        (lambda ask: vote(), ValueError, "0 calls cannot give"),
        (lambda ask: vote(ask, ask, confidence=0.95), ValueError, "2 calls cannot give"),
        (lambda ask: vote(ask, ask, weights=[1]), ValueError, "one number for each"),
    ],
)
async def test_a_mistake_is_named_before_any_call_is_made(call, mistake, error, message):
    with pytest.raises(error, match=message):
        await mistake(call("a"))
    assert call.started == []


def test_a_vote_loads_no_model_library_and_writes_no_file(tmp_path):
    program = (
        "import asyncio, sys, quoral\n"
        "print(asyncio.run(quoral.vote(lambda: asyncio.sleep(0, 'a'))).answer)\n"
        "print({'pydantic_ai', 'openai', 'sqlite3'} & set(sys.modules))"
    )
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.stdout, list(tmp_path.iterdir())) == ("a\nset()\n", [])
