"""Two explorers and a reviewer go round until the reviewer approves, three times at most, under a budget."""

from pydantic import BaseModel

from quoral import Agent, App, Budget, Workflow, parallel, start
from quoral.testing import ScriptedModel


class Idea(BaseModel):
    text: str


class Review(BaseModel):
    is_approved: bool
    comment: str


# The first round has no review yet, so that input is optional.
bold = Agent("bold", input=(str, Review | None), output=Idea, instructions="Propose a bold idea.")
careful = Agent("careful", input=(str, Review | None), output=Idea, instructions="Propose a safe idea.")
reviewer = Agent("reviewer", input=list[Idea], output=Review, instructions="Approve if one idea is ready.")


def is_approved(review: Review) -> bool:
    return review.is_approved


explore = Workflow(
    "explore",
    start(str).loop(parallel(bold, careful).join().to(reviewer), until=is_approved, max_iterations=3).finish(Review),
    budget=Budget(calls=10, usd="0.25"),
)

script = ScriptedModel(
    {
        bold: Idea(text="Deliver by drone"),
        careful: Idea(text="Deliver by bicycle"),
        reviewer: [Review(is_approved=False, comment="Add costs"), Review(is_approved=True, comment="Bicycles it is")],
    }
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    result = App(**app_options).execute_sync(explore, "How should we deliver?")
    print(f"{result.output.comment}, after {len(result.launches)} rounds and {result.spend.calls} calls")
