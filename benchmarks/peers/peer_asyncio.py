"""Plain asyncio: the floor."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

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


async def parallel(items: list[Item]) -> Item:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work(item)) for item in items]
    return await work(merge([task.result() for task in tasks]))


async def chain(item: Item) -> Item:
    for _ in range(CHAIN_STEPS):
        item = await work(item)
    return item


async def panel(item: Item) -> Item:
    return await parallel([await work(item)] * PANEL_WIDTH)


async def quorum(item: Item) -> Item:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(nap(part)) for part in split(item, QUORUM_DELAYS_MS)]
        arrivals = iter(asyncio.as_completed(tasks))
        winners = [await next(arrivals) for _ in range(QUORUM)]
        for task in tasks:
            task.cancel()
    return await work(merge(winners))


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    async def fanout(item: Item) -> Item:
        return await parallel(split(item, range(case.n)))

    yield {"chain": chain, "fanout": fanout, "panel": panel, "quorum": quorum}[case.workload]
