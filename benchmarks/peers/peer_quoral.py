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
from quoral import Agent, App, Workflow, action, minutes, start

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
        case "call":
            path = path.to(agent)
        case "call-streamed":  # A branch that may be cancelled streams.
            path = path.parallel(agent).join_quorum(min=1, deadline=minutes(1))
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

        yield repeated(run) if case.workload.startswith("call") else run
