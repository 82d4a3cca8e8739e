import cProfile
import pstats
from decimal import Decimal

import pytest
from msgspec import Raw

from quoral import (
    Context,
    ModelArbiter,
    NotFinishedError,
    Question,
    Result,
    Retry,
    StepFailedError,
    Workflow,
    action,
    group,
    parallel,
    seconds,
    start,
)
from quoral.core.money import Usage
from quoral.journal import events as ev
from quoral.results.export import result_json
from quoral.testing import Reply
from tests.journal.viewed import SCRIPT, Score, app_with, family, fine, good, panel, reply, single, slow, spare, states

CALL = Decimal("0.00011")


async def run(workflow, script=SCRIPT, value="x", **options):
    async with app_with(script, **options) as app:
        return await app.execute(workflow, value)


async def test_a_launch_says_what_became_of_each_branch():
    result = await run(panel)
    (launch,) = result.launches
    wild, good, fine, slow = launch.branches

    assert (result.workflow, result.finish, result.input, result.duration) == ("panel", "scores", "x", seconds(3))
    assert launch.is_quorum_reached and launch.reason == "enough" and launch.answers == [good, fine]
    assert (launch.decided_at - launch.started_at, launch.deadline - launch.started_at) == (seconds(3), seconds(30))
    assert (wild.status, wild.verdict, wild.rejected_by) == ("finished", "rejected", ("in_range",))
    assert wild.output == {"score": 99} and wild.reason.startswith("too high")
    assert [branch.accepted_sequence for branch in launch.branches] == [None, 1, 2, None]
    assert (slow.status, slow.verdict, slow.output, slow.duration) == ("cancelled", None, None, seconds(3))
    assert (good.spend.usd, good.spend.is_estimated) == (CALL, False)
    assert slow.spend.usd > 0 and slow.spend.is_estimated
    assert result.spend.usd == launch.spend.usd == 3 * CALL + slow.spend.usd


async def test_the_trace_carries_verdicts_and_the_decision():
    trace = (await run(panel)).trace

    assert [(entry.name, entry.status, entry.verdict) for entry in trace if entry.kind != "arbiter"] == [
        ("wild", "finished", "rejected"),
        ("good", "finished", "counted"),
        ("fine", "finished", "counted"),
        ("slow", "cancelled", None),
        ("quorum decided", "finished", None),
    ]
    checks = [(entry.branch.name, entry.is_accepted) for entry in trace if entry.kind == "arbiter"]
    assert checks == [("wild", False), ("good", True), ("fine", True)]
    assert [part.kind for part in trace[1].parts] == ["prompt", "turn"] and trace[1].output == {"score": 7}


async def test_the_trace_has_each_attempt_with_its_notes():
    @action(retry=Retry(attempts=2))
    async def flaky(text: str, ctx: Context) -> int:
        ctx.meta(seen=ctx.step.attempt)
        return 1 // (ctx.step.attempt - 1)

    first, second = (await run(Workflow("w", start(str).to(flaky).finish(int)))).trace

    assert (first.status, first.notes, type(first.error.__cause__)) == ("failed", {"seen": 1}, ZeroDivisionError)
    assert (second.attempt, second.notes, second.output) == (2, {"seen": 2}, 1)


async def test_a_branch_that_never_started_has_no_time_and_no_cost():
    flow = start(str).parallel(good, spare.times(2), max_concurrency=1).join_quorum(min=1).finish(list[Score])

    last = (await run(Workflow("w", flow))).launches[0].branches[2]

    assert (last.name, last.copy_number, last.status) == ("spare", 2, "cancelled")
    assert (last.started_at, last.ended_at, last.spend.usd, last.spend.calls) == (None, None, 0, 0)


async def test_a_launch_inside_a_cancelled_branch_is_cancelled_with_it():
    @action
    async def first(scores: list[Score]) -> Score:
        return scores[0]

    nested = parallel(fine, slow).join().to(first)
    flow = start(str).parallel(good.times(1), nested).join_quorum(min=1).finish(list[Score])
    outer, inner = (await run(Workflow("w", flow), {**SCRIPT, fine: reply(8, 1)})).launches

    assert (states(outer), states(inner), inner.state) == (
        ["counted", "cancelled"],
        ["finished", "cancelled"],
        "cancelled",
    )
    assert inner.branches[0].verdict is None and outer.branches[1].spend.calls == 2


async def test_a_winning_group_is_named_and_its_path_is_not_the_launchs_spend():
    groups = group(good, slow).priority(1).finish(list[Score]), group(good).priority(2).to(fine).finish(Score)
    result = await run(Workflow("w", start(str).parallel(good, slow).join_quorum_groups(*groups, deadline=seconds(9))))
    (launch,) = result.launches

    assert (launch.group.members, launch.group.priority, launch.reason) == (("good",), 2, "deadline")
    assert (launch.spend.calls, result.spend.calls) == (2, 3)


async def test_a_vote_shows_its_tally_and_its_hedges():
    flow = start(str).parallel(slow, good, fine).join_vote(key=lambda a: a.score, hedge_after=seconds(1))
    (launch,) = (await run(Workflow("w", flow.finish(Score)), {**SCRIPT, fine: reply(7, 3)})).launches

    assert launch.tally == {7: 2}
    assert [(branch.vote, branch.is_hedge) for branch in launch.branches] == [(None, False), (7, False), (7, True)]
    assert launch.branches[0].hedged_at - launch.started_at == seconds(1)


async def test_losers_that_may_finish_end_as_surplus_or_at_the_end_of_the_grace():
    launch = start(str).parallel(good, fine, slow, spare, max_concurrency=3)
    flow = launch.join_quorum(min=1, losers="finish", grace=seconds(10)).finish(list[Score])
    result = await run(Workflow("w", flow))

    assert states(result.launches[0]) == ["counted", "surplus", "cancelled", "cancelled"]
    assert [branch.duration for branch in result.launches[0].branches] == [seconds(2), seconds(3), seconds(12), None]


async def test_dropped_items_are_on_the_launchs_record():
    flow = start(list[str]).for_each(good, max_items=2).join().finish(list[Score])
    (launch,) = (await run(Workflow("w", flow), value=list("abcde"))).launches

    assert (launch.dropped_items, [branch.item_index for branch in launch.branches]) == (3, [0, 1])


async def test_finished_branches_stay_readable_and_a_retry_reopens_only_the_rest():
    workflow = Workflow("w", start(str).parallel(good, fine, slow).join().finish(list[Score]))
    broken = Reply(text="junk", delay=seconds(3), input_tokens=100, output_tokens=10)
    script = {**SCRIPT, fine: lambda request: reply(8, 1) if script.get("fixed") else broken}
    async with app_with(dict(script)) as app:
        with pytest.raises(StepFailedError) as raised:
            await app.execute(workflow, "x", id="w")
        failed = raised.value.result
        script["fixed"] = True
        retried = await app.execute(workflow, "x", id="w", retry=True)

    assert states(failed.launches[0]) == ["finished", "failed", "cancelled"]
    assert failed.launches[0].branches[0].output == {"score": 7} and failed.error.result is failed
    with pytest.raises(NotFinishedError, match="it failed: fine failed"):
        _ = failed.output
    assert states(retried.launches[0]) == ["finished"] * 3 and retried.error is None
    assert retried.spend.calls == failed.spend.calls + 2
    assert [entry.status for entry in retried.trace if entry.name == "slow"] == ["cancelled", "finished"]


async def test_spend_is_split_by_account_model_child_and_call():
    judge = ModelArbiter("judge", prompt="Judge.", criteria={good: "Any"})
    flow = start(str).parallel(good).accepted_by(judge).join_quorum(min=1).finish(list[Score])
    judged = await run(Workflow("w", flow), {**SCRIPT, judge: True})
    tree = await run(family)

    assert list(judged.spend.by_account) == ["good", "arbiter:judge"] and len(judged.spend.by_model) == 1
    assert (judged.launches[0].branches[0].spend.calls, [entry.spend.calls for entry in judged.trace]) == (2, [1, 1, 0])
    assert {child_id: spend.usd for child_id, spend in tree.spend.by_child.items()} == {
        child.id: CALL for child in tree.children
    }
    assert (tree.spend.usd, tree.spend.tokens, len(tree.spend.by_call)) == (2 * CALL, 220, 2)
    assert tree.launches[0].branches[1].spend.usd == CALL and tree.children[0].output == {"score": 7}


async def test_an_unpriced_call_makes_the_cost_unknown_and_a_refused_one_costs_nothing():
    unpriced = (await run(single, price=None)).spend
    refused = (await run(single, {good: [Reply(status=429), reply(7, 1)]})).spend

    assert (unpriced.usd, unpriced.tokens, str(unpriced)) == (None, 110, "cost unknown, 110 tokens, 1 call")
    assert (refused.usd, refused.calls, [call.outcome for call in refused.by_call]) == (CALL, 1, ["failed", "answered"])


async def test_pauses_are_in_listed_order_through_children():
    ask = Question("ask", input=int, output=bool, expires=seconds(60))

    @action
    async def later_ones_first(item: int, ctx: Context) -> int:
        await ctx.clock.sleep(seconds(12 - item))
        return item

    child = Workflow("child", start(int).to(later_ones_first).to(ask).finish(bool))
    flow = start(list[int]).for_each(child).join().finish(list[bool])
    result = await run(Workflow("w", flow, max_concurrent_executions=20), value=list(range(12)))

    assert [pause.input for pause in result.pauses] == list(range(12))
    assert states(result.launches[0]) == ["paused"] * 12 and result.trace[0].status == "paused"
    first = result.pauses[0]
    assert (first.schema, first.expires_at - first.opened_at) == ({"type": "boolean"}, seconds(60))
    assert first.execution_id == result.children[0].id


def started(*ancestors):
    return ev.ExecutionStarted(
        0, workflow="w", flow="digest", start=0, input=Raw(b"1"), prompt_version="p1", ancestors=ancestors
    )


def test_a_call_that_a_dead_owner_left_open_counts_at_its_estimate():
    call = ev.CallStarted(1, "a", key="k", account="a", model="m", estimate=Usage(5, 5, usd=Decimal("0.5")))
    journal = [started(), ev.ExecutionContinued(1, prompt_version="p2"), ev.StepStarted(1, "a", step="a"), call]
    result = Result("x", {"x": journal}, status="interrupted")

    assert (result.spend.usd, result.spend.is_estimated, result.trace[0].status) == (
        Decimal("0.5"),
        True,
        "interrupted",
    )
    assert result.prompt_version == "p2"


def test_status_output_and_finish_read_only_the_last_event():
    stop = ev.ExecutionStopped(1, status="finished", finish="done", output=Raw(b"[1]"))

    class Unread(list):
        def __iter__(self):
            raise AssertionError("the journal was folded")

    result = Result("x", {"x": Unread([started(), stop])})

    assert (result.status, result.output, result.finish, repr(result)) == (
        "finished",
        [1],
        "done",
        "<Result x of w: finished>",
    )


def test_a_very_deep_tree_can_be_read():
    call = ev.CallStarted(0, "a", key="k", account="a", model="m", estimate=Usage(1, usd=Decimal(1)))
    journals = {
        str(depth): [
            started(),
            call,
            ev.StepStarted(0, "c", step="c"),
            ev.ChildStarted(0, "c", child_id=str(depth + 1), workflow="w"),
        ]
        for depth in range(2000)
    }
    result = Result("0", journals)

    assert (result.spend.usd, len(result.spend.by_call), result.pauses) == (2000, 2000, [])
    assert "w 0: running" in result._repr_html_()


async def test_the_work_of_reading_a_launch_grows_no_faster_than_its_width():
    async def calls_to_read(width):
        wide = Workflow("wide", start(str).parallel(good.times(width)).join_quorum(min=width).finish(list[Score]))
        stored, profile = await run(wide), cProfile.Profile()
        for view in (result_json, str, Result._repr_html_):
            profile.runcall(view, Result(stored.id, {stored.id: stored.events}))
        return pstats.Stats(profile).total_calls

    assert await calls_to_read(800) < 4.2 * await calls_to_read(200)
