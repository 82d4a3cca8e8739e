import threading

import pytest

from quoral import (
    DepthLimitExceededError,
    Question,
    QuorumNotReachedError,
    ThisWorkflow,
    Workflow,
    action,
    hours,
    parallel,
    seconds,
    start,
    to,
)
from quoral.journal.events import QueueEntered, QueueLeft
from tests.support.flows import Doc, Note, Score
from tests.support.sites import serving, states

PLACEMENTS = pytest.mark.parametrize("placement", ["same_instance", "any_instance"])


def of(name, only):
    return Workflow(name, start(Doc).to(only).finish(Score))


@PLACEMENTS
@pytest.mark.parametrize("cap", [1, 3])
async def test_no_more_executions_of_a_tree_run_than_its_cap(site, placement, cap):
    middle = Workflow(
        "middle",
        start(Doc)
        .parallel(of("leaf", site.step("work", takes=1)).times(3), placement=placement)
        .join()
        .finish(list[Score]),
    )
    path = start(Doc).parallel(middle.times(2), placement=placement).join().finish(Doc)
    async with site.app() as app:
        await app.execute(Workflow("flow", path, max_concurrent_executions=cap), Doc())
    assert (site.peak, site.runs["work"], site.elapsed) == (cap, 6, 6 / cap)


@PLACEMENTS
async def test_a_cap_of_one_cannot_deadlock_a_recursion_with_work_beside_it(site, placement):
    deeper = to(ThisWorkflow, placement=placement).on_error(DepthLimitExceededError, to(site.step("base")))
    launch = (
        start(Doc).to(site.step("before", output=Note, takes=1)).parallel(deeper.times(2), site.step("beside", takes=1))
    )
    path = launch.join().to(site.step("after", takes=1)).finish(Score)
    async with site.app() as app:
        result = await app.execute(Workflow("flow", path, max_depth=3, max_concurrent_executions=1), Doc())
    assert (len(result.tree), site.runs["after"]) == (7, 7)


@PLACEMENTS
async def test_a_paused_child_leaves_its_slot_to_the_others(site, placement):
    asking, working = of("asking", Question("rate", input=Doc, output=Score)), of("working", site.step("work", takes=1))
    path = start(Doc).parallel(asking, working.times(2), placement=placement).join().finish(list[Score])
    async with site.app() as app:
        (pause,) = (await app.execute(Workflow("flow", path, max_concurrent_executions=1), Doc())).pauses
        assert site.runs["work"] == 2
        assert len((await (await app.resume(pause.id, Score())).result()).output) == 3


async def test_the_branches_of_one_execution_share_one_slot(site):
    path = (
        start(Doc).parallel(site.step("work", takes=1).times(4)).join().to(of("leaf", site.step("last"))).finish(Score)
    )
    async with site.app() as app:
        await app.execute(Workflow("flow", path, max_concurrent_executions=1), Doc())
    assert (site.peak, site.elapsed) == (4, 1)


async def test_the_cap_holds_across_two_apps_on_one_store(site):
    path = start(Doc).parallel(of("leaf", site.step("work", takes=1)).times(12), placement="any_instance").join()
    flow = Workflow("flow", path.finish(list[Score]), max_concurrent_executions=2)
    async with serving(site, flow), serving(site, flow), site.app() as app:
        assert len((await app.execute(flow, Doc())).output) == 12
    assert (site.peak, site.runs["work"]) == (2, 12)


@PLACEMENTS
async def test_a_limit_of_two_holds_with_nesting_plain_functions_and_a_resume(site, placement):
    lock, pair, counts = threading.Lock(), threading.Barrier(2, timeout=20), [0]

    @action
    def plain(doc: Doc) -> Note:
        with lock:
            counts.append(counts[-1] + 1)
        pair.wait()
        with lock:
            counts.append(counts[-1] - 1)
        return Note()

    leaf = Workflow("leaf", start(Doc).to(plain).to(Question("rate", input=Doc, output=Score)).to(plain).finish(Note))
    middle = Workflow("middle", start(Doc).parallel(leaf.times(2), placement=placement).join().finish(list[Note]))
    path = start(Doc).parallel(middle.times(2), placement=placement).join().finish(Doc)
    flow = Workflow("flow", path, max_concurrent_executions=2)
    async with site.app() as app:
        for pause in (await app.execute(flow, Doc(), id="x")).pauses:
            await app.answer(pause.id, Score())
    async with site.app() as app:
        assert (await app.execute(flow, Doc(), id="x")).status == "finished"
    assert (max(counts), len(counts)) == (2, 17)


def queued_quorum(site, placement, *branches, **join):
    """Three children of 4 s each that run one at a time, under a deadline that only one would meet."""
    launch = start(Doc).parallel(of("leaf", site.step("work", takes=4)).times(3), *branches, placement=placement)
    return Workflow(
        "flow", launch.join_quorum(**join, deadline=seconds(5)).finish(list[Score]), max_concurrent_executions=1
    )


@PLACEMENTS
async def test_time_in_the_queue_moves_a_deadline_and_is_journalled(site, placement):
    began = site.clock.now()
    async with site.app() as app:
        await app.execute(queued_quorum(site, placement, min=3), Doc(), id="x")
    async with site.app() as app:
        result = await app.get("x")
    assert (states(result), site.elapsed) == (["counted"] * 3, 12)
    assert result.launches[0].deadline == began + seconds(5 + 8)
    assert {QueueEntered, QueueLeft} <= set(map(type, result.events))


@PLACEMENTS
async def test_the_queue_moves_no_deadline_of_a_branch_that_was_not_in_it(site, placement):
    flow = queued_quorum(site, placement, Question("rate", input=Doc, output=Score), min=4)
    async with site.app() as app:
        with pytest.raises(
            QuorumNotReachedError, match=r"3 of 4 counted.*queue moved the deadline by up to 8 s"
        ) as raised:
            await app.execute(flow, Doc())
    assert site.elapsed == 12
    assert raised.value.result.launches[0].branches[3].duration == seconds(5)


@PLACEMENTS
@pytest.mark.parametrize(("losers", "elapsed"), [("cancel", 60), ("finish", 62 + 2)])
async def test_hung_children_give_up_their_slots_at_their_own_deadline(site, placement, losers, elapsed):
    hung, quick = of("hung", site.step("hang", is_gated=True)), of("quick", site.step("work", takes=1))
    launch = start(Doc).parallel(hung.times(11), quick, placement=placement)
    options = {"losers": losers, "grace": seconds(2)} if losers == "finish" else {}
    path = launch.join_quorum(min=1, max=5, deadline=seconds(30), **options).finish(list[Score])
    async with site.app() as app:
        result = await app.execute(Workflow("flow", path), Doc())
    assert (states(result), site.elapsed) == (["cancelled"] * 11 + ["counted"], elapsed)


@PLACEMENTS
async def test_hung_grandchildren_cannot_hold_a_deadline_by_keeping_others_in_the_queue(site, placement):
    hung = of("hung", site.step("hang", is_gated=True))
    middle = Workflow("middle", start(Doc).parallel(hung.times(3), placement=placement).join().finish(list[Score]))
    path = start(Doc).parallel(middle, placement=placement).join_quorum(min=1, deadline=seconds(30)).finish(Doc)
    async with site.app() as app:
        with pytest.raises(QuorumNotReachedError, match="deadline"):
            await app.execute(Workflow("flow", path, max_concurrent_executions=2), Doc())
    assert site.elapsed == 30


async def test_a_branch_that_starts_in_place_of_a_queued_one_has_that_time_too(site):
    busy, flaky = of("busy", site.step("block", takes=100)), of("flaky", site.step("work", takes=1, fails=1))
    cascade = parallel(flaky.times(3)).join_quorum(
        min=1, launch="as_needed", deadline=seconds(5), hedge_after=seconds(4)
    )
    path = start(Doc).parallel(busy, cascade).join().finish(Doc)
    async with site.app() as app:
        result = await app.execute(Workflow("flow", path, max_concurrent_executions=1), Doc())
    assert (states(result, 1), site.elapsed) == (["skipped", "counted", "cancelled"], 102)


@PLACEMENTS
async def test_downtime_is_not_mistaken_for_time_in_the_queue(site, placement):
    leaf = of("leaf", site.step("work", is_gated=True))
    launch = start(Doc).parallel(leaf.times(3), placement=placement).join_quorum(min=3, deadline=seconds(5))
    flow = Workflow("flow", launch.finish(list[Score]), max_concurrent_executions=1)
    async with site.app() as app:
        await app.start(flow, Doc(), id="x")
        await site.started["work"].wait()
        await site.clock.idle()
    await site.clock.advance(hours(1))
    site.gates["work"].set()
    async with site.app() as app:
        with pytest.raises(QuorumNotReachedError, match="deadline"):
            await app.execute(flow, Doc(), id="x")
    assert site.runs["work"] == 1
