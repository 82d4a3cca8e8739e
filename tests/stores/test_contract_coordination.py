import asyncio

import pytest
from msgspec import Raw

from quoral.core.errors import LeaseLostError, PauseClosedError
from quoral.journal.events import CancelRequested, ExecutionContinued, PauseAnswered, PauseClosed
from quoral.stores.contract import Message, Release
from tests.support.writes import Pen, child, eventually, question, started, step, stopped


def note(to, key, wakes=True):
    return Message(to, key, CancelRequested(1.0), wakes)


def retry(to):
    return Message(to, "retry", ExecutionContinued(1.0, is_retry=True))


def answer(pause_id, at=3.0, key="answer"):
    return Message("a", key, PauseAnswered(at, "ask", id=pause_id, answer=Raw(b"true")))


async def ready(store, now=0.0):
    return await store.list_ready(["w"], now=now, limit=100)


async def test_a_live_owners_execution_is_taken_only_by_force(store, other):
    await Pen.create(store, "a", step())
    assert (await store.claim("a"), await other.claim("a"), await ready(other)) == (None, None, [])
    claim = await other.claim("a", force=True)
    assert (claim.epoch, claim.events) == (2, [started(), step()])


async def test_another_owner_sees_the_same_data_and_is_alive_only_while_it_is_open(store):
    another = store.another()
    await another.open()
    await Pen.create(another, "a", step())
    owner = another.owner_id()
    assert owner != store.owner_id() and await store.is_alive(owner) and not await store.is_alive("nobody")
    await another.close()
    assert not await store.is_alive(owner)
    assert await store.read("a") == [started(), step()]


async def test_a_closed_owners_executions_are_interrupted_and_ready(store, other):
    await Pen.create(store, "a", children=[child("inline", "a")])
    await store.close()
    summary = await other.summary("a")
    assert (summary.status, summary.is_held, summary.is_ready) == ("interrupted", False, True)
    assert [claim.execution_id for claim in await other.claim_ready(["w"], now=0, limit=9)] == ["a"]
    assert (await other.claim("inline")).epoch == 2


async def test_abandoning_needs_the_epoch_and_makes_an_execution_ready(store):
    pen = await Pen.create(store, "a")
    await store.abandon("a", 2)
    assert await ready(store) == []
    await store.abandon("a", 1)
    assert await ready(store) == ["a"]
    with pytest.raises(LeaseLostError):
        await pen.write(step())


async def test_a_cancelled_claim_strands_nothing(store):
    await Pen.create(store, "a", release=Release(is_ready=True))
    claiming = asyncio.ensure_future(store.claim("a"))
    await asyncio.sleep(0)
    if claiming.cancel():
        await asyncio.wait([claiming])
        await store.post([])
    assert await ready(store) == (["a"] if claiming.cancelled() else [])


async def test_each_way_of_being_ready_is_found_oldest_first(store, other):
    for name, release in [("due", Release(wake_at=10.0)), ("idle", Release()), ("asked", Release(is_ready=True))]:
        await Pen.create(store, name, stopped("paused"), release=release)
    await Pen.create(store, "ended", stopped("finished"), release=Release(is_ready=True, wake_at=1.0))
    await Pen.create(store, "parent", children=[child("queued", "parent", is_queued=True), child("inline", "parent")])
    await Pen(store, "inline", position=1).stop("paused", is_ready=True, wake_at=1.0)
    await Pen.create(store, "foreign", start=started("v"), release=Release(is_ready=True, wake_at=2.0))
    assert await ready(other, now=9.9) == ["asked", "queued"]
    assert [await other.next_wake(["w"], root_id=root) for root in (None, "due", "idle")] == [10.0, 10.0, None]
    await store.post([note("idle", "quiet", wakes=False), note("parent", "held")])
    assert await ready(other, now=10.0) == ["due", "asked", "queued"]
    await store.post([note("idle", "loud"), note("inline", "loud"), note("asked", "loud")])
    assert await ready(other, now=10.0) == ["due", "idle", "asked", "queued", "inline"]

    async def take(**options):
        return [claim.execution_id for claim in await other.claim_ready(["w"], now=10.0, **options)]

    assert await take(limit=9, root_id="parent") == ["queued", "inline"]
    assert [await take(limit=2), await take(limit=2), await take(limit=2)] == [["due", "idle"], ["asked"], []]
    assert await other.next_wake(["w"]) is None


async def test_competing_claims_never_take_the_same_execution(store, new_owner):
    await Pen.create(store, "a", children=[child(f"c{n}", "a", is_queued=True) for n in range(120)])

    async def drain(owner):
        taken = []
        while claims := await owner.claim_ready(["w"], now=0, limit=7):
            taken += claims
        return taken

    owners = [store, await new_owner(), await new_owner()]
    claims = [claim for taken in await asyncio.gather(*map(drain, owners * 2)) for claim in taken]
    assert sorted(claim.execution_id for claim in claims) == sorted(f"c{n}" for n in range(120))
    assert {claim.epoch for claim in claims} == {1}


async def test_a_child_is_created_once_and_before_its_messages(store):
    queued = child("c", "root", "a", is_queued=True)
    pen = await Pen.create(store, "a", children=[queued], messages=[note("c", "first")])
    summary = await store.summary("c")
    assert (summary.status, summary.root_id, summary.parent_id, summary.is_held) == ("queued", "root", "a", False)
    claim = await store.claim("c")
    assert (claim.epoch, claim.events, claim.mail) == (1, [queued.started], [note("c", "first")])
    await Pen(store, "c", position=1).stop("finished")
    await pen.write(children=[queued])
    assert ((await store.summary("c")).status, len(await store.read("c"))) == ("finished", 2)


async def test_mail_keeps_its_order_and_keys_and_goes_to_the_holder(store, other):
    pen = await Pen.create(store, "a")
    await Pen.create(store, "b")
    await other.post([note("b", "z"), note("a", "y"), note("unknown", "k"), note("a", "x")])
    await other.post([note("a", "y", wakes=False)])
    assert await store.mail() == [note("b", "z"), note("a", "y"), note("a", "x")]
    assert await other.mail() == []
    await pen.write(consumed=["y", "absent"])
    assert await store.mail() == [note("b", "z"), note("a", "x")]


async def test_an_ended_execution_keeps_only_a_retry_and_what_follows_it(store):
    pen = await Pen.create(store, "a")
    await store.post([note("a", "before")])
    await pen.stop("failed")
    await store.post([note("a", "late")])
    assert await ready(store) == []
    await store.post([retry("a"), note("a", "after")])
    [claim] = await store.claim_ready(["w"], now=0, limit=1)
    assert claim.mail == [retry("a"), note("a", "after")]
    await Pen(store, "a", claim.epoch, 2).write(consumed=["retry"], release=Release())
    assert (await ready(store), (await store.summary("a")).status) == ([], "failed")


async def test_a_retry_asked_for_while_running_outlives_the_end(store):
    pen = await Pen.create(store, "a")
    await store.post([note("a", "before"), retry("a"), note("a", "after")])
    await pen.stop("failed")
    assert (await store.claim("a")).mail == [retry("a"), note("a", "after")]


async def test_the_first_answer_wins(store, other):
    await Pen.create(store, "a", question("p"))
    posts = (owner.post([answer("p", key=str(n))]) for n, owner in enumerate([store, other] * 3))
    outcomes = await asyncio.gather(*posts, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["NoneType"] + ["PauseClosedError"] * 5
    assert (len(await store.mail()), (await store.pause("p")).state) == (1, "answered")


@pytest.mark.parametrize("refused", [answer("timed", at=5.0), answer("withdrawn"), answer("unknown"), answer("open")])
async def test_a_refused_answer_takes_its_whole_post_with_it(store, refused):
    pauses = question("open"), question("timed", closes_at=5.0), question("withdrawn")
    await Pen.create(store, "a", *pauses, PauseClosed(2.0, "ask", id="withdrawn", reason="withdrawn"))
    with pytest.raises(PauseClosedError):
        await store.post([note("a", "k"), answer("open", key="first"), refused])
    assert (await store.mail(), (await store.pause("open")).state) == ([], "open")


async def test_watchers_hear_of_their_own_and_other_owners_doings(store, other):
    pen, heard = await Pen.create(store, "a"), {store: [], other: []}
    stops = [owner.watch(topics.append) for owner, topics in heard.items()]

    async def all_heard(topic):
        return all(topic in topics for topics in heard.values())

    await store.post([note("a", "k", wakes=False)])
    await eventually(lambda: all_heard("mail"))
    await pen.stop("paused")
    await eventually(lambda: all_heard("work"))
    stops[0]()
    heard[store].clear()
    await store.post([note("a", "l")])
    await asyncio.sleep(0)
    assert heard[store] == []


async def test_only_what_a_dead_owner_held_is_listed_as_abandoned(store, other):
    await Pen.create(store, "held")
    await Pen.create(store, "released", release=Release(is_ready=True))
    await Pen.create(other, "orphan", children=[child("below", "orphan")])
    await other.close()
    assert await store.list_abandoned(["w"], limit=5) == ["orphan"]
    assert await store.list_abandoned(["v"], limit=5) == []


async def test_waiting_parents_can_be_claimed_past_all_other_ready_work(store):
    await Pen.create(store, "new", release=Release(is_ready=True))
    for name, status, wake_at in [("paused", "paused", 1.0), ("due", "waiting", 5.0), ("later", "waiting", 9.0)]:
        await (await Pen.create(store, name)).stop(status, wake_at=wake_at)
    await (await Pen.create(store, "addressed")).stop("waiting")
    await store.post([Message("addressed", "key", CancelRequested(1.0))])
    claims = await store.claim_ready(["w"], now=5.0, limit=9, only_waiting=True)
    assert [claim.execution_id for claim in claims] == ["due", "addressed"]
    assert await store.next_wake(["w"], only_waiting=True) == 9.0
