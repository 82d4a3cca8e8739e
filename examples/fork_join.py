"""Two agents work on one plan, and a later step takes each answer by the name of the agent that gave it."""

from typing import Annotated

from pydantic import BaseModel

from quoral import Agent, App, From, Workflow, action, start
from quoral.testing import ScriptedModel


class Plan(BaseModel):
    goal: str


class Brief(BaseModel):
    facts: str
    risks: str


planner = Agent("planner", input=str, output=Plan, instructions="Turn the request into one goal.")
research = Agent("research", input=Plan, instructions="List the facts that bear on the goal.")
risk = Agent("risk", input=Plan, instructions="List what could go wrong.")
synthesis = Agent("synthesis", input=(Plan, Brief), instructions="Recommend a course of action.")


@action
def collate(facts: Annotated[str, From(research)], risks: Annotated[str, From(risk)]) -> Brief:
    return Brief(facts=facts, risks=risks)


advice = Workflow(
    "advice", start(str).to(planner).parallel(research, risk).join().to(collate).to(synthesis).finish(str)
)

script = ScriptedModel(
    {
        planner: Plan(goal="Open a second shop"),
        research: "footfall has doubled",
        risk: "rents are rising",
        synthesis: lambda request: f"Go ahead, since {request.inputs[1].facts}, although {request.inputs[1].risks}.",
    }
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    print(App(**app_options).execute_sync(advice, "Should we expand?").output)
