"""DBOS Transact: async workflows whose branches are concurrent steps."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from dbos import DBOS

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


@DBOS.step()
async def step(item: Item) -> Item:
    return await work(item)


@DBOS.step()
async def sleeper(item: Item) -> Item:
    return await nap(item)


async def parallel(items: list[Item]) -> Item:
    return await step(merge(await asyncio.gather(*map(step, items))))


@DBOS.workflow()
async def chain(item: Item) -> Item:
    for _ in range(CHAIN_STEPS):
        item = await step(item)
    return item


@DBOS.workflow()
async def fanout(n: int, item: Item) -> Item:
    return await parallel(split(item, range(n)))


@DBOS.workflow()
async def panel(item: Item) -> Item:
    return await parallel([await step(item)] * PANEL_WIDTH)


@DBOS.workflow()
async def quorum(item: Item) -> Item:
    pending = [asyncio.create_task(sleeper(part)) for part in split(item, QUORUM_DELAYS_MS)]
    winners: list[Item] = []
    while len(winners) < QUORUM:
        done, _ = await DBOS.asyncio_wait([*pending], return_when=asyncio.FIRST_COMPLETED)
        winners += [task.result() for task in pending if task in done]
        pending = [task for task in pending if task not in done]
    for task in pending:
        task.cancel()
    return await step(merge(winners[:QUORUM]))


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    url = f"sqlite:///{case.location}" if case.store == "sqlite" else case.location
    DBOS(config={"name": "peer-bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    runs: dict[str, Run] = {
        "chain": chain,
        "fanout": partial(fanout, case.n),
        "panel": panel,
        "quorum": quorum,
    }
    try:
        yield runs[case.workload]
    finally:
        DBOS.destroy()
