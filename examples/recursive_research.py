"""A workflow that splits a topic and starts itself on each part. At `max_depth` the model can only answer."""

from pydantic import BaseModel

from quoral import Agent, App, Result, ThisWorkflow, Workflow, action, case_of, start
from quoral.testing import ScriptedModel, ScriptedRequest


class Topic(BaseModel):
    title: str


class SubTopics(BaseModel):
    topics: list[Topic]


class Resolved(BaseModel):
    claim: str


class Summary(BaseModel):
    findings: list[str]


decompose = Agent(
    "decompose",
    input=Topic,
    output=Resolved | SubTopics,
    instructions="Answer a narrow topic in one sentence. Split a broad one into narrower topics.",
)
verify = Agent("verify", input=Resolved, output=Summary, instructions="Keep only what you can confirm in this claim.")


@action
def extract(parts: SubTopics) -> list[Topic]:
    return parts.topics


@action
def merge(summaries: list[Summary]) -> Summary:
    return Summary(findings=[finding for summary in summaries for finding in summary.findings])


fact_check = Workflow("fact_check", start(Resolved).to(verify).finish(Summary))

research = Workflow(
    "research",
    start(Topic)
    .to(decompose)
    .switch(
        case_of(Resolved).to(fact_check, placement="any_instance").finish(Summary),
        case_of(SubTopics)
        .to(extract)
        .for_each(ThisWorkflow, max_items=5, max_concurrency=2, placement="any_instance")
        .join()
        .to(merge)
        .finish(Summary),
    ),
    max_depth=3,
    max_concurrent_executions=6,
)

PARTS = {"Consensus": ["Raft", "Paxos"], "Raft": ["Raft elections", "Raft logs"]}
CLAIMS = {
    "Raft elections": "A candidate needs the votes of a majority.",
    "Raft logs": "Entries flow only from the leader to its followers.",
    "Paxos": "A value is chosen once a majority accepts the same proposal.",
}


def split_or_answer(request: ScriptedRequest) -> Resolved | SubTopics:
    title = request.input.title
    if title in PARTS:
        return SubTopics(topics=[Topic(title=part) for part in PARTS[title]])
    return Resolved(claim=CLAIMS.get(title, f"The script knows nothing of {title}."))


script = ScriptedModel({decompose: split_or_answer, verify: lambda request: Summary(findings=[request.input.claim])})
app_options = {"model": script.unless_configured()}


def show(result: Result, indent: str = "") -> None:
    print(f"{indent}{result.workflow} {result.input.get('title', '')}".rstrip())
    for child in result.children:
        show(child, indent + "  ")


if __name__ == "__main__":
    result = App(**app_options).execute_sync(research, Topic(title="Consensus"))
    show(result)
    print(*result.output.findings, sep="\n")
    print(f"{result.spend.calls} model calls")
