"""A validator that converts runs once, also where a hook or a tool passes a value on."""

from typing import Annotated

import pytest
from pydantic import AfterValidator

from quoral import Agent, App, QuoralError, Workflow, start
from quoral.testing import CallTool, ScriptedModel

Percent = Annotated[float, AfterValidator(lambda value: value / 100)]


async def output_of(agent, output, reply):
    async with App(store="memory", model=ScriptedModel(default=reply)) as app:
        return (await app.execute(Workflow("w", start(str).to(agent).finish(output)), "go")).output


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

    assert await read_by_model(highest, rates=[50, 80]) == await read_by_model(parse, text="80") == "0.8"
    with pytest.raises(QuoralError, match=r"halve.*may convert twice"):
        await read_by_model(halve, rate=80)
