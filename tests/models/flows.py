"""Small flows that the model tests share."""

import sys
from pathlib import Path

from fastmcp.client.transports import StdioTransport
from pydantic import BaseModel
from pydantic_ai.mcp import MCPToolset

from quoral import Agent, App, Workflow, start
from quoral.testing import VirtualClock

MCP_SERVER = Path(__file__).parents[1] / "support" / "mcp_server.py"
SEVEN = '{"score": 7}'


class Score(BaseModel):
    score: int


def scorer(name="scorer", **options):
    return Agent(name, **{"input": str, "output": Score, "instructions": "Score it.", **options})


def alone(step, input=str):
    return Workflow("alone", start(input).to(step).finish(step.output))


def fan_out(step, **join):
    return Workflow("fan-out", start(list[str]).for_each(step).join(**join).finish(list[step.output]))


def calculator(log):
    return MCPToolset(StdioTransport(sys.executable, [str(MCP_SERVER), str(log)]))


def app_for(model, **options):
    """An app in memory, on a clock that jumps over every wait."""
    return App(**{"store": "memory", "model": model, "clock": VirtualClock(autojump=True), **options})


async def run(workflow, model, input="cv", *, budget=None, **options):
    async with app_for(model, **options) as app:
        return await app.execute(workflow, input, budget=budget)
