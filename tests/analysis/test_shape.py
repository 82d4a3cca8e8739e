from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from quoral import ModelArbiter, ModelRouter, Workflow, route, seconds, start
from quoral.analysis.changes import describe_changes
from tests.support.flows import Doc, Risk, Score, agent

a, b, c = agent("a"), agent("b"), agent("c")
begin = start(Doc)


def plan(path, **options):
    return Workflow("test", path.finish(None), **options).plan


def changes(old, new):
    found = describe_changes(old.shape, new.shape)
    assert bool(found) == (old.digest != new.digest)
    return found


def child(step):
    return Workflow("child", begin.to(step).finish(None))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (begin.to(a).to(b), begin.to(c).to(b), ["start/a was removed", "start/c was added"]),
        (begin.to(a), begin.parallel(b, c).join().to(a), ["start/parallel was added"]),
        (
            begin.to(a).to(b).to(c),
            begin.to(b).to(a).to(c),
            [
                "start/a moved from first to after b",
                "start/b moved from after a to first",
                "start/c moved from after b to after a",
            ],
        ),
        (
            begin.parallel(a, b).join(),
            begin.parallel(b, a.times(2)).join(),
            ["start/parallel: branches changed from [a x1, b x1] to [b x1, a x2]"],
        ),
        (
            begin.parallel(a, b).join_quorum(min=1),
            begin.parallel(a, b).join_quorum(min=1, deadline=seconds(5)),
            ["start/parallel: join changed from join_quorum(min=1) to join_quorum(min=1, deadline=seconds(5))"],
        ),
        (
            begin.loop(a, max_iterations=2),
            begin.loop(a, max_iterations=3),
            ["start/loop: max_iterations changed from 2 to 3"],
        ),
    ],
)
def test_a_difference_is_named_by_its_place(old, new, expected):
    assert changes(plan(old), plan(new)) == expected


def test_a_changed_version_type_or_child_is_named():
    assert changes(plan(begin), plan(begin, version="2")) == ["workflow: version changed from 1 to 2"]
    (output,) = changes(plan(begin.to(a)), plan(begin.to(agent("a", Risk))))
    assert output.startswith("start/a: output changed from {score}") and "to {level}" in output
    old, new = (plan(begin.to(Workflow("middle", begin.to(child(step)).finish(None)))) for step in (a, b))
    assert changes(old, new) == ["child workflow child/start/a was removed", "child workflow child/start/b was added"]
    assert changes(plan(begin), plan(begin.to(child(a)))) == ["start/child was added", "child workflow child was added"]


def test_types_are_compared_by_schema_and_not_by_name_or_description():
    def holding(inner, **fields):
        return plan(begin.to(agent("a", create_model("Outer", inner=inner, **fields))))

    class Renamed(BaseModel):
        """Another description."""

        score: int = Field(2, description="From 1 to 10")

    assert changes(holding(Score), holding(Renamed)) == []
    assert changes(holding(Literal["x", "y"]), holding(Literal["y", "x"])) == []
    assert changes(holding(Score), holding(create_model("Score", score=(str, ""))))
    assert changes(holding(Score, description=(str, "")), holding(Score, description=(int, 0)))


def prompted(instructions="i", prompt="p", criterion="c", routing="r", when="w", model=None):
    writer = agent("writer", instructions=instructions, model=model)
    judge = ModelArbiter("judge", prompt=prompt, criteria={writer: criterion})
    path = route("only", when=when).parallel(writer).accepted_by(judge).join_quorum(min=1)
    return plan(begin.route(ModelRouter("pick", input=Doc, prompt=routing), path))


@pytest.mark.parametrize("text", ["instructions", "prompt", "criterion", "routing", "when"])
def test_a_changed_prompt_changes_the_prompt_version_and_not_the_shape(text):
    old, new = prompted(), prompted(**{text: "other"})
    assert old.prompt_version != new.prompt_version
    assert changes(old, new) == []


def test_a_changed_model_changes_neither():
    old, new = prompted(), prompted(model="openai:gpt-6.1-terra")
    assert (old.prompt_version, old.digest) == (new.prompt_version, new.digest)


def test_the_instructions_of_a_pydantic_ai_agent_are_in_the_prompt_version():
    import pydantic_ai

    versions = {
        plan(begin.to(pydantic_ai.Agent(name="own", **options))).prompt_version
        for options in ({}, {"instructions": "One."}, {"instructions": "Two."}, {"system_prompt": "Three."})
    }
    assert len(versions) == 4
