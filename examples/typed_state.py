"""Branches write to their own copies of a typed state, and the join merges the copies in listed order."""

import operator
from typing import Annotated

from pydantic import BaseModel

from quoral import Agent, App, Context, Reducer, Workflow, action, seconds, start
from quoral.testing import Reply, ScriptedModel


class ReviewState(BaseModel):
    findings: dict[str, str] = {}
    reviewers: list[str] = []
    words: Annotated[int, Reducer(operator.add)] = 0


def note(answer: str, context: Context[None, ReviewState]) -> None:
    context.state.findings[context.step.name] = answer
    context.state.reviewers.append(context.step.name)
    context.state.words += len(answer.split())


security = Agent("security", input=str, instructions="Review the security.", after_response=note)
performance = Agent("performance", input=str, instructions="Review the performance.", after_response=note)


@action
def collect(context: Context[None, ReviewState]) -> ReviewState:
    return context.state


review = Workflow(
    "review", start(str).parallel(security, performance).join().to(collect).finish(ReviewState), state=ReviewState
)

script = ScriptedModel({security: Reply("runs any input", delay=seconds(0.1)), performance: "fast enough"})
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    print(App(**app_options).execute_sync(review, "eval(input())").output.model_dump_json(indent=2))
