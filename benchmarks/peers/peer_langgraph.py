"""LangGraph StateGraph with `durability="sync"`, the mode that stores a step before the next one starts."""

import operator
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Annotated, TypedDict, cast
from uuid import uuid4

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Send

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


class State(TypedDict, total=False):
    item: Item
    results: Annotated[list[Item], operator.add]


Graph = StateGraph[State, None, State, State]


async def step(state: State) -> State:
    return {"item": await work(state["item"])}


def chain() -> Graph:
    graph: Graph = StateGraph(State)
    graph.add_sequence([(f"step{i}", step) for i in range(CHAIN_STEPS)])
    return graph.add_edge(START, "step0")


def scatter(body: Callable[[Item], Awaitable[Item]], values: Iterable[int], keep: int) -> Graph:
    async def route(state: State) -> list[Send]:
        return [Send("branch", {"item": part}) for part in split(state["item"], values)]

    async def branch(state: State) -> State:
        return {"results": [await body(state["item"])]}

    async def finish(state: State) -> State:
        return {"item": await work(merge(state["results"][:keep]))}

    graph: Graph = StateGraph(State)
    graph.add_node(branch).add_node(finish)
    return graph.add_conditional_edges(START, route).add_edge("branch", "finish")


def panel() -> Graph:
    async def branch(state: State) -> State:
        return {"results": [await work(state["item"])]}

    async def finish(state: State) -> State:
        return {"item": await work(merge(state["results"]))}

    names = [f"branch{i}" for i in range(PANEL_WIDTH)]
    graph: Graph = StateGraph(State)
    graph.add_node(step).add_node(finish).add_edge(START, "step")
    for name in names:
        graph.add_node(name, branch).add_edge("step", name)
    return graph.add_edge(names, "finish")


def agent_call(case: Case) -> Run:
    from benchmarks.peers.peer_langchain import typed_call  # Here, so that it adds to no other workload's memory.

    return typed_call(case)


@asynccontextmanager
async def open_saver(case: Case) -> AsyncIterator[BaseCheckpointSaver[str] | None]:
    serde = JsonPlusSerializer(allowed_msgpack_modules=[(Item.__module__, "Item")])
    if case.store == "sqlite":
        import aiosqlite
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        async with aiosqlite.connect(case.location) as connection:
            yield AsyncSqliteSaver(connection, serde=serde)
    elif case.store == "postgres":
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg import AsyncConnection
        from psycopg.rows import DictRow, dict_row
        from psycopg_pool import AsyncConnectionPool

        # The connection options of from_conn_string(), in a pool the size of DBOS's default.
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        pool = AsyncConnectionPool[AsyncConnection[DictRow]](case.location, min_size=20, kwargs=options, open=False)
        async with pool:
            await pool.wait()
            saver = AsyncPostgresSaver(pool, serde=serde)
            await saver.setup()
            yield saver
    else:
        yield None


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    graphs: dict[str, Callable[[], Graph]] = {
        "chain": chain,
        "fanout": lambda: scatter(work, range(case.n), case.n),
        "panel": panel,
        "agents": lambda: scatter(agent_call(case), range(case.n), case.n),
        # A superstep is a barrier: this keeps two answers but waits for all three.
        "quorum": lambda: scatter(nap, QUORUM_DELAYS_MS, QUORUM),
    }
    durability = None if case.store == "none" else "sync"
    async with open_saver(case) as saver:
        app = graphs[case.workload]().compile(checkpointer=saver)

        async def run(item: Item) -> Item:
            config = {"configurable": {"thread_id": uuid4().hex}, "recursion_limit": 2 * CHAIN_STEPS}
            state = await app.ainvoke({"item": item}, config, durability=durability)
            return cast(Item, state["item"])

        yield run
