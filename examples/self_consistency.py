"""Ask one model the same question until an answer leads by three. Of the 40 calls listed, most never start."""

import asyncio

from pydantic import BaseModel

from quoral import Agent, App, Vote, Workflow, action, start
from quoral.testing import ScriptedModel


class Solution(BaseModel):
    reasoning: str
    answer: int


solver = Agent("solver", input=str, output=Solution, instructions="Reason step by step, then give the number.")


@action
def report(vote: Vote[Solution]) -> str:
    return f"{vote.answer.answer}, with the tally {vote.tally}"


solve = Workflow(
    "solve",
    start(str)
    .parallel(solver.times(40))
    .join_vote(key=lambda solution: solution.answer, lead=3, or_plurality=True)
    .to(report)
    .finish(str),
)

script = ScriptedModel(
    {solver: lambda request: Solution(reasoning="...", answer=56 if request.step.copy_number == 2 else 28)}
)


async def main() -> None:
    async with App(model=script.unless_configured(), store="memory") as app:
        result = await app.execute(solve, "Eight people each shake hands once with every other. How many handshakes?")
    print(result.output)
    print(f"{result.spend.calls} calls of 40")


if __name__ == "__main__":
    asyncio.run(main())
