"""Launches whose branches take scripted times to give scripted answers, run on a virtual clock."""

from dataclasses import dataclass, field
from functools import cache

from pydantic import BaseModel

from quoral import App, Context, QuoralError, Reject, Veto, action, arbiter, seconds, start
from quoral.testing import VirtualClock


class Said(BaseModel):
    word: str
    index: int


@cache
def runner(name):
    async def run(ctx: Context) -> Said:
        race = ctx.deps
        index = [at for at, other in enumerate(race.names) if other == name][ctx.step.copy_number - 1]
        _, duration, word = race.branches[index]
        race.started[index] = race.elapsed
        await ctx.clock.sleep(seconds(duration))
        race.ended[index] = race.elapsed
        if word == "fail":
            raise RuntimeError("the step failed")
        return Said(word=word, index=index)

    return action(run, name=name)


@arbiter
async def judge(said: Said) -> bool | Reject | Veto:
    if said.word == "arbiter_error":
        raise RuntimeError("the arbiter failed")
    return {"reject": Reject("off topic"), "veto": Veto("unsafe")}.get(said.word, True)


@action
async def positions(answers: list[Said], ctx: Context) -> list[int]:
    ctx.deps.joined = ctx.deps.elapsed
    return [said.index for said in answers]


@action
async def position(said: Said, ctx: Context) -> list[int]:
    return await positions([said], ctx)


def word_of(said):
    return None if said.word == "abstain" else said.word


@dataclass
class Race:
    """Each branch is a name, a duration in seconds, and a word that it answers or that says how it goes wrong."""

    branches: list[tuple[str, float, str]]
    clock: VirtualClock = field(default_factory=lambda: VirtualClock(autojump=True))
    started: dict[int, float] = field(default_factory=dict)
    ended: dict[int, float] = field(default_factory=dict)
    joined: float | None = None

    def __post_init__(self):
        self.names = [name for name, _, _ in self.branches]
        self.began = self.clock.now()

    @property
    def elapsed(self):
        return (self.clock.now() - self.began).total_seconds()

    def launch(self, **options):
        return start(str).parallel(*map(runner, self.names), **options).accepted_by(judge)

    def app(self, store="memory"):
        return App(store=store, clock=self.clock, deps=self)

    async def run(self, workflow, store="memory", **options):
        """The result, whether the execution finished or failed."""
        async with self.app(store) as app:
            try:
                return await app.execute(workflow, "question", **options)
            except QuoralError as error:
                if error.result is None:
                    raise
                return error.result


def records(result):
    return [(branch.status, branch.verdict) for branch in result.launches[0].branches]
