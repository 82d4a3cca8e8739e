"""Random workflows.

Every stretch of a flow takes an `int` and gives an `int`, so any stretch can stand anywhere. The steps have no
behaviour of their own: they ask `ctx.deps`, which lets many runs share one workflow.
"""

from functools import lru_cache
from itertools import count
from random import Random

from pydantic import BaseModel

from quoral import (
    Agent,
    Budget,
    Context,
    LimitError,
    Question,
    Reject,
    Retry,
    StepFailedError,
    ThisWorkflow,
    Veto,
    Workflow,
    action,
    any_of,
    arbiter,
    case_of,
    group,
    parallel,
    route,
    router,
    seconds,
    start,
    to,
    tool,
)

ANY_FAILURE = (StepFailedError, LimitError)
MAX_DEPTH = 2
FEATURES = ("questions", "children", "queued", "recursion", "state", "agents", "deadlines", "losers", "handlers")


class Notes(BaseModel):
    log: list[str] = []


def ballot(answer):
    return None if answer % 7 == 0 else answer % 2


async def plain(value: int, ctx: Context) -> int:
    return await ctx.deps.run(ctx, value, "number")


async def split(value: int, ctx: Context) -> list[int]:
    return await ctx.deps.run(ctx, value, "numbers")


async def merge(values: list[int], ctx: Context) -> int:
    return await ctx.deps.run(ctx, values, "number")


async def salvage(values: list[int], ctx: Context) -> list[int]:
    return await ctx.deps.run(ctx, values, "numbers")


async def fork(value: int, ctx: Context) -> float | str:
    return await ctx.deps.run(ctx, value, "variant")


async def from_float(value: float, ctx: Context) -> int:
    return await ctx.deps.run(ctx, value, "number")


async def from_text(value: str, ctx: Context) -> int:
    return await ctx.deps.run(ctx, value, "number")


async def pick(value: int, ctx: Context) -> str:
    return await ctx.deps.run(ctx, value, "route")


async def is_done(value: int, ctx: Context) -> bool:
    return await ctx.deps.run(ctx, value, "flag")


async def look_up(input: int, ctx: Context) -> int:
    return await ctx.deps.run(ctx, input, "tool")


async def judge(answer: int, ctx: Context) -> bool | Reject | Veto:
    return await ctx.deps.run(ctx, answer, "verdict")


async def criticise(answer: int, ctx: Context) -> bool | Reject | Veto:
    return await ctx.deps.run(ctx, answer, "criticism")


async def rate(answer: int, ctx: Context) -> int:
    return await ctx.deps.run(ctx, answer, "score")


@lru_cache(maxsize=64)
def random_workflow(seed):
    """Each has only some of the features, so that the rare ones meet each other often."""
    rng = Random(f"flow {seed}")
    features = {feature for feature in FEATURES if rng.random() < 0.6}
    if seed % 4 == 2:  # Not by chance, which would give other flows to the seeds that once found a bug.
        features |= {"best", "revisions"}
    return _Generator(rng, features).workflow(2, is_root=True)


class _Generator:
    def __init__(self, rng, features):
        self.rng = rng
        self.features = features
        self.numbers = count(1)
        self.may_recurse = False

    def workflow(self, depth, *, is_root=False):
        self.may_recurse = is_root and "recursion" in self.features
        path = self.launch(start(int), depth) if is_root else self.stretch(start(int), depth)
        if self.chance(0.4):
            path = self.stretch(path, 1)
        return Workflow(
            self.name("flow"),
            path.finish(int),
            max_depth=MAX_DEPTH if is_root and "recursion" in self.features else None,
            max_concurrent_executions=self.rng.choice((1, 2, 3, 10)),
            state=Notes if "state" in self.features else None,
            budget=Budget(calls=self.rng.choice((4, 1000))) if is_root and "agents" in self.features else None,
        )

    def chance(self, odds, feature=None):
        return (feature is None or feature in self.features) and self.rng.random() < odds

    def name(self, kind):
        return f"{kind}{next(self.numbers)}"

    def action(self, function):
        return action(function, name=self.name(function.__name__), **self.policy())

    def policy(self):
        return {
            "timeout": seconds(2) if self.chance(0.1) else None,
            "retry": Retry(attempts=2) if self.chance(0.2) else None,
        }

    def placement(self):
        return "any_instance" if self.chance(0.6, "queued") else None

    def stretch(self, path, depth):
        """`path` and one more piece. `None` begins a sub-path."""
        if self.may_recurse and self.chance(0.25):
            self.may_recurse = False
            return self.routes(path, to(ThisWorkflow, placement=self.placement()))
        if depth <= 0 or self.chance(0.45):
            return self.step(path, depth)
        return self.rng.choice((self.launch, self.launch, self.launch, self.loop, self.switch, self.router))(
            path, depth
        )

    def step(self, path, depth):
        extend = to if path is None else path.to
        if self.chance(0.25, "questions"):
            expires = seconds(self.rng.choice((2, 5))) if self.chance(0.4) else None
            path = extend(Question(self.name("ask"), input=int, output=int, expires=expires))
        elif depth >= 0 and self.chance(0.35, "children"):
            path = extend(self.child(depth), placement=self.placement())
        elif self.chance(0.2, "agents"):
            path = extend(self.agent(depth))
        else:
            path = extend(self.action(plain))
        return path.on_error(ANY_FAILURE, self.action(plain)) if self.chance(0.2, "handlers") else path

    def child(self, depth):
        may_recurse, child = self.may_recurse, self.workflow(depth - self.chance(0.7))
        self.may_recurse = may_recurse
        return child

    def agent(self, depth):
        tools = [tool(look_up, needs_approval=self.chance(0.4, "questions"))] if self.chance(0.5) else []
        if depth >= 0 and self.chance(0.5, "children"):
            tools.append(tool(self.child(depth), placement=self.placement() or "same_instance"))
        return Agent(self.name("agent"), input=int, output=int, instructions="Count.", tools=tools, **self.policy())

    def then(self, path, function):
        return (to if path is None else path.to)(self.action(function))

    def loop(self, path, depth):
        until = action(is_done, name=self.name("until")) if self.chance(0.7) else None
        return (path or self.then(None, plain)).loop(self.stretch(None, depth - 1), until=until, max_iterations=2)

    def switch(self, path, depth):
        floats = self.stretch(self.then(case_of(float), from_float), depth - 1)
        return self.then(path, fork).switch(floats, self.then(case_of(str), from_text))

    def router(self, path, depth):
        return self.routes(path, self.stretch(None, depth - 1))

    def routes(self, path, left):
        chooser = router(pick, name=self.name("pick"))
        return (path or self.then(None, plain)).route(chooser, route("left").to(left), self.then(route("right"), plain))

    def branch(self, depth, *, revises=False):
        path = self.stretch(None, depth - 1)
        if revises:
            return (path.to if self.chance(0.3) else to)(self.agent(depth - 1)).named(self.name("branch"))
        return (self.step(path, depth - 1) if self.chance(0.2) else path).named(self.name("branch"))

    def launch(self, path, depth):
        return (to if path is None else path.to)(self.joined(depth))

    def joined(self, depth):
        rng, limit = self.rng, self.rng.choice((None, None, 1, 2))
        revises = self.chance(0.5, "revisions")
        if self.chance(0.25):
            members, width = None, 3
            launch = self.then(None, split).for_each(
                self.branch(depth, revises=revises), max_items=width, max_concurrency=limit
            )
        else:
            members = [
                (self.branch(depth, revises=revises), rng.choice((1, 1, 2))) for _ in range(rng.choice((2, 2, 3)))
            ]
            width = sum(copies for _, copies in members)
            listed = [branch.times(copies) for branch, copies in members]
            launch = parallel(*listed, max_concurrency=limit)
        kind = rng.choice(("all", "quorum", "quorum", "vote", "groups" if members else "all"))
        if self.chance(0.45, "best"):
            kind = "best"
        if revises:
            launch = launch.accepted_by(arbiter(criticise, name=self.name("critic")), revisions=rng.choice((1, 2)))
        if kind == "all":
            return self.merged(launch.join(failures=rng.choice(("fail", "skip"))))
        for _ in range(rng.choice((0, 0, 1, 2))):
            checks = [arbiter(judge, name=self.name("judge")) for _ in range(rng.choice((1, 1, 2)))]
            launch = launch.accepted_by(any_of(*checks))
        if kind == "best":
            options = {"enough": rng.choice((None, 2, 3)), "min": rng.choice((1, 1, 2)), **self.early_options()}
            return self.covered(launch.join_best(score=self.action(rate), **options), merge)
        if kind == "quorum":
            least = rng.randint(1, width - 1)
            return self.merged(launch.join_quorum(min=least, max=rng.randint(least, width), **self.early_options()))
        return self.vote(launch) if kind == "vote" else self.groups(launch, members)

    def early_options(self):
        options = {"launch": self.rng.choice(("all", "as_needed"))}
        if self.chance(0.6, "deadlines"):
            options["deadline"] = seconds(self.rng.choice((2, 4, 10)))
        if options["launch"] == "as_needed" and self.chance(0.4):
            options["hedge_after"] = seconds(self.rng.choice((0.5, 1)))
        if self.chance(0.5, "losers"):
            options |= {"losers": "finish", "grace": seconds(self.rng.choice((1, 5, 60)))}
        return options

    def covered(self, joined, function):
        is_covered = self.chance(0.4, "handlers")
        return joined.on_join_error(ANY_FAILURE, self.action(function)) if is_covered else joined

    def merged(self, joined):
        return self.then(self.covered(joined, salvage), merge)

    def vote(self, launch):
        threshold = self.rng.choice(({}, {"agree": 2}, {"lead": 1}, {"lead": 2}))
        joined = launch.join_vote(key=ballot, or_plurality=self.chance(0.5), **threshold, **self.early_options())
        return self.covered(joined, merge)

    def groups(self, launch, members):
        rng, chosen = self.rng, []
        while len(chosen) < 2:
            picked = sorted(rng.sample(range(len(members)), rng.randint(1, 2)))
            if picked not in chosen:
                chosen.append(picked)
        groups = []
        for picked in chosen:
            one = group(*[members[at][0].times(rng.randint(1, members[at][1])) for at in picked])
            groups.append(self.then(one.priority(rng.randint(1, 2)) if self.chance(0.7) else one, merge))
        return self.covered(launch.join_quorum_groups(*groups, **self.early_options()), merge)
