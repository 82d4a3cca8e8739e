"""Small workflows whose results, streams and spans the tests read."""

from pydantic import BaseModel

from quoral import Agent, App, Price, Reject, Workflow, arbiter, seconds, start
from quoral.testing import Reply, ScriptedModel, VirtualClock

MARKUP = '<img src=x onerror="alert(1)">'


class Score(BaseModel):
    score: int


@arbiter
def in_range(answer: Score) -> bool | Reject:
    return answer.score <= 10 or Reject(f"too high {MARKUP}")


def agent(name):
    return Agent(name, input=str, output=Score, instructions="A secret instruction.")


def reply(score, after):
    """Costs $0.000110 at the price that `app_with` sets."""
    return Reply(Score(score=score), delay=seconds(after), input_tokens=100, output_tokens=10)


def app_with(script=None, *, price=Price(input=1, output=1), store="memory", **options):  # noqa: B008
    model = ScriptedModel(script or {}, price=price)
    return App(store=store, model=model, clock=VirtualClock(autojump=True), **options)


def states(launch):
    return [branch.state for branch in launch.branches]


wild, good, fine, slow, spare = map(agent, ("wild", "good", "fine", "slow", "spare"))
SCRIPT = {wild: reply(99, 1), good: reply(7, 2), fine: reply(8, 3), slow: reply(9, 50), spare: reply(9, 50)}
panel = Workflow(
    "panel",
    start(str)
    .parallel(wild, good, fine, slow)
    .accepted_by(in_range)
    .join_quorum(min=2, deadline=seconds(30))
    .finish(list[Score], name="scores"),
)
single = Workflow("single", start(str).to(good).finish(Score))
family = Workflow("family", start(str).parallel(single.times(2)).join().finish(list[Score]))
