"""Workflows that between them show everything the studio can draw."""

from datetime import date
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, Field

from quoral import (
    Agent,
    ModelArbiter,
    Question,
    Reject,
    Workflow,
    action,
    hours,
    seconds,
    start,
    to,
    tool,
)
from quoral.testing import CallTool, Reply, ScriptedModel

MARKUP = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script></pre></textarea>'


class Score(BaseModel):
    score: int
    reason: str


def look_up(employer: str) -> str:
    """Find what is known of an employer."""
    return f"{employer} has 40 staff."


skills = Agent("skills", input=str, output=Score, instructions="Score technical skill.", tools=[look_up])
risks = Agent("risks", input=str, output=Score, instructions="Score the risks.")
fit = Agent("fit", input=str, output=Score, instructions="Score team fit.")
growth = Agent("growth", input=str, output=Score, instructions="Score growth.")
grounded = ModelArbiter(
    "grounded", prompt="Check the score.", criteria=dict.fromkeys((skills, risks, fit, growth), "It cites the CV.")
)


@action
async def average(scores: list[Score]) -> float:
    return sum(score.score for score in scores) / len(scores)


panel = Workflow(
    "panel",
    start(str)
    .parallel(skills, risks, fit, growth)
    .accepted_by(grounded)
    .join_quorum(min=2, max=2, deadline=seconds(5))
    .to(average)
    .finish(float),
)

solver = Agent("solver", input=str, output=str)
vote = Workflow("vote", start(str).parallel(solver.times(7)).join_vote(agree=3, hedge_after=seconds(2)).finish(str))


@action
async def split(text: str) -> list[str]:
    return text.split(",")


family = Workflow("family", start(str).to(split).for_each(panel).join().finish(list[float]))


@action
async def shout(word: str) -> bytes:
    return word.upper().encode()


@action
async def size(words: list[str]) -> int:
    return len(words)


@action
async def numbers(count: int) -> list[str]:
    return [f"word-{number}" for number in range(count)]


wide = Workflow("wide", start(int).to(numbers).for_each(shout).join().finish(list[bytes]))
batched = Workflow("batched", start(int).to(numbers).for_each(to(size), batch_size=4).join().finish(list[int]))


class Level(StrEnum):
    JUNIOR = "junior"
    SENIOR = "senior"


class Office(BaseModel):
    city: str
    desk: int | None = None


class Remote(BaseModel):
    kind: Literal["remote"] = "remote"
    time_zone: str


class Offer(BaseModel):
    is_approved: bool
    level: Level
    salary: int = Field(gt=0, description="For a year")
    place: Office | Remote
    starts_on: date | None = None
    comment: str = "none"
    perks: list[Literal["bike", "gym"]] = []
    limits: dict[str, int] = {}


offer = Workflow(
    "offer", start(str).to(Question("make_offer", input=str, output=Offer, expires=hours(48))).finish(Offer)
)
confirm = Workflow("confirm", start(str).to(Question("go_ahead", input=str, output=bool)).finish(bool))


def pay(amount: int) -> str:
    """Pay an invoice."""
    return "paid"


clerk = Agent("clerk", input=str, tools=[tool(pay, needs_approval=True)])
payment = Workflow("payment", start(str).to(clerk).finish(str))


@action
async def parse(text: str) -> int:
    return int(text)


fragile = Workflow("fragile", start(str).to(parse).finish(int))

echo = Agent("echo", input=str, instructions=MARKUP, tools=[look_up])
picky = ModelArbiter("picky", prompt="Judge.", criteria={echo: "Anything."})
marked = Workflow("marked", start(str).parallel(echo.times(2)).accepted_by(picky).join_vote(agree=1).finish(str))


def _score(score, reason, delay):
    return Reply(Score(score=score, reason=reason), delay=seconds(delay), input_tokens=1000, output_tokens=100)


def _skills(request):
    if request.tool_results:
        return _score(8, "Eight years of Python.", 1)
    return Reply(CallTool("look_up", employer="Acme"), delay=seconds(0.5), input_tokens=1000, output_tokens=100)


def _solver(request):
    answer, delay = [("42", 1), ("41", 1.5), ("42", 9), ("42", 1), ("42", 0.7)][min(request.step.copy_number, 5) - 1]
    return Reply(answer, delay=seconds(delay))


def script():
    """On `panel`: risks is rejected at 1 s, skills counts at 1.5 s and fit at 3 s, and growth is cancelled."""
    return ScriptedModel(
        {
            skills: _skills,
            risks: _score(2, "Just a feeling.", 1),
            fit: _score(6, "Led a team of four.", 3),
            growth: _score(9, "Learns fast.", 60),
            grounded: lambda request: Reject("It cites nothing in the CV.") if "feeling" in request.prompt else True,
            solver: _solver,
            clerk: lambda request: "done" if request.tool_results else CallTool("pay", amount=120),
            echo: lambda request: MARKUP if request.tool_results else CallTool("look_up", employer=MARKUP),
            picky: lambda request: Reject(MARKUP) if request.step.copy_number == 1 else True,
        }
    )
