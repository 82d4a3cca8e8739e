"""A batch that has changed runs its rows again or keeps them, as the caller says."""

import asyncio
import random

import pytest

from quoral import (
    Agent,
    Budget,
    Context,
    ExecutionConflictError,
    FlowChangedError,
    Keyed,
    Question,
    Workflow,
    action,
    start,
)
from quoral.stores.memory.store import MemoryStore
from quoral.testing import CallTool, ScriptedModel
from tests.support.sites import Site


def jury(third="c", *, last=None, version="", is_nested=False):
    jurors = [Agent(f"juror{n}", input=str, instructions=text) for n, text in enumerate(["a", "b", third])]
    if is_nested:
        jurors = [Workflow(f"child{n}", start(str).to(juror).finish(str)) for n, juror in enumerate(jurors)]
    path = start(str).parallel(*jurors).join()
    return Workflow(
        "jury", (path.to(last) if last else path).finish(list[str]), **({"version": version} if version else {})
    )


async def run(site, flow, inputs="xy", **options):
    """The results by id, and how many calls were paid for."""
    model = ScriptedModel(default=lambda request: request.instructions)
    async with site.app(model=model) as app:
        results = {result.id: result async for result in app.map(flow, inputs, id="b", **options)}
    return dict(sorted(results.items())), len(model.requests)


def said(results):
    return ["".join(result.output) for result in results.values()]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_redo_runs_changed_rows_under_their_own_ids_and_pays_for_what_differs(site, is_nested):
    await run(site, jury(is_nested=is_nested))
    with pytest.raises(FlowChangedError, match=r"2 rows .* the prompt of juror2 .*--redo.*--keep"):
        await run(site, jury("d", is_nested=is_nested))
    for number, third in enumerate("de", 1):
        results, paid = await run(site, jury(third, is_nested=is_nested), on_change="redo")
        assert (list(results), said(results), paid) == (["b:0", "b:1"], [f"ab{third}"] * 2, 2)
        async with site.app() as app:
            earlier = await app.get(f"b~{number}:0")
        assert (earlier.output[2], earlier.spend.calls) == (chr(ord(third) - 1), 3 if number == 1 else 1)
    assert (await run(site, jury("e", is_nested=is_nested)))[1] == 0


@pytest.mark.parametrize("changed", [jury("d"), jury("d", version="2")], ids=["prompt", "version"])
async def test_keep_gives_the_old_rows_and_a_later_redo_runs_only_those(site, changed):
    await run(site, jury(), "x")
    results, paid = await run(site, changed, on_change="keep")
    assert (said(results), paid) == (["abc", "abd"], 3)
    with pytest.raises(FlowChangedError, match="1 row "):
        await run(site, changed)
    results, paid = await run(site, changed, on_change="redo")
    assert (said(results), paid) == (["abd", "abd"], 1)


async def test_redo_withdraws_the_question_about_an_old_answer(site):
    ask = Question("ok", input=list[str], output=list[str])
    await run(site, jury(last=ask), "x")
    assert (await run(site, jury("d", last=ask), "x", on_change="redo"))[1] == 1
    async with site.app() as app:
        assert [pause.input for pause in await app.pauses()] == [["a", "b", "d"]]


async def test_paused_rows_that_fit_a_changed_flow_go_on_without_a_choice(site):
    def flow(*more):
        path = start(str).to(Question("ok", input=str, output=str))
        return Workflow("flow", (path.to(*more) if more else path).finish(str))

    await run(site, flow(), "x")
    results, _ = await run(site, flow(Agent("after", input=str)), "x")
    assert results["b:0"].status == "paused"


async def test_a_row_that_was_set_aside_before_a_crash_still_reuses_its_answers(site):
    await run(site, jury(), "x")
    async with site.app() as app:
        assert await app.store.rename("b:0", "b~1:0")
    results, paid = await run(site, jury("d"), "x", on_change="redo")
    assert (said(results), paid) == (["abd"], 1)


async def test_the_budget_of_a_batch_counts_the_runs_that_were_redone(site):
    await run(site, jury(), budget=Budget(calls=7))
    results, paid = await run(site, jury("d"), on_change="redo")
    assert (sorted(result.status for result in results.values()), paid) == (["failed", "finished"], 1)


async def test_an_input_that_does_not_fit_displaces_no_result(site):
    await run(site, jury(), "x")
    results, _ = await run(site, jury("d"), [object()], on_change="redo")
    async with site.app() as app:
        assert (results["b:0"].status, (await app.get("b:0")).output) == ("failed", ["a", "b", "c"])


async def test_an_unknown_choice_is_refused(site):
    with pytest.raises(ValueError, match='"raise", "redo" or "keep"'):
        await run(site, jury(), on_change="again")


def paying(keys, *, extract="e", letter="l", fails=False, undo=None, is_nested=False):
    @action
    def gate(text: str) -> str:
        if fails:
            raise ValueError("a bug")
        return text

    @action(undo=undo)
    def pay(text: str, context: Context) -> str:
        keys.append(context.idempotency_key)
        return text

    def child(name, step):
        return Workflow(name, start(str).to(step).finish(str)) if is_nested else step

    first, last = (Agent(name, input=str, instructions=text) for name, text in (("first", extract), ("last", letter)))
    path = start(str).to(gate).to(child("reading", first)).to(child("paying", pay)).to(last)
    return Workflow("claims", (path.to(Question("ok", input=str, output=str)) if undo else path).finish(str))


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_failed_redo_or_a_rollback_repeats_no_call_and_no_payment(site, is_nested):
    keys, paid = [], []
    for options in ({}, {"letter": "2", "fails": True}, {"letter": "3"}, {}):
        paid.append((await run(site, paying(keys, is_nested=is_nested, **options), on_change="redo"))[1])
    assert (paid, len(keys), len(set(keys))) == ([4, 0, 2, 0], 6, 2)


async def test_an_action_with_other_arguments_gets_a_new_key(site):
    keys = []
    await run(site, paying(keys), "x")
    await run(site, paying(keys, extract="2"), "x", on_change="redo")
    assert len(set(keys)) == 2


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_action_that_the_redo_undid_gets_a_new_key(site, is_nested):
    keys, refunds = [], []

    def refund(text: str) -> None:
        refunds.append(text)

    await run(site, paying(keys, undo=refund, is_nested=is_nested), "x")
    await run(site, paying(keys, undo=refund, is_nested=is_nested, letter="2"), "x", on_change="redo")
    assert (len(set(keys)), refunds) == (2, ["e"])


async def test_a_tool_call_of_a_reused_turn_keeps_its_key(site):
    keys = []

    def pay(context: Context) -> str:
        """Pay."""
        keys.append(context.idempotency_key)
        return "paid"

    clerk = Agent("clerk", input=str, tools=[pay])
    for letter in "12":
        flow = Workflow("claims", start(str).to(clerk).to(Agent("last", input=str, instructions=letter)).finish(str))
        async with site.app(model=ScriptedModel({clerk: [CallTool("pay"), "done"]}, default="sent")) as app:
            assert [result.output async for result in app.map(flow, "x", id="b", on_change="redo")] == ["sent"]
    assert (len(keys), len(set(keys))) == (2, 1)


@pytest.mark.parametrize("at_once", [1, 2])
async def test_reordered_rows_take_the_answers_and_keys_of_their_input(site, at_once):
    keys = []
    await run(site, paying(keys))
    _, paid = await run(site, paying(keys, letter="2"), "yx", on_change="redo", max_concurrency=at_once)
    assert (paid, len(keys), len(set(keys))) == (2, 4, 2)


@pytest.mark.parametrize("seed", range(120))
async def test_shuffled_rows_keep_their_answers_and_keys_however_the_reads_interleave(seed, tmp_path, monkeypatch):
    site, chance, keys = Site("memory", tmp_path), random.Random(seed), []

    def delayed(method):
        async def call(*arguments, **options):
            for _ in range(chance.choice([0, 1, 5, 60])):
                await asyncio.sleep(0)
            return await method(*arguments, **options)

        return call

    await run(site, paying(keys), "wxyz")
    for name in ("read", "read_many", "read_start", "summary", "summaries", "rename"):
        monkeypatch.setattr(MemoryStore, name, delayed(getattr(MemoryStore, name)))
    inputs, at_once = chance.sample("wxyz", 4), chance.randint(2, 4)
    _, paid = await run(site, paying(keys, letter="2"), inputs, on_change="redo", max_concurrency=at_once)
    assert (paid, len(keys), len(set(keys))) == (4, 8, 4)


@pytest.mark.parametrize("at_once", [1, 8])
@pytest.mark.parametrize("inputs", ["zxy", "vwzxy", "xyx"])
async def test_a_row_that_moves_past_the_old_end_keeps_its_answers_and_key(site, inputs, at_once):
    keys = []

    @action
    def pay(text: str, context: Context) -> str:
        keys.append((text, context.idempotency_key))
        return text

    def flow(letter):
        first, last = Agent("first", input=str, instructions="e"), Agent("last", input=str, instructions=letter)
        return Workflow("claims", start(str).to(pay).to(first).to(last).finish(str))

    await run(site, flow("1"))
    before = set(keys)
    keys.clear()
    results, _ = await run(site, flow("2"), inputs, on_change="redo", max_concurrency=at_once)
    assert before < set(keys) and len({key for _, key in keys}) == len(inputs)
    calls = [1 if text in "xy" and text not in inputs[:index] else 2 for index, text in enumerate(inputs)]
    assert [result.spend.calls for result in results.values()] == calls


async def test_an_inserted_row_shares_no_key_with_the_row_that_it_displaced(site):
    keys = []
    await run(site, paying(keys))
    await run(site, paying(keys, letter="2"), "zxy", on_change="redo", max_concurrency=1)
    assert set(keys[3:]) == set(keys[:2]) and keys[2] not in keys[:2]


async def test_a_new_keyed_row_does_not_take_the_key_of_an_equal_row_that_stays(site):
    keys = []
    await run(site, paying(keys), [Keyed("old", "x")])
    await run(
        site, paying(keys, letter="2"), [Keyed("new", "x"), Keyed("old", "x")], on_change="redo", max_concurrency=1
    )
    assert keys[0] == keys[2] != keys[1]


async def test_the_refusal_names_the_actions_that_a_redo_runs_again(site):
    await run(site, paying([]))
    with pytest.raises(FlowChangedError, match=r"runs actions again \(gate; pay\)"):
        await run(site, paying([], letter="2"))


async def test_a_used_up_budget_displaces_no_result(site):
    keys = []
    await run(site, paying(keys), "x", budget=Budget(calls=2))
    results, _ = await run(site, paying(keys, letter="2"), "x", on_change="redo")
    assert "was not redone" in str(results["b:0"].error)
    async with site.app() as app:
        assert ((await app.get("b:0")).output, len(keys)) == ("l", 1)


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_redo_also_takes_the_answers_that_reuse_names(site, is_nested):
    async with site.app(model=ScriptedModel(default="other")) as app:
        assert [result async for result in app.map(jury("d", is_nested=is_nested), "x", id="other")]
    await run(site, jury(is_nested=is_nested), "x")
    assert (await run(site, jury("d", is_nested=is_nested), "x", on_change="redo", reuse="other"))[1] == 0


async def test_a_run_that_a_redo_replaced_cannot_be_retried(site):
    await run(site, jury(), "x", budget=Budget(calls=2))
    await run(site, jury("d"), "x", on_change="redo", budget=Budget(calls=9))
    async with site.app(model=ScriptedModel(default="said")) as app:
        with pytest.raises(ExecutionConflictError, match="fork it instead"):
            await app.execute(jury(), "x", id="b~1:0", retry=True)


async def test_a_paused_run_still_reuses_a_row_that_was_redone_since(site):
    def flow(prompt):
        path = start(str).to(Question("ok", input=str, output=str))
        return Workflow("flow", path.to(Agent("after", input=str, instructions=prompt)).finish(str))

    async with site.app(model=ScriptedModel(default="said")) as app:
        (row,) = [result async for result in app.map(flow("1"), "x", id="b")]
        await (await app.resume(row.pauses[0].id, "x")).result()
        (pause,) = (await app.execute(flow("1"), "x", reuse="b:0")).pauses
    await run(site, flow("2"), "x", on_change="redo")
    async with site.app(model=ScriptedModel(default="said"), workflows=[flow("1")]) as app:
        assert (await (await app.resume(pause.id, "x")).result()).spend.calls == 0


async def test_an_answer_and_its_copies_in_a_chain_of_sources_serve_once(site):
    def flow(count):
        return Workflow("flow", start(str).parallel(*[Agent("juror", input=str)] * count).join().finish(list[str]))

    samples, paid = map(str, range(99)), []
    async with site.app(model=ScriptedModel(default=lambda _: next(samples))) as app:
        for id, count in enumerate([4, 2, 6]):
            result = await app.execute(flow(count), "x", id=str(id), reuse=str(id - 1) if id else None)
            paid.append(result.spend.calls)
    assert (paid, len(set(result.output))) == ([4, 0, 2], 6)


async def test_one_child_reuses_the_execution_that_it_used_to_be(site):
    outer = Workflow("outer", start(str).parallel(*[jury()] * 2).join().finish(list[list[str]]))
    async with site.app(model=ScriptedModel(default="said")) as app:
        await app.execute(jury(), "x", id="alone")
        spend = (await app.execute(outer, "x", reuse="alone")).spend
    assert (spend.calls, spend.reused_calls) == (3, 3)
