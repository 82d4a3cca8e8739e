"""A rerun of a batch notices any change to what a step sends to its model, and names the step and the part."""

import pydantic_ai
import pytest
from pydantic import Field, create_model

from quoral import (
    Agent,
    App,
    FlowChangedError,
    ModelRouter,
    ProviderUnreachableError,
    Question,
    Workflow,
    route,
    start,
    tool,
)
from quoral.models.service import Models
from quoral.models.versions import changed_parts
from quoral.testing import ScriptedModel


def by_name(name: str) -> str:
    return name


def by_number(number: int) -> str:
    return str(number)


def scoring(meaning="1 is best", default=0, **options):
    score = create_model("Score", value=(int, Field(default, description=meaning)))
    options = {"settings": {"temperature": 0}, "tools": [tool(by_name, name="find")], **options}
    return Workflow("scoring", start(str).to(Agent("rate", input=str, output=score, **options)).finish(score))


async def rows(app, flow, inputs=("a",), **options):
    return [row async for row in app.map(flow, inputs, id="batch", max_concurrency=1, **options)]


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"settings": {"temperature": 1}}, "settings"),
        ({"tools": []}, "tools"),
        ({"tools": [tool(by_number, name="find")]}, "tools"),
        ({"tools": [tool(by_name, name="find", description="Slow.")]}, "tools"),
        ({"meaning": "10 is best"}, "output schema"),
        ({"instructions": "Be strict."}, "prompt"),
    ],
)
async def test_a_batch_is_refused_with_the_step_and_part_that_changed(change, part):
    async with App(store="memory", model=ScriptedModel(default={"value": 1})) as app:
        assert [row.status for row in await rows(app, scoring())] == ["finished"]
        with pytest.raises(FlowChangedError, match=rf": the {part} of rate in scoring changed\. "):
            await rows(app, scoring(**change))


def changes(old, new):
    models = Models("test:model", clock=App(store="memory").clock)
    return list(changed_parts(models.settings_versions(old.plan), models.settings_versions(new.plan)))


def test_a_timeout_a_rotated_key_and_a_default_are_no_change():
    old = scoring(settings={"timeout": 5, "extra_headers": {"x-api-key": "old"}})
    assert not changes(old, scoring(default=1, settings={"timeout": 9, "extra_headers": {"x-api-key": "new"}}))


def test_the_settings_and_tools_of_a_pydantic_ai_agent_and_the_settings_of_a_router_count():
    def own(**options):
        return Workflow("w", start(str).to(pydantic_ai.Agent(name="own", **options)).finish(str))

    def routed(**options):
        router = ModelRouter("pick", input=str, prompt="Pick.", **options)
        return Workflow("w", start(str).route(router, route("a", when="Always").finish(str)))

    assert changes(own(), own(model_settings={"top_p": 0.5})) == [("own", "settings")]
    assert changes(own(tools=[by_name]), own(tools=[by_number])) == [("own", "tools")]
    assert changes(routed(), routed(settings={"top_p": 0.5})) == [("pick", "settings")]


async def test_an_answer_in_a_paused_row_is_never_passed_off_as_that_of_a_new_prompt(caplog):
    def reviewed(prompt):
        draft = Agent("draft", input=str, instructions=prompt)
        return Workflow("w", start(str).to(draft).to(Question("approve", input=str, output=bool)).finish(bool))

    async with App(store="memory", model=ScriptedModel(default="old")) as app:
        [row] = await rows(app, reviewed("Old."))
        await app.answer(row.pauses[0].id, True)
        for _ in ("paused", "finished"):
            with pytest.raises(FlowChangedError, match="the prompt of draft in w changed"):
                await rows(app, reviewed("New."))
            assert [row.status for row in await rows(app, reviewed("New."), retry=True)] == ["finished"]
    assert "keeps 1 partly finished row" in caplog.text


async def test_a_batch_that_stops_for_an_outage_says_that_inputs_may_be_unread(caplog):
    async with App(store="memory", model=ScriptedModel(default=ProviderUnreachableError("down"))) as app:
        assert [row.status for row in await rows(app, scoring(), "abc")] == ["interrupted"]
    assert "batch:0 was interrupted, so the batch reads no more inputs" in caplog.text
