"""Workflows that the command's tests copy into a folder and run."""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from quoral import Agent, Context, Question, Reject, Workflow, action, arbiter, seconds, start
from quoral.testing import Reply, ScriptedModel

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m[bold red]x[/] <script>alert(1)</script>"


class Ticket(BaseModel):
    text: str


class Score(BaseModel):
    score: int
    note: str = ""


class Approval(BaseModel):
    approved: bool
    queue: Literal["now", "later"] = "later"
    note: str = ""


def log_call(text):
    with open("calls.txt", "a", encoding="utf-8") as file:
        print(text, file=file)


@action
async def shout(ticket: Ticket, ctx: Context) -> str:
    """Fails on "bad", and hangs on "hang", until the file `fixed` exists."""
    print("noise on standard output")
    log_call(ticket.text)
    if not Path("fixed").exists():
        if ticket.text == "bad":
            raise ValueError(f"cannot shout {HOSTILE}")
        if ticket.text == "hang":
            Path("hanging").touch()
            await asyncio.Event().wait()
    return ticket.text.upper() + ctx.deps


@action
def draft(ticket: Ticket) -> Score:
    log_call("draft")
    return Score(score=len(ticket.text))


@arbiter
def in_range(answer: Score) -> bool | Reject:
    return answer.score <= 10 or Reject(answer.note)


judges = [Agent(name, input=Ticket, output=Score, instructions="Score it.") for name in ("wild", "a", "b", "slow")]
script = ScriptedModel(
    {
        "wild": Reply(Score(score=99, note=HOSTILE), delay=seconds(0.02)),
        "a": Reply(Score(score=7, note=HOSTILE), delay=seconds(0.2)),
        "b": Reply(Score(score=8), delay=seconds(0.3)),
        "slow": Reply(Score(score=9), delay=seconds(60)),
    }
)

echo = Workflow("echo", start(Ticket).to(shout).finish(str))
panel = Workflow(
    "panel", start(Ticket).parallel(*judges).accepted_by(in_range).join_quorum(min=2).finish(list[Score], name="scores")
)
approval = Workflow(
    "approval", start(Ticket).to(draft).to(Question("sign_off", input=Score, output=Approval)).finish(Approval)
)


@asynccontextmanager
async def app_options():
    yield {"deps": os.environ.get("SUFFIX", ""), "model": script}
    Path("closed").touch()
