"""Children that fill a worker never keep their own parent from running."""

import asyncio

import pytest

from quoral import App, QuoralError, Workflow, action, seconds, start
from quoral.testing import VirtualClock


@action
async def hang_unless_first(number: int) -> int:
    if number:
        await asyncio.Event().wait()
    return number


leaf = Workflow("leaf", start(int).to(hang_unless_first).finish(int))


def tree(**join):
    launch = start(list[int]).for_each(leaf, placement="any_instance").join_quorum(min=1, **join)
    return Workflow(
        "root", start(list[int]).to(Workflow("middle", launch.finish(int)), placement="any_instance").finish(int)
    )


@pytest.mark.parametrize("store", ["memory", "sqlite:///{}/runs.db"])
async def test_a_deadline_ends_more_hung_children_than_there_are_places(store, tmp_path):
    async with App(store=store.format(tmp_path), clock=VirtualClock(autojump=True)) as app:
        with pytest.raises(QuoralError, match="deadline"):
            await app.execute(tree(deadline=seconds(30)), [1] * 14)
        assert all(row.status.has_ended for row in await app.store.summaries(with_children=True))


async def test_a_quorum_is_decided_while_its_losers_hang():
    async with App(store="memory") as app:
        assert (await app.execute(tree(), [1] * 5 + [0] + [1] * 20)).output == 0
