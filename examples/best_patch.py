"""Write up to five patches, score each by the tests that it passes, and stop at the first that passes them all."""

import asyncio
import re

from pydantic import BaseModel

from quoral import Agent, App, Ranking, Workflow, action, start
from quoral.testing import ScriptedModel


class Bug(BaseModel):
    report: str
    cases: dict[str, bool]


class Patch(BaseModel):
    pattern: str


fixer = Agent("fixer", input=Bug, output=Patch, instructions="Write a regular expression that fixes the bug.")


def share_of_tests_passed(patch: Patch, bug: Bug) -> float:
    try:
        pattern = re.compile(patch.pattern)
    except re.error:
        return 0
    return sum(bool(pattern.fullmatch(text)) == is_valid for text, is_valid in bug.cases.items()) / len(bug.cases)


@action
def report(ranking: Ranking[Patch]) -> str:
    return f"{ranking.answer.pattern} scored {ranking.score:g}; all scores: {ranking.scores}"


fix = Workflow(
    "fix",
    start(Bug)
    .parallel(fixer.times(5))
    .join_best(score=share_of_tests_passed, enough=1, launch="as_needed")
    .to(report)
    .finish(str),
)

script = ScriptedModel({fixer: [Patch(pattern=each) for each in (r"\d+", r"-?\d*", r"-?\d+")]})


async def main() -> None:
    bug = Bug(report="Negative whole numbers are refused.", cases={"12": True, "-3": True, "-": False, "": False})
    async with App(model=script.unless_configured(), store="memory") as app:
        result = await app.execute(fix, bug)
    print(result.output)
    print(f"{result.spend.calls} calls of 5")


if __name__ == "__main__":
    asyncio.run(main())
