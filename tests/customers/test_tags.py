from datetime import date

import pytest

from quoral import Agent, Context, ExecutionConflictError, Question, UsageError, Workflow, action, start
from quoral.testing import Reply, ScriptedModel, run_step

ACME, INITECH = {"customer": "acme", "plan": "pro"}, {"customer": "initech", "plan": "pro"}


@action
async def customer_of(_: bool, context: Context) -> str:
    return context.tags["customer"]


label = Agent("label", input=str)
approve = Question("approve", input=str, output=bool)
inner = Workflow("inner", start(str).to(approve).to(customer_of).finish(str))
outer = Workflow("outer", start(str).to(inner).finish(str))
labelling = Workflow("labelling", start(str).to(label).finish(str))
nested = Workflow("nested", start(str).to(labelling).finish(str))


def model():
    return ScriptedModel({label: Reply("bug", input_tokens=7, output_tokens=3)})


async def listed(app, **filters):
    return [summary.id for summary in await app.store.summaries(**filters)]


async def test_a_child_reads_the_tags_after_a_pause_and_a_restart(new_app):
    async with new_app() as app:
        await app.execute(outer, "a", tags=ACME)
        await app.execute(outer, "b", tags=INITECH)
    async with new_app(workflows=[outer]) as app:
        [pause] = await app.pauses(tags={"customer": "initech"})
        result = await (await app.resume(pause.id, True)).result()

        assert (result.output, result.tags, result.children[0].tags) == ("initech", INITECH, INITECH)
        assert [pause.tags for pause in await app.pauses(tags={"plan": "pro"})] == [ACME]


async def test_listings_keep_what_has_every_tag_and_pass_the_other_filters(new_app):
    async with new_app() as app:
        for id, tags in {"a": ACME, "b": INITECH, "c": ACME, "d": None, "e": {"customer": "acme"}}.items():
            await app.execute(outer, id, id=id, tags=tags)
        await app.cancel("c")
        first, second = await app.store.pauses(now=0, tags={"plan": "pro"})

        assert await listed(app, tags={"customer": "acme"}) == ["e", "c", "a"]
        assert await listed(app, tags=ACME, limit=1) == ["c"]
        assert await listed(app, tags=ACME, before="c") == await listed(app, tags=ACME, status="paused") == ["a"]
        assert len(await listed(app, tags=ACME, with_children=True)) == 4
        assert await listed(app, tags={"customer": "ac"}) == []
        assert (first.root_id, second.root_id) == ("a", "b")
        assert await app.store.pauses(now=0, tags={"plan": "pro"}, after=first.id) == [second]
        assert await app.store.pauses(now=0, tags=ACME, root_id="b") == []


async def test_any_text_is_a_value(new_app):
    tags = {"kunde.name": "Müller = \"x\" \\ 100% '😀'"}
    async with new_app() as app:
        await app.execute(outer, "a", id="a", tags=tags)

        assert [summary.tags for summary in await app.store.summaries(tags=tags)] == [tags]
        assert len(await app.pauses(tags=tags)) == 1


async def test_spend_is_totalled_once_for_each_tag_and_outlives_pruning(new_app, clock):
    async with new_app(model=model(), clock=clock) as app:
        await app.execute(nested, "a", tags=ACME)
        assert len([row async for row in app.map(labelling, "bc", tags=INITECH)]) == 2
        assert await app.store.prune(before=clock.time() + 1) == 3
        await app.execute(labelling, "untagged")

        totals = [(row.value, row.day, row.spent.calls) for row in await app.store.tag_spend("customer")]
        assert totals == [("acme", date(2026, 5, 31), 1), ("initech", date(2026, 5, 31), 2)]
        assert [row.spent.tokens for row in await app.store.tag_spend("plan", value="pro")] == [30]
        assert await app.store.tag_spend("plan", since=date(2026, 6, 1)) == []
        assert await listed(app, tags={"plan": "pro"}) == []


async def test_an_id_is_not_handed_to_another_customer(new_app):
    async with new_app(model=model()) as app:
        await app.execute(labelling, "a", id="one", tags=ACME)
        with pytest.raises(ExecutionConflictError, match="other tags"):
            await app.execute(labelling, "a", id="one", tags=INITECH)
        assert (await app.execute(labelling, "a", id="one")).tags == ACME


@pytest.mark.parametrize("address", ["memory"])
@pytest.mark.parametrize(
    ("tags", "error", "said"),
    [
        (["acme"], TypeError, "takes a mapping"),
        ({"customer": 7}, TypeError, "'customer' is a string"),
        ({"a=b": "c"}, UsageError, "a tag's name"),
        ({"customer": "a\0"}, UsageError, "no control characters"),
        ({f"t{n}": "x" for n in range(33)}, UsageError, "at most 32"),
    ],
)
async def test_bad_tags_are_refused_before_anything_is_stored(new_app, tags, error, said):
    async with new_app() as app:
        with pytest.raises(error, match=said):
            await app.execute(outer, "a", tags=tags)
        assert await listed(app) == []


async def test_a_step_is_tested_alone_with_tags():
    assert (await run_step(customer_of, True, tags=ACME)).output == "acme"
