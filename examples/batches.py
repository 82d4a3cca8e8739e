"""Fan out over a list that is known only at run time, two items to a call, and go on without a batch that fails."""

from pydantic import BaseModel

from quoral import Agent, App, Failure, Workflow, action, start
from quoral.testing import Reply, ScriptedModel


class Topic(BaseModel):
    name: str


class Finding(BaseModel):
    text: str


planner = Agent("planner", input=str, output=list[Topic], instructions="Split the question into topics.")
research = Agent("research", input=list[Topic], output=Finding, instructions="Compare these topics in a sentence.")


@action
def synthesise(findings: list[Finding], failures: list[Failure]) -> str:
    return "\n".join([*(one.text for one in findings), *(f"batch {one.index} failed" for one in failures)])


survey = Workflow(
    "survey",
    start(str)
    .to(planner)
    .for_each(research, batch_size=2, max_concurrency=2, max_items=6)
    .join(failures="skip")
    .to(synthesise)
    .finish(str),
)


def compare(request):
    names = " and ".join(topic.name for topic in request.input)
    return Reply(status=400) if "Zab" in names else Finding(text=f"{names} compared")


topics = [Topic(name=name) for name in ("Raft", "Paxos", "Zab", "PBFT", "HotStuff", "Tendermint", "EPaxos")]
app_options = {"model": ScriptedModel({planner: Reply(topics), research: compare}).unless_configured()}

if __name__ == "__main__":
    result = App(**app_options).execute_sync(survey, "How do consensus protocols differ?")
    print(result.output)
    print("dropped:", result.launches[0].dropped_items)
