"""An existing Pydantic AI agent, unchanged, as one of three voices in a quorum."""

import asyncio

import pydantic_ai
from pydantic import BaseModel

from quoral import Agent, App, Workflow, seconds, start
from quoral.testing import CallTool, Reply, ScriptedModel


class Assessment(BaseModel):
    risk: int
    reason: str


underwriter = pydantic_ai.Agent(
    name="underwriter", output_type=Assessment, instructions="Rate the credit risk, 1-10. Check the payment record."
)


@underwriter.tool_plain
def late_payments(company: str) -> int:
    """How many of the company's invoices were paid late this year."""
    return 3


analyst = Agent("analyst", input=str, output=Assessment, instructions="Rate the credit risk from the accounts, 1-10.")
sceptic = Agent("sceptic", input=str, output=Assessment, instructions="Rate the credit risk at its worst, 1-10.")

assess = Workflow(
    "assess", start(str).parallel(underwriter, analyst, sceptic).join_quorum(min=2).finish(list[Assessment])
)

script = ScriptedModel(
    {
        "underwriter": [CallTool("late_payments", company="Acme"), Assessment(risk=6, reason="Three late payments")],
        analyst: Reply(Assessment(risk=4, reason="Steady margins"), delay=seconds(0.2)),
        sceptic: Reply(Assessment(risk=9, reason="One large customer"), delay=seconds(60)),
    }
)


async def main() -> None:
    async with App(store="memory", model=script.unless_configured()) as app:
        result = await app.execute(assess, "Acme asks for 90 days' credit on $40,000.")
    for branch in result.launches[0].branches:
        print(f"{branch.name}: {branch.verdict or branch.status}, calls: {branch.spend.calls}")
    print("risks:", sorted(assessment.risk for assessment in result.output))


if __name__ == "__main__":
    asyncio.run(main())
