"""LangChain's `create_agent` on Chat Completions, with the provider's own JSON-schema output."""

import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_openai import ChatOpenAI

from benchmarks.peers.common import INSTRUCTIONS, MODEL, Case, Item, Run, repeated


def typed_call(case: Case) -> Run:
    model = ChatOpenAI(
        model=MODEL, base_url=case.model_url, api_key="unused", use_responses_api=False, streaming=case.is_streamed
    )
    # Inside a graph, only the outer graph checkpoints, which is the quicker of LangGraph's two ways.
    agent = create_agent(model, system_prompt=INSTRUCTIONS, response_format=ProviderStrategy(Item), checkpointer=False)
    # It would inherit the outer graph's "sync", which fails without a checkpointer.
    options = {} if case.store == "none" else {"durability": "exit"}
    warnings.filterwarnings("ignore", "`durability` has no effect")

    async def call(item: Item) -> Item:
        request = {"messages": [{"role": "user", "content": item.model_dump_json()}]}
        if not case.is_streamed:
            return (await agent.ainvoke(request, **options))["structured_response"]
        events = [event async for _, event in agent.astream(request, stream_mode=["messages", "values"])]
        return events[-1]["structured_response"]

    return call


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    yield repeated(typed_call(case))
