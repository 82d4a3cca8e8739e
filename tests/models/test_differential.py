"""Whatever a plain Pydantic AI agent gets right, `Agent` gets right in no more requests, alone and in a quorum."""

import json
from dataclasses import dataclass
from datetime import date
from enum import Enum
from itertools import count
from typing import Any, Literal

import pydantic_ai
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, create_model
from pydantic_ai.exceptions import AgentRunError
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from quoral import Agent, App
from tests.models.flows import Score
from tests.models.places import PLACES
from tests.support.model_server import KEY, MODELS, Say


class Marks(BaseModel):
    by_topic: dict[str, int]


class Note(BaseModel):
    detail: Any


class Tree(BaseModel):
    name: str
    children: list["Tree"]


class Mood(Enum):
    CALM = "calm"


class Visit(BaseModel):
    day: date
    mood: Mood
    room: tuple[str, int]
    guest_name: str = Field(alias="guestName", min_length=2)


@dataclass
class Point:
    x: float


class Row(TypedDict):
    cells: list[int]


Sparse = create_model("Sparse", **{f"f{at}": (int | None, None) for at in range(30)})
Nullable = create_model("Nullable", **{f"f{at}": (int | None, ...) for at in range(20)})
SEVEN = Score(score=7)
OUTPUTS = {
    "text": (str, "Canberra"),
    "int": (int, 7),
    "literal": (Literal["a", "b"], "b"),
    "model": (Score, SEVEN),
    "list": (list[Score], [SEVEN]),
    "dict": (dict[str, int], {"algebra": 4}),
    "dict field": (Marks, Marks(by_topic={"algebra": 4})),
    "any field": (Note, Note(detail={"a": [1]})),
    "recursive": (Tree, Tree(name="a", children=[Tree(name="b", children=[])])),
    "formats": (Visit, Visit(day=date(2020, 1, 2), mood=Mood.CALM, room=("b", 2), guestName="Ada")),
    "dataclass": (Point, Point(1.5)),
    "typed dict": (Row, {"cells": [1]}),
    "many optional": (Sparse, Sparse(f3=1)),
    "many nullable": (Nullable, Nullable(**dict.fromkeys(Nullable.model_fields))),
    "union": (Score | Marks, Marks(by_topic={"algebra": 4})),
    "optional": (Score | None, SEVEN),
}
WIRES = [*MODELS, "thinking", "served", "lookalike"]
THINKING = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2048}


def answer(seen, value):
    """`value` in the first of the offered forms that admits it. A model under a schema can write nothing else."""
    body, plain = seen.body, to_jsonable_python(value)
    form = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format")
    form = form or body.get("output_config", {}).get("format")
    offers = [(None, form["schema"])] if form else []
    for tool in (each.get("function", each) for each in body.get("tools", ())):
        if tool["name"].startswith("final_"):
            offers.append((tool["name"], tool.get("parameters") or tool["input_schema"]))
    if not offers:
        return Say(value if isinstance(value, str) else "I see no form to answer in.")
    kind = type(value).__name__
    wrapped = [{"answer": {"kind": kind, "value": plain}}, {"result": {"kind": kind, "data": plain}}]
    for name, schema in offers:
        for written in (plain, {"answer": plain}, {"response": plain}, *wrapped):
            if Draft202012Validator(schema).is_valid(written):
                return Say(calls=[(name, written)]) if name else Say(json.dumps(written))
    return Say("The schema does not admit my answer.")


def directly(seen, value, number):
    return answer(seen, value)


def after_thinking(seen, value, number):
    say = answer(seen, value)
    if seen.wire == "chat":
        say.text = f"<think>Is it {{}}?</think>\n\n{say.text}"
    say.signature = "signed"
    return say


def with_a_sentence(seen, value, number):
    say = answer(seen, value)
    if not isinstance(value, str):
        say.text = "Here it is." if say.calls else f"Here it is:\n```json\n{say.text}\n```"
    return say


def with_a_brace_and_a_fence(seen, value, number):
    say = answer(seen, value)
    return say if say.calls or isinstance(value, str) else Say(f"For {{x}}:\n```JSON\n{say.text}\n```")


def at_the_output_limit(seen, value, number):
    say = answer(seen, value)
    return say if say.calls or isinstance(value, str) else Say(say.text, stop="length")


def as_text_whatever_was_asked(seen, value, number):
    say = answer(seen, value)
    return Say(json.dumps(say.calls[0][1])) if say.calls else say


def after_prose(seen, value, number):
    return answer(seen, value) if number or isinstance(value, str) else Say("I would say seven.")


def after_silence(seen, value, number):
    return answer(seen, value) if number else Say("")


def after_a_wrong_call(seen, value, number):
    return answer(seen, value) if number else Say("Let me check.", calls=[("no_such_tool", {})])


def with_a_wrong_answer_first(seen, value, number):
    say = answer(seen, value)
    say.calls = [*((name, {"score": "high"}) for name, _ in say.calls), *say.calls]
    return say


def with_an_unusual_end(seen, value, number):
    say = answer(seen, value)
    say.finish = "eos" if seen.wire == "chat" else None
    return say


REPLIES = [
    after_thinking,
    with_a_sentence,
    with_a_brace_and_a_fence,
    at_the_output_limit,
    as_text_whatever_was_asked,
    after_prose,
    after_silence,
    after_a_wrong_call,
    with_a_wrong_answer_first,
    with_an_unusual_end,
]


def look_up() -> str:
    return "found-it"


def after_a_tool(seen, value, number):
    """Only the tool's result tells the answer. Under a schema, a self-hosted server calls no tool."""
    if "found-it" in seen.text:
        return answer(seen, value)
    return answer(seen, Score(score=0)) if "response_format" in seen.body else Say(calls=[("look_up", {})])


async def compare(server, wire, output, value, reply, tools=()):
    """Check `Agent` in each place, and give whether the plain agent was right too."""

    def begin():
        numbers = count()
        server.requests.clear()
        server.replies = lambda seen: reply(seen, value, next(numbers))

    settings = THINKING if wire == "thinking" else {}
    ours = theirs = MODELS.get("anthropic" if settings else wire)
    if ours is None:
        theirs = OpenAIChatModel("qwen3", provider=OpenAIProvider(base_url=server.url, api_key=KEY))
        ours = f"qwen3@{server.url}" if wire == "served" else theirs
    begin()
    try:
        async with pydantic_ai.Agent(theirs, output_type=output, tools=tools, model_settings=settings) as plain:
            is_right = (await plain.run("go")).output == value
    except (AgentRunError, ValueError):
        is_right = False
    most = len(server.requests) if is_right else 2
    agent = Agent("agent", input=str, output=output, tools=tools, settings=settings)
    async with App(store="memory", model=ours) as app:
        for name, place in PLACES.items():
            begin()
            assert (await app.execute(place(agent), "go")).output == value, name
            assert len(server.requests) <= most, name
    return is_right


@pytest.mark.filterwarnings("ignore:`dict` fields are not supported:UserWarning")
@pytest.mark.parametrize("kind", OUTPUTS)
@pytest.mark.parametrize("wire", WIRES)
async def test_every_output_type_comes_back_whole(server, wire, kind):
    is_plain_right = await compare(server, wire, *OUTPUTS[kind], directly)
    # There the plain agent has a schema enforced that cannot express the type.
    assert is_plain_right or wire == "thinking" or kind == "any field"


@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize("wire", [*MODELS, "served"])
async def test_every_way_to_reply_is_understood(server, wire, reply):
    for kind in ("text", "model", "dict field"):
        await compare(server, wire, *OUTPUTS[kind], reply)


@pytest.mark.parametrize("wire", WIRES)
async def test_a_typed_agent_can_call_its_tools(server, wire):
    assert await compare(server, wire, Score, SEVEN, after_a_tool, [look_up])


@pytest.mark.parametrize(
    ("output", "text", "value"), [(str | Score, "Use {a: 1}.", "Use {a: 1}."), (Score | None, "", None)]
)
async def test_prose_is_the_text_of_a_union_and_silence_is_its_none(server, output, text, value):
    assert await compare(server, "chat", output, value, lambda *_: Say(text))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("response_format", "This response_format type is unavailable now"),
        ("tool_choice", "tool_choice 'required' is not supported. Only 'auto' is supported"),
    ],
)
async def test_a_server_that_refuses_one_way_to_ask_is_asked_in_another(server, field, message):
    def reply(seen, value, number):
        return Say(message, status=400) if seen.body.get(field, "auto") != "auto" else answer(seen, value)

    model = OpenAIChatModel("qwen3", provider=OpenAIProvider(base_url=server.url, api_key=KEY))
    output, value = OUTPUTS["model" if field == "response_format" else "dict field"]
    server.replies = lambda seen: reply(seen, value, 0)
    assert (await pydantic_ai.Agent(model, output_type=output).run("go")).output == value
    server.requests.clear()
    agent = Agent("agent", input=str, output=output)
    async with App(store="memory", model=model) as app:
        for place in PLACES.values():
            assert (await app.execute(place(agent), "go")).output == value
    assert len(server.requests) == 3
    own = pydantic_ai.Agent(name="own", output_type=output)
    async with App(store="memory", model=model) as app:
        assert (await app.execute(PLACES["alone"](own, output), "go")).output == value


@pytest.mark.filterwarnings("ignore:`dict` fields are not supported:UserWarning")
@pytest.mark.parametrize("kind", ["dict field", "recursive"])
async def test_a_users_own_agent_keeps_its_output_whole_while_claude_thinks(server, kind):
    output, value = OUTPUTS[kind]
    server.replies = lambda seen: after_a_tool(seen, value, 0)
    own = pydantic_ai.Agent(name="own", output_type=output, tools=[look_up], model_settings=THINKING)
    async with App(store="memory", model=MODELS["anthropic"]) as app:
        for place in PLACES.values():
            assert (await app.execute(place(own, output), "go")).output == value
    assert len(server.requests) == 4
