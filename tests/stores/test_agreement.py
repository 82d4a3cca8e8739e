"""The SQL stores give the memory store's answer to every call of a random sequence."""

import random
from decimal import Decimal

import pytest
from msgspec import Raw

from quoral.core.errors import QuoralError
from quoral.core.money import Amount, Limit, PoolLimit
from quoral.journal.events import CancelRequested, ExecutionContinued, PauseAnswered, PauseClosed
from quoral.stores.contract import Message, Release, Write
from quoral.stores.memory.database import MemoryDatabase
from quoral.stores.memory.store import MemoryStore
from tests.support.writes import append, call, child, question, started, step, stopped

ROOTS = ["a", "b", "c"]
IDS = [*ROOTS, "a.0", "a.1", "b.0", "b.1"]
KEYS = ["k", "l", "m"]


def some(draw, options):
    return draw.sample(options, draw.choice([0, 0, 1, 2]))


def message(draw):
    event = draw.choice([CancelRequested(1.0), ExecutionContinued(1.0, is_retry=True)])
    return Message(draw.choice(IDS), draw.choice(KEYS), event, draw.random() < 0.5)


def write(draw, id_, row):
    stop = stopped(draw.choice(["finished", "finished", "failed", "paused"]), draw.choice([3.0, 8.0]))
    pauses = (
        question(f"{id_}?", closes_at=draw.choice([None, 5.0])),
        PauseClosed(2.0, "ask", id=f"{id_}?", reason="expired"),
    )
    events = some(draw, [step(), stop, call("0.3"), ExecutionContinued(4.0), *pauses])
    release = Release(draw.random() < 0.3, draw.choice([None, 2.0, 9.0]))
    children = [child(f"{id_}.{n}", id_, is_queued=n == 0) for n in (0, 1)]
    return Write(
        id_,
        row.epoch if row else 1,
        len(row.events) if row else 0,
        events if row else [started(map_id=draw.choice([None, "map"])), *events],
        tuple({id_, id_[0]}),
        consumed=some(draw, KEYS),
        freed=some(draw, KEYS),
        frees_stale_holds=draw.random() < 0.2,
        children=some(draw, children) if id_ in ("a", "b") else (),
        messages=[message(draw) for _ in range(draw.choice([0, 0, 1]))],
        release=release if draw.random() < 0.4 else None,
    )


def random_call(draw, rows):
    id_ = draw.choice([*ROOTS, *rows])
    epoch, now = rows[id_].epoch if id_ in rows else 1, draw.choice([1.0, 6.0, 10.0])
    change, mail, key, force = write(draw, id_, rows.get(id_)), message(draw), draw.choice(KEYS), draw.random() < 0.3
    lines = some(
        draw,
        [PoolLimit("a", Limit(usd=Decimal(2))), PoolLimit("b", Limit(calls=4)), PoolLimit("s", Limit(calls=2), True)],
    )
    answer = Message(id_, "answer", PauseAnswered(now, "ask", id=f"{id_}?", answer=Raw(b"1")))
    weighted = {
        (lambda store: append(store, change)): 12,
        (lambda store: store.claim(id_, force=force)): 3,
        (lambda store: store.claim_ready(["w"], now=now, limit=2)): 2,
        (lambda store: store.reserve(id_, epoch, key, Amount(Decimal("0.4"), 1, 1), lines)): 5,
        (lambda store: store.abandon(id_, epoch)): 1,
        (lambda store: store.post([mail])): 1,
        (lambda store: store.post([answer])): 1,
        (lambda store: store.prune(before=now)): 2,
        (lambda store: store.summaries(with_children=True)): 4,
        (lambda store: store.pauses(now=now)): 1,
        (lambda store: store.next_wake(["w"])): 1,
        (lambda store: store.mail()): 2,
    }
    return draw.choices(list(weighted), list(weighted.values()))[0]


async def outcome_of(pending):
    try:
        return await pending
    except QuoralError as error:
        return type(error), str(error)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("address", ["sqlite", pytest.param("postgres", marks=pytest.mark.fleet)], indirect=True)
async def test_every_store_answers_as_the_memory_store_does(store, other, seed):
    draw, memory = random.Random(seed), MemoryDatabase()
    pairs = [(MemoryStore(memory), owner) for owner in (store, other)]
    for model, _ in pairs:
        await model.open()
    for turn in range(400):
        ask, (model, owner) = random_call(draw, memory.rows), draw.choices(pairs, [4, 1])[0]
        assert await outcome_of(ask(owner)) == await outcome_of(ask(model)), f"seed {seed}, call {turn}"
