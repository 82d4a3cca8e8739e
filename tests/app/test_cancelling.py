import asyncio

import pytest

from quoral import (
    ChildFailedError,
    ExecutionCancelledError,
    NotFoundError,
    PauseClosedError,
    Question,
    Workflow,
    start,
    to,
)
from quoral.results.plain import plain_event
from tests.support.flows import Doc, Note, Score
from tests.support.sites import settled, states

PLACEMENTS = pytest.mark.parametrize("placement", ["same_instance", "any_instance"])


def nest(step, placement):
    grandchild = Workflow("grandchild", start(Doc).to(step).finish(Score))
    child = Workflow("child", start(Doc).to(grandchild, placement=placement).finish(Score))
    return Workflow("parent", start(Doc).to(child, placement=placement).finish(Score))


@PLACEMENTS
@pytest.mark.parametrize("is_remote", [False, True])
async def test_cancel_stops_the_running_steps_of_a_whole_tree(site, placement, is_remote):
    async with site.app() as app, site.app() as other:
        handle = await app.start(nest(site.step("busy", is_gated=True), placement), Doc())
        await site.started["busy"].wait()
        assert (await (other if is_remote else app).cancel(handle.id)).status == "cancelled"
        with pytest.raises(ExecutionCancelledError):
            await handle.result()
        assert [(await settled(app, each.id)).status for each in (await app.get(handle.id)).tree] == ["cancelled"] * 3
    assert site.cancelled == ["busy"]


@PLACEMENTS
async def test_after_a_restart_cancel_reaches_a_paused_grandchild_without_the_code(site, placement):
    flow = nest(Question("rate", input=Doc, output=Score), placement)
    async with site.app() as app:
        (pause,) = (await app.execute(flow, Doc(), id="x")).pauses
    async with site.app() as app:
        assert [each.status for each in (await app.cancel("x")).tree] == ["cancelled"] * 3
        assert await app.pauses() == []
        with pytest.raises(PauseClosedError):
            await app.resume(pause.id, Score())
        with pytest.raises(ExecutionCancelledError):
            await app.execute(flow, Doc(), id="x")


@PLACEMENTS
async def test_cancel_reaches_an_interrupted_tree(site, placement):
    async with site.app() as app:
        await app.start(nest(site.step("busy", is_gated=True), placement), Doc(), id="x")
        await site.started["busy"].wait()
    async with site.app() as app:
        assert [each.status for each in (await app.cancel("x")).tree] == ["cancelled"] * 3
    assert site.runs == {"busy": 1}


@PLACEMENTS
async def test_a_cancelled_tree_can_be_retried(site, placement):
    flow = nest(site.step("busy", is_gated=True), placement)
    async with site.app() as app:
        await app.start(flow, Doc(), id="x")
        await site.started["busy"].wait()
        await app.cancel("x")
        site.gates["busy"].set()
        assert (await app.execute(flow, Doc(), id="x", retry=True)).output == Score()


async def test_cancel_leaves_an_ended_execution_alone(site):
    flow = Workflow("flow", start(Doc).to(site.step("a")).finish(Score))
    async with site.app() as app:
        await app.execute(flow, Doc(), id="x")
        assert (await app.cancel("x")).output == (await app.execute(flow, Doc(), id="x")).output == Score()
        with pytest.raises(NotFoundError):
            await app.cancel("unknown")


async def test_cancelling_a_failed_execution_does_not_spoil_its_retry(site):
    flow = Workflow("flow", start(Doc).to(site.step("a", fails=1)).finish(Score))
    async with site.app() as app:
        await asyncio.gather(app.execute(flow, Doc(), id="x"), return_exceptions=True)
        assert (await app.cancel("x")).status == "failed"
        assert (await app.execute(flow, Doc(), id="x", retry=True)).output == Score()


@PLACEMENTS
@pytest.mark.parametrize("is_paused", [False, True])
async def test_a_parent_can_catch_the_cancellation_of_its_child(site, placement, is_paused):
    waits = Question("rate", input=Doc, output=Score) if is_paused else site.step("busy", is_gated=True)
    child = Workflow("child", start(Doc).to(waits).finish(Score))
    caught = to(site.step("instead", output=Note)).finish(Note)
    flow = Workflow("flow", start(Doc).to(child, placement=placement).on_error(ChildFailedError, caught).finish(Score))
    async with site.app() as app:
        handle = await app.start(flow, Doc())
        await (handle.result() if is_paused else site.started["busy"].wait())
        await app.cancel((await app.get(handle.id)).children[0].id)
        assert (await handle.result()).output == Note()


@PLACEMENTS
@pytest.mark.parametrize("is_paused", [False, True])
async def test_a_quorum_cancels_the_tree_of_a_loser(site, placement, is_paused):
    loser = nest(
        Question("rate", input=Doc, output=Score) if is_paused else site.step("busy", is_gated=True), placement
    )
    launch = start(Doc).parallel(loser, site.step("quick", takes=1), placement=placement)
    async with site.app() as app:
        result = await app.execute(Workflow("flow", launch.join_quorum(min=1).finish(Score)), Doc())
        assert states(result) == ["cancelled", "counted"]
        assert [each.status for each in result.tree] == ["finished", "cancelled", "cancelled", "cancelled"]
        assert (await app.pauses(), site.cancelled) == ([], [] if is_paused else ["busy"])


@PLACEMENTS
async def test_a_losing_child_that_must_finish_does_and_the_path_does_not_wait(site, placement):
    loser = nest(site.step("slow", takes=5), placement)
    after = site.step("after", Score, float, does=lambda _: site.elapsed)
    launch = start(Doc).parallel(loser, site.step("quick", takes=1), placement=placement)
    async with site.app() as app:
        result = await app.execute(
            Workflow("flow", launch.join_quorum(min=1, losers="finish").to(after).finish(float)), Doc()
        )
    assert (result.output, states(result), site.cancelled) == (1, ["surplus", "counted"], [])


async def test_the_run_goes_on_when_a_client_leaves_and_another_can_attach(site):
    flow = Workflow("flow", start(Doc).to(site.step("busy", is_gated=True)).finish(Score))
    async with site.app() as app, site.app() as other:
        handle = await app.start(flow, Doc())
        leaving = asyncio.create_task(handle.result())
        await site.clock.idle()
        leaving.cancel()
        attached = [asyncio.create_task(client.handle(handle.id).result()) for client in (app, other)]
        await site.clock.idle()
        site.gates["busy"].set()
        assert [result.output for result in await asyncio.gather(*attached)] == [Score(), {"score": 1}]
    assert (site.runs, site.cancelled) == ({"busy": 1}, [])


async def test_a_listener_that_reconnects_misses_and_repeats_nothing(site):
    flow = Workflow(
        "flow", start(Doc).to(site.step("first", output=Note)).to(site.step("busy", is_gated=True)).finish(Score)
    )
    async with site.app() as app:
        handle = await app.start(flow, Doc())
        events = handle.events()
        seen = [await anext(events), await anext(events)]
        await events.aclose()
        site.gates["busy"].set()
        seen += [event async for event in app.handle(handle.id).events(after=seen[-1].cursor)]
        assert [event.data for event in seen] == list(map(plain_event, (await handle.result()).events))


async def test_a_handle_on_an_unknown_id_says_so(site):
    async with site.app() as app:
        with pytest.raises(NotFoundError, match="unknown"):
            await app.handle("unknown").result()
