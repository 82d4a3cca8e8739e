"""An execution's id and flow can change, and its indexes follow."""

from quoral.journal.index import map_pool
from quoral.stores.contract import StoredFlow
from tests.support.writes import Pen, call, child, question, started


async def test_a_renamed_root_takes_its_tree_pauses_and_spend_and_leaves_its_map(store):
    start = started(map_id="batch", tags={"customer": "acme"})
    pen = await Pen.create(store, "row", start=start, pools=("row", map_pool("batch")))
    await pen.write(call("0.5"), question("pause"), children=[child("below", "row")])
    assert not await store.rename("row", "old")
    await pen.stop("finished")
    assert not await store.rename("row", "below")
    assert await store.rename("row", "old")

    [old], below, pause = (
        await store.summaries(tags=start.tags),
        await store.summary("below"),
        await store.pause("pause"),
    )
    assert (old.id, old.root_id, old.map_id, old.spend.calls) == ("old", "old", None, 1)
    assert (below.root_id, below.parent_id, pause.root_id, pause.execution_id) == ("old",) * 4
    assert (await store.spent(map_pool("batch"))).calls == 1
    await Pen.create(store, "row")
    assert (await store.summary("row")).spend.calls == 0


async def test_work_is_claimed_by_the_flow_that_it_runs_under_now(store):
    for id, wake_at in (("stays", 5.0), ("moves", 9.0)):
        pen = await Pen.create(store, id)
        await pen.write(flow=StoredFlow("next", b"{}") if id == "moves" else None)
        await pen.stop("waiting", wake_at=wake_at)

    assert await store.list_ready(None, now=10, limit=9) == ["stays", "moves"]
    assert await store.next_wake(["w"], after=5.0) == await store.next_wake(["w"], flows=["next"]) == 9.0
    assert [claim.execution_id for claim in await store.claim_ready(["w"], now=10, limit=9, flows=["next"])] == [
        "moves"
    ]
    assert (await store.summary("moves")).flow == "next"
