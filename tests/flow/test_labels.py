from enum import Enum
from typing import Literal

import pytest

from quoral import ThisWorkflow, Workflow, case_of, start, switch
from quoral.cli.describe.outline import outline_of
from quoral.testing import ScriptedModel
from tests.support.flows import Doc, Score, agent, execute, gives, step

Label = Literal["bug", "crash", "idea"]


class Kind(Enum):
    BUG = 1
    IDEA = 2


def numbered(*cases):
    return (case_of(case).to(gives(f"case-{number}", number)) for number, case in enumerate(cases))


@pytest.mark.parametrize(
    ("output", "cases", "taken"),
    [
        (Label, (Literal["bug", "crash"], Literal["idea"]), {"bug": 0, "crash": 0, "idea": 1}),
        (Kind, (Literal[Kind.BUG], Literal[Kind.IDEA]), {Kind.BUG: 0, Kind.IDEA: 1}),
        (bool, (Literal[True], Literal[False]), {True: 0, False: 1}),
        (Label | None, (Literal["bug"] | None, Literal["crash", "idea"]), {None: 0, "bug": 0, "idea": 1}),
        (Literal["a"] | Literal["b"] | Kind, (Literal["a", "b"], Kind), {"a": 0, "b": 0, Kind.BUG: 1}),
    ],
)
async def test_a_switch_takes_the_case_of_a_label(output, cases, taken):
    for label, number in taken.items():
        path = start(Doc).to(gives("label", label, declared=output)).switch(*numbered(*cases))
        assert (await execute(path.finish(int))).output == number


async def test_a_case_after_a_vote_reads_the_label_that_won():
    label = agent("label", Label | None)
    cases = case_of(Literal["bug"]).finish(Label, name="fix"), case_of(Literal["crash", "idea"]).finish(None)
    path = start(Doc).parallel(label.times(3)).join_vote().switch(*cases)
    result = await execute(path, model=ScriptedModel({label: ["idea", "bug", "bug"]}))
    assert (result.finish, result.output) == ("fix", "bug")


async def test_a_branch_can_begin_with_a_switch_on_its_item():
    path = start(list[bool]).for_each(switch(*numbered(Literal[False], Literal[True]))).join()
    assert (await execute(path.finish(list[int]), input=[True, False, True])).output == [1, 0, 1]


def test_a_label_that_recurses_does_not_withhold_the_other_labels():
    cases = case_of(Literal["bug"]).to(ThisWorkflow), case_of(Literal["crash", "idea"] | Score).finish(None)
    path = start(Doc).to(agent("label", Label | Score)).switch(*cases).finish(None)
    assert not Workflow("test", path, max_depth=2).plan.starts[0].nodes[0].recursing


def test_a_switch_on_labels_can_be_described():
    path = start(bool).switch(case_of(Literal[True]).to(step("log")), case_of(Literal[False])).finish(None)
    (router,) = outline_of(Workflow("test", path), None).starts[0].nodes[0].paths[0].nodes
    assert [part.label for part in router.paths] == ["Literal[True]", "Literal[False]"]
