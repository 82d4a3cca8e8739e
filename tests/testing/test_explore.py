import asyncio
from collections import Counter

import pytest

from quoral import Agent, Context, Retry, UsageError, Workflow, arbiter, seconds, start, to
from quoral.testing import (
    CallTool,
    Exploration,
    Reply,
    Schedule,
    ScheduleError,
    ScriptedModel,
    ScriptError,
    explore,
    explore_sync,
)
from tests.support.flows import Doc, Note, Score, agent, step


def named(*names, **options):
    return [step(name, gives=str, does=lambda name=name: name, **options) for name in names]


def counting(*branches, count=None, min=1, **options):
    launch = start(Doc).parallel(*branches, **options)
    return Workflow("flow", launch.join_quorum(min=min, max=count or len(branches)).finish(list[str]))


async def outcomes(flow, **options):
    seen = []
    report = await explore(flow, Doc(), lambda result: seen.append("".join(result.output)), **options)
    return seen, report


async def broken_by(flow, check, **options):
    with pytest.raises(ScheduleError) as caught:
        await explore(flow, Doc(), check, **options)
    return caught.value


async def test_every_order_runs_exactly_once():
    seen, report = await outcomes(counting(*named(*"abcd")), failures=False)
    assert (len(set(seen)), report) == (24, Exploration(24, is_exhaustive=True))


async def test_every_single_failure_runs_under_every_order():
    seen, report = await outcomes(counting(*named(*"abc")))
    assert Counter(map(len, seen)) == {3: 6, 2: 18}
    assert {"ab", "ba", "ac", "ca", "bc", "cb"} < set(seen)
    assert report == Exploration(24, is_exhaustive=True)


async def test_only_orders_that_can_happen_are_run():
    assert sorted((await outcomes(counting(*named(*"abc"), count=1), failures=False))[0]) == ["a", "b", "c"]
    seen, _ = await outcomes(counting(*named(*"abc"), max_concurrency=2), failures=False)
    assert sorted(seen) == ["abc", "acb", "bac", "bca"]


async def test_steps_outside_launches_never_fail():
    (a, b), after = named(*"ab"), step("after", list[str], gives=list[str], does=lambda given: given)
    flow = Workflow("flow", start(Doc).to(a).parallel(a, b).join_quorum(min=1).to(after).finish(list[str]))
    assert set((await outcomes(flow))[0]) == {"a", "b"}


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_it_reaches_into_children_and_branches_of_several_steps(placement):
    a, b, c = named(*"abc")
    child = Workflow("child", start(Doc).to(a).to(b).finish(str))
    flow = counting(child, c, placement=placement)
    seen, _ = await outcomes(flow, failures=False)
    assert sorted(seen) == ["bc", "cb", "cb"]
    error = await broken_by(flow, lambda result: "b" in result.output)
    assert error.schedule in (Schedule(fail="parallel/0/child/a"), Schedule(fail="parallel/0/child/b"))


async def test_a_child_may_share_its_name_with_a_step_inside_it():
    a, b = named(*"ab")
    assert sorted((await outcomes(counting(Workflow("a", start(Doc).to(a).finish(str)), b), failures=False))[0]) == [
        "ab",
        "ba",
    ]


async def test_delays_and_arbiters_in_threads_hide_no_order():
    @arbiter
    def any_answer(answer: str) -> bool:
        return True

    agents = [agent(name, str) for name in "abc"]
    model = ScriptedModel({one: Reply(one.name, delay=seconds(at + 20)) for at, one in enumerate(agents)})
    launch = start(Doc).parallel(*agents).accepted_by(any_answer).join_quorum(min=3, deadline=seconds(30))
    seen, _ = await outcomes(Workflow("flow", launch.finish(list[str])), model=model, failures=False)
    assert len(set(seen)) == len(seen) == 6


async def test_an_agent_that_calls_a_workflow_finishes_after_it():
    a, b = named(*"ab")
    boss = Agent("boss", input=Doc, tools=[Workflow("helper", start(Doc).to(a).finish(str))])
    model = ScriptedModel({boss: lambda request: "x" if request.tool_results else CallTool("helper", text="hi")})
    seen, _ = await outcomes(counting(boss, b), model=model, failures=False)
    assert sorted(seen) == ["bx", "bx", "xb"]


async def test_a_failing_step_fails_through_its_retries():
    flow = counting(*named("a", retry=Retry(attempts=2)), *named("b"))
    assert set((await outcomes(flow))[0]) == {"ab", "ba", "a", "b"}


@pytest.mark.parametrize("seed", range(3))
async def test_the_smallest_order_is_printed_in_a_form_that_reproduces_it(seed):
    flow = counting(*named(*"abcde"))

    def check(result):
        assert result.output[:2] != ["d", "b"], "d, then b"

    error = await broken_by(flow, check, seed=seed)
    assert "d, then b" in str(error)
    assert str(error).endswith('schedule=Schedule(order=["parallel/3/d", "parallel/1/b"])')
    pasted = eval(f"dict({str(error).splitlines()[-1]})")
    assert (await broken_by(flow, check, **pasted)).result.output == list("dbace")
    assert await explore(flow, Doc(), lambda result: True, **pasted) == Exploration(1, is_exhaustive=False)


async def test_a_break_that_needs_a_failure_and_an_order_names_just_those():
    error = await broken_by(counting(*named(*"abcd")), lambda result: "b" in result.output or result.output[0] != "d")
    assert error.schedule == Schedule(order=["parallel/3/d"], fail="parallel/1/b")


async def test_a_failed_execution_is_given_to_the_check():
    async def check(result):
        if result.status != "finished":
            pytest.fail(str(result.error))

    error = await broken_by(counting(*named(*"ab"), min=2), check)
    assert (error.schedule.order, error.result.status) == ((), "failed")
    assert "the quorum needs 2" in str(error)


async def test_past_the_bound_a_seed_fixes_the_sample():
    flow = counting(*named(*"abcdefgh"))
    (first, report), (again, _), (other, _) = [await outcomes(flow, max_runs=40, seed=seed) for seed in (1, 1, 2)]
    assert (report, first) == (Exploration(40, is_exhaustive=False), again)
    assert first != other
    assert {order[0] for order in first} == set("abcdefgh")
    assert len({frozenset(order) for order in first}) == 9


async def test_a_wide_launch_shrinks_to_the_one_item_that_matters():
    index = step("index", Context, gives=int, does=lambda context: context.step.item_index)
    flow = Workflow("flow", start(list[Doc]).for_each(index).join_quorum(min=30).finish(list[int]))
    with pytest.raises(ScheduleError) as caught:
        await explore(flow, [Doc()] * 40, lambda result: 35 not in result.output, max_runs=100)
    assert caught.value.schedule == Schedule(order=["for_each/35/index"])


def test_each_run_gets_its_own_script_and_deps_from_setup():
    scorer, ledgers = agent("scorer"), []
    charge = step("charge", Context, gives=Note, does=lambda context: context.deps.append(1) or Note())
    flow = Workflow("flow", start(Doc).parallel(scorer, to(charge)).join().finish(Note))

    def setup():
        ledgers.append([])
        return {"model": ScriptedModel({scorer: [Score()]}), "deps": ledgers[-1]}

    explore_sync(flow, Doc(), lambda result: result.output == Note(), setup=setup, failures=False)
    assert ledgers == [[1], [1]]
    with pytest.raises(ScriptError, match="setup="):
        explore_sync(flow, Doc(), lambda result: True, model=ScriptedModel({scorer: [Score()]}), deps=[])


async def test_without_a_model_no_provider_is_called_and_the_gap_is_reported(monkeypatch):
    monkeypatch.setenv("QUORAL_MODEL", "nobody:nothing")
    with pytest.raises(ScriptError, match="writer called the model"):
        await outcomes(counting(agent("writer", str), *named("b")))


async def test_a_stale_schedule_is_refused():
    with pytest.raises(UsageError, match="names parallel/0/gone, which did not run"):
        await outcomes(counting(*named(*"ab")), schedule=Schedule(fail="parallel/0/gone"))


async def test_a_step_that_can_never_finish_is_reported_instead_of_hanging():
    stuck = step("stuck", gives=str, does=lambda: asyncio.Event().wait())
    with pytest.raises(UsageError, match=r"did not end.*parallel/0/stuck"):
        await outcomes(
            counting(stuck, *named("b")), schedule=Schedule(order=["parallel/0/stuck"]), patience=seconds(0.1)
        )
