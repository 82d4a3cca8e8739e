"""A fork and a redo go on under leases and under Temporal."""

import pytest

from quoral import Agent, Context, Workflow, action, start
from quoral.testing import ScriptedModel
from tests.fleet.test_versions import worker
from tests.forks.flows import Steps

pytestmark = pytest.mark.fleet


async def test_workers_go_on_with_a_fork_from_inside_a_queued_child(fleet):
    steps = Steps()
    child = Workflow("child", start(int).to(steps.a).to(steps.b).finish(int))
    flow = Workflow("flow", start(int).to(child, placement="any_instance").to(steps.c).finish(int))
    async with worker(fleet, flow) as app:
        await app.execute(flow, 1, id="old")
        result = await (await app.fork(flow, "old", from_step="b")).result()
    assert (result.output, steps.ran) == (4, ["a", "b", "c", "b", "c"])


async def test_a_redo_keeps_the_answers_and_keys_of_a_queued_child(fleet):
    keys, spends = [], []

    @action
    def pay(text: str, context: Context) -> str:
        keys.append(context.idempotency_key)
        return text

    model = ScriptedModel(default="said")
    child = Workflow("child", start(str).to(Agent("first", input=str, model=model)).to(pay).finish(str))
    for prompt in "121":
        last = Agent("last", input=str, instructions=prompt, model=model)
        flow = Workflow("flow", start(str).to(child, placement="any_instance").to(last).finish(str))
        async with worker(fleet, flow) as app:
            spends += [result.spend.calls async for result in app.map(flow, ["x"], id="b", on_change="redo")]
    assert (spends, len(keys), len(set(keys))) == ([2, 1, 0], 3, 1)
