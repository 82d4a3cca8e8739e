import pytest

from quoral import Agent, FlowChangedError, ModelError, ProviderUnreachableError, Workflow, start
from quoral.testing import ScriptedModel


def labelling(prompt="Label it.", *, name="label", version="1", is_nested=False):
    agent = Agent(name, input=str, instructions=prompt)
    inner = Workflow("inner", start(str).to(agent).finish(str), version=version)
    return Workflow("outer", start(str).to(inner).finish(str)) if is_nested else inner


async def run_batch(site, flow, model, inputs=("a", "b"), **options):
    async with site.app(model=model) as app:
        rows = app.map(flow, inputs, id="batch", max_concurrency=1, **options)
        return [row.output if row.status == "finished" else row.status async for row in rows]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_old_result_is_refused_for_a_raised_version_and_for_no_other_change(site, is_nested):
    async with site.app(model=ScriptedModel({"label": ["old"]})) as app:
        await app.execute(labelling(is_nested=is_nested), "a", id="one")
        with pytest.raises(FlowChangedError, match="version changed from 1 to 2"):
            await app.execute(labelling(version="2", is_nested=is_nested), "a", id="one")
        assert (await app.execute(labelling("Other.", name="tag", is_nested=is_nested), "a", id="one")).output == "old"
        assert (await app.get("one")).output == "old"


@pytest.mark.parametrize("retry", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"prompt": "Other."}, "the prompt of label in inner"),
        ({"version": "2"}, "version changed"),
        ({"name": "tag"}, "tag was added"),
    ],
)
async def test_a_changed_batch_is_refused_before_an_input_is_read(site, change, named, is_nested, retry):
    model, inputs = ScriptedModel(default="old"), iter("abc")
    await run_batch(site, labelling(is_nested=is_nested), model)
    with pytest.raises(FlowChangedError, match=f"2 rows of batch 'batch'.*{named}"):
        await run_batch(site, labelling(**change, is_nested=is_nested), model, inputs, retry=retry)
    assert (len(model.requests), next(inputs)) == (2, "a")
    assert await run_batch(site, labelling(is_nested=is_nested), model, "abc") == ["old"] * 3


async def test_a_batch_with_another_model_is_refused(site):
    await run_batch(site, labelling(), ScriptedModel(default="old"))
    with pytest.raises(FlowChangedError, match=r"the model of label in inner changed \(it now uses other@"):
        await run_batch(site, labelling(), "other@http://127.0.0.1:1/v1", [])


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_retry_with_a_corrected_prompt_keeps_the_finished_rows_and_says_so(site, caplog, is_nested):
    first = ScriptedModel({"label": ["old", ModelError("no answer")]})
    assert await run_batch(site, labelling(is_nested=is_nested), first) == ["old", "failed"]
    fixed, model = labelling("Fixed.", is_nested=is_nested), ScriptedModel({"label": ["new"]})
    with pytest.raises(FlowChangedError, match="retry=True"):
        await run_batch(site, fixed, model)
    for _ in range(2):
        assert await run_batch(site, fixed, model, retry=True) == ["old", "new"]
    assert "keeps 1 finished row" in caplog.text


async def test_a_batch_with_no_outcome_yet_goes_on_with_another_prompt(site):
    down = ScriptedModel(default=ProviderUnreachableError("down"))
    assert await run_batch(site, labelling(), down) == ["interrupted"]
    assert await run_batch(site, labelling("Other."), ScriptedModel(default="new")) == ["new", "new"]
