from itertools import permutations

import pytest

from quoral import App, Context, Question, Workflow, arbiter, group, seconds, start, to
from quoral.testing import InOrder, OrderError, Reply, ScriptedModel, Turn, VirtualClock
from tests.support.flows import Doc, Note, Risk, Score, agent, step

a, b, c = agent("a"), agent("b"), agent("c")


@arbiter
def in_a_thread(answer: Score) -> bool:
    return True


def counting(*branches, **options):
    launch = start(Doc).parallel(*branches, **options).accepted_by(in_a_thread)
    return Workflow("flow", launch.join_quorum(min=1, max=3).finish(list[Score]))


async def run(flow, *steps, input=None, script=None, store="memory", **options):
    clock = VirtualClock(autojump=True)
    order = InOrder(*steps, clock=clock, **options)
    model = ScriptedModel(script, default=Score())
    async with App(store=store, clock=clock, model=model, intercept=order) as app:
        return await app.execute(flow, input or Doc()), order


def counted(result):
    return [(branch.name, branch.copy_number) for branch in result.launches[0].answers]


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("steps", list(permutations([a, b, c])))
async def test_answers_count_in_the_named_order(steps, is_on_disk, tmp_path):
    store = f"sqlite:///{tmp_path / 'quoral.db'}" if is_on_disk else "memory"
    result, order = await run(counting(a, b, c), *steps, store=store)
    order.verify()
    assert counted(result) == [(each.name, 1) for each in steps]


async def test_the_order_overrules_scripted_delays_without_adding_them_up():
    script = {each: Reply(Score(), delay=seconds(delay)) for each, delay in ((a, 10), (b, 20), (c, 30))}
    result, _ = await run(counting(a, b, c), "c", "b", "a", script=script)
    assert counted(result) == [("c", 1), ("b", 1), ("a", 1)]
    assert result.duration.total_seconds() == pytest.approx(30, abs=0.001)


async def test_a_particular_copy_or_item_can_be_named():
    result, _ = await run(counting(a.times(3)), a, Turn(a, copy_number=3), Turn(a, copy_number=1))
    assert counted(result) == [("a", 2), ("a", 3), ("a", 1)]
    index = step("index", Context, gives=int, does=lambda context: context.step.item_index)
    flow = Workflow("flow", start(list[Doc]).for_each(index).join_quorum(min=2).finish(list[int]))
    result, _ = await run(flow, *(Turn(index, item_index=at) for at in (2, 0, 1)), input=[Doc()] * 3)
    assert result.output == [2, 0]


async def test_a_failure_takes_its_turn_too():
    flow = Workflow("flow", start(Doc).parallel(a, b).join_quorum(min=1).finish(Score))
    for steps, states in (((a, b), ["skipped", "counted"]), ((b, a), ["cancelled", "counted"])):
        result, _ = await run(flow, *steps, script={a: ValueError("down")})
        assert [branch.state for branch in result.launches[0].branches] == states


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_children_and_the_steps_inside_them_can_be_named(placement):
    first, second = (Workflow(f"of_{one.name}", start(Doc).to(one).finish(Score)) for one in (a, b))
    for steps in ((b, c, a), (second, c, first)):
        result, order = await run(counting(first, second, c, placement=placement), *steps)
        order.verify()
        assert [name for name, _ in counted(result)] == ["of_b", "c", "of_a"]


security, legal, backup = agent("security"), agent("legal", Risk), agent("backup", Note)
review = Workflow(
    "review",
    start(Doc)
    .parallel(security, legal, backup)
    .join_quorum_groups(
        group(security, legal).priority(1).finish(Risk, name="primary"),
        group(security, backup).priority(2).finish(Note, name="fallback"),
        deadline=seconds(10),
    ),
)


async def test_a_lower_priority_that_finishes_first_wins_only_if_the_higher_never_completes():
    result, _ = await run(review, backup, security, legal, script={legal: Risk(), backup: Note()})
    assert result.finish == "primary"
    result, _ = await run(review, backup, security, hanging=[legal], script={backup: Note()})
    assert (result.finish, result.duration, result.spend.calls) == ("fallback", seconds(10), 2)


async def test_a_step_that_is_cancelled_gives_up_its_turn():
    inner = to(step("noop", gives=None)).parallel(a, b).join_quorum(min=1)
    flow = Workflow("flow", start(Doc).parallel(inner, c).join().finish(Doc))
    result, order = await run(flow, b, a, c)
    order.verify()
    assert [branch.state for branch in result.launches[1].branches] == ["cancelled", "counted"]


async def test_a_question_takes_its_turn_when_it_is_answered():
    ask, clock = Question("ask", input=Doc, output=Score), VirtualClock(autojump=True)
    order = InOrder(ask, a, clock=clock)
    async with App(store="memory", clock=clock, model=ScriptedModel(default=Score()), intercept=order) as app:
        handle = await app.start(counting(a, ask), Doc())
        await clock.idle()
        await app.answer((await app.pauses())[0].id, Score())
        assert counted(await handle.result()) == [("ask", 1), ("a", 1)]


async def test_the_order_plays_out_before_a_manual_clock_reaches_the_deadline():
    clock, model = VirtualClock(), ScriptedModel({security: Score(), legal: Risk(), backup: Note()})
    async with App(
        store="memory", clock=clock, model=model, intercept=InOrder(backup, legal, security, clock=clock)
    ) as app:
        handle = await app.start(review, Doc())
        await clock.advance(seconds(11))
        assert (await handle.result()).finish == "primary"


async def test_an_impossible_order_is_reported_instead_of_hanging():
    _, order = await run(counting(a, b, max_concurrency=1), b, a, "typo", patience=seconds(0.05))
    with pytest.raises(OrderError, match=r"a waited in vain for b.*\ntypo is in the order, but never ran"):
        order.verify()


def test_what_is_not_a_step_or_a_virtual_clock_is_refused():
    with pytest.raises(TypeError, match="takes steps"):
        InOrder([a, b], clock=VirtualClock())
    with pytest.raises(TypeError, match="VirtualClock"):
        InOrder(a, clock=None)
