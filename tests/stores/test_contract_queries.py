from decimal import Decimal

from msgspec import Raw

from quoral.core.money import Amount, Limit, PoolLimit
from quoral.journal.events import ExecutionContinued, PauseAnswered, PauseClosed
from quoral.journal.index import map_pool
from quoral.stores.contract import Message, Release, StoredPause
from tests.support.writes import Pen, call, child, question, started, stopped


def ids(rows):
    return [row.id for row in rows]


async def ended(store, execution_id, *events, at=3.0, status="finished", **options):
    await Pen.create(store, execution_id, *events, stopped(status, at), release=Release(), **options)


async def test_summaries_come_newest_first_filtered_and_paged(store):
    await ended(store, "z", start=started("v", map_id="m"))
    await Pen.create(store, "y", children=[child("c", "y", workflow="u")])
    await Pen.create(store, "x", release=Release())
    await ended(store, "w", status="failed")
    assert ids(await store.summaries()) == ["w", "x", "y", "z"]
    assert ids(await store.summaries(with_children=True, before="w", limit=2)) == ["x", "c"]
    assert ids(await store.summaries(workflow="v")) == ids(await store.summaries(map_id="m")) == ["z"]
    assert ids(await store.summaries(status="running")) == ["y"]
    assert ids(await store.summaries(status="interrupted")) == ["x"]
    assert await store.summaries(before="unknown") == []
    assert await store.workflows() == ["u", "v", "w"]


async def test_pauses_list_what_can_be_answered_oldest_first(store):
    await Pen.create(store, "a", question("z"), question("y", closes_at=5.0), children=[child("c", "a", workflow="v")])
    await Pen.create(store, "b", question("x"))
    await Pen(store, "c", position=1).write(question("w"))
    assert ids(await store.pauses(now=4.0)) == ["z", "y", "x", "w"]
    assert ids(await store.pauses(now=5.0, root_id="a")) == ["z", "w"]
    assert ids(await store.pauses(now=5.0, after="y", limit=1)) == ["x"]
    assert await store.pause("w") == StoredPause(
        id="w",
        execution_id="c",
        root_id="a",
        workflow="v",
        path="ask",
        name="ask",
        input=question("w").input,
        schema=question("w").schema,
        opened_at=2.0,
        closes_at=None,
        state="open",
    )


async def test_a_pause_follows_its_events_and_can_open_again(store):
    pen, states = await Pen.create(store, "a"), []
    answered, invalid = (
        PauseAnswered(3.0, "ask", id="p", answer=Raw(b"1")),
        PauseClosed(3.0, "ask", id="p", reason="invalid"),
    )
    for event in (question("p"), answered, invalid, question("p", closes_at=9.0)):
        await pen.write(event)
        states.append(((await store.pause("p")).state, len(await store.pauses(now=0))))
    assert states == [("open", 1), ("answered", 0), ("invalid", 0), ("open", 1)]
    assert (await store.pause("p")).closes_at == 9.0


async def test_prune_deletes_whole_ended_trees_and_spares_the_rest(store):
    await ended(store, "old", call("1"), question("p"), children=[child("old/c", "old")])
    await Pen(store, "old/c", position=1).stop("cancelled")
    await ended(store, "recent", at=100.0)
    await ended(store, "paused", status="paused")
    await ended(store, "busy below", children=[child("queued", "busy below", is_queued=True)])
    await ended(store, "retried", status="failed")
    await store.post([Message("retried", "k", ExecutionContinued(1.0, is_retry=True))])
    await ended(store, "m:0", start=started(map_id="m"))
    await ended(store, "m:1", start=started(map_id="m"), status="interrupted")
    await ended(store, "foreign", start=started("v"))
    assert await store.prune(before=100.0, dry_run=True) == 2
    assert await store.prune(before=100.0, workflow="w") == 1
    left = ids(await store.summaries(with_children=True))
    assert left == ["foreign", "m:1", "m:0", "retried", "queued", "busy below", "paused", "recent"]
    assert (await store.read("old/c"), await store.pause("p")) == ([], None)
    await Pen.create(store, "old")
    assert ((await store.summary("old")).spend, await store.read("old")) == (Amount(), [started()])


async def test_a_maps_spend_lasts_until_its_last_row_is_pruned(store):
    for n, at in enumerate((3.0, 30.0)):
        await ended(store, f"m:{n}", call("0.5"), at=at, start=started(map_id="m"), pools=(f"m:{n}", map_pool("m")))
    pen, line = await Pen.create(store, "m", call("2")), PoolLimit(map_pool("m"), Limit(usd=Decimal(1)))
    assert await store.prune(before=10.0) == 1
    assert await pen.reserve("k", Amount(Decimal("0.1")), line)
    assert await store.prune(before=40.0) == 1
    assert await pen.reserve("k", Amount(Decimal(1)), line) is None
    assert (await store.summary("m")).spend.usd == 2


async def test_a_maps_pauses_are_those_of_its_rows_and_their_children(store):
    await Pen.create(store, "m:0", question("z"), start=started(map_id="m"), children=[child("c", "m:0")])
    await Pen.create(store, "n:0", question("y"), start=started(map_id="n"))
    await Pen.create(store, "m", question("x"))
    await Pen(store, "c", position=1).write(question("w"))
    assert ids(await store.pauses(now=0, map_id="m")) == ["z", "w"]
    assert ids(await store.pauses(now=0, map_id="m", after="z", limit=1)) == ["w"]
    assert await store.pauses(now=0, map_id="unknown") == []


async def test_a_pause_shows_the_answer_that_was_last_refused(store):
    pen = await Pen.create(store, "a", question("p"))
    for refused in ({"refused_answer": Raw(b'"x"'), "refusal": "not a \0 number"}, {}):
        await pen.write(asked := question("p", **refused))
        [pause] = await store.pauses(now=0)
        assert (pause.refused_answer, pause.refusal) == (asked.refused_answer, asked.refusal)
