"""Three typed agents for each row, checkpointed to SQLite: `with_langgraph ROWS OUTPUT MODEL_URL`."""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from langgraph.graph import START, StateGraph

from benchmarks.peers.common import BATCH_CONCURRENCY, PANEL_WIDTH, Case, Item, merge
from benchmarks.peers.peer_langchain import typed_call
from benchmarks.peers.peer_langgraph import State, open_saver


def panel(case: Case) -> StateGraph:
    call = typed_call(case)

    async def agent(state: State) -> State:
        return {"results": [await call(state["item"])]}

    async def combine(state: State) -> State:
        return {"item": merge(state["results"])}

    graph, names = StateGraph(State), [f"echo{number}" for number in range(PANEL_WIDTH)]
    for name in names:
        graph.add_node(name, agent).add_edge(START, name)
    return graph.add_node(combine).add_edge(names, "combine")


async def main(lines: Iterator[tuple[int, str]], results: TextIO, model_url: str) -> None:
    case = Case("langgraph", "batch", "sqlite", 0, "checkpoints.db", model_url)
    async with open_saver(case) as saver:
        graph = panel(case).compile(checkpointer=saver)

        async def lane() -> None:
            for number, line in lines:
                config = {"configurable": {"thread_id": str(number)}}
                state = await graph.ainvoke({"item": Item.model_validate_json(line)}, config, durability="sync")
                print(f'{{"output":{state["item"].model_dump_json()}}}', file=results, flush=True)

        await asyncio.gather(*(lane() for _ in range(BATCH_CONCURRENCY)))


if __name__ == "__main__":
    with Path(sys.argv[1]).open() as rows, Path(sys.argv[2]).open("w") as output:
        asyncio.run(main(enumerate(rows), output, sys.argv[3]))
