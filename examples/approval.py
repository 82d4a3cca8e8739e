"""A refund waits for a person. The program stops at the question, and a later one gives the answer."""

import asyncio

from pydantic import BaseModel

from quoral import Agent, App, Question, QuestionExpiredError, Workflow, action, hours, start, to
from quoral.testing import ScriptedModel


class Complaint(BaseModel):
    text: str


class Refund(BaseModel):
    dollars: int
    reason: str


class Decision(BaseModel):
    is_approved: bool


propose = Agent("propose", input=Complaint, output=Refund, instructions="Propose a fair refund.")
approve = Question("approve", input=Refund, output=Decision, expires=hours(48))


@action
def decline() -> Decision:
    return Decision(is_approved=False)


@action
def settle(refund: Refund, decision: Decision) -> str:
    return f"refunded ${refund.dollars}" if decision.is_approved else "declined"


refunds = Workflow(
    "refunds",
    start(Complaint).to(propose).to(approve).on_error(QuestionExpiredError, to(decline)).to(settle).finish(str),
)

script = ScriptedModel({propose: Refund(dollars=40, reason="The kettle arrived cracked.")})
app_options = {"model": script.unless_configured()}


async def main() -> None:
    async with App(**app_options) as app:
        result = await app.execute(refunds, Complaint(text="My kettle came with a crack in it."))
    (pause,) = result.pauses
    print(f"{result.status} at {pause.name}: {pause.input}")

    # The pause is in the store, so this could be another process, two days later.
    async with App(workflows=[refunds], **app_options) as app:
        handle = await app.resume(pause.id, Decision(is_approved=True))
        result = await handle.result()
    print(f"{result.status}: {result.output}, model calls: {result.spend.calls}")


if __name__ == "__main__":
    asyncio.run(main())
