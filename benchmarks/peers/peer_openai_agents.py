"""The OpenAI Agents SDK on Chat Completions, with tracing off."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.peers.common import INSTRUCTIONS, MODEL, Case, Item, Run, repeated


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=case.model_url, api_key="unused") as client:
        model = OpenAIChatCompletionsModel(MODEL, client)
        agent = Agent(name="echo", instructions=INSTRUCTIONS, model=model, output_type=Item)

        async def call(item: Item) -> Item:
            if not case.is_streamed:
                return (await Runner.run(agent, item.model_dump_json())).final_output
            result = Runner.run_streamed(agent, item.model_dump_json())
            async for _ in result.stream_events():
                pass
            return result.final_output

        yield repeated(call)
