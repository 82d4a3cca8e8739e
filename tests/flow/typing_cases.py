"""Read by both type checkers and never run. A line that ends in `# refused` must be an error, and no other."""

from typing import Any, Literal, assert_type

from pydantic import BaseModel

from quoral import (
    Agent,
    App,
    Arbiter,
    QuorumNotReachedError,
    Ranking,
    Workflow,
    action,
    any_of,
    arbiter,
    case_of,
    finish,
    group,
    on_answer,
    optional,
    route,
    router,
    seconds,
    start,
    to,
)


class Doc(BaseModel): ...


class Score(BaseModel): ...


class Risk(BaseModel): ...


a = Agent("a", input=Doc, output=Score)
b = Agent("b", input=Doc, output=Score | Risk)


@action
def count(doc: Doc) -> int:
    return 1


@arbiter
def anything(answer: Score) -> bool:
    return True


@router
def pick(doc: Doc) -> Literal["x", "y"]:
    return "x"


class Methods(Arbiter):
    @on_answer(a)
    async def from_a(self, answer: Score) -> bool:
        return True

    @on_answer(b)  # refused
    def from_b(self, answer: Score) -> str:
        return "yes"


launch = start(Doc).parallel(a.times(2), to(count).to(b))
judged = launch.accepted_by(any_of(anything, Methods))
plain = Workflow("plain", judged.join_quorum(min=2, deadline=seconds(30)).to(count).finish(int))
starts = Workflow("starts", start(Doc).to(a).finish(Score), start(Risk).finish(Risk))
switched = Workflow("switched", start(Doc).to(b).switch(case_of(Score).finish(Score), case_of(Risk)).finish(Risk))
grouped = Workflow(
    "grouped",
    launch.join_quorum_groups(
        group(a).priority(1).returns(list[Score]).finish(list[Score]),
        group(b).to(finish(Risk | None)),
        deadline=seconds(1),
    ).on_join_error(QuorumNotReachedError, to(count).finish(int)),
)
routed = Workflow(
    "routed", start(Doc).route(pick, route("x").finish(Doc), route("y").parallel(optional(a)).join().finish(None))
)
four = Workflow(
    "four", start(Doc).finish(Doc), start(Risk).finish(Risk), start(Score).finish(Score), start(int).finish(int)
)
ends = finish(Doc), finish(Risk), finish(Score), finish(int), finish(bytes)
five_cases = Workflow(
    "five",
    start(Doc).switch(
        case_of(Doc).to(ends[0]),
        case_of(Risk).to(ends[1]),
        case_of(Score).to(ends[2]),
        case_of(int).to(ends[3]),
        case_of(Literal["x"]).to(ends[4]),
    ),
)
five_routes = Workflow(
    "five",
    start(Doc).route(
        pick,
        route("a").to(ends[0]),
        route("b").to(ends[1]),
        route("c").to(ends[2]),
        route("d").to(ends[3]),
        route("e").to(ends[4]),
    ),
)
five_groups = Workflow(
    "five",
    launch.join_quorum_groups(
        group(a).to(ends[0]), group(a).to(ends[1]), group(a).to(ends[2]), group(b).to(ends[3]), group(b).to(ends[4])
    ),
)


def chain() -> Workflow[Doc, int]:
    path = start(Doc)
    for _ in range(3):
        path = path.to(count).parallel(count.times(3)).join().loop(plain, max_iterations=2)
    return Workflow("chain", path.finish(int))


async def inferred(app: App) -> list[Workflow[Any, Any]]:
    assert_type(count(Doc()), int)
    assert_type((await app.execute(plain, Doc())).output, int)
    assert_type((await app.execute(starts, Risk())).output, Score | Risk)
    assert_type((await app.execute(switched, Doc())).output, Score | Risk)
    assert_type((await app.execute(grouped, Doc())).output, list[Score] | Risk | int | None)
    assert_type((await app.execute(routed, Doc())).output, Doc | None)
    assert_type((await app.execute(four, 1)).output, Doc | Risk | Score | int)
    assert_type((await app.execute(five_cases, Doc())).output, Doc | Risk | Score | int | bytes)
    assert_type((await app.execute(five_routes, Doc())).output, Doc | Risk | Score | int | bytes)
    assert_type((await app.execute(five_groups, Doc())).output, Doc | Risk | Score | int | bytes)
    revised = launch.accepted_by(anything, revisions=2).accepted_by(anything).join()
    assert_type((await app.execute(Workflow("revised", revised.finish(Score)), Doc())).output, Score)
    best = launch.accepted_by(anything).join_best(score=lambda answer: 1, enough=1, deadline=seconds(1))
    assert_type((await app.execute(Workflow("best", best.finish(Ranking[Score])), Doc())).output.answer, Score)
    launch.join_best(score=count)
    launch.join_best(score=a)
    return [plain, starts]


async def mistakes(app: App) -> None:
    launch.accepted_by(anything).join()  # refused
    launch.accepted_by(anything, revisions="2")  # refused
    launch.join_best()  # refused
    launch.join_best(score=str.lower)  # refused
    launch.join_best(score=count, enough="1")  # refused
    launch.join_quorum(2)  # refused
    launch.join_quorum(min=2, deadline=30)  # refused
    launch.join_quorum_groups(group(a).priority(1))  # refused
    launch.join_quorum_groups(group(a).returns(Score))  # refused
    await app.execute(plain, Score())  # refused
    await app.execute(starts, Score())  # refused
    await app.execute(four, "text")  # refused
    launch.join_quorum_groups(group(a).finish(Score)).to(count)  # refused
    launch.to(count)  # refused
    launch.accepted_by(count)  # refused
    Workflow("unjoined", launch)  # refused
