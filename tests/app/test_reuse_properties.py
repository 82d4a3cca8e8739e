"""Reuse has no false hit, and changes no result."""

from collections import Counter
from hashlib import sha256
from random import Random
from typing import Literal

import pydantic_ai
import pytest
from pydantic import Field, create_model
from pydantic_ai import ImageUrl, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from quoral import Agent, App, File, PydanticAgent, Workflow, parallel, seconds, start, to, tool
from quoral.testing import CallTool, Reply, ScriptedModel, VirtualClock

CHOICES = {
    "model": ["m1", "m2"],
    "model_settings": [{}, {"top_p": 0.5}, {"top_p": 0.25}],
    "instructions": ["Rate.", "Rate!", "rate."],
    "settings": [
        {},
        {"temperature": 0},
        {"temperature": 1},
        {"max_tokens": 99},
        {"stop_sequences": ["password=a"]},
        {"stop_sequences": ["password=b"]},
        {"extra_headers": {"x-beta": "1"}},
        {"extra_headers": {"x-beta": "2"}},
    ],
    "text": ["é", "e\u0301", "é ", "x" * 5000 + "a", "x" * 5000 + "b"],
    "file": [File(b"1", "image/png"), File(b"2", "image/png"), File(b"1", "image/jpeg")],
    "tool_name": ["look", "find"],
    "tool_description": ["Look.", "Look well."],
    "tool_argument": [int, float],
    "tool_result": ["1", "2"],
    "fields": [("a", "b"), ("b", "a"), ("a",)],
    "field_type": [int, Literal[1, 2]],
    "field_description": [None, "A count."],
}
OWN_CHOICES = {
    **CHOICES,
    "system_prompt": [(), "Be kind.", "Be curt."],
    "tool_result": ["1", 2, ImageUrl("https://example.com/1.png"), ImageUrl("https://example.com/2.png")],
    "output_mode": [pydantic_ai.ToolOutput, pydantic_ai.PromptedOutput],
}


async def calls_of(app, chosen, **options):
    """The paid calls of an agent that uses a tool and then answers."""

    async def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(chosen["tool_name"], {"n": 1}, "call-1")])
        answer = '{"a": 1, "b": 1}'
        return ModelResponse(
            [ToolCallPart(info.output_tools[0].name, answer) if info.output_tools else TextPart(answer)]
        )

    argument = chosen["tool_argument"]

    async def look(n: argument):
        return chosen["tool_result"]

    model = FunctionModel(respond, model_name=chosen["model"], settings=chosen["model_settings"])
    field = (chosen["field_type"], Field(description=chosen["field_description"]))
    output = create_model("Score", **dict.fromkeys(chosen["fields"], field))
    given = create_model("Given", text=str, file=File)
    named = {"name": chosen["tool_name"], "description": chosen["tool_description"]}
    common = {"model": model, "instructions": chosen["instructions"]}
    if "system_prompt" in chosen:
        agent = pydantic_ai.Agent(
            name="rate",
            output_type=chosen["output_mode"](output),
            system_prompt=chosen["system_prompt"],
            model_settings=chosen["settings"],
            tools=[pydantic_ai.Tool(look, **named)],
            **common,
        )
        agent = PydanticAgent(agent, input=given, output=output)
    else:
        tools = [tool(look, **named)]
        agent = Agent("rate", input=given, output=output, settings=chosen["settings"], tools=tools, **common)
    flow = Workflow("flow", start(given).to(agent).finish(output))
    return (await app.execute(flow, given(text=chosen["text"], file=chosen["file"]), **options)).spend.calls


@pytest.mark.parametrize("choices", [CHOICES, OWN_CHOICES], ids=["agent", "own agent"])
@pytest.mark.parametrize("seed", range(3))
async def test_any_change_to_what_is_sent_misses(choices, seed):
    chance = Random(seed)
    chosen = {name: chance.choice(values) for name, values in choices.items()}
    async with App(store="memory") as app:
        assert await calls_of(app, chosen, id="old") == 2
        assert await calls_of(app, chosen, reuse="old") == 0
        for name, values in choices.items():
            for value in (value for value in values if value != chosen[name]):
                paid = await calls_of(app, {**chosen, name: value}, reuse="old")
                assert paid == (1 if name == "tool_result" else 2), (name, value)


def sent(result):
    """How often each request was made, in children too."""
    requests = (request for step in result.trace for request in step.requests)
    own = Counter((each.instructions, *(message.text for message in each.messages)) for each in requests)
    return sum(map(sent, result.children), own)


def answer(request):
    """A function of what is sent, in its answer and in its latency."""
    digest = sha256(repr((request.instructions, request.messages)).encode()).digest()
    delay = seconds(1 + int.from_bytes(digest[1:4]) / 2**20)
    if request.tools and not request.tool_results:
        return Reply(CallTool("look"), delay=delay)
    return Reply(digest.hex()[:6], delay=delay)


async def look() -> str:
    """Look."""
    return "seen"


def random_flow(seed, edits, *, races):
    """The same flow for one seed, except for the instructions of the agents whose numbers are in `edits`."""
    chance, names = Random(seed), iter(range(1000))

    def agent(input=str):
        n = next(names)
        instructions = f"{n} {'edited' * (n in edits)}"
        tools = [look] * (chance.random() < 0.3)
        return Agent(f"a{n}", input=input, instructions=instructions, tools=tools, history=chance.random() < 0.3)

    def branch():
        kind = chance.choice(["agent", "two", "copies" if not races else "agent", "child" if not races else "two"])
        if kind == "child":
            return Workflow(f"w{next(names)}", start(str).to(agent()).finish(str))
        return agent() if kind == "agent" else agent().times(2) if kind == "copies" else to(agent()).to(agent())

    path = start(str)
    for _ in range(chance.randint(1, 3)):
        launch = parallel(*(branch() for _ in range(chance.randint(2, 4))))
        joined = launch.join_quorum(min=2, losers=chance.choice(["cancel", "finish"])) if races else launch.join()
        stage = joined.to(agent(list[str]))
        path = path.loop(stage, max_iterations=2) if chance.random() < 0.3 else path.to(stage)
    return Workflow("flow", path.finish(str))


@pytest.mark.parametrize("seed", range(30))
async def test_a_run_with_reuse_gives_the_result_of_a_run_without_it(seed):
    races = seed % 2 == 1
    edits = set() if races else set(Random(seed).sample(range(12), 2))
    old, new = random_flow(seed, set(), races=races), random_flow(seed, edits, races=races)
    async with App(store="memory", model=ScriptedModel(default=answer), clock=VirtualClock(autojump=True)) as app:
        first = await app.execute(old, "q", id="old")
        fresh, reused = await app.execute(new, "q"), await app.execute(new, "q", reuse="old")
    assert reused.output == fresh.output
    if races:
        assert reused.spend.calls == 0
    else:
        assert reused.spend.calls + reused.spend.reused_calls == fresh.spend.calls
        assert reused.spend.calls == (sent(fresh) - sent(first)).total()
