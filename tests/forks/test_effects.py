"""A fork shares no effect that can still be undone, and repeats none whose undo is outstanding."""

import pytest

from quoral import ArbiterError, ExecutionConflictError, StepFailedError, Workflow
from tests.app.test_undo import Booking, Desk, ask, begin, child_of
from tests.app.test_undo_after_failure import fails, scorer_that_fails_once

depths = pytest.mark.parametrize("depth", [0, 1, 2])


@pytest.fixture
def desk():
    return Desk()


def nested(step, depth):
    for level in range(depth):
        step = child_of(f"child{level}", step)
    return step


async def fork(app, flow, step):
    return await (await app.fork(flow, "x", from_step=step, new_id="fork")).result()


@depths
async def test_a_fork_keeps_no_step_that_the_original_may_still_undo(desk, depth):
    flow = Workflow("stay", begin.to(nested(desk.step("a"), depth)).to(desk.step("pay", fails=1)).finish(Booking))
    async with desk.app() as app:
        await fails(app, flow)
        with pytest.raises(ExecutionConflictError, match=r"a, which 'x' may still undo\. Cancel 'x' first"):
            await fork(app, flow, "pay")
        await app.cancel("x")
        assert (await fork(app, flow, "pay")).status == "finished"
        await app.cancel("x")
    assert (desk.booked, desk.undone) == (["a", "pay"] * 2, ["pay", "a"])


async def test_a_fork_from_the_step_itself_makes_and_undoes_an_effect_of_its_own(desk):
    flow = Workflow("stay", begin.to(desk.step("a")).to(ask).finish(bool))
    async with desk.app() as app:
        await app.execute(flow, "Ada", id="x")
        with pytest.raises(ExecutionConflictError, match="may still undo"):
            await fork(app, flow, "ask")
        await app.cancel((await fork(app, flow, "a")).id)
    assert desk.keys[2:] == [f"{desk.keys[1]}-undo"] != [f"{desk.keys[0]}-undo"]


@depths
async def test_a_fork_keeps_the_steps_of_a_finished_original_and_neither_undoes_them(desk, depth):
    flow = Workflow("stay", begin.to(nested(desk.step("a"), depth)).to(desk.step("pay")).finish(Booking))
    async with desk.app() as app:
        await app.execute(flow, "Ada", id="x")
        await app.cancel((await fork(app, flow, "pay")).id)
        await app.cancel("x")
    assert (desk.booked, desk.undone) == (["a", "pay", "pay"], [])


async def test_a_fork_from_a_scorer_leaves_only_its_winner(desk):
    joined = begin.parallel(desk.step("a", 1), desk.step("bb", 2)).join_best(score=scorer_that_fails_once())
    flow = Workflow("stay", joined.finish(Booking))
    async with desk.app() as app:
        await fails(app, flow, (ArbiterError, StepFailedError))
        with pytest.raises(ExecutionConflictError, match="may still undo"):
            await fork(app, flow, "rate")
        await app.cancel("x")
        await fork(app, flow, "rate")
    assert (desk.booked, desk.undone) == (["a", "bb"] * 2, ["bb", "a", "a"])


@depths
@pytest.mark.parametrize("step", ["a", "pay"])
async def test_a_fork_runs_a_step_again_only_once_its_failed_undo_has_succeeded(desk, depth, step):
    path = begin.to(nested(desk.step("a", undo_fails=3), depth)).to(desk.step("pay", fails=1))
    flow = Workflow("stay", path.finish(Booking), undo_on_failure=True)
    async with desk.app() as app:
        await fails(app, flow)
        with pytest.raises(ExecutionConflictError, match="its undo has not succeeded"):
            await fork(app, flow, step)
        await app.cancel("x")
        await fork(app, flow, step)
    assert (desk.booked, desk.undone) == (["a", "pay"] * 2, ["pay", "a"])


@pytest.mark.parametrize("depth", [0, 1])
async def test_cancel_retries_a_failed_undo_in_a_finished_child_and_leaves_its_winner_for_forks(desk, depth):
    joined = begin.parallel(desk.step("a", 1, undo_fails=6), desk.step("bb", 2))
    child = Workflow("best", joined.join_best(score=lambda booking: len(booking.name)).finish(Booking))
    flow = Workflow("stay", begin.to(nested(child, depth)).to(desk.step("pay")).finish(Booking))
    async with desk.app() as app:
        await app.execute(flow, "Ada", id="x")
        assert len((await app.cancel("x")).undo_errors) == 1
        with pytest.raises(ExecutionConflictError, match="its undo has not succeeded"):
            await fork(app, flow, "bb")
        for _ in range(2):
            result = await app.cancel("x")
            assert (result.status, result.output.name, result.undo_errors) == ("finished", "pay", [])
        assert (await fork(app, flow, "pay")).origin.repeated_actions == ("pay",)
        assert (desk.booked, desk.undone) == (["a", "bb", "pay", "pay"], ["a"])
        assert (await (await app.fork(flow, "x", from_step="bb")).result()).status == "finished"
