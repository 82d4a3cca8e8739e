import asyncio

import pytest

from quoral import ConfigurationError, Context, Question, QuestionExpiredError, Workflow, hours, seconds, start, to
from quoral.journal.events import ExecutionContinued
from tests.support.flows import Doc, Note, Score, step
from tests.support.sites import serving, settled, until

rate = Question("rate", input=Doc, output=Score)


async def test_a_waiting_parent_holds_no_worker(site):
    child = Workflow("child", start(Doc).to(site.step("work", is_gated=True)).finish(Score))
    flow = Workflow(
        "flow", start(Doc).to(rate).parallel(child.times(3), placement="any_instance").join().finish(list[Score])
    )
    async with site.app() as client:
        (pause,) = (await client.execute(flow, Doc(), id="x")).pauses
        await client.answer(pause.id, Score())
        async with serving(site, flow, max_executions=1):
            await site.started["work"].wait()
            waiting = await client.get("x")
            assert waiting.status == "waiting"
            assert sorted(child.status for child in waiting.children) == ["queued", "queued", "running"]
            site.gates["work"].set()
            assert (await settled(client, "x")).output == [Score()] * 3
    assert (site.peak, site.runs["work"]) == (1, 3)


async def test_queued_children_spread_over_workers_and_each_runs_once(site):
    workers, both = [], asyncio.Event()

    async def work(context):
        workers.append(context.deps)
        if len(set(workers)) == 2:
            both.set()
        await both.wait()
        return Score()

    child = Workflow("child", start(Doc).to(step("work", Context, gives=Score, does=work)).finish(Score))
    flow = Workflow(
        "flow", start(Doc).to(rate).parallel(child.times(6), placement="any_instance").join().finish(list[Score])
    )
    async with site.app() as client:
        (pause,) = (await client.execute(flow, Doc(), id="x")).pauses
        async with serving(site, flow, deps="a", max_executions=2), serving(site, flow, deps="b", max_executions=2):
            await client.answer(pause.id, Score())
            assert len((await settled(client, "x")).output) == 6
    assert (len(workers), set(workers)) == (6, {"a", "b"})


@pytest.mark.parametrize("placement", [None, "same_instance", "any_instance"])
async def test_a_worker_applies_an_expiry_when_it_is_due(site, placement):
    timed = Question("timed", input=Doc, output=Score, expires=hours(1))
    fallback = to(site.step("fallback", output=float, does=lambda _: site.elapsed)).finish(float)
    flow = Workflow("asking", start(Doc).to(timed).on_error(QuestionExpiredError, fallback).finish(Score))
    if placement:
        flow = Workflow("flow", start(Doc).to(flow, placement=placement).finish(float | Score))
    async with site.app() as client:
        await client.execute(flow, Doc(), id="x")
        async with serving(site, flow):
            assert (await settled(client, "x")).output == 3600


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_a_worker_runs_on_from_an_answer_to_a_child_given_without_the_code(site, placement):
    child = Workflow("child", start(Doc).to(rate).finish(Score))
    flow = Workflow("flow", start(Doc).to(child, placement=placement).finish(Score))
    async with serving(site, flow) as worker, site.app() as without_code:
        (pause,) = (await worker.execute(flow, Doc())).pauses
        handle = await without_code.resume(pause.id, {"score": 8})
        assert (await handle.result()).output == {"score": 8}


async def test_a_worker_takes_only_its_own_workflows(site):
    mine, other = (Workflow(name, start(Doc).to(site.step(name, is_gated=True)).finish(Score)) for name in "ab")
    async with site.app() as app:
        await app.start(other, Doc(), id="other")
        await app.start(mine, Doc(), id="mine")
        await site.clock.idle()
    site.gates["a"].set()
    async with serving(site, mine) as worker:
        assert (await settled(worker, "mine")).output == Score()
        assert (await worker.get("other")).status == "interrupted"


async def test_a_worker_retries_a_failed_execution_only_when_asked(site):
    flow = Workflow("flow", start(Doc).to(site.step("a", fails=1)).finish(Score))
    async with serving(site, flow), site.app() as client:
        await asyncio.gather(client.execute(flow, Doc(), id="x"), return_exceptions=True)
        await site.clock.advance(hours(1))
        assert site.runs == {"a": 1}
        await client.retry("x")
        await until(lambda: client.get("x"), lambda result: result.status == "finished")
    assert site.runs == {"a": 2}


async def abandon(site, ids):
    flow = Workflow(
        "flow", start(Doc).to(site.step("first", output=Note)).to(site.step("busy", is_gated=True)).finish(Score)
    )
    async with site.app() as app:
        for id in ids:
            await app.start(flow, Doc(), id=id)
        await site.clock.idle()
    site.started["busy"].clear()
    return flow


async def test_a_stopping_worker_finishes_what_it_holds_and_takes_no_more(site):
    flow, stop = await abandon(site, "xy"), asyncio.Event()
    async with site.app(workflows=[flow]) as app:
        worker = asyncio.create_task(app.serve(max_executions=1, stop=stop, grace=hours(1)))
        await site.started["busy"].wait()
        stop.set()
        await site.clock.idle()
        site.gates["busy"].set()
        await worker
        assert sorted([(await app.get(id)).status for id in "xy"]) == ["finished", "interrupted"]


async def test_past_its_grace_a_worker_hands_its_work_to_the_next(site):
    flow = await abandon(site, "x")
    async with serving(site, flow, grace=seconds(0)):
        await site.started["busy"].wait()
    site.gates["busy"].set()
    async with serving(site, flow) as worker:
        assert (await settled(worker, "x")).output == Score()
    assert site.runs == {"first": 1, "busy": 3}


async def test_serving_nothing_is_refused(site):
    async with site.app() as app:
        with pytest.raises(ConfigurationError, match="workflows="):
            await app.serve()


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_a_worker_ends_a_quorum_of_paused_children_at_its_deadline(site, placement):
    child = Workflow("child", start(Doc).to(rate).finish(Score))
    launch = start(Doc).parallel(child.times(2), placement=placement).join_quorum(min=1, max=2, deadline=hours(1))
    flow = Workflow("flow", launch.finish(list[Score]))
    async with site.app() as app:
        _, pause = (await app.execute(flow, Doc(), id="x")).pauses
        await (await app.resume(pause.id, Score())).result()
    async with serving(site, flow) as worker:
        result = await settled(worker, "x")
        assert (result.output, result.duration, await worker.pauses()) == ([Score()], hours(1), [])


async def test_a_wide_parent_is_not_replayed_for_each_report(site):
    child = Workflow("child", start(Doc).to(site.step("work")).finish(Score))
    flow = Workflow("flow", start(Doc).parallel(child.times(200), placement="any_instance").join().finish(list[Score]))
    async with site.app() as app:
        result = await app.execute(flow, Doc())
    assert len(result.output) == 200
    assert not any(isinstance(event, ExecutionContinued) for event in result.events)


async def test_a_wide_parent_lets_go_when_its_children_are_slow(site):
    child = Workflow("child", start(Doc).to(site.step("work", is_gated=True)).finish(Score))
    flow = Workflow("flow", start(Doc).parallel(child.times(200), placement="any_instance").join().finish(list[Score]))
    async with site.app() as app:
        handle = await app.start(flow, Doc(), id="x")
        await until(lambda: app.store.summary("x"), lambda row: row.status == "waiting" and not row.is_held)
        site.gates["work"].set()
        assert len((await handle.result()).output) == 200


async def test_wide_parents_leave_places_for_their_children(site):
    leaf = Workflow("leaf", start(Doc).to(site.step("work")).finish(Score))
    launch = start(Doc).parallel(leaf.times(80), placement="any_instance")
    parent = Workflow("parent", launch.join_quorum(min=80, deadline=seconds(0.01)).to(site.step("sum")).finish(Score))
    path = start(Doc).parallel(parent.times(4), placement="any_instance").join().finish(list[Score])
    async with site.app() as app:
        assert len((await app.execute(Workflow("flow", path, max_concurrent_executions=1), Doc())).output) == 4
    assert site.elapsed == 0
