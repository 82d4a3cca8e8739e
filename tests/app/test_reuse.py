"""`reuse=` answers the same requests from an earlier journal, and nothing else."""

import asyncio
from itertools import count

import pydantic_ai
import pytest
from pydantic import BaseModel, field_validator

from quoral import (
    Agent,
    Budget,
    Context,
    Keyed,
    ModelArbiter,
    ModelRouter,
    NotFoundError,
    Question,
    Workflow,
    action,
    arbiter,
    route,
    seconds,
    start,
    tool,
)
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.support.sites import Site, settled

writer = Agent("writer", input=str)


def numbered():
    """A model whose every answer is different."""
    numbers = count(1)
    return ScriptedModel(default=lambda request: f"answer {next(numbers)}")


def one(step, output=str):
    return Workflow("flow", start(str).to(step).finish(output))


def samples(times, step=writer, **options):
    return Workflow("flow", start(str).parallel(step.times(times), **options).join().finish(list[str]))


async def run(site, flow, model=None, input="q", **options):
    model = model or ScriptedModel()
    async with site.app(model=model) as app:
        result = await app.execute(flow, input, **options)
    model.verify(allow_unused=True)
    return result


async def outputs(site, flow, model, inputs, **options):
    async with site.app(model=model) as app:
        results = {result.id.partition(":")[2]: result async for result in app.map(flow, inputs, **options)}
    return {key: result.output for key, result in results.items()}


def calls(result):
    return result.spend.calls, result.spend.reused_calls


async def test_only_the_changed_juror_is_paid_for(site):
    def jury(third):
        jurors = [Agent(f"juror{n}", input=str, instructions=text) for n, text in enumerate(["a", "b", third])]
        return Workflow("jury", start(str).parallel(*jurors).join().finish(list[str]))

    old = await run(site, jury("c"), numbered(), id="old")
    new = await run(site, jury("d"), ScriptedModel({"juror2": "new"}), reuse="old")
    assert new.output == [*old.output[:2], "new"]
    assert calls(new) == (1, 2)
    assert calls(await run(site, jury("c"), numbered())) == (3, 0)


async def test_a_reused_call_passes_a_budget_of_nothing(site):
    await run(site, one(writer), numbered(), id="old")
    result = await run(site, one(writer), reuse="old", budget=Budget(usd=0))
    assert (result.spend.usd, result.spend.tokens, str(result.spend)) == (0, 0, "no model calls, 1 reused")


@pytest.mark.parametrize("step", [writer, Workflow("child", start(str).to(writer).finish(str))])
async def test_copies_keep_their_own_samples_and_only_extra_ones_are_paid_for(site, step):
    old = await run(site, samples(5, step), numbered(), id="old")
    new = await run(site, samples(7, step), ScriptedModel(default="new"), reuse="old")
    assert new.output == [*old.output, "new", "new"]
    assert calls(new) == (2, 5)


async def test_copies_keep_their_samples_when_their_launch_moves(site):
    old = await run(site, samples(3), numbered(), id="old")
    other = Agent("other", input=str, instructions="other")
    moved = Workflow("flow", start(str).parallel(other, writer.times(3)).join().finish(list[str]))
    assert (await run(site, moved, ScriptedModel({other: "x"}), reuse="old")).output == ["x", *old.output]


async def test_a_stricter_vote_pays_only_for_the_extra_samples(site):
    def vote(lead):
        return Workflow("flow", start(str).parallel(writer.times(20)).join_vote(lead=lead).finish(str))

    await run(site, vote(2), ScriptedModel({writer: ["a", "b", "a", "a"]}), id="old")
    assert calls(await run(site, vote(2), reuse="old")) == (0, 4)
    assert calls(await run(site, vote(4), ScriptedModel(default="a"), reuse="old")) == (2, 4)


@pytest.mark.parametrize("losers", ["cancel", "finish"])
async def test_a_race_is_won_by_the_recorded_winner_and_its_losers_cost_nothing(site, losers):
    @arbiter
    def is_fine(answer: str) -> bool:
        return answer != "bad"

    racers = [Agent(name, input=str, instructions=name) for name in ("slow", "bad", "fast")]
    launch = start(str).parallel(*racers).accepted_by(is_fine)
    flow = Workflow("flow", launch.join_quorum(min=1, losers=losers).finish(list[str]))
    delays = {"slow": 9, "bad": 1, "fast": 2}
    model = ScriptedModel(default=lambda request: Reply(request.name, delay=seconds(delays[request.name])))
    assert (await run(site, flow, model, id="old")).output == ["fast"]
    new = await run(site, flow, reuse="old")
    assert (new.output, new.spend.calls) == (["fast"], 0)


async def test_a_child_that_lost_its_race_costs_nothing_when_it_loses_again(site):
    children = [
        Workflow(name, start(str).to(Agent(name, input=str, instructions=name)).finish(str)) for name in ("a", "b")
    ]
    flow = Workflow("flow", start(str).parallel(*children).join_quorum(min=1).finish(list[str]))
    await run(site, flow, ScriptedModel({"a": Reply("a", delay=seconds(9)), "b": Reply("b", delay=seconds(1))}), id="x")
    new = await run(site, flow, reuse="x")
    assert (new.output, calls(new)) == (["b"], (0, 1))


@pytest.mark.parametrize("step", [writer, Workflow("child", start(str).to(writer).finish(str))])
async def test_items_find_their_answers_after_they_are_reordered(site, step):
    flow = Workflow("flow", start(list[str]).for_each(step).join().finish(list[str]))
    old = await run(site, flow, numbered(), ["a", "b", "a"], id="old")
    new = await run(site, flow, ScriptedModel(default="new"), ["c", "a", "b", "a"], reuse="old")
    assert (new.output[::2], sorted(new.output[1::2])) == (["new", old.output[1]], sorted(old.output[::2]))


async def test_each_round_of_a_loop_takes_one_answer(site):
    def flow(rounds):
        counter = Agent("counter", input=str, output=int)
        return Workflow("flow", start(str).loop(counter, max_iterations=rounds).finish(int))

    await run(site, flow(2), ScriptedModel(default=[1, 2]), id="old")
    assert (await run(site, flow(2), reuse="old")).output == 2
    longer = await run(site, flow(3), ScriptedModel(default=3), reuse="old")
    assert (longer.output, calls(longer)) == (3, (1, 2))


async def test_arbiters_and_routers_are_reused(site):
    judge = ModelArbiter("judge", prompt="Judge.", criteria={writer: "Is short"})
    path = route("write", when="always").parallel(writer).accepted_by(judge).join_quorum(min=1).finish(list[str])
    other = route("skip", when="never").parallel(writer).join().finish(list[str])
    flow = Workflow("flow", start(str).route(ModelRouter("pick", input=str, prompt="Pick."), path, other))
    await run(site, flow, ScriptedModel({"pick": "write", writer: "text", judge: True}), id="old")
    new = await run(site, flow, reuse="old")
    assert (new.output, calls(new)) == (["text"], (0, 3))
    assert sorted(new.spend.by_account) == ["arbiter:judge", "router:pick", "writer"]


@pytest.mark.parametrize("is_own", [False, True])
async def test_tools_run_again_and_only_the_turns_after_a_new_result_are_paid_for(site, is_own):
    stock = [1, 1, 2]

    async def look() -> int:
        """Count the stock."""
        return stock.pop(0)

    clerk = pydantic_ai.Agent(name="clerk", tools=[look]) if is_own else Agent("clerk", input=str, tools=[look])
    await run(site, one(clerk), ScriptedModel(default=[CallTool("look"), "one"]), id="old")
    assert calls(await run(site, one(clerk), reuse="old")) == (0, 2)
    new = await run(site, one(clerk), ScriptedModel(default=["two"]), reuse="old")
    assert (new.output, calls(new), stock) == ("two", (1, 1), [])


async def test_a_reused_answer_that_the_new_code_rejects_gets_a_real_repair(site):
    def flow(least):
        class Score(BaseModel):
            n: int

            @field_validator("n")
            @classmethod
            def check(cls, n):
                if n < least:
                    raise ValueError("too low")
                return n

        return one(Agent("rate", input=str, output=Score), Score)

    await run(site, flow(0), ScriptedModel(default=Reply(text='{"n": 1}')), id="old")
    model = ScriptedModel(default=[Reply(text='{"n": 7}')])
    new = await run(site, flow(5), model, reuse="old")
    assert (new.output.n, calls(new)) == (7, (1, 1))
    assert "too low" in model.requests[0].prompt


async def test_revisions_are_reused(site):
    @arbiter
    def is_second(answer: str) -> bool:
        return answer == "answer 2"

    flow = Workflow("flow", start(str).parallel(writer).accepted_by(is_second, revisions=1).join().finish(list[str]))
    await run(site, flow, numbered(), id="old")
    new = await run(site, flow, reuse="old")
    assert (new.output, calls(new)) == (["answer 2"], (0, 2))


async def test_an_answer_that_a_retry_replaced_is_not_reused(site):
    flow = one(Agent("rate", input=str, output=int, max_repairs=0), int)
    async with site.app(model=ScriptedModel(default=[Reply(text="?"), 4])) as app:
        with pytest.raises(Exception, match="no valid answer"):
            await app.execute(flow, "q", id="old")
        await app.execute(flow, "q", id="old", retry=True)
    assert (await run(site, flow, reuse="old")).output == 4


@pytest.mark.parametrize(
    ("reusable", "input", "status"), [(True, "q", "finished"), (True, "r", "paused"), (False, "q", "paused")]
)
async def test_a_question_is_asked_again_unless_it_is_reusable_and_the_same(site, reusable, input, status):
    flow = one(Question("ok", input=str, output=bool, reusable=reusable), bool)
    async with site.app() as app:
        [pause] = (await app.execute(flow, "q", id="old")).pauses
        await (await app.resume(pause.id, True)).result()
        assert (await app.execute(flow, input, id="new", reuse="old")).status == status
        assert (await app.execute(flow, input, reuse="new")).status == status


async def test_the_approval_of_a_tool_is_never_reused(site):
    def pay() -> str:
        """Pay."""
        return "paid"

    flow = one(Agent("clerk", input=str, tools=[tool(pay, needs_approval=True)]))
    async with site.app(model=ScriptedModel(default=[CallTool("pay"), "done"])) as app:
        for options in ({"id": "old"}, {"reuse": "old"}):
            [pause] = (await app.execute(flow, "q", **options)).pauses
            result = await (await app.resume(pause.id, True)).result()
    assert (result.output, calls(result)) == ("done", (0, 2))


async def test_queued_children_reuse_their_own_samples(site):
    flow = samples(3, Workflow("child", start(str).to(writer).finish(str)), placement="any_instance")
    stop, model = asyncio.Event(), numbered()
    async with site.app(workflows=[flow], model=model) as worker, site.app(model=model) as app:
        serving = asyncio.create_task(worker.serve(stop=stop))
        old = await app.execute(flow, "q", id="old")
        new = await (await app.start(flow, "q", reuse="old")).result()
        stop.set()
        await serving
    assert (new.output, calls(new)) == (old.output, (0, 3))


async def test_after_a_crash_another_owner_goes_on_reusing_and_takes_no_answer_twice(tmp_path):
    site, died = Site("memory", tmp_path), asyncio.Event()

    @action
    async def die(context: Context) -> None:
        if context.deps is not None:
            context.deps["app"].store.kill()
            died.set()
            await asyncio.Event().wait()

    first, second, third = (Agent(name, input=str, output=int) for name in ("first", "second", "third"))
    await run(
        site, Workflow("flow", start(str).to(first).to(second).finish(int)), ScriptedModel(default=[1, 2]), id="old"
    )
    flow, deps = Workflow("flow", start(str).to(third).to(die).loop(third, max_iterations=2).finish(int)), {}
    async with site.app(model=ScriptedModel(), deps=deps) as deps["app"]:
        task = asyncio.create_task(deps["app"].execute(flow, "q", id="new", reuse="old"))
        await died.wait()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    async with site.app(workflows=[flow], model=ScriptedModel(default=[3])) as worker:
        serving = asyncio.create_task(worker.serve(stop=(stop := asyncio.Event())))
        result = await settled(worker, "new")
        stop.set()
        await serving
    assert [entry.output for entry in result.trace if entry.name == "third"] == [1, 2, 3]


async def test_pruning_the_source_breaks_nothing(site):
    flow = Workflow("flow", start(str).to(writer).to(Question("ok", input=str, output=bool)).finish(bool))
    await run(site, one(writer), numbered(), id="old")
    async with site.app(model=ScriptedModel()) as app:
        await app.execute(flow, "q", id="new", reuse="old")
        assert await app.store.prune(before=site.clock.time() + 1) == 1
        [pause] = (await app.execute(flow, "q", id="new", reuse="old")).pauses
        result = await (await app.resume(pause.id, True)).result()
        assert (pause.input, result.trace[0].requests[0].messages[0].text) == ("answer 1", "q")
        assert (await app.execute(one(writer), "q", reuse="new")).output == "answer 1"


async def test_an_unknown_source_is_refused_before_anything_is_stored(site):
    async with site.app(model=numbered()) as app:
        with pytest.raises(NotFoundError, match="cannot reuse 'typo'"):
            await app.execute(one(writer), "q", reuse="typo")
        with pytest.raises(NotFoundError, match="cannot reuse 'typo'"):
            await anext(app.map(one(writer), ["q"], reuse="typo"))
        assert not await app.store.summaries()


async def test_rows_find_their_answers_by_input_and_equal_rows_stay_different_samples(site):
    flow, new = one(writer), ScriptedModel(default="new")
    old = await outputs(site, flow, numbered(), ["a", "a", "b"], id="old")
    assert await outputs(site, flow, new, ["a", "a", "b", "a"], reuse="old") == {**old, "3": "new"}
    moved = await outputs(site, flow, new, ["b", "c", Keyed("x", "a"), "a"], reuse="old")
    assert (moved["0"], moved["1"], {moved["x"], moved["3"]}) == (old["2"], "new", {old["0"], old["1"]})
    assert (await run(site, flow, input="b", reuse="old")).output == old["2"]
    assert await outputs(site, flow, new, ["b"], reuse="old:2") == {"0": old["2"]}
