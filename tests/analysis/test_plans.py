import sys
from typing import Annotated

import pytest
from pydantic import create_model

from quoral import (
    From,
    ModelArbiter,
    ModelRouter,
    Retry,
    StepFailedError,
    ThisWorkflow,
    Workflow,
    case_of,
    finish,
    optional,
    parallel,
    route,
    start,
    to,
)
from quoral.analysis.calls import WorstCase, worst_case
from quoral.analysis.walk import all_nodes
from tests.support.flows import Doc, Risk, Score, agent, step

a, b, split = agent("a"), agent("b"), agent("split", list[Doc])
decide = agent("decide", Score | list[Doc])
begin = start(Doc)
pick = ModelRouter("pick", input=Doc)


def node(key, path):
    return next(one for one in all_nodes(Workflow("test", path, max_depth=3).plan) if one.key == key)


def withheld(path):
    found = node("decide", path)
    return [found.output.codec.variants[index] for index in found.recursing]


def test_the_variant_that_leads_to_recursion_is_marked_wherever_the_recursion_is():
    base, deeper = case_of(Score).finish(Score), for_each_child()
    assert withheld(begin.to(decide).switch(base, case_of(list[Doc]).to(deeper))) == [list[Doc]]
    assert withheld(begin.to(decide).switch(base, case_of(list[Doc])).to(deeper)) == [list[Doc]]


def for_each_child():
    return to(step("pass", list[Doc], gives=list[Doc])).for_each(ThisWorkflow).join().to(a).finish(Score)


def test_nothing_is_withheld_if_the_model_could_not_avoid_the_recursion():
    assert withheld(begin.to(decide).switch(case_of(Score), case_of(list[Doc])).to(ThisWorkflow).finish(Doc)) == []
    both = case_of(Score).to(ThisWorkflow), case_of(list[Doc]).to(ThisWorkflow)
    assert withheld(begin.to(decide).switch(*both).finish(Doc)) == []


def test_only_the_nearest_choice_of_a_model_is_marked():
    routes = (
        route("deep").to(ThisWorkflow),
        route("wide").parallel(a, optional(b), optional(ThisWorkflow)).join(),
    )
    path = begin.to(decide).switch(case_of(Score), case_of(list[Doc]).route(pick, *routes)).finish(Doc | None)
    deep, wide = node("pick", path).routes
    assert (withheld(path), deep.recurses, wide.recurses) == ([], True, False)
    assert [(one.name, one.recurses) for one in wide.optional] == [("b", False), ("ThisWorkflow", True)]


def test_a_value_is_written_only_to_the_slots_that_something_reads():
    assert node("a", begin.to(a).to(b).finish(Doc)).output.writes == ((),)
    assert len(node("a", begin.to(a).to(b).finish(Annotated[Score, From(a)])).output.writes[0]) == 1


judge = ModelArbiter("judge", prompt="Judge.", criteria={a: "Good"})
tree = begin.to(decide).switch(
    case_of(Score).finish(Score), case_of(list[Doc]).for_each(ThisWorkflow, max_items=5).join().to(a).finish(Score)
)
child = Workflow("child", begin.to(a).to(b).finish(Score))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (begin.finish(Doc), WorstCase(0, 0)),
        (begin.loop(parallel(a, b).join().to(agent("review", Risk)), max_iterations=3).finish(Risk), WorstCase(9, 27)),
        (begin.parallel(a.times(4)).accepted_by(judge).join_quorum(min=1).finish(Score), WorstCase(8, 16)),
        (begin.to(agent("again", retry=Retry(attempts=2))).finish(Score), WorstCase(1, 6)),
        (begin.route(pick, route("x").to(a).to(b).finish(Score), route("y")).to(a).finish(Score), WorstCase(3, 9)),
        (begin.to(a).on_error(StepFailedError, to(b).to(finish(Score))).to(child).finish(Score), WorstCase(3, 9)),
        (begin.to(split).for_each(child, max_items=4).join().finish(None), WorstCase(9, 27)),
        (begin.to(split).for_each(a).join().finish(None), WorstCase(None, None)),
        (begin.to(split).for_each(step("free", Doc)).join().finish(None), WorstCase(1, 3)),
        (begin.to(agent("boss", tools=[child])).finish(Score), WorstCase(1, None)),
        (tree, WorstCase(62, 186)),
    ],
)
def test_the_worst_case_counts_every_model_call(path, expected):
    assert worst_case(Workflow("test", path, max_depth=3).plan) == expected


def work_to_check(path):
    """Python calls, which unlike time do not depend on the machine's load."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        Workflow("test", path.finish(None))
    finally:
        sys.setprofile(None)
    return calls


TYPES = [create_model(f"T{index}", value=int) for index in range(200)]


def chain(size):
    path = begin
    for index in range(size):
        path = path.to(step(f"s{index}", Doc, gives=TYPES[index])).to(step(f"r{index}", TYPES[index]))
    return path


def wide(size):
    branches = [step(f"s{index}", Doc, gives=Score) for index in range(size)]
    return begin.parallel(*branches).join().to(step("all", *(Annotated[Score, From(one)] for one in branches)))


def wide_of_many_types(size):
    return (
        begin.parallel(*(step(f"s{i}", Doc, gives=TYPES[i]) for i in range(size))).join().to(step("all", *TYPES[:size]))
    )


def branching(size):
    path = begin
    for index in range(size):
        fork = step(f"s{index}", Doc, gives=TYPES[index] | Risk)
        path = path.to(fork).switch(case_of(TYPES[index]).to(a), case_of(Risk).loop(b, max_iterations=2))
    return path


def continuations(size):
    path = to(a)
    for _ in range(size * 10):
        path = to(b).to(path)
    return begin.to(path)


@pytest.mark.parametrize("build", [chain, wide, wide_of_many_types, branching, continuations])
def test_checking_takes_work_in_proportion_to_the_flow(build):
    Workflow("warm", build(200).finish(None))
    assert work_to_check(build(200)) < 5 * work_to_check(build(50))


def test_nested_loops_do_not_multiply_the_work():
    def loops(depth):
        path = to(step("uses", Score | None)).to(a)
        for _ in range(depth):
            path = to(b).loop(path, max_iterations=2)
        return begin.to(path)

    assert work_to_check(loops(16)) < 8 * work_to_check(loops(8))
