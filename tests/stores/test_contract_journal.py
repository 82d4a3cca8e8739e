import asyncio
from decimal import Decimal

import pytest

from quoral.core.error_records import record_error
from quoral.core.errors import LeaseLostError, StoreError
from quoral.core.money import Amount
from quoral.journal.events import CancelRequested, ExecutionContinued
from quoral.stores.contract import ExecutionExistsError, Message, Release, Write
from tests.support.writes import FLOW, Pen, append, call, child, question, started, step, stopped


async def test_events_read_back_equal_and_in_order_from_any_position(store, other):
    events = [started(at=1799999999.1234567), *(step(f"é\\u0000{n}") for n in range(6))]
    pen = await Pen.create(store, "a", *events[1:3], start=events[0])
    await pen.write()
    await pen.write(events[3])
    await pen.write(*events[4:])
    for after in range(9):
        assert await other.read("a", after) == events[after:]
    assert await other.read_many(["a", "unknown"]) == {"a": events}
    assert await other.read_start("a") == events[0]
    assert await other.read_flow(FLOW.digest) == FLOW
    assert (await other.summary("a")).started_at == events[0].at


async def test_unknown_ids_read_as_nothing(store):
    assert await store.read("x") == []
    assert await store.read_many([]) == {}
    assert await store.workflows() == []
    for read in (store.read_start, store.read_flow, store.summary, store.pause, store.claim):
        assert await read("x") is None


async def test_ids_and_names_stay_text(store):
    text = "a'\"; -- :id [now] $1 %s {} \\ 雪"
    await Pen.create(store, text, start=started(text), release=Release(is_ready=True))
    assert list(await store.read_many([text])) == [text]
    assert [claim.execution_id for claim in await store.claim_ready([text], now=0, limit=5)] == [text]


async def test_an_id_is_created_once(store, other):
    outcomes = await asyncio.gather(*(Pen.create(s, "a") for s in (store, other, store)), return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["ExecutionExistsError"] * 2 + ["Pen"]
    assert await store.read("a") == [started()]


async def test_a_stale_owner_can_change_nothing(store, other):
    stale = await Pen.create(store, "a")
    await Pen.create(other, "b")
    assert (await other.claim("a", force=True)).epoch == 2
    message = Message("b", "k", CancelRequested(1.0))
    with pytest.raises(LeaseLostError, match="'a'"):
        await stale.write(call("1"), question("p"), children=[child("c", "a")], messages=[message], release=Release())
    with pytest.raises(LeaseLostError):
        await stale.write()
    summary = await other.summary("a")
    assert (summary.is_held, summary.spend, await other.read("a")) == (True, Amount(), [started()])
    assert (await other.pause("p"), await other.summary("c"), await other.mail()) == (None, None, [])


async def test_a_write_at_the_wrong_position_or_after_a_release_is_refused(store):
    pen = await Pen.create(store, "a", step())
    for position in (1, 3):
        with pytest.raises(LeaseLostError):
            await Pen(store, "a", position=position).write(step())
    await pen.stop("paused")
    with pytest.raises(LeaseLostError):
        await pen.write(step())


async def test_a_refused_write_leaves_the_others_in_its_commit_alone(store, other):
    pens = [await Pen.create(store, f"e{n}") for n in range(20)]
    for n in (3, 4, 17):
        await other.claim(f"e{n}", force=True)
    writes = [*(pen.write(step()) for pen in pens), Pen.create(store, "e0")]
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    refused = {n: type(outcome) for n, outcome in enumerate(outcomes) if outcome}
    assert refused == {3: LeaseLostError, 4: LeaseLostError, 17: LeaseLostError, 20: ExecutionExistsError}
    assert [len(await store.read(pen.id)) for pen in pens] == [1 if n in refused else 2 for n in range(20)]


async def test_a_write_with_thousands_of_children_and_a_large_value_is_whole(store):
    large = step("x" * 3_000_000)
    await Pen.create(store, "a", large, children=[child(f"c{n}", "a", is_queued=True) for n in range(2500)])
    assert len(await store.list_ready(["w"], now=0, limit=5000)) == 2500
    assert await store.read("a", 1) == [large]


async def test_the_status_follows_the_events(store):
    async def row():
        summary = await store.summary("a")
        return summary.status, summary.finish, summary.error, summary.updated_at

    pen = await Pen.create(store, "a")
    assert await row() == ("running", None, None, 1.0)
    await pen.write(stopped("failed", error=record_error(ValueError("no\0good"))), release=Release())
    pen = await Pen.claim(store, "a")
    assert await row() == ("failed", None, "ValueError: no\ufffdgood", 3.0)
    await pen.write(ExecutionContinued(4.0, is_retry=True))
    assert await row() == ("running", None, None, 4.0)
    await pen.write(stopped("finished", 5.0, finish="done"))
    assert await row() == ("finished", "done", None, 5.0)


async def test_spend_adds_up_exactly_in_every_pool_across_owners(store, other):
    await Pen.create(store, "a", *[call("0.1")] * 3, children=[child("c", "a", is_queued=True)])
    pen = await Pen.claim(other, "c")
    pen.pools = ("c", "a")
    await pen.write(call("0.00000001875", is_estimated=True), call(None, tokens=0, outcome="failed"))
    parent, below = await store.summary("a"), await store.summary("c")
    assert parent.spend == Amount(Decimal("0.30000001875"), 40, 4)
    assert below.spend == Amount(Decimal("0.00000001875"), 10, 1)
    assert (parent.is_spend_estimated, parent.has_unpriced_calls) == (True, False)
    await pen.write(call(None))
    assert (await store.summary("a")).has_unpriced_calls


async def test_money_is_never_rounded_down(store):
    await Pen.create(store, "a", call("1e-20"))
    assert (await store.summary("a")).spend.usd == Decimal("1e-12")


async def test_closing_finishes_the_writes_in_flight_and_refuses_later_ones(store, other):
    outcomes = []
    for n in range(50):
        store.append(Write(f"e{n}", 1, 0, [started()], ()), outcomes.append)
    await store.close()
    assert outcomes == [None] * 50
    assert len(await other.summaries(status="interrupted", limit=100)) == 50
    assert not store.is_busy()
    with pytest.raises(StoreError, match="not open"):
        await append(store, Write("late", 1, 0, [started()], ()))


async def test_a_closed_store_opens_again_on_another_event_loop(store):
    async def carry_on():
        await store.open()
        await (await Pen.claim(store, "a")).write(step())
        events = await store.read("a")
        await store.close()
        return events

    await Pen.create(store, "a")
    await store.close()
    assert await asyncio.to_thread(asyncio.run, carry_on()) == [started(), step()]
