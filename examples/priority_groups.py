"""Several sets of reviewers could decide a deal. The best set that completes wins, and has its own path."""

from pydantic import BaseModel

from quoral import Agent, App, Failure, QuorumNotReachedError, Workflow, action, group, minutes, start, to
from quoral.testing import Reply, ScriptedModel


class LegalReview(BaseModel):
    is_lawful: bool


class Critique(BaseModel):
    concern: str


class Screening(BaseModel):
    is_worthwhile: bool


legal = Agent("legal", input=str, output=LegalReview, instructions="Check that the deal is lawful.")
critic = Agent("critic", input=str, output=Critique, instructions="Name the deal's worst weakness.")
screen = Agent("screen", input=str, output=Screening, instructions="Say whether the deal deserves a closer look.")


@action
def report(review: LegalReview, critiques: list[Critique]) -> str:
    return f"lawful: {review.is_lawful}; concern: {critiques[0].concern}"


@action
def give_up(failures: list[Failure]) -> str:
    return f"no group completed, since {' and '.join(failure.step for failure in failures)} failed"


deal = Workflow(
    "deal",
    start(str)
    .parallel(legal, critic.times(2), screen)
    .join_quorum_groups(
        group(legal, critic)
        .priority(1)
        .returns(LegalReview)
        .returns(list[Critique])
        .to(report)
        .finish(str, name="full"),
        group(screen).priority(2).finish(Screening, name="quick"),
        deadline=minutes(1),
    )
    .on_join_error(QuorumNotReachedError, to(give_up).finish(str, name="undecided")),
)

REFUSED = Reply(status=400)
script = ScriptedModel(
    {
        legal: lambda request: LegalReview(is_lawful=True) if request.input == "Buy the bakery" else REFUSED,
        critic: Critique(concern="one customer is half of the sales"),
        screen: lambda request: REFUSED if request.input == "Buy the moon" else Screening(is_worthwhile=False),
    }
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    for proposal in ("Buy the bakery", "Buy the casino", "Buy the moon"):
        result = App(**app_options).execute_sync(deal, proposal)
        print(f"{proposal} -> {result.finish}: {result.output}")
