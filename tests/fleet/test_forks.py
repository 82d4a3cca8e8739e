"""A fork goes on under leases and under Temporal."""

import pytest

from quoral import Workflow, start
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
