"""Label a JSONL file of tickets by vote, under one budget for the whole file.

    python examples/label_tickets.py [FILE]

With a durable store and `id=` on `app.map`, a second run goes on where the first stopped and pays for nothing twice.
"""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from quoral import Agent, App, Budget, Workflow, start
from quoral.testing import ScriptedModel, ScriptedRequest


class Ticket(BaseModel):
    id: str
    text: str


class Label(BaseModel):
    topic: Literal["billing", "bug", "account"]


labeller = Agent("labeller", input=Ticket, output=Label, instructions="Give the ticket's topic.")

label = Workflow(
    "label",
    start(Ticket).parallel(labeller.times(7)).join_vote(lead=2, or_plurality=True).finish(Label),
)


def read_tickets(file: Path) -> Iterator[Ticket]:
    with file.open(encoding="utf-8-sig") as lines:
        yield from (Ticket.model_validate_json(line) for line in lines if line.strip())


def guess(request: ScriptedRequest) -> Label:
    """Stands in for a model: it wavers when a ticket has words of two topics."""
    clues = {"crash": "bug", "charged": "billing", "invoice": "billing", "log in": "account"}
    topics = [topic for clue, topic in clues.items() if clue in request.input.text] or ["account"]
    return Label.model_validate({"topic": topics[(request.step.copy_number - 1) % len(topics)]})


async def main(file: Path) -> None:
    async with App(model=ScriptedModel({labeller: guess}).unless_configured(), store="memory") as app:
        results = [result async for result in app.map(label, read_tickets(file), budget=Budget(usd="0.50"))]
    for result in sorted(results, key=lambda result: result.input["id"]):
        outcome = result.output.topic if result.status == "finished" else f"{result.status}: {result.error}"
        print(f"{result.input['id']}  {outcome:8} {result.spend.calls} calls")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("tickets.jsonl")))
