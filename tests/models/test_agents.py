import json
import subprocess
import sys
from typing import Literal, NewType

import pytest
from pydantic import BaseModel, Field

from quoral import Agent, Context, File, Reject, Retry, ThisWorkflow, Workflow, action, case_of, seconds, start
from quoral.core.errors import ConfigurationError, ModelError, StepFailedError
from quoral.journal.events import PartRecorded
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.models.flows import Score, alone, app_for, run, scorer

Title = NewType("Title", str)
PICTURE = File(b"\x89PNG\x00\xff", "image/png", "chart.png")


class Yes(BaseModel):
    why: str


class No(BaseModel):
    why: str


class Tree(BaseModel):
    children: list["Tree"]


class Aliased(BaseModel):
    total_score: int = Field(alias="totalScore")


class Report(BaseModel):
    title: str
    charts: list[File | str]


class Notes(BaseModel):
    seen: list[str] = []


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        (str, 'plain "text"'),
        (Title, "a title"),
        (Score, Score(score=3)),
        (int, 4),
        (list[Score], [Score(score=1)]),
        (dict[str, int], {"a": 1}),
        (Literal["a", "b"], "b"),
        (Yes | No, No(why="same shape")),
        (Yes | No, Yes(why="same shape")),
        (Tree, Tree(children=[Tree(children=[])])),
        (Aliased, Aliased(totalScore=2)),
        (File, PICTURE),
    ],
)
async def test_any_output_type_comes_back_as_itself(output, answer):
    model = ScriptedModel({"scorer": Reply(answer)})
    result = await run(alone(scorer(output=output)), model)
    assert result.output == answer
    assert type(result.output) is type(answer)
    schema = model.requests[0].schema
    assert schema is None or schema["type"] == "object"


async def test_inputs_go_in_the_user_message_and_never_in_the_instructions():
    first, second = scorer("first"), scorer("second", input=(str, Score), output=int)
    model = ScriptedModel({first: Score(score=2), second: 1})
    await run(Workflow("w", start(str).to(first).to(second).finish(int)), model, 'say "hi"')
    assert [request.instructions for request in model.requests] == ["Score it."] * 2
    assert model.requests[0].prompt == 'say "hi"'
    assert json.loads(model.requests[1].prompt) == {"str": 'say "hi"', "Score": {"score": 2}}


async def test_an_invalid_answer_is_sent_back_with_what_was_wrong():
    model = ScriptedModel({"scorer": [Reply(text='{"score": "high"}'), Reply(text='```json\n{"score": 9}\n```')]})
    result = await run(alone(scorer()), model)
    assert (result.output, result.spend.calls) == (Score(score=9), 2)
    assert "score: Input should be a valid integer" in model.requests[1].prompt


async def test_repairs_are_bounded_and_a_retry_asks_afresh():
    model = ScriptedModel({"scorer": [Reply(text="no"), Reply(text="never"), Score(score=1)]})
    workflow = alone(scorer(max_repairs=1))
    async with app_for(model) as app:
        with pytest.raises(ModelError, match="no valid answer in 2 tries"):
            await app.execute(workflow, "cv", id="x")
        assert (await app.execute(workflow, "cv", id="x", retry=True)).output == Score(score=1)
    assert len(model.requests[2].messages) == 1


async def test_a_retry_policy_does_not_pay_again_for_a_good_turn():
    attempts = []

    def flaky() -> str:
        attempts.append(1)
        if len(attempts) == 1:
            raise OSError("busy")
        return "fine"

    model = ScriptedModel({"scorer": [CallTool("flaky"), Score(score=1)]})
    result = await run(alone(scorer(tools=[flaky], retry=Retry(attempts=2))), model)
    assert (result.spend.calls, len(attempts)) == (2, 2)


async def test_hooks_change_the_prompt_and_the_answer_and_get_the_context():
    def before(prompt: str, ctx: Context) -> str:
        return f"{prompt} for {ctx.deps}"

    async def after(ctx: Context[str], answer: Score) -> Score:
        return Score(score=answer.score + len(ctx.deps))

    model = ScriptedModel({"scorer": Score(score=1)})
    result = await run(alone(scorer(before_prompt=before, after_response=after)), model, deps="acme")
    assert (model.requests[0].prompt, result.output) == ("cv for acme", Score(score=5))


async def test_after_response_can_send_an_answer_back():
    agent = scorer(after_response=lambda answer: Reject("above 10") if answer.score > 10 else None)
    model = ScriptedModel({agent: [Score(score=11), Score(score=10)]})
    assert (await run(alone(agent), model)).output == Score(score=10)
    assert "above 10" in model.requests[1].prompt


async def test_on_error_gives_a_substitute_or_lets_the_error_through():
    model = ScriptedModel({"scorer": ModelError("down")})
    result = await run(alone(scorer(on_error=lambda error: Score(score=len(str(error))))), model)
    assert result.output == Score(score=4)
    with pytest.raises(ModelError, match="down"):
        await run(alone(scorer(on_error=lambda error: None)), model)


async def test_a_hook_does_not_run_twice_when_its_step_does():
    def before(prompt: str, ctx: Context[None, Notes]) -> str:
        ctx.state.seen.append("before")
        return f"prompt {len(ctx.state.seen)}"

    @action
    def seen(ctx: Context[None, Notes]) -> list[str]:
        return ctx.state.seen

    agent = scorer(before_prompt=before, retry=Retry(attempts=2))
    model = ScriptedModel({agent: [ModelError("down"), Score(score=1)]})
    result = await run(Workflow("w", start(str).to(agent).to(seen).finish(list[str]), state=Notes), model)
    assert result.output == ["before"]
    assert [request.prompt for request in model.requests] == ["prompt 1", "prompt 1"]


async def test_history_is_read_as_of_the_launch_and_written_in_listed_order():
    opener, slow, fast = (scorer(name, history=True) for name in ("opener", "slow", "fast"))
    aside, outsider = scorer("aside", history="read"), scorer("outsider")
    closer = scorer("closer", output=int, history=True)
    scores = {opener: 1, slow: 2, fast: 3, aside: 4, outsider: 5}
    script = {step: Reply(Score(score=n), delay=seconds(9 if step is slow else 1)) for step, n in scores.items()}
    model = ScriptedModel({**script, closer: 0})
    flow = start(str).to(opener).parallel(slow, fast, aside, outsider).join().to(closer).finish(int)
    await run(Workflow("w", flow), model)

    def answers_seen_by(step):
        return [json.loads(message.text)["score"] for message in model.requests_of(step)[0].messages[1::2]]

    assert [answers_seen_by(step) for step in (slow, fast, aside, outsider)] == [[1], [1], [1], []]
    assert answers_seen_by(closer) == [1, 2, 3]


async def test_files_anywhere_in_an_input_travel_as_attachments():
    model = ScriptedModel({"scorer": Score(score=1)})
    await run(alone(scorer(input=Report), Report), model, Report(title="Q1", charts=["none", PICTURE]))
    assert model.requests[0].prompt == '{"title":"Q1","charts":["none","[attachment 1: chart.png]"]}'
    assert model.requests[0].files == [PICTURE]


async def test_joined_branches_can_pass_files_to_an_agent():
    @action
    def draw(title: str) -> File:
        return File(title.encode(), "image/png")

    agent = scorer(input=list[File])
    model = ScriptedModel({agent: Score(score=1)})
    await run(Workflow("w", start(list[str]).for_each(draw).join().to(agent).finish(Score)), model, ["a", "b"])
    assert [file.data for file in model.requests[0].files] == [b"a", b"b"]


def test_a_file_is_read_with_the_media_type_of_its_suffix(tmp_path):
    for name in ("a.png", "a"):
        (tmp_path / name).write_bytes(b"x")
    assert File.read(tmp_path / "a.png") == File(b"x", "image/png", "a.png")
    with pytest.raises(ValueError, match="media_type="):
        File.read(tmp_path / "a")


async def test_the_variant_that_recurses_is_not_offered_at_max_depth():
    @action
    def deeper(no: No) -> str:
        return no.why

    agent = scorer(output=Yes | No)
    flow = start(str).to(agent).switch(case_of(Yes).finish(Yes), case_of(No).to(deeper).to(ThisWorkflow).finish(Yes))
    model = ScriptedModel({agent: lambda request: No(why="on") if "No" in str(request.schema) else Yes(why="base")})
    result = await run(Workflow("w", flow, max_depth=3), model)
    assert (result.output, len(model.requests)) == (Yes(why="base"), 3)


async def test_twice_the_turns_store_twice_the_bytes_and_a_big_input_is_not_repeated():
    def look() -> str:
        return "x" * 1000

    async def stored(turns, input="cv"):
        model = ScriptedModel({"scorer": [*[CallTool("look")] * turns, Score(score=1)]})
        result = await run(alone(scorer(tools=[look], max_turns=99)), model, input)
        return sum(len(event.data) for event in result.events if isinstance(event, PartRecorded))

    assert await stored(40) < 2.05 * await stored(20)
    assert await stored(1, "y" * 1_000_000) < 10_000


async def test_an_unfit_hook_or_tool_is_refused_before_any_call():
    def vague(query):
        return query

    model = ScriptedModel()
    with pytest.raises(ConfigurationError, match="scorer: the parameter 'query' of the tool 'vague' needs a type"):
        await run(alone(scorer(tools=[vague])), model)
    with pytest.raises(ConfigurationError, match="before_prompt must take one value"):
        await run(alone(scorer(before_prompt=lambda prompt, ctx: prompt)), model)
    assert not model.requests


async def test_a_prompt_hook_must_return_text():
    with pytest.raises(StepFailedError, match="before_prompt must return the prompt as text"):
        await run(alone(scorer(before_prompt=lambda prompt: 3)), ScriptedModel())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": [str, int]}, "one type or a tuple"),
        ({"instructions": None}, "instructions must be text"),
        ({"model": 4}, "model takes a name"),
        ({"tools": len}, "tools takes a list"),
        ({"tools": [len, len]}, "2 tools are named 'len'"),
        ({"tools": [lambda: 1]}, r"tool\(..., name=\)"),
        ({"tools": [scorer()]}, "put it in a Workflow"),
        ({"history": "write"}, "history takes"),
        ({"settings": {"max_tokens": 0}}, "at least 1"),
        ({"on_error": "ignore"}, "on_error takes a function"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Agent("a", **{"input": str, **options})


def test_a_scripted_run_loads_no_model_library():
    program = """
import sys
from quoral import Agent, App, Workflow, start
from quoral.testing import ScriptedModel
flow = Workflow("w", start(str).to(Agent("a", input=str, output=int, model="openai:gpt-6.1-terra")).finish(int))
assert App(store="memory", model=ScriptedModel({"a": 1})).execute_sync(flow, "x").output == 1
assert not {"pydantic_ai", "openai", "genai_prices"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
