"""A cheap arbiter in code goes first, and a model arbiter is asked only about the answers that it rejects."""

from pydantic import BaseModel

from quoral import Agent, App, Arbiter, ModelArbiter, Workflow, any_of, on_answer, seconds, start
from quoral.testing import Reply, ScriptedModel


class Score(BaseModel):
    score: int
    reason: str


skills = Agent("skills", input=str, output=Score, instructions="Score technical skill, 1-10.")
risks = Agent("risks", input=str, output=Score, instructions="Score the risks, 1-10.")
verdict = Agent("verdict", input=str, output=Score, instructions="Score the candidate, 1-10, and say hire or not.")
summary = Agent("summary", input=list[Score], instructions="Sum up these scores in one sentence.")


class PlainlyGoodArbiter(Arbiter):
    @on_answer(skills)
    def from_skills(self, answer: Score) -> bool:
        return 1 <= answer.score <= 10

    @on_answer(risks)
    def from_risks(self, answer: Score) -> bool:
        return " and " in answer.reason

    @on_answer(verdict)
    def from_verdict(self, answer: Score) -> bool:
        return "hire" in answer.reason.lower()


second_opinion = ModelArbiter(
    "second-opinion-arbiter",
    prompt="Decide whether the answer meets its criterion.",
    criteria={skills: "Has a score and its grounds", risks: "Lists two risks or more", verdict: "Takes a side"},
)

panel = Workflow(
    "panel",
    start(str)
    .parallel(skills, risks, verdict)
    .accepted_by(any_of(PlainlyGoodArbiter, second_opinion))
    .join_quorum(min=2, max=3, deadline=seconds(30))
    .returns(list[Score])
    .to(summary)
    .finish(str),
)

script = ScriptedModel(
    {
        skills: Score(score=8, reason="Eight years of Python"),
        risks: Score(score=4, reason="Short tenures; no on-call experience"),
        verdict: Reply(Score(score=5, reason="Hard to say"), delay=seconds(0.1)),
        second_opinion: lambda request: "tenures" in request.prompt,
        summary: "Strong skills, with two modest risks.",
    }
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    result = App(**app_options).execute_sync(panel, "Eight years of Python at five companies.")
    for branch in result.launches[0].branches:
        print(branch.name, branch.verdict, *branch.rejected_by)
    print(result.output)
