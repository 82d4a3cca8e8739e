"""Three reviewers run at once. Their turns join the conversation in listed order, whoever answers first."""

import re

from pydantic import BaseModel

from quoral import Agent, App, Workflow, seconds, start
from quoral.testing import Reply, ScriptedModel


class Code(BaseModel):
    text: str


security = Agent("security", input=Code, history=True, instructions="Review the security.")
performance = Agent("performance", input=Code, history=True, instructions="Review the performance.")
style = Agent("style", input=Code, history=True, instructions="Review the style.")
# It reads the conversation and adds nothing to it.
gossip = Agent("gossip", input=Code, history="read", instructions="Guess who wrote this.")
chair = Agent("chair", input=Code, history=True, instructions="Sum up. The first opinion is on security.")

review = Workflow("review", start(Code).parallel(security, performance, style, gossip).join().to(chair).finish(str))

script = ScriptedModel(
    {
        security: Reply("Opinion: unsafe", delay=seconds(0.2)),
        performance: Reply("Opinion: slow", delay=seconds(0.1)),
        style: "Opinion: terse",
        gossip: "Opinion: an intern",
        chair: lambda request: "It is " + ", ".join(re.findall(r"Opinion: (\w+)", repr(request.messages))) + ".",
    }
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    print(App(**app_options).execute_sync(review, Code(text="eval(input())")).output)
