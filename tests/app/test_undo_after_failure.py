"""What a failure keeps for a retry, who gives that up, and what happens to an undo that failed."""

import asyncio

import pytest

from quoral import (
    Agent,
    ArbiterError,
    Budget,
    BudgetExceededError,
    QuorumNotReachedError,
    Reject,
    StepFailedError,
    Workflow,
    action,
    arbiter,
    seconds,
    tool,
)
from quoral.testing import CallTool, ScriptedModel
from tests.app.test_undo import Booking, Desk, ask, begin, child_of, first_of


@pytest.fixture
def desk():
    return Desk()


async def fails(app, flow, error=StepFailedError, **options):
    with pytest.raises(error) as failure:
        await app.execute(flow, "Ada", id="x", **options)
    return failure.value


def scorer_that_fails_once():
    failures = [ConnectionError("the rates are down")]

    async def rate(booking: Booking) -> int:
        if booking.name == "bb" and failures:
            raise failures.pop()
        return len(booking.name)

    return rate


@pytest.mark.parametrize("is_child", [False, True])
async def test_a_step_runs_again_only_once_its_failed_undo_has_succeeded(desk, is_child):
    step = desk.step("a", undo_fails=7)
    path = begin.to(child_of("child", step) if is_child else step).to(desk.step("pay", fails=1))
    flow = Workflow("stay", path.finish(Booking), undo_on_failure=True)
    async with desk.app() as app:
        await fails(app, flow)
        refusal = await fails(app, flow, retry=True)
        assert "cannot run again until it is undone" in str(refusal)
        assert (desk.booked, len(refusal.result.undo_errors)) == (["a", "pay"], 1)
        result = await app.execute(flow, "Ada", id="x", retry=True)
    assert (desk.booked, desk.undone, result.undo_errors) == (["a", "pay"] * 2, ["pay", "a"], [])


def child_with_a_failed_undo(desk, depth, undo_fails=3):
    joined = first_of(desk.step("wins", 1), desk.step("loses", 9, undo_fails=undo_fails))
    child = Workflow("inner", joined.to(desk.step("uses")).finish(Booking))
    return child if depth == 1 else child_of("outer", child)


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_retry_tries_a_failed_undo_in_a_finished_child_again_and_keeps_the_child(desk, depth):
    path = begin.to(child_with_a_failed_undo(desk, depth, undo_fails=6)).to(desk.step("pay", fails=2))
    flow = Workflow("stay", path.finish(Booking))
    async with desk.app() as app:
        await fails(app, flow)
        assert len((await fails(app, flow, retry=True)).result.undo_errors) == 1
        result = await app.execute(flow, "Ada", id="x", retry=True)
    assert (result.status, result.undo_errors, desk.undone.count("loses")) == ("finished", [], 1)
    assert [name for name in desk.booked if name != "pay"] == ["wins", "loses", "uses"]
    assert not {"wins", "uses"} & set(desk.undone)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("is_retried_as_child", [False, True])
async def test_a_cancel_does_not_repeat_an_undo_that_a_retry_took_from_a_child(desk, depth, is_retried_as_child):
    path = begin.to(child_with_a_failed_undo(desk, depth)).to(desk.step("pay", fails=1))
    if is_retried_as_child:
        path = begin.to(Workflow("middle", path.finish(Booking)))
    flow = Workflow("stay", path.to(ask).finish(bool))
    async with desk.app() as app:
        await fails(app, flow)
        await app.execute(flow, "Ada", id="x", retry=True)
        assert desk.undone.count("loses") == 1
        assert (await app.cancel("x")).undo_errors == []
    assert [name for name in desk.undone if name != "pay"] == ["loses", "uses", "wins"]


async def test_a_losers_failed_undo_does_not_stop_a_retry(desk):
    joined = first_of(desk.step("wins", 1), desk.step("loses", 9, undo_fails=99))
    flow = Workflow("stay", joined.to(desk.step("pay", fails=1)).finish(Booking))
    async with desk.app() as app:
        await fails(app, flow)
        result = await app.execute(flow, "Ada", id="x", retry=True)
    assert (result.status, len(result.undo_errors)) == ("finished", 1)


async def test_a_budget_stop_keeps_the_paid_branches(desk):
    async def hold(room: int) -> None:
        desk.booked.append(room)

    held = tool(hold, undo=lambda room: desk.released.append(room))
    clerk = Agent("clerk", input=str, output=int, tools=[held])
    model = ScriptedModel(
        {clerk: lambda asked: asked.step.copy_number if asked.tool_results else CallTool("hold", room=1)}
    )
    flow = Workflow("stay", begin.parallel(clerk.times(3)).join_best(score=abs).finish(int))
    async with desk.app(model=model) as app:
        await fails(app, flow, BudgetExceededError, budget=Budget(calls=5))
        assert desk.released == []
        result = await app.execute(flow, "Ada", id="x", retry=True, budget=Budget(calls=9))
    assert (result.output, len(desk.booked), len(desk.released)) == (3, 3, 2)


@pytest.mark.parametrize("undo_on_failure", [False, True])
async def test_a_budget_stop_says_when_a_retry_starts_over(desk, undo_on_failure):
    path = begin.to(desk.step("a")).to(Agent("first", input=Booking)).to(Agent("second", input=str))
    flow = Workflow("stay", path.finish(str), undo_on_failure=undo_on_failure)
    async with desk.app(model=ScriptedModel(default="ok")) as app:
        error = await fails(app, flow, BudgetExceededError, budget=Budget(calls=1))
    assert ("a retry starts over" in str(error), error.pool) == (undo_on_failure, "x")


@pytest.mark.parametrize("then", ["retry", "cancel"])
async def test_a_scorers_error_keeps_the_branches_until_a_retry_or_a_cancel(desk, then):
    running = child_of("child", desk.step("c"), desk.step("slowest", 9))
    joined = begin.parallel(desk.step("a", 1), desk.step("bb", 2), running).join_best(score=scorer_that_fails_once())
    flow = Workflow("stay", joined.finish(Booking))
    async with desk.app() as app:
        await fails(app, flow, ArbiterError)
        assert desk.undone == []
        if then == "retry":
            assert (await app.execute(flow, "Ada", id="x", retry=True)).output.name == "slowest"
            assert (sorted(desk.booked), desk.undone) == (["a", "bb", "c", "slowest", "slowest"], ["bb", "a"])
        else:
            assert (await app.cancel("x")).status == "failed"
            assert sorted(desk.undone) == ["a", "bb", "c", "slowest"]


@pytest.mark.parametrize("by", ["option", "loop", "child"])
async def test_undo_on_failure_or_a_side_path_further_out_gives_the_branches_up(desk, by):
    joined = begin.parallel(desk.step("a", 1), desk.step("bb", 2)).join_best(score=scorer_that_fails_once())
    if by == "option":
        with pytest.raises(ArbiterError):
            await desk.run(joined.finish(Booking), undo_on_failure=True)
    else:
        inner = Workflow("inner", joined.finish(Booking))
        covered = begin.to(inner) if by == "child" else begin.loop(inner, max_iterations=1)
        result = await desk.run(covered.on_error(StepFailedError, desk.step("instead")).to(ask).finish(Booking))
        assert result.status == "paused"
    assert desk.undone == ["bb", "a"]


async def test_rejected_answers_are_undone_and_a_retry_does_not_buy_them_again(desk):
    @arbiter
    def picky(answer: Booking) -> bool | Reject:
        return Reject("too dear")

    joined = begin.parallel(desk.step("a", 1), desk.step("b", 2)).accepted_by(picky).join_quorum(min=1)
    flow = Workflow("stay", joined.finish(list[Booking]))
    async with desk.app() as app:
        for retry in (False, True):
            error = await fails(app, flow, QuorumNotReachedError, retry=retry)
            assert "2 rejected, the first by picky: too dear" in str(error)
    assert (desk.booked, desk.undone) == (["a", "b"], ["b", "a"])


@pytest.mark.parametrize("has_code", [True, False])
async def test_cancelling_a_failed_execution_undoes_it(desk, tmp_path, has_code):
    store = f"sqlite:///{tmp_path}/quoral.db"
    flow = Workflow("stay", begin.to(child_of("child", desk.step("a"))).to(desk.step("pay", fails=1)).finish(Booking))
    async with desk.app(store) as app:
        await fails(app, flow)
    async with desk.app(store, workflows=[flow] * has_code) as app:
        assert (await app.cancel("x")).status == ("failed" if has_code else "undoing")
        assert "pay is down" in str(await fails(app, flow))
        assert desk.undone == ["pay", "a"]
        await app.cancel("x")
        await app.execute(flow, "Ada", id="x", retry=True)
    assert (desk.booked, desk.undone) == (["a", "pay"] * 2, ["pay", "a"])


@pytest.mark.parametrize("status", ["cancelled", "finished"])
async def test_a_cancel_tries_failed_undos_again_and_keeps_what_a_finish_used(desk, status):
    joined = first_of(desk.step("wins", 1 if status == "finished" else 99), desk.step("loses", 99, undo_fails=3))
    async with desk.app() as app:
        handle = await app.start(Workflow("stay", joined.finish(list[Booking])), "Ada", id="x")
        await desk.clock.sleep(seconds(9))
        assert len((await (handle.result() if status == "finished" else app.cancel("x"))).undo_errors) == 1
        result = await app.cancel("x")
    assert (result.status, result.undo_errors) == (status, [])
    assert desk.undone == ["wins", "loses"][status == "finished" :]


async def test_answers_that_a_side_path_replaces_unread_are_undone(desk):
    @action
    async def fallback(guest: str) -> list[Booking]:
        await asyncio.sleep(0)
        return []

    joined = begin.parallel(desk.step("a", 1), desk.step("b", 2, fails=1)).join_quorum(min=2)
    await desk.run(joined.on_join_error(QuorumNotReachedError, fallback).finish(list[Booking]))
    assert desk.undone == ["b", "a"]
