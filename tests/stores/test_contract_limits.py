import asyncio
from decimal import Decimal

import pytest

from quoral.core.errors import LeaseLostError
from quoral.core.money import Amount, Limit, PoolLimit, Refusal
from tests.support.writes import Pen, call

DOLLAR = PoolLimit("a", Limit(usd=Decimal(1)))
ONE_SLOT = PoolLimit("slots", Limit(calls=1), lapses=True)
SLOT = Amount(calls=1)


def usd(amount):
    return Amount(Decimal(amount), 10, 1)


async def test_competing_reservations_never_pass_a_limit(new_owner):
    pens = [await Pen.create(await new_owner(), f"e{n}") for n in range(3)]
    refusals = await asyncio.gather(*(pen.reserve(f"k{n}", usd("0.1"), DOLLAR) for n in range(10) for pen in pens))
    assert refusals.count(None) == 10
    assert set(refusals) == {None, Refusal(DOLLAR, Limit(usd=Decimal(1)), may_free=True)}


async def test_a_hold_turns_into_spend_in_one_write(store):
    pen = await Pen.create(store, "a")
    assert await pen.reserve("k", usd("0.9"), DOLLAR) is None
    await pen.write(call("0.25"), freed=["k", "absent"])
    assert await pen.reserve("l", usd("0.76"), DOLLAR) == Refusal(DOLLAR, Limit(usd=Decimal("0.75")), may_free=False)
    assert await pen.reserve("l", usd("0.75"), DOLLAR) is None


async def test_a_reservation_holds_on_all_its_lines_or_none(store):
    pen, tokens = await Pen.create(store, "a"), PoolLimit("map", Limit(tokens=9, calls=5))
    assert await pen.reserve("k", usd("1"), DOLLAR, tokens, ONE_SLOT) == Refusal(tokens, tokens.limit, may_free=False)
    assert await pen.reserve("l", usd("1"), DOLLAR, ONE_SLOT) is None


async def test_a_key_or_a_pool_named_twice_is_held_once(store):
    pen, huge = await Pen.create(store, "a"), PoolLimit("a", Limit(usd=Decimal("1e30")))
    for _ in range(2):
        assert await pen.reserve("k", usd("0.6"), DOLLAR, huge, DOLLAR) is None
    assert await pen.reserve("l", usd("0.4"), DOLLAR) is None


async def test_a_dead_owners_money_stays_held_and_its_slots_lapse(store, other):
    dead, live = await Pen.create(store, "a"), await Pen.create(other, "b")
    await dead.reserve("k", usd("0.6"), DOLLAR, ONE_SLOT)
    assert (await live.reserve("slot", SLOT, ONE_SLOT)).may_free
    await store.close()
    assert await live.reserve("slot", SLOT, ONE_SLOT) is None
    heir = await Pen.claim(other, "a")
    assert await heir.reserve("l", usd("0.4"), DOLLAR) is None
    assert await live.reserve("k", usd("0.5"), DOLLAR) == Refusal(DOLLAR, Limit(usd=Decimal("0.4")), may_free=True)
    await heir.write(frees_stale_holds=True)
    assert await live.reserve("k", usd("0.61"), DOLLAR) == Refusal(DOLLAR, DOLLAR.limit, may_free=True)


async def test_a_release_frees_every_hold(store):
    first, second = await Pen.create(store, "a"), await Pen.create(store, "b")
    await first.reserve("k", usd("1"), DOLLAR)
    await first.stop("paused")
    assert await second.reserve("k", usd("1"), DOLLAR) is None


async def test_a_stale_owner_cannot_reserve(store, other):
    stale = await Pen.create(store, "a")
    await other.claim("a", force=True)
    with pytest.raises(LeaseLostError):
        await stale.reserve("k", SLOT, ONE_SLOT)


async def test_a_rate_is_shared_refills_and_takes_refunds(store, other):
    assert [await owner.pace("p", 1, 120, now=50.0) for owner in (store, other) * 2] == [0, 0, 0.5, 1]
    assert await store.pace("p", -1, 120, now=50.0) == 0
    assert await store.pace("p", 1, 120, now=50.5) == 0.5
    assert [await store.pace("p", 2, 120, now=9000.0) for _ in range(2)] == [0, 1]


async def test_a_booking_larger_than_the_bucket_makes_the_next_one_wait(store):
    assert [await store.pace("p", 100, 600, now=0.0) for _ in range(3)] == [0, 10, 20]
