"""Launching as needed, hedges, verdicts with reasons, and what becomes of losers."""

import pytest

from quoral import QuorumNotReachedError, VetoError, Workflow, action, group, seconds, start, to
from tests.support.race import Race, positions, records, runner

COUNTED, REJECTED, SURPLUS = (("finished", verdict) for verdict in ("counted", "rejected", "surplus"))
CANCELLED, SKIPPED = ("cancelled", None), ("skipped", None)


def quorum_of(race, max_concurrency=None, **options):
    joined = race.launch(max_concurrency=max_concurrency).join_quorum(**options)
    return Workflow("quorum", joined.to(positions).finish(list[int]))


def cascade_of(race, **options):
    tiers = [
        group(runner(name)).priority(rank).to(positions).finish(list[int], name=name)
        for rank, name in enumerate(race.names, 1)
    ]
    return Workflow("cascade", race.launch().join_quorum_groups(*tiers, launch="as_needed", **options))


async def test_as_needed_keeps_max_in_flight_and_the_result_lists_every_branch():
    race = Race([("a", 1, "fail"), ("a", 2, "reject"), ("a", 5, "ok"), ("a", 1, "ok"), ("a", 1, "ok")])
    result = await race.run(quorum_of(race, min=2, launch="as_needed"))
    assert race.started == {0: 0, 1: 0, 2: 1, 3: 2}
    assert result.output == [3, 2]
    assert records(result) == [SKIPPED, REJECTED, COUNTED, COUNTED, CANCELLED]
    unstarted = result.launches[0].branches[4]
    assert (unstarted.started_at, unstarted.spend.calls) == (None, 0)


@pytest.mark.parametrize(
    ("cheap", "middle", "finish", "started"),
    [
        ("ok", "ok", "cheap", {0: 0}),
        ("reject", "ok", "middle", {0: 0, 1: 1}),
        ("fail", "reject", "big", {0: 0, 1: 1, 2: 3}),
    ],
)
async def test_a_cascade_starts_a_lower_priority_only_when_the_higher_cannot_complete(cheap, middle, finish, started):
    race = Race([("cheap", 1, cheap), ("middle", 2, middle), ("big", 3, "ok")])
    assert (await race.run(cascade_of(race))).finish == finish
    assert race.started == started


async def test_a_slow_branch_starts_one_hedge_and_the_first_answer_wins():
    race = Race([("a", 100, "ok"), ("a", 100, "ok"), ("a", 1, "ok"), ("a", 1, "ok")])
    result = await race.run(quorum_of(race, min=1, hedge_after=seconds(2)))
    assert (race.started, result.output, race.elapsed) == ({0: 0, 1: 2, 2: 4}, [2], 5)
    assert [branch.is_hedge for branch in result.launches[0].branches] == [False, True, True, False]


async def test_a_quick_branch_starts_no_hedge():
    race = Race([("a", 1, "ok"), ("a", 1, "ok")])
    await race.run(quorum_of(race, min=1, hedge_after=seconds(2)))
    assert race.started == {0: 0}


async def test_a_hedge_waits_for_a_slot():
    race = Race([("a", 100, "ok"), ("a", 5, "ok"), ("a", 1, "ok")])
    result = await race.run(quorum_of(race, max_concurrency=2, min=2, hedge_after=seconds(2)))
    assert (race.started, result.output) == ({0: 0, 1: 0, 2: 5}, [1, 2])


async def test_one_hung_call_cannot_sink_an_as_needed_launch_with_a_deadline():
    race = Race([("a", 1000, "ok"), ("a", 1, "ok")])
    result = await race.run(quorum_of(race, min=1, launch="as_needed", deadline=seconds(10)))
    assert (result.output, race.elapsed) == ([1], 6)


@pytest.mark.parametrize(("duration", "finish", "elapsed"), [(8, "cheap", 8), (1000, "big", 10)])
async def test_priorities_still_decide_a_hedged_cascade(duration, finish, elapsed):
    race = Race([("cheap", duration, "ok"), ("big", 1, "ok")])
    result = await race.run(cascade_of(race, deadline=seconds(10)))
    assert (race.started, result.finish, race.elapsed) == ({0: 0, 1: 5}, finish, elapsed)


async def test_a_rejection_is_recorded_with_its_reason():
    race = Race([("a", 1, "reject"), ("a", 2, "ok")])
    rejected = (await race.run(quorum_of(race, min=1))).launches[0].branches[0]
    assert (list(rejected.rejected_by), rejected.reason) == (["judge"], "off topic")


@pytest.mark.parametrize("losers", ["cancel", "finish"])
async def test_an_early_veto_decides_at_once_even_after_min_was_counted(losers):
    race = Race([("a", 1, "ok"), ("b", 2, "veto"), ("c", 9, "ok")])
    result = await race.run(quorum_of(race, min=1, max=3, losers=losers))
    assert (type(result.error), result.error.arbiter, result.error.reason) == (VetoError, "judge", "unsafe")
    assert not result.launches[0].is_quorum_reached
    if losers == "cancel":
        assert (race.elapsed, records(result)[2]) == (2, CANCELLED)


async def test_a_side_path_for_a_missed_quorum_takes_a_veto():
    @action
    async def refuse(error: QuorumNotReachedError) -> str:
        return error.reason

    race = Race([("a", 1, "veto"), ("b", 9, "ok")])
    joined = race.launch().join_quorum(min=2).on_join_error(QuorumNotReachedError, to(refuse).finish(str))
    assert (await race.run(Workflow("checks", joined.to(positions).finish(list[int])))).output == "unsafe"


async def test_losers_may_finish_while_the_path_goes_on():
    race = Race(
        [("a", 1, "ok"), ("a", 5, "ok"), ("a", 6, "fail"), ("a", 7, "veto"), ("a", 8, "arbiter_error"), ("a", 1, "ok")]
    )
    result = await race.run(quorum_of(race, max_concurrency=5, min=1, losers="finish"))
    assert (result.output, race.joined, race.elapsed) == ([0], 1, 8)
    assert race.ended == {0: 1, 1: 5, 2: 6, 3: 7, 4: 8}
    assert [records(result)[at] for at in (0, 1, 2, 3, 5)] == [COUNTED, SURPLUS, SKIPPED, REJECTED, CANCELLED]
    assert result.launches[0].branches[1].accepted_sequence is None


async def test_a_loser_is_cancelled_when_its_grace_runs_out():
    race = Race([("a", 1, "ok"), ("a", 1000, "ok")])
    result = await race.run(quorum_of(race, min=1, losers="finish", grace=seconds(20)))
    assert (records(result), race.elapsed) == ([COUNTED, CANCELLED], 21)


async def test_an_answer_in_the_instant_of_the_decision_is_never_counted():
    race = Race([("a", 1, "ok")] * 3)
    joined = start(str).parallel(runner("a").times(3)).join_quorum(min=2)
    result = await race.run(Workflow("tie", joined.to(positions).finish(list[int])))
    assert result.output == [0, 1]
    assert records(result) == [COUNTED, COUNTED, SURPLUS]
