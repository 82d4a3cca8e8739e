import asyncio

import pytest

from quoral import (
    Agent,
    ExecutionConflictError,
    FlowChangedError,
    Question,
    QuorumNotReachedError,
    StepFailedError,
    Workflow,
    hours,
    seconds,
    start,
)
from quoral.testing import ScriptedModel
from tests.support.flows import Doc, Note, Score
from tests.support.sites import states


def scoring(site, name, score, **options):
    return site.step(name, does=lambda _: Score(score=score), **options)


async def test_a_finished_id_gives_its_result_without_running(site):
    flow = Workflow("flow", start(Doc).to(scoring(site, "a", 4)).finish(Score))
    for retry in (False, False, True):
        async with site.app() as app:
            assert (await app.execute(flow, Doc(), id="x", retry=retry)).output == Score(score=4)
    assert site.runs == {"a": 1}


async def test_many_callers_of_one_id_share_one_run(site):
    flow = Workflow("flow", start(Doc).to(scoring(site, "a", 4, takes=1)).finish(Score))
    async with site.app() as one, site.app() as other:
        results = await asyncio.gather(*(app.execute(flow, Doc(), id="x") for app in [one, other] * 3))
    assert [result.output for result in results] == [Score(score=4)] * 6
    assert site.runs == {"a": 1}


async def test_an_id_with_another_input_or_workflow_is_refused(site):
    path = start(Doc).to(site.step("a")).finish(Score)
    async with site.app() as app:
        await app.execute(Workflow("flow", path), Doc(), id="x")
        with pytest.raises(ExecutionConflictError, match="another input"):
            await app.execute(Workflow("flow", path), Doc(text="other"), id="x")
        with pytest.raises(ExecutionConflictError, match="a run of flow"):
            await app.execute(Workflow("other", path), Doc(), id="x")


@pytest.mark.parametrize("how", ["cancel the call", "leave the app"])
async def test_interrupted_work_goes_on_by_id_and_repeats_only_what_was_in_flight(site, how):
    launch = start(Doc).parallel(scoring(site, "done", 1), scoring(site, "busy", 2, is_gated=True))
    flow = Workflow("flow", launch.join().finish(list[Score]))
    async with site.app() as app:
        call = asyncio.create_task(app.execute(flow, Doc(), id="x"))
        await site.started["busy"].wait()
        await site.clock.idle()
        if how == "cancel the call":
            call.cancel()
            await asyncio.wait([call])
    assert call.cancelled() or (await call).status == "interrupted"
    async with site.app(workflows=[flow]) as app:
        await site.clock.advance(hours(1))
        left = await app.get("x")
        assert (left.status, states(left), site.cancelled) == ("interrupted", ["finished", "interrupted"], ["busy"])
        site.gates["busy"].set()
        assert (await app.execute(flow, Doc(), id="x")).output == [Score(score=1), Score(score=2)]
    assert site.runs == {"done": 1, "busy": 2}


async def test_a_waiting_caller_takes_over_when_the_owner_leaves(site):
    flow = Workflow("flow", start(Doc).to(site.step("a", is_gated=True)).finish(Score))
    async with site.app() as other:
        async with site.app() as owner:
            await owner.start(flow, Doc(), id="x")
            waiting = asyncio.create_task(other.execute(flow, Doc(), id="x"))
            await site.clock.idle()
            assert site.runs == {"a": 1}
        site.gates["a"].set()
        assert (await waiting).output == Score()


async def test_retry_runs_only_the_one_of_five_that_failed(site):
    steps = [scoring(site, f"s{n}", n, takes=n + 1, fails=n == 4) for n in range(5)]
    flow = Workflow("flow", start(Doc).parallel(*steps).join().finish(list[Score]))
    for _ in range(2):
        async with site.app() as app:
            with pytest.raises(StepFailedError, match="s4 broke") as caught:
                await app.execute(flow, Doc(), id="x")
        assert isinstance(caught.value.__cause__, ValueError)
        outputs = [branch.output for branch in caught.value.result.launches[0].branches]
        assert outputs == [{"score": 0}, {"score": 1}, {"score": 2}, {"score": 3}, None]
    async with site.app() as app:
        result = await app.execute(flow, Doc(), id="x", retry=True)
    assert [each.score for each in result.output] == list(range(5))
    assert site.runs == {"s0": 1, "s1": 1, "s2": 1, "s3": 1, "s4": 2}


async def test_retry_reruns_the_skipped_and_the_cancelled_under_a_fresh_deadline(site):
    steps = scoring(site, "kept", 1), scoring(site, "broken", 2, takes=1, fails=1), scoring(site, "slow", 3, takes=5)
    flow = Workflow("flow", start(Doc).parallel(*steps).join_quorum(min=3, deadline=seconds(10)).finish(list[Score]))
    async with site.app() as app:
        with pytest.raises(QuorumNotReachedError) as caught:
            await app.execute(flow, Doc(), id="x")
        assert states(caught.value.result) == ["counted", "skipped", "cancelled"]
        await site.clock.advance(hours(1))
        result = await app.execute(flow, Doc(), id="x", retry=True)
    assert [branch.accepted_sequence for branch in result.launches[0].branches] == [1, 2, 3]
    assert site.runs == {"kept": 1, "broken": 2, "slow": 2}


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_retry_reaches_into_children_and_keeps_what_they_finished(site, placement):
    broken = Workflow(
        "broken", start(Doc).to(site.step("kept", output=Note)).to(site.step("bad", takes=1, fails=1)).finish(Score)
    )
    slow = Workflow(
        "slow", start(Doc).to(site.step("also_kept", output=Note)).to(site.step("long", takes=9)).finish(Score)
    )
    flow = Workflow("flow", start(Doc).parallel(broken, slow, placement=placement).join().finish(list[Score]))
    async with site.app() as app:
        with pytest.raises(StepFailedError):
            await app.execute(flow, Doc(), id="x")
    async with site.app() as app:
        result = await app.execute(flow, Doc(), id="x", retry=True)
    assert [child.status for child in result.children] == ["finished", "finished"]
    assert site.runs == {"kept": 1, "also_kept": 1, "bad": 2, "long": 2}


async def test_retry_asks_an_expired_question_again(site):
    flow = Workflow("flow", start(Doc).to(Question("rate", input=Doc, output=Score, expires=hours(1))).finish(Score))
    async with site.app() as app:
        await app.execute(flow, Doc(), id="x")
        await site.clock.advance(hours(2))
        with pytest.raises(StepFailedError, match="nobody answered"):
            await app.execute(flow, Doc(), id="x")
        (pause,) = (await app.execute(flow, Doc(), id="x", retry=True)).pauses
        assert (await (await app.resume(pause.id, Score(score=2))).result()).output == Score(score=2)


async def test_counting_goes_on_where_it_stopped(site):
    steps = [scoring(site, name, score, is_gated=True) for score, name in enumerate("abcd")]
    flow = Workflow("flow", start(Doc).parallel(*steps).join_quorum(min=2).finish(list[Score]))
    async with site.app() as app:
        site.gates["c"].set()
        await app.start(flow, Doc(), id="x")
        await site.clock.idle()
    async with site.app() as app:
        site.gates["b"].set()
        result = await app.execute(flow, Doc(), id="x")
    assert [branch.accepted_sequence for branch in result.launches[0].branches] == [None, 2, 1, None]
    assert (result.output, site.runs["c"]) == ([Score(score=2), Score(score=1)], 1)


@pytest.mark.parametrize("needed", [1, 2])
async def test_a_deadline_that_passed_while_down_decides_without_running_anything(site, needed):
    launch = start(Doc).parallel(site.step("done"), site.step("busy", is_gated=True))
    flow = Workflow("flow", launch.join_quorum(min=needed, max=2, deadline=seconds(30)).finish(list[Score]))
    async with site.app() as app:
        await app.start(flow, Doc(), id="x")
        await site.clock.idle()
    assert site.elapsed < 30
    await site.clock.advance(hours(1))
    async with site.app() as app:
        await asyncio.gather(app.execute(flow, Doc(), id="x"), return_exceptions=True)
        result = await app.get("x")
    assert (result.status, states(result)) == ("finished" if needed == 1 else "failed", ["counted", "cancelled"])
    assert site.runs == {"done": 1, "busy": 1}


def drafting(name="rate", instructions="Write.", version="1", is_nested=False):
    draft = Agent("draft", input=Score, output=Note, instructions=instructions)
    path = start(Doc).to(Question(name, input=Doc, output=Score)).to(draft).finish(Note)
    if is_nested:
        path = start(Doc).to(Workflow("inner", path)).finish(Note)
    return Workflow("flow", path, version=version)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("change", "named"), [({"name": "score"}, "rate was removed"), ({"version": "2"}, "version")])
async def test_a_changed_flow_is_refused_before_any_spend_and_the_old_one_can_finish(site, change, named, is_nested):
    model, old, new = (
        ScriptedModel(default=Note()),
        drafting(is_nested=is_nested),
        drafting(**change, is_nested=is_nested),
    )
    async with site.app(model=model) as app:
        (pause,) = (await app.execute(old, Doc(), id="x")).pauses
    async with site.app(model=model, workflows=[new]) as app:
        with pytest.raises(FlowChangedError, match=named):
            await app.resume(pause.id, Score())
        with pytest.raises(FlowChangedError, match=named):
            await app.execute(new, Doc(), id="x")
    assert model.requests == []
    async with site.app(model=model, workflows=[old]) as app:
        assert (await (await app.resume(pause.id, Score())).result()).output == Note()


async def test_a_changed_prompt_is_allowed_and_recorded(site):
    model = ScriptedModel(default=Note())
    async with site.app(model=model) as app:
        paused = await app.execute(drafting(), Doc())
    async with site.app(model=model, workflows=[drafting(instructions="Be brief.")]) as app:
        result = await (await app.resume(paused.pauses[0].id, Score())).result()
    assert "Be brief." in model.requests[0].instructions
    assert result.prompt_version != paused.prompt_version
