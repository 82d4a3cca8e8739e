"""A batch that has changed runs its rows again or keeps them, as the caller says."""

import pytest

from quoral import Agent, Budget, FlowChangedError, Question, Workflow, start
from quoral.testing import ScriptedModel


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
