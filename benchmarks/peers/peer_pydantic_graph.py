"""pydantic-graph's GraphBuilder."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from typing import Any

from pydantic_graph import GraphBuilder, ReducerContext, StepContext, reduce_list_append

from benchmarks.peers.common import (
    CHAIN_STEPS,
    PANEL_WIDTH,
    QUORUM,
    QUORUM_DELAYS_MS,
    Case,
    Item,
    Run,
    merge,
    nap,
    split,
    work,
)


async def step(ctx: StepContext[None, None, Item]) -> Item:
    return await work(ctx.inputs)


async def sleeper(ctx: StepContext[None, None, Item]) -> Item:
    return await nap(ctx.inputs)


async def finish(ctx: StepContext[None, None, list[Item]]) -> Item:
    return await work(merge(ctx.inputs))


def first_two(ctx: ReducerContext[None, None], current: list[Item], item: Item) -> list[Item]:
    current.append(item)
    if len(current) == QUORUM:
        ctx.cancel_sibling_tasks()
    return current


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    g = GraphBuilder[None, None, Item, Item](input_type=Item, output_type=Item, auto_instrument=False)
    if case.workload == "chain":
        nodes: list[Any] = [g.start_node, *(g.step(step, node_id=f"step{i}") for i in range(CHAIN_STEPS)), g.end_node]
        for source, target in pairwise(nodes):
            g.add_edge(source, target)
    else:
        is_quorum = case.workload == "quorum"
        reducer: Any = first_two if is_quorum else reduce_list_append
        join, last = g.join(reducer, initial_factory=list[Item]), g.step(finish)
        if case.workload == "panel":
            first = g.step(step)
            branches = [g.step(step, node_id=f"branch{i}") for i in range(PANEL_WIDTH)]
            g.add(g.edge_from(g.start_node).to(first), g.edge_from(first).to(*branches))
        else:
            values = QUORUM_DELAYS_MS if is_quorum else range(case.n)
            branches = [g.step(sleeper if is_quorum else step)]
            parts = g.edge_from(g.start_node).transform(lambda ctx: split(ctx.inputs, values))
            g.add(parts.map().to(branches[0]))
        g.add(g.edge_from(*branches).to(join), g.edge_from(join).to(last), g.edge_from(last).to(g.end_node))
    graph = g.build()

    async def run(item: Item) -> Item:
        return await graph.run(inputs=item, infer_name=False)

    yield run
