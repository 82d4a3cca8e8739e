"""A fork runs the flow that it is given, even without steps that the old execution had still to reach."""

import pytest

from quoral import App, Question, Workflow, start
from tests.support.flows import step

ask = Question("ask", input=int, output=int)
first = step("first", int, gives=int, does=lambda value: value + 1)
double = step("double", int, gives=int, does=lambda value: value * 2)


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_a_fork_may_drop_coming_steps_of_its_own_and_of_a_child(placement):
    def nesting(inner):
        return start(int).to(Workflow("child", inner.finish(int)), placement=placement)

    old = Workflow("flow", nesting(start(int).to(first).to(ask).to(double)).to(double).finish(int))
    new = Workflow("flow", nesting(start(int).to(first)).finish(int))
    async with App(store="memory") as app:
        await app.execute(old, 1, id="old")
        assert (await (await app.fork(new, "old", from_step="ask")).result()).output == 2
