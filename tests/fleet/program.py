"""The workflows that the fleet's workers serve. Each step leaves a line in the file `FLEET_NOTES`."""

import asyncio
import json
import os
import time
from pathlib import Path
from uuid import uuid4

from pydantic import BaseModel

from quoral import (
    Agent,
    Context,
    ProviderLimits,
    Question,
    QuorumNotReachedError,
    ThisWorkflow,
    Workflow,
    action,
    case_of,
    seconds,
    start,
    to,
)
from quoral.testing import ScriptedModel

BRANCHING = 8
SLOTS = 12
QUARTER = 170


def app_options():
    lease = {"lease": seconds(float(os.environ["FLEET_LEASE"]))} if "FLEET_LEASE" in os.environ else {}
    model = ScriptedModel(default=lambda _: note("called") or "yes", delay=seconds(0.2))
    return {"model": model, "limits": {"scripted": ProviderLimits(max_concurrent_calls=1)}, **lease}


def notes_file():
    return Path(os.environ["FLEET_NOTES"])


def note(what, **details):
    with notes_file().open("a") as notes:
        notes.write(json.dumps({"what": what, "pid": os.getpid(), "at": time.time(), **details}) + "\n")


async def gate(name):
    """Wait until the test creates the file `name` beside the notes, or one named for this process."""
    while not any(notes_file().with_name(each).exists() for each in (name, str(os.getpid()))):
        await asyncio.sleep(0.02)


class Span(BaseModel):
    first: int
    size: int


class Wide(BaseModel):
    span: Span
    run: str


class Total(BaseModel):
    total: int
    run: str


async def work(ctx):
    run = uuid4().hex
    note("begun", key=ctx.idempotency_key, run=run)
    await asyncio.sleep(0.05)
    # A large tree waits for the test at each quarter of its steps, so that every fault finds work in flight.
    if quarter := notes_file().read_text().count('"begun"') // QUARTER:
        await gate(f"quarter {quarter}")
    note("ended", run=run)
    return run


@action
async def inspect(span: Span, ctx: Context) -> Total | Wide:
    run = await work(ctx)
    return Total(total=span.first**2, run=run) if span.size == 1 else Wide(span=span, run=run)


@action
async def split(wide: Wide) -> list[Span]:
    size = wide.span.size // BRANCHING
    return [Span(first=wide.span.first + n * size, size=size) for n in range(BRANCHING)]


@action
async def add(totals: list[Total], ctx: Context) -> Total:
    return Total(total=sum(each.total for each in totals), run=await work(ctx))


def sum_of_squares(name, slots):
    below = case_of(Wide).to(split).for_each(ThisWorkflow, placement="any_instance").join().to(add).finish(Total)
    flow = start(Span).to(inspect).switch(case_of(Total).finish(Total, name="leaf"), below)
    return Workflow(name, flow, max_depth=4, max_concurrent_executions=slots)


squares = sum_of_squares("squares", SLOTS)
narrow_squares = sum_of_squares("narrow-squares", 2)


@action
async def prepare(name: str) -> str:
    note("prepared")
    return name


@action
async def hold(name: str, ctx: Context) -> int:
    note("holding", name=name, key=ctx.idempotency_key)
    try:
        await gate(name)
    finally:
        note("let go")
    return os.getpid()


@action
async def block(duration: float) -> int:
    note("blocking")
    time.sleep(duration)
    return os.getpid()


@action
async def win(name: str) -> int:
    await gate("win")
    note("won")
    return 0


@action
async def give_up(name: str) -> bool:
    note("gave up")
    return False


@action
async def report(is_approved: bool) -> int:
    note("reported", is_approved=is_approved)
    return os.getpid()


@action
async def invert(number: int) -> float:
    return 1 / number


@action(undo=lambda: note("released"))
async def book(guest: str) -> int:
    note("booked")
    return os.getpid()


approve = Question("approve", input=str, output=bool)

held = Workflow("held", start(str).to(prepare).to(hold).finish(int))
dividing = Workflow("dividing", start(int).to(invert).finish(float))
blocked = Workflow("blocked", start(float).to(block).finish(int))
race = Workflow("race", start(str).parallel(to(held, placement="any_instance"), win).join_quorum(min=1).finish(int))
asking = Workflow("asking", start(str).to(prepare).to(approve).to(report).finish(int))
delegating = Workflow("delegating", start(str).to(asking, placement="any_instance").finish(int))
booking = Workflow("booking", start(str).to(book).finish(int))
staying = Workflow("staying", start(str).to(booking, placement="any_instance").to(approve).finish(int))
timed = Workflow(
    "timed",
    start(str)
    .parallel(approve.times(2))
    .join_quorum(min=1, deadline=seconds(3))
    .on_join_error(QuorumNotReachedError, to(give_up).finish(bool, name="late"))
    .finish(bool),
)
impatient = Workflow(
    "impatient",
    start(list[str]).for_each(held, placement="any_instance").join_quorum(min=1, deadline=seconds(1)).finish(int),
)
oracle = Workflow("oracle", start(str).to(Agent("oracle", input=str, output=str, instructions="Answer.")).finish(str))
poll = Workflow("poll", start(list[str]).for_each(oracle, placement="any_instance").join().finish(list[str]))
