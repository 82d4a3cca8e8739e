"""Three agents score a CV in parallel. Two valid scores are enough, and the third call is cut off."""

from pydantic import BaseModel

from quoral import Agent, App, Workflow, action, arbiter, seconds, start
from quoral.testing import Reply, ScriptedModel


class Candidate(BaseModel):
    cv: str


class Score(BaseModel):
    score: int


class Review(BaseModel):
    mean: float


skills = Agent("skills", input=Candidate, output=Score, instructions="Score technical skill, 1-10.")
risks = Agent("risks", input=Candidate, output=Score, instructions="Score the risks, 1-10.")
fit = Agent("fit", input=Candidate, output=Score, instructions="Score team fit, 1-10.")


@arbiter
def in_range(answer: Score) -> bool:
    return 1 <= answer.score <= 10


@action
def review(scores: list[Score]) -> Review:
    return Review(mean=sum(each.score for each in scores) / len(scores))


panel = Workflow(
    "panel",
    start(Candidate)
    .parallel(skills, risks, fit)
    .accepted_by(in_range)
    .join_quorum(min=2, deadline=seconds(30))
    .to(review)
    .finish(Review),
)

# Stands in for a model unless QUORAL_MODEL, or `quoral run --model`, names one.
script = ScriptedModel(
    {
        skills: Reply(Score(score=8), delay=seconds(0.4)),
        risks: Reply(Score(score=4), delay=seconds(20)),
        fit: Reply(Score(score=7), delay=seconds(0.9)),
    }
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    result = App(**app_options).execute_sync(panel, Candidate(cv="Eight years of Python. Led a team of four."))
    for branch in result.launches[0].branches:
        print(branch.name, branch.verdict or branch.status)
    print(result.output)
