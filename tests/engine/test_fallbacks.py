"""What a join may fall back from, and what its side path sees."""

import asyncio
import logging
import time

import pytest

from quoral import (
    Agent,
    App,
    Budget,
    BudgetExceededError,
    ProviderAccessError,
    QuorumNotReachedError,
    Workflow,
    action,
    quorum,
    seconds,
    start,
    to,
    vote,
)
from quoral.testing import Reply, ScriptedModel, VirtualClock
from tests.support.race import Race, positions, runner, word_of
from tests.support.sites import states

locked, working = Agent("locked", input=str), Agent("working", input=str)
JURY = start(str).parallel(locked.times(2), working)


@action
async def escalate() -> str:
    return "ask a person"


FALLBACKS = {
    "plurality": JURY.join_vote(lead=2, or_plurality=True).finish(str),
    "skip": JURY.join(failures="skip").finish(list[str]),
    "side path": JURY.join_vote(lead=2).on_join_error(QuorumNotReachedError, to(escalate)).finish(str),
}


def app_with(answer):
    model = ScriptedModel({locked: answer}, default="yes")
    return App(store="memory", model=model, clock=VirtualClock(autojump=True))


@pytest.mark.parametrize("fallback", FALLBACKS)
@pytest.mark.parametrize("status", [401, 402, 404])
async def test_no_fallback_hides_a_model_that_cannot_be_used_and_a_retry_reruns_its_branches(fallback, status):
    flow, replies = Workflow("jury", FALLBACKS[fallback]), [Reply(status=status)]
    async with app_with(lambda _: replies[0]) as app:
        with pytest.raises(ProviderAccessError):
            await app.execute(flow, "guilty?", id="x")
        replies[0] = "yes"
        result = await app.execute(flow, "guilty?", id="x", retry=True)
    assert result.launches[0].is_quorum_reached and not result.launches[0].is_plurality
    assert "skipped" not in states(result)


@pytest.mark.parametrize("fallback", FALLBACKS)
async def test_an_outage_interrupts_the_row_of_a_batch_but_one_execution_falls_back(fallback):
    flow = Workflow("jury", FALLBACKS[fallback])
    async with app_with(lambda _: Reply(status=503)) as app:
        assert [row.status async for row in app.map(flow, ["guilty?"])] == ["interrupted"]
        assert (await app.execute(flow, "guilty?")).status == "finished"


async def test_a_deadline_that_passes_during_an_outage_interrupts_the_row():
    flow = Workflow("jury", JURY.join_vote(lead=2, or_plurality=True, launch="all", deadline=seconds(3)).finish(str))
    async with app_with(lambda _: Reply(status=429, delay=seconds(0.1))) as app:
        assert [row.status async for row in app.map(flow, ["guilty?"])] == ["interrupted"]
    async with app_with(lambda _: Reply("no", delay=seconds(60))) as app:
        assert [row.output async for row in app.map(flow, ["guilty?"])] == ["yes"]


async def test_a_join_that_meets_its_threshold_goes_on_and_warns_once(caplog):
    flow = Workflow("jury", JURY.join_quorum(min=1, max=3).finish(list[str]))
    async with app_with(lambda _: Reply(status=401)) as app:
        assert [row.output async for row in app.map(flow, ["a", "b", "c"])] == [["yes"]] * 3
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "jury went on without locked" in warning and "401" in warning


async def test_a_standalone_plurality_does_not_hide_a_bad_key():
    async def refused():
        raise ProviderAccessError("bad key")

    async def answers():
        return "yes"

    with pytest.raises(ProviderAccessError):
        await vote(refused, refused, answers, or_plurality=True)


@pytest.mark.parametrize(
    ("last", "losers", "seen", "at"),
    [(2, "cancel", [0, 1, 2], 2), (9, "cancel", [0, 1], 2), (900, "finish", [0, 1, 2], 900)],
)
async def test_the_side_path_of_a_failed_vote_sees_every_answer_that_arrived(last, losers, seen, at):
    race = Race([("a", 1, "yes"), ("b", 2, "no"), ("c", last, "no")])
    launch = start(str).parallel(*map(runner, race.names)).join_vote(key=word_of, agree=3, losers=losers)
    flow = Workflow("jury", launch.on_join_error(QuorumNotReachedError, to(positions).finish(list[int])).finish(str))
    assert ((await race.run(flow)).output, race.joined) == (seen, at)


async def test_a_child_that_uses_up_its_own_budget_fails_only_its_branch():
    twice = start(str).to(working).to(Agent("again", input=str)).finish(str)
    poor, rich = Workflow("poor", twice, budget=Budget(calls=1)), Workflow("rich", twice)
    flow = Workflow("flow", start(str).parallel(poor, rich).join_quorum(min=1, max=2).finish(list[str]))
    async with app_with("yes") as app:
        assert states(await app.execute(flow, "x")) == ["skipped", "counted"]
        with pytest.raises(BudgetExceededError):
            await app.execute(flow, "x", budget=Budget(calls=2))


async def test_every_branch_that_a_limit_stops_has_failed():
    flow = Workflow("flow", start(str).parallel(working.times(3)).join_quorum(min=1).finish(str))
    async with app_with("yes") as app:
        with pytest.raises(BudgetExceededError) as raised:
            await app.execute(flow, "x", budget=Budget(calls=0))
    assert set(states(raised.value.result)) <= {"failed", "cancelled"}


async def test_a_jump_of_the_wall_clock_does_not_end_a_deadline(monkeypatch):
    async def jumps():
        await asyncio.sleep(0)
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)
        return "first"

    async def follows():
        return "second"

    assert await quorum(jumps, follows, min=2, deadline=seconds(60), max_concurrency=1) == ["first", "second"]
