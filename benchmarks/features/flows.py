"""The workflows that are timed. A scripted model answers at once, so a time is Quoral's own."""

import asyncio
import random
from datetime import date
from decimal import Decimal
from typing import Any

from quoral import Agent, Context, File, Question, Reject, Workflow, action, arbiter, start
from quoral.testing import ScriptedModel, ScriptedRequest

writer = Agent("writer", input=int, output=str, instructions="Write about the number.")
editor = Agent("editor", input=str, output=str, instructions="Shorten it.")
talker = Agent("talker", input=int, output=str, history=True, max_history=20)
narrator = Agent("narrator", input=int, output=str, instructions="Write that many words.")
viewer = Agent("viewer", input=File, output=int, instructions="Give its size.")
small = Agent("small", input=int, output=str)
large = Agent("large", input=int, output=str)
approve = Question("approve", input=int, output=bool)
cues = asyncio.Queue[int]()


@action
async def numbers_below(count: int) -> list[int]:
    return list(range(count))


@action
async def count(texts: list[str]) -> int:
    return len(texts)


@action
async def same(number: int) -> int:
    return number


@arbiter
async def is_revised(text: str) -> bool | Reject:
    return text.startswith("revised") or Reject("revise it")


async def release(number: int) -> None:
    pass


@action(undo=release)
async def book(number: int) -> int:
    return number


@action
async def transcribe(calls: int, context: Context) -> int:
    for _ in range(calls):
        await context.charge(model="openai:whisper-1", usd=0.001)
    return calls


@action
async def read_ledger(lines: int) -> dict[int, Any]:
    return {line: (date(2027, 3, 1 + line % 28), Decimal(line) / 100, {"paid"}) for line in range(lines)}


@action
async def count_exact(ledger: dict[int, Any]) -> int:
    return sum(type(amount) is Decimal for _, amount, _ in ledger.values())


def write(request: ScriptedRequest) -> str:
    return f"{'revised' if len(request.messages) > 1 else 'draft'} {request.input}"


@action
async def give_cue(words: int) -> int:
    cues.put_nowait(words)
    return words


async def narrate(request: ScriptedRequest) -> str:
    """Waits for `cue`, so that the call does not end before its listener is there."""
    return "word " * await cues.get()


def guess(request: ScriptedRequest) -> str:
    return random.choices("ABC", [6 if request.name == "small" else 18, 1, 1])[0]


each = start(int).to(numbers_below)
single = Workflow("single", start(int).to(writer).finish(str))
wide = Workflow("wide", each.for_each(writer).join().to(count).finish(int))
tree = Workflow("tree", each.for_each(single).join().to(count).finish(int))
best = Workflow("best", each.for_each(same).join_best(score=lambda number: number).finish(int))
revised = Workflow("revised", each.for_each(writer).accepted_by(is_revised, revisions=1).join().to(count).finish(int))
booking = Workflow("booking", each.for_each(book).join_best(score=lambda number: number).finish(int))
charged = Workflow("charged", start(int).to(transcribe).finish(int))
chat = Workflow("chat", start(int).to(talker).finish(str))
story = Workflow("story", start(int).to(narrator).finish(str))
cue = Workflow("cue", start(int).to(give_cue).finish(int))
viewing = Workflow("viewing", start(File).to(viewer).finish(int))
ledger = Workflow("ledger", start(int).to(read_ledger).to(count_exact).finish(int))
jury = Workflow("jury", start(int).parallel(small.times(3), large).join_vote(lead=2, or_plurality=True).finish(str))
refund = Workflow("refund", start(int).to(same).to(approve).finish(bool))
drafted = Workflow("drafted", start(int).to(writer).to(editor).finish(str))

script = {
    writer: write,
    "editor": "short",
    talker: "word " * 40,
    narrator: narrate,
    viewer: lambda request: len(request.files[0].data),
    small: guess,
    large: guess,
}
app_options = {"model": ScriptedModel(script)}
