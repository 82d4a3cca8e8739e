"""Three typed calls for each row, for `inspect eval`, whose log lets an interrupted batch be retried."""

from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, GenerateConfig, ResponseSchema, get_model
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import collect, json_schema

from benchmarks.peers.common import INSTRUCTIONS, PANEL_WIDTH, Item, merge

CONFIG = GenerateConfig(response_schema=ResponseSchema(name="Item", json_schema=json_schema(Item)))


async def call(item: Item) -> Item:
    messages = [ChatMessageSystem(content=INSTRUCTIONS), ChatMessageUser(content=item.model_dump_json())]
    return Item.model_validate_json((await get_model().generate(messages, config=CONFIG)).completion)


@solver
def panel(output: str) -> Solver:
    results = Path(output).open("w")  # noqa: SIM115

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        item = Item.model_validate_json(state.input_text)
        merged = merge(await collect(*(call(item) for _ in range(PANEL_WIDTH))))
        print(f'{{"output":{merged.model_dump_json()}}}', file=results, flush=True)
        return state

    return solve


@task
def batch(rows: str, output: str) -> Task:
    return Task(dataset=[Sample(input=line) for line in Path(rows).read_text().splitlines()], solver=panel(output))
