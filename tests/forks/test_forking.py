"""What a fork keeps, what it runs again, and what it costs."""

from itertools import count

import pytest

from quoral import (
    Agent,
    App,
    Budget,
    BudgetExceededError,
    Context,
    ExecutionConflictError,
    FlowChangedError,
    ForkOrigin,
    NotFoundError,
    StepFailedError,
    UsageError,
    Workflow,
    action,
    start,
    to,
)
from quoral.testing import CallTool, ScriptedModel
from tests.forks.flows import Notes, Steps, ask, exchanges_seen, writer


@pytest.fixture
def steps():
    return Steps()


@pytest.fixture
async def app(address):
    numbers = count(1)
    async with App(store=address, model=ScriptedModel(default=lambda _: f"text {next(numbers)}")) as app:
        yield app


async def fork(app, flow, step, id="old", **options):
    return await (await app.fork(flow, id, from_step=step, **options)).result()


async def test_a_wrong_value_is_made_again_and_nothing_before_it(app, steps):
    @action
    def size(text: str) -> int:
        return len(text) * steps.factor

    @action
    def invert(size: int) -> float:
        return 6 / size

    flow = Workflow("flow", start(int).to(steps.a).to(writer).to(size).to(invert).finish(float))
    steps.factor = 0
    with pytest.raises(StepFailedError):
        await app.execute(flow, 1, id="old")
    before, steps.factor = await app.store.read("old"), 1
    result = await fork(app, flow, "size", new_id="new")
    assert (result.id, result.output, result.spend.calls, steps.ran) == ("new", 1.0, 0, ["a"])
    assert (await app.get("new")).origin == ForkOrigin("old", "size", ("size", "invert"))
    assert [entry.name for entry in result.trace] == ["a", "writer", "size", "invert"]
    assert result.trace[1].requests[0].messages[-1].role == "user" and "invert" in str(result.trace[-1].path)
    assert await app.store.read("old") == before and (await app.get("old")).origin is None
    await app.store.prune(before=(await app.store.summary("new")).started_at)
    assert await app.store.summary("old") is None
    again = await fork(app, flow, "a", id="new")
    assert (again.output, again.spend.calls, again.spend.reused_calls) == (1.0, 0, 1)


async def test_what_runs_again_has_a_new_idempotency_key(app):
    @action
    def key(value: int, context: Context) -> str:
        return context.idempotency_key

    flow = Workflow("flow", start(int).to(key).finish(str))
    assert (await app.execute(flow, 1, id="old")).output != (await fork(app, flow, "key")).output


async def test_branches_that_do_not_follow_from_the_step_are_kept(app, steps):
    flow = Workflow("flow", start(int).parallel(steps.a, to(steps.b).to(steps.c)).join().to(steps.total).finish(int))
    old = await app.execute(flow, 1, id="old")
    steps.ran.clear()
    result = await fork(app, flow, "c")
    assert (result.output, steps.ran) == (old.output, ["c", "total"])
    assert result.origin.repeated_actions == ("parallel/1/c", "total")
    assert [branch.status for branch in result.launches[0].branches] == ["finished"] * 2
    steps.ran.clear()
    await fork(app, flow, "parallel")
    assert sorted(steps.ran) == ["a", "b", "c", "total"]


async def test_a_decided_launch_before_the_step_starts_no_branch_again(app, steps):
    flow = Workflow("flow", start(int).parallel(steps.a, steps.stuck).join_quorum(min=1).to(steps.total).finish(int))
    await app.execute(flow, 1, id="old")
    steps.ran.clear()
    assert (await fork(app, flow, "total")).origin.repeated_actions == ("total",) and steps.ran == ["total"]


async def test_a_path_picks_one_round_and_kept_answers_serve_no_second_request(app):
    @action
    def note(text: str, context: Context[Notes]) -> None:
        context.state.texts.append(text)

    def flow(rounds):
        body = to(writer).to(note)
        return Workflow("flow", start(int).loop(body, max_iterations=rounds).finish(int), state=Notes)

    await app.execute(flow(2), 1, id="old")
    result = await fork(app, flow(3), "loop/2/writer")
    assert result.state.texts == ["text 1", "text 2", "text 3"]
    assert (result.spend.calls, result.spend.reused_calls, result.origin.repeated_actions) == (1, 1, ("loop/2/note",))


@pytest.mark.parametrize("step", ["b", "child/b"])
@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_a_step_inside_a_child_keeps_what_the_child_did_before(app, steps, step, placement):
    child = Workflow("child", start(int).to(writer).to(steps.a).to(steps.b).finish(int))
    flow = Workflow("flow", start(int).to(child, placement=placement).to(steps.c).finish(int))
    old = await app.execute(flow, 1, id="old")
    steps.ran.clear()
    result = await fork(app, flow, step)
    assert (result.output, steps.ran, result.spend.calls) == (old.output, ["b", "c"], 0)
    assert result.origin.repeated_actions == ("child/b", "c")
    kept = await fork(app, flow, "c")
    assert [(each.status, each.id.startswith(kept.id)) for each in kept.children] == [("finished", True)]
    assert (kept.spend.calls, (await app.store.summary(kept.id)).spend.calls) == (0, 0)
    whole = await fork(app, flow, "child", id=kept.id)
    assert (whole.spend.calls, whole.spend.reused_calls) == (0, 1)
    with pytest.raises(UsageError, match="fork its root, old, from child/STEP"):
        await fork(app, child, "b", id=old.children[0].id)


async def test_an_answer_is_kept_before_the_step_and_asked_again_after_it(app, steps):
    flow = Workflow("flow", start(int).to(steps.a).to(ask).to(steps.b).finish(int))
    (pause,) = (await app.execute(flow, 1, id="old")).pauses
    (own,) = (await fork(app, flow, "a")).pauses
    assert {each.id for each in await app.pauses()} == {pause.id, own.id} and own.id != pause.id
    await (await app.resume(pause.id, 10)).result()
    assert (await fork(app, flow, "b")).output == 11
    assert [each.id for each in await app.pauses()] == [own.id]


async def test_a_paused_branch_beside_the_step_asks_again(app, steps):
    child = Workflow("child", start(int).to(steps.b).to(ask).finish(int))
    flow = Workflow("flow", start(int).parallel(steps.a, child).join().to(steps.total).finish(int))
    await app.execute(flow, 1, id="old")
    steps.ran.clear()
    (pause,) = (await fork(app, flow, "a")).pauses
    assert ((await (await app.resume(pause.id, 10)).result()).output, steps.ran) == (12, ["a", "total"])
    assert (await app.get("old")).status == "paused"


async def test_a_failure_that_was_handled_stays_unless_it_is_the_step(app, steps):
    path = start(int).to(steps.shaky).on_error(ValueError, to(steps.a)).to(steps.b)
    flow = Workflow("flow", path.finish(int))
    steps.is_broken = True
    await app.execute(flow, 1, id="old")
    steps.is_broken = False
    for step, expected in {"b": ["b"], "a": ["a", "b"], "shaky": ["shaky", "b"]}.items():
        steps.ran.clear()
        await fork(app, flow, step)
        assert steps.ran == expected


async def test_tools_that_run_again_are_named(address):
    def look_up(word: str) -> str:
        return word

    flow = Workflow("flow", start(int).to(Agent("finder", input=int, tools=[look_up])).finish(str))
    async with App(store=address, model=ScriptedModel({"finder": [CallTool("look_up", word="a"), "done"]})) as app:
        await app.execute(flow, 1, id="old")
        result = await fork(app, flow, "finder")
    assert (result.origin.repeated_actions, result.spend.reused_calls) == (("finder/look_up",), 2)


async def test_a_fork_keeps_tags_and_the_keyed_budget_and_charges_only_new_calls(app, steps):
    def flow(*more):
        path = start(int).to(writer).to(steps.a)
        for agent in more:
            path = path.to(agent)
        return Workflow("flow", path.finish(str))

    await app.execute(flow(), 1, id="old", tags={"customer": "acme"}, budget=Budget(calls=2, key="acme"))
    assert (await fork(app, flow(Agent("second", input=int)), "a")).tags == {"customer": "acme"}
    assert [each.spent.calls for each in await app.store.tag_spend("customer")] == [2]
    with pytest.raises(BudgetExceededError):
        await fork(app, flow(Agent("third", input=int)), "a")


async def test_a_fork_has_the_history_that_its_thread_had_and_adds_nothing(address):
    model = ScriptedModel(default="hello")
    async with App(store=address, model=model) as app:
        for id in ("first", "old", "last"):
            await app.execute(exchanges_seen("Be brief."), id, id=id, thread="chat")
        assert (await fork(app, exchanges_seen("Be brief."), "chat")).spend.reused_calls == 1
        changed = await fork(app, exchanges_seen("Be kind."), "chat")
        assert len(changed.trace[0].requests[0].messages) == 3 and len(await app.store.read_thread("chat")) == 3


async def test_the_flow_may_change_from_the_step_on_and_not_before(app, steps):
    await app.execute(Workflow("flow", start(int).to(steps.a).to(steps.b).finish(int)), 1, id="old")
    assert (
        await fork(app, Workflow("flow", start(int).to(steps.a).to(steps.c).to(steps.c).finish(int)), "b")
    ).output == 4
    before = Workflow("flow", start(int).to(steps.c).to(steps.a).finish(int), version="2")
    with pytest.raises(FlowChangedError, match="Fork it from an earlier step"):
        await fork(app, before, "b", new_id="refused")
    assert await app.store.summary("refused") is None
    assert (await fork(app, before, "a")).output == 3


async def test_the_same_call_gives_the_same_fork_and_wrong_ones_are_refused(app, steps):
    flow = Workflow("flow", start(int).to(steps.a).to(steps.b).finish(int))
    await app.execute(flow, 1, id="old")
    for _ in range(2):
        await fork(app, flow, "b", new_id="new")
    assert steps.ran == ["a", "b", "b"]
    with pytest.raises(ExecutionConflictError, match="is not this fork"):
        await fork(app, flow, "a", new_id="new")
    with pytest.raises(NotFoundError, match=r"has not begun a step 'z'\. It has begun: a, b"):
        await fork(app, flow, "z")
    with pytest.raises(NotFoundError, match="no execution has the id 'other'"):
        await fork(app, flow, "a", id="other")
    with pytest.raises(ExecutionConflictError, match="a run of flow, not of other"):
        await fork(app, Workflow("other", start(int).to(steps.a).finish(int)), "a")


def test_the_blocking_form_needs_no_event_loop(steps):
    flow = Workflow("flow", start(int).to(steps.a).to(steps.b).finish(int))
    with App(store="memory") as app:
        app.execute_sync(flow, 1, id="old")
        assert app.fork_sync(flow, "old", from_step="b").result_sync().output == 3
