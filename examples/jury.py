"""A jury of different models. The largest counts double, and is asked only when the other three disagree."""

import asyncio
from typing import Literal

from pydantic import BaseModel

from quoral import Agent, App, Vote, Workflow, action, seconds, start
from quoral.testing import ScriptedModel


class Claim(BaseModel):
    source: str
    summary: str


class Finding(BaseModel):
    reason: str
    verdict: Literal["supported", "unsupported", "unsure"]


def juror(name: str, model: str) -> Agent:
    instructions = "Say whether the source supports the summary."
    return Agent(name, input=Claim, output=Finding, instructions=instructions, model=model)


small = juror("small", "openai:gpt-6-luna")
medium = juror("medium", "openai:gpt-6.1-terra")
haiku = juror("haiku", "anthropic:claude-haiku-4-5")
large = juror("large", "openai:gpt-6.1-sol")


def verdict_of(finding: Finding) -> str | None:
    return None if finding.verdict == "unsure" else finding.verdict


@action
def report(vote: Vote[Finding]) -> str:
    return f"{vote.key}: {vote.answer.reason} (tally {vote.tally}, {vote.abstained} abstained)"


jury = Workflow(
    "jury",
    start(Claim)
    .parallel(small, medium, haiku, large)
    .join_vote(key=verdict_of, weights={large: 2}, deadline=seconds(60))
    .to(report)
    .finish(str),
)

script = ScriptedModel(
    {
        small: Finding(reason="The figures are hard to compare.", verdict="unsure"),
        medium: Finding(reason="Sales rose by a fifth; they did not double.", verdict="unsupported"),
        haiku: Finding(reason="Both speak of rising sales.", verdict="supported"),
        large: Finding(reason="From 100 to 120 is not a doubling.", verdict="unsupported"),
    }
)


async def main() -> None:
    # The script stands in for all four models. With API keys set, leave out `model=` to ask the real ones.
    async with App(model=script, store="memory") as app:
        result = await app.execute(jury, Claim(source="Sales went from 100 to 120.", summary="Sales doubled."))
    print(result.output)


if __name__ == "__main__":
    asyncio.run(main())
