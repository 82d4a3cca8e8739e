"""A router in code sends small changes straight through. For the rest, a model picks which reviewers run."""

from typing import Literal

from pydantic import BaseModel

from quoral import Agent, App, Choice, ModelRouter, Workflow, action, optional, route, router, start, to
from quoral.testing import ScriptedModel


class Change(BaseModel):
    title: str
    lines: int


class StyleReview(BaseModel):
    note: str


class SecurityReview(BaseModel):
    note: str


style = Agent("style", input=Change, output=StyleReview, instructions="Review the style.")
security = Agent("security", input=Change, output=SecurityReview, instructions="Review the security.")
triage = ModelRouter("triage", input=Change, prompt="Decide how this change should be reviewed.")


@router
def by_size(change: Change) -> Literal["tiny", "normal"]:
    return "tiny" if change.lines < 3 else "normal"


@action
def report(change: Change, style: StyleReview | None, security: SecurityReview | None) -> str:
    notes = [review.note for review in (style, security) if review]
    return f"{change.title}: {'; '.join(notes) or 'not reviewed'}"


conclude = to(report).finish(str)

review = Workflow(
    "review",
    start(Change).route(
        by_size,
        route("tiny").to(conclude),
        route("normal").route(
            triage,
            route("generated", when="A tool wrote all of it").to(conclude),
            route("review", when="A person wrote it")
            .parallel(style, optional(security, when="It touches logins, keys or permissions"))
            .join()
            .to(conclude),
        ),
    ),
)

script = ScriptedModel(
    {
        triage: lambda request: Choice("review", ["security"] if "login" in request.input.title else []),
        style: StyleReview(note="reads well"),
        security: SecurityReview(note="limit the attempts"),
    }
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    for title, lines in (("Fix a typo", 1), ("Add a chart", 80), ("Add a login form", 200)):
        print(App(**app_options).execute_sync(review, Change(title=title, lines=lines)).output)
