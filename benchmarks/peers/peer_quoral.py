"""Quoral, through its public API, with default settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.peers.common import (
    CHAIN_STEPS,
    INSTRUCTIONS,
    MODEL,
    PANEL_WIDTH,
    QUORUM,
    QUORUM_DELAYS_MS,
    Case,
    Item,
    Run,
    merge,
    nap,
    repeated,
    split,
    work,
)
from benchmarks.peers.model_server import ANSWER
from quoral import Agent, App, Workflow, action, start

step, sleeper = action(work), action(nap)
agent = Agent("echo", input=Item, output=Item, instructions=INSTRUCTIONS)


@action
async def combine(items: list[Item]) -> Item:
    return await work(merge(items))


def workflow(case: Case) -> Workflow:
    @action
    async def parts(item: Item) -> list[Item]:
        return split(item, QUORUM_DELAYS_MS if case.workload == "quorum" else range(case.n))

    path = start(Item)
    match case.workload:
        case "fanout":
            path = path.to(parts).for_each(step).join().to(combine)
        case "panel":
            path = path.to(step).parallel(step.times(PANEL_WIDTH)).join().to(combine)
        case "quorum":
            path = path.to(parts).for_each(sleeper).join_quorum(min=QUORUM).to(combine)
        case "agents":
            path = path.to(parts).for_each(agent).join().to(combine)
        case "call" | "call-streamed" | "call-paced":
            path = path.to(agent)
        case _:
            for _ in range(CHAIN_STEPS):
                path = path.to(step)
    return Workflow(case.workload, path.finish(Item))


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    store = {"none": "memory", "sqlite": f"sqlite:///{case.location}", "postgres": case.location}[case.store]
    flow = workflow(case)
    async with App(store=store, model=f"{MODEL}@{case.model_url}" if case.model_url else None) as app:

        async def run(item: Item) -> Item:
            return (await app.execute(flow, item)).output

        async def listen(item: Item) -> Item:
            handle = await app.start(flow, item)
            assert "".join([event.data.text async for event in handle.events() if event.type == "token"]) == ANSWER
            return (await handle.result()).output

        yield repeated(listen) if case.is_streamed else repeated(run) if case.workload == "call" else run
