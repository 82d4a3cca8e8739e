"""One workflow takes two kinds of input. Both paths end in the same continuation, which is a variable."""

from pydantic import BaseModel

from quoral import Agent, App, Workflow, start, to
from quoral.testing import ScriptedModel


class Email(BaseModel):
    body: str


class Ticket(BaseModel):
    problem: str


read = Agent("read", input=Email, output=Ticket, instructions="State the sender's problem.")
answer = Agent("answer", input=(Ticket, Email | None), instructions="Answer the ticket.")

reply = to(answer).finish(str, name="replied")
support = Workflow("support", start(Email).to(read).to(reply), start(Ticket).to(reply))

script = ScriptedModel(
    {read: Ticket(problem="a late parcel"), answer: lambda request: f"Sorry about {request.inputs[0].problem}."}
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    for message in (Email(body="Where is my parcel?"), Ticket(problem="a double charge")):
        print(App(**app_options).execute_sync(support, message).output)
