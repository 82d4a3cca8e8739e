"""A validator that converts runs once, also where a hook or a tool passes a value on."""

import html
from typing import Annotated

import pytest
from pydantic import AfterValidator

from quoral import Agent, App, QuoralError, Workflow, start
from quoral.testing import CallTool, Reply, ScriptedModel

Percent = Annotated[float, AfterValidator(lambda value: value / 100)]
Escaped = Annotated[str, AfterValidator(html.escape)]
Lowered = Annotated[str, AfterValidator(str.lower)]


async def output_of(agent, output, reply):
    async with App(store="memory", model=ScriptedModel(default=reply)) as app:
        return (await app.execute(Workflow("w", start(str).to(agent).finish(output)), "go")).output


async def hooked(output, hook, answer):
    agent = Agent("a", input=str, output=output, after_response=hook)
    return await output_of(agent, output, Reply(text=f'{{"answer": {answer}}}'))


@pytest.mark.parametrize(
    ("output", "hook", "answer", "expected"),
    [
        (list[Percent], lambda rates: sorted(rates)[:1], "[80, 50]", [0.5]),
        (Percent, lambda rate: min(rate, 0.5), "80", 0.5),
        (list[Percent], lambda rates: None, "[80]", [0.8]),
        (list[Lowered], lambda words: words.append("B"), '["A"]', ["a", "b"]),
    ],
)
async def test_what_a_hook_passes_on_is_not_converted_again(output, hook, answer, expected):
    assert await hooked(output, hook, answer) == expected


async def test_text_that_a_hook_computes_is_neither_converted_twice_nor_left_raw():
    with pytest.raises(QuoralError, match=r"after_response.*may convert twice"):
        await hooked(list[Escaped], lambda texts: texts.append("<b>"), '["a"]')


async def read_by_model(function, **arguments):
    def reply(request):
        return request.tool_results[0] if request.tool_results else CallTool(function.__name__, **arguments)

    return await output_of(Agent("a", input=str, tools=[function]), str, reply)


async def test_a_tools_result_is_converted_once_or_refused():
    async def highest(rates: list[Percent]) -> Percent:
        return max(rates)

    async def parse(text: str) -> Percent:
        return float(text)

    async def halve(rate: Percent) -> Percent:
        return rate / 2

    async def bold(text: Escaped) -> Escaped:
        return f"<b>{text}"

    assert await read_by_model(halve, rate=80) == "0.4"
    assert await read_by_model(highest, rates=[50, 80]) == await read_by_model(parse, text="80") == "0.8"
    with pytest.raises(QuoralError, match=r"bold.*may convert twice"):
        await read_by_model(bold, text="a")
