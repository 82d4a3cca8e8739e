import asyncio
from contextvars import ContextVar

import pytest
from pydantic import BaseModel

from quoral import (
    Agent,
    Budget,
    BudgetExceededError,
    ChildFailedError,
    Context,
    DepthLimitExceededError,
    ExecutionConflictError,
    ModelRouter,
    ThisWorkflow,
    Workflow,
    action,
    case_of,
    route,
    seconds,
    start,
    to,
)
from quoral.testing import Reply, ScriptedModel
from tests.support.flows import Doc, Note, Score, step
from tests.support.sites import states


@pytest.fixture(params=["same_instance", "any_instance"])
def placement(request):
    return request.param


@action
async def depth(context: Context) -> Score:
    return Score(score=context.depth)


class Split(BaseModel):
    parts: int


async def test_a_child_is_an_execution_of_its_own_one_level_down(site, placement):
    child = Workflow("child", start(Doc).to(depth).finish(Score))
    flow = Workflow("flow", start(Doc).to(child, placement=placement).finish(Score))
    async with site.app() as app:
        result = await app.execute(flow, Doc(text="cv"))
        stored = await app.get(result.children[0].id)
        assert (stored.workflow, stored.input, stored.output) == ("child", {"text": "cv"}, Score(score=2))
        assert result.output == Score(score=2)
        with pytest.raises(ExecutionConflictError, match="a child of"):
            await app.execute(child, Doc(text="cv"), id=stored.id)


async def test_children_as_items_run_together_and_join_in_item_order(site, placement):
    async def wait(number, context):
        await context.clock.sleep(seconds(number))
        return Score(score=number)

    child = Workflow("child", start(int).to(step("wait", int, Context, gives=Score, does=wait)).finish(Score))
    flow = Workflow("flow", start(list[int]).for_each(child, placement=placement).join().finish(list[Score]))
    async with site.app() as app:
        assert (await app.execute(flow, [])).output == []
        assert [each.score for each in (await app.execute(flow, [3, 1, 2])).output] == [3, 1, 2]
    assert site.elapsed == 3


async def test_the_type_of_the_value_picks_the_childs_path_and_its_finish_the_parents(site, placement):
    child = Workflow(
        "child", start(Doc).to(site.step("a", output=Note)).finish(Note), start(int).to(depth).finish(Score)
    )
    called = start(Doc).to(child, placement=placement)
    flow = Workflow("flow", called.switch(case_of(Note).finish(Note), case_of(Score).finish(Score)))
    async with site.app() as app:
        assert (await app.execute(flow, Doc())).output == Note()


async def test_a_childs_failure_carries_its_cause_and_a_quorum_absorbs_it(site, placement):
    broken = Workflow("broken", start(Doc).to(site.step("bad", fails=9)).finish(Score))
    good = Workflow("good", start(Doc).to(site.step("fine", takes=1)).finish(Score))
    launch = start(Doc).parallel(broken, good, placement=placement)
    async with site.app() as app:
        result = await app.execute(Workflow("quorum", launch.join_quorum(min=1).finish(Score)), Doc())
        assert states(result) == ["skipped", "counted"]
        with pytest.raises(ChildFailedError, match="bad broke") as caught:
            await app.execute(Workflow("all", launch.join().finish(list[Score])), Doc())
        assert (await app.get(caught.value.child_id)).status == "failed"
        assert isinstance(caught.value.__cause__.__cause__, ValueError)


async def test_an_interrupted_tree_goes_on_without_repeating_finished_children(site, placement):
    done = Workflow("done", start(Doc).to(site.step("quick")).finish(Score))
    busy = Workflow(
        "busy", start(Doc).to(site.step("first", output=Note)).to(site.step("slow", is_gated=True)).finish(Score)
    )
    flow = Workflow("flow", start(Doc).parallel(done, busy, placement=placement).join().finish(list[Score]))
    async with site.app() as app:
        await app.start(flow, Doc(), id="x")
        await site.started["slow"].wait()
        await site.clock.idle()
    site.gates["slow"].set()
    async with site.app() as app:
        assert len((await app.execute(flow, Doc(), id="x")).children) == 2
    assert site.runs == {"quick": 1, "first": 1, "slow": 2}


async def test_recursion_by_code_fails_past_max_depth(site, placement):
    flow = Workflow(
        "flow", start(Doc).to(site.step("a")).to(ThisWorkflow, placement=placement).finish(Score), max_depth=3
    )
    async with site.app() as app:
        with pytest.raises(DepthLimitExceededError, match="max_depth is 3") as caught:
            await app.execute(flow, Doc())
    assert (site.runs, len(caught.value.result.tree)) == ({"a": 3}, 3)


async def test_the_deepest_execution_can_catch_the_depth_error(site, placement):
    path = start(Doc).to(ThisWorkflow, placement=placement).on_error(DepthLimitExceededError, to(depth))
    async with site.app() as app:
        assert (await app.execute(Workflow("flow", path.finish(Score), max_depth=4), Doc())).output == Score(score=4)


async def test_a_parent_can_catch_the_depth_error_of_its_child(site, placement):
    endless = Workflow("endless", start(Doc).to(ThisWorkflow, placement=placement).finish(Score), max_depth=3)
    path = start(Doc).to(endless, placement=placement).on_error(DepthLimitExceededError, to(depth))
    async with site.app() as app:
        result = await app.execute(Workflow("flow", path.finish(Score)), Doc())
    assert (result.output, [each.status for each in result.tree]) == (Score(score=1), ["finished", "failed", "failed"])


async def test_at_max_depth_a_model_router_is_not_offered_the_route_that_recurses(site):
    pick = ModelRouter("pick", input=Doc)
    routes = route("deeper", when="It is broad.").to(ThisWorkflow), route("answer", when="It is narrow.").to(depth)
    others = route("give_up", when="It is hopeless.").to(site.step("nothing"))
    flow = Workflow("flow", start(Doc).route(pick, *routes, others).finish(Score), max_depth=3)
    model = ScriptedModel({pick: ["deeper", "deeper", "answer"]})
    async with site.app(model=model) as app:
        assert (await app.execute(flow, Doc())).output == Score(score=3)
    assert ["deeper" in f"{each.instructions}{each.schema}" for each in model.requests] == [True, True, False]


def delegating(placement):
    """Every agent hands its work to five more for as long as it is allowed to."""
    plan = Agent("plan", input=Doc, output=Split | Score, settings={"max_tokens": 50})
    split = step("split", Split, gives=list[Doc], does=lambda split: [Doc()] * split.parts)
    total = step("total", list[Score], gives=Score, does=lambda scores: Score(score=sum(s.score for s in scores)))
    deeper = case_of(Split).to(split).for_each(ThisWorkflow, placement=placement).join().to(total).finish(Score)
    flow = Workflow("flow", start(Doc).to(plan).switch(deeper, case_of(Score).finish(Score)), max_depth=3)
    return flow, ScriptedModel(
        {plan: lambda request: Reply(Split(parts=5) if "parts" in str(request.schema) else Score())}
    )


async def test_at_max_depth_an_agent_is_not_offered_the_variant_that_recurses(site, placement):
    flow, model = delegating(placement)
    async with site.app(model=model) as app:
        result = await app.execute(flow, Doc())
    assert (result.output, len(result.tree), result.spend.calls) == (Score(score=25), 31, 31)
    assert len({(request.instructions, str(request.schema)) for request in model.requests}) == 2


async def test_one_budget_holds_across_a_tree_and_a_larger_one_finishes_it(site, placement):
    flow, model = delegating(placement)
    async with site.app(model=model) as app:
        with pytest.raises(BudgetExceededError):
            await app.execute(flow, Doc(), id="x", budget=Budget(calls=10))
        assert len(model.requests) <= 10
        result = await app.execute(flow, Doc(), id="x", budget=Budget(calls=50), retry=True)
    assert result.output == Score(score=25)
    assert len(model.requests) <= result.spend.calls <= 41


async def test_a_child_sees_the_context_variables_of_its_own_caller(site):
    tenant = ContextVar("tenant")
    child = Workflow("child", start(Doc).to(site.step("read", output=str, does=lambda _: tenant.get())).finish(str))
    flow = Workflow("flow", start(Doc).to(child).finish(str))

    async def run_as(app, name):
        tenant.set(name)
        return (await app.execute(flow, Doc())).output

    async with site.app() as app:
        assert await asyncio.gather(*(run_as(app, name) for name in "abc")) == ["a", "b", "c"]
