"""Ask the cheap model first, and the expensive one only when the cheap answer fails a check."""

import asyncio

from pydantic import BaseModel

from quoral import Agent, App, Reject, Workflow, arbiter, group, start
from quoral.testing import ScriptedModel


class Invoice(BaseModel):
    lines: list[int]
    total: int


INSTRUCTIONS = "Read the amount of each line, and the total, from the invoice."
cheap = Agent("cheap", input=str, output=Invoice, instructions=INSTRUCTIONS, model="openai:gpt-6-luna")
strong = Agent("strong", input=str, output=Invoice, instructions=INSTRUCTIONS, model="openai:gpt-6.1-sol")


@arbiter
def adds_up(invoice: Invoice) -> bool | Reject:
    return sum(invoice.lines) == invoice.total or Reject(f"the lines add up to {sum(invoice.lines)}")


extract = Workflow(
    "extract",
    start(str)
    .parallel(cheap, strong)
    .accepted_by(adds_up)
    .join_quorum_groups(
        group(cheap).priority(1).finish(Invoice, name="cheap"),
        group(strong).priority(2).finish(Invoice, name="strong"),
        launch="as_needed",
    ),
)

script = ScriptedModel(
    {
        cheap: [Invoice(lines=[40, 2], total=42), Invoice(lines=[30, 5], total=65)],
        strong: [Invoice(lines=[60, 5], total=65)],
    }
)


async def main() -> None:
    # The script stands in for both models. With an API key set, leave out `model=` to ask the real ones.
    async with App(model=script, store="memory") as app:
        for text in ("Desk 40, pen 2. Total 42.", "Two chairs at 30 each, delivery 5. Total 65."):
            result = await app.execute(extract, text)
            print(f"{result.finish}: {result.output} (calls: {result.spend.calls})")
            for branch in result.launches[0].branches:
                if branch.reason:
                    print(f"  {branch.name} was rejected: {branch.reason}")


if __name__ == "__main__":
    asyncio.run(main())
