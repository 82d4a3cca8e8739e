"""Microsoft Agent Framework graph workflows."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Never, cast

from agent_framework import Executor, FunctionExecutor, Workflow, WorkflowBuilder, WorkflowContext
from agent_framework.observability import disable_instrumentation

from benchmarks.peers.common import (
    CHAIN_STEPS,
    PANEL_CONCURRENCY,
    PANEL_WIDTH,
    QUORUM,
    QUORUM_DELAYS_MS,
    Case,
    Item,
    Run,
    merge,
    nap,
    work,
)


async def step(item: Item, ctx: WorkflowContext[Item]) -> None:
    await ctx.send_message(await work(item))


async def forward(item: Item, ctx: WorkflowContext[Item]) -> None:
    await ctx.send_message(item)


async def last_step(item: Item, ctx: WorkflowContext[Never, Item]) -> None:
    await ctx.yield_output(await work(item))


def branch(body: Run, n: int) -> Executor:
    async def call(item: Item, ctx: WorkflowContext[Item]) -> None:
        await ctx.send_message(await body(Item(n=n, text=item.text)))

    return FunctionExecutor(call, id=f"branch{n}")


def scatter(start: Executor, branches: Sequence[Executor], keep: int) -> Workflow:
    async def finish(items: list[Item], ctx: WorkflowContext[Never, Item]) -> None:
        await ctx.yield_output(await work(merge(items[:keep])))

    builder = WorkflowBuilder(start_executor=start).add_fan_out_edges(start, branches)
    return builder.add_fan_in_edges(branches, FunctionExecutor(finish)).build()


def make(case: Case) -> Workflow:
    match case.workload:
        case "chain":
            steps = [FunctionExecutor(step, id=f"step{i}") for i in range(CHAIN_STEPS - 1)]
            builder = WorkflowBuilder(max_iterations=2 * CHAIN_STEPS, start_executor=steps[0])
            return builder.add_chain([*steps, FunctionExecutor(last_step)]).build()
        case "fanout":  # Fan-in edges are static, so the graph has one executor per item.
            return scatter(FunctionExecutor(forward), [branch(work, n) for n in range(case.n)], case.n)
        case "panel":
            branches = [FunctionExecutor(step, id=f"branch{i}") for i in range(PANEL_WIDTH)]
            return scatter(FunctionExecutor(step), branches, PANEL_WIDTH)
        case _:  # Fan-in is a barrier: this keeps two answers but waits for all three.
            return scatter(FunctionExecutor(forward), [branch(nap, n) for n in QUORUM_DELAYS_MS], QUORUM)


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    disable_instrumentation()
    # A Workflow instance refuses concurrent runs, so keep a prebuilt pool.
    pool = [make(case) for _ in range(PANEL_CONCURRENCY if case.workload == "panel" else 1)]

    async def run(item: Item) -> Item:
        workflow = pool.pop()
        result = await workflow.run(item)
        pool.append(workflow)
        return cast(Item, result.get_outputs()[0])

    yield run
