"""A damaged record stops its own execution and no other, and that execution can be cancelled and pruned."""

import asyncio
import sqlite3
from contextlib import closing
from math import inf

import asyncpg
import pytest

from quoral import App, FlowChangedError, Question, StepFailedError, StoreError, Workflow, start
from quoral.journal.events import CancelRequested
from quoral.stores.contract import Message
from tests.support.servers import Postgres, shared
from tests.support.writes import Pen

pytestmark = pytest.mark.parametrize(
    "address", ["sqlite", pytest.param("postgres", marks=pytest.mark.fleet)], indirect=True
)

asking = Workflow("asking", start(str).to(Question("go", input=str, output=bool)).finish(bool))
parent = Workflow("parent", start(str).to(asking, placement="any_instance").finish(bool))

ITS_CHUNKS = "execution = (SELECT number FROM executions WHERE id = '{}')"
JOURNAL_DAMAGE = {
    "all": f"UPDATE chunks SET events = 'rubbish' WHERE {ITS_CHUNKS}",
    "end": f"UPDATE chunks SET events = '[]' WHERE {ITS_CHUNKS} AND position > 0",
    "end lost": f"DELETE FROM chunks WHERE {ITS_CHUNKS} AND position > 0",
    "start lost": f"DELETE FROM chunks WHERE {ITS_CHUNKS} AND position = 0",
}
DAMAGE = JOURNAL_DAMAGE | {"inbox": "UPDATE inbox SET event = 'rubbish' WHERE recipient = '{}'"}


@pytest.fixture
def sql(address):
    async def run(statement):
        if address.startswith("sqlite"):
            with closing(sqlite3.connect(address.removeprefix("sqlite:///"), isolation_level=None)) as connection:
                return connection.execute(statement).fetchall()
        settings = {"search_path": address.rpartition("=")[2]}
        connection = await asyncpg.connect(shared(Postgres).address, server_settings=settings)
        try:
            return await connection.fetch(statement)
        finally:
            await connection.close()

    return run


@pytest.fixture
async def app(address):
    async with App(store=address, workflows=[parent]) as app:
        yield app


async def pause_twice(app, workflow, id):
    """Leave an execution paused, with a journal of several chunks."""
    [pause] = (await app.execute(workflow, id, id=id)).pauses
    pen = await Pen.claim(app.store, id)
    await pen.stop("paused", at=app.clock.time())
    return pause


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_worker_runs_the_others_and_the_damaged_one_can_be_removed(app, sql, damage, caplog):
    for name in ("bad", "good"):
        await app.answer((await pause_twice(app, asking, name)).id, True)
    await sql(DAMAGE[damage].format("bad"))
    worker = asyncio.create_task(app.serve(stop=(stop := asyncio.Event())))
    assert (await app.handle("good").result()).output is True
    bad = await app.store.summary("bad")
    assert (bad.status, bad.is_held, bad.is_ready, "cannot be read" in bad.error) == ("interrupted", False, False, True)
    assert caplog.text.count("a record of execution 'bad' cannot be read") == 1
    assert (await app.cancel("bad")).status == "cancelled"
    stop.set()
    await worker
    assert await app.store.prune(before=inf) == 2
    assert await sql("SELECT * FROM chunks") == await sql("SELECT * FROM inbox") == []


async def test_a_corrupt_message_holds_up_no_other_mail(store, sql, caplog):
    for name in ("bad", "good"):
        await Pen.create(store, name)
        await store.post([Message(name, "key", CancelRequested(1.0))])
    await sql(DAMAGE["inbox"].format("bad"))
    for _ in range(2):
        assert [message.to for message in await store.mail()] == ["good"]
    assert caplog.text.count("'bad' cannot be read") == 1


@pytest.mark.parametrize("damaged", ["root", "child", "both"])
async def test_cancelling_a_damaged_tree_ends_all_of_it(app, sql, damaged):
    await pause_twice(app, parent, "root")
    child = (await app.store.summaries(with_children=True))[0].id
    for id in {"root": ["root"], "child": [child], "both": ["root", child]}[damaged]:
        await sql(DAMAGE["all"].format(id))
    assert (await app.cancel("root")).status == "cancelled"
    assert [row.status for row in await app.store.summaries(with_children=True)] == ["cancelled"] * 2
    assert await app.pauses() == []
    assert await sql("SELECT * FROM chunks WHERE events = 'rubbish'")
    assert await app.store.prune(before=inf) == 1


async def test_a_parent_hears_that_its_damaged_child_was_cancelled(app, sql):
    await app.execute(parent, "ok?", id="root")
    child = (await app.store.summaries(with_children=True))[0].id
    await sql(DAMAGE["all"].format(child))
    await app.cancel(child)
    with pytest.raises(StepFailedError, match="was cancelled"):
        await app.execute(parent, "ok?", id="root")


@pytest.mark.parametrize("damage", JOURNAL_DAMAGE)
async def test_lost_steps_never_run_again(app, sql, damage):
    await pause_twice(app, asking, "bad")
    await sql(DAMAGE[damage].format("bad"))
    with pytest.raises(StoreError, match="cancel that execution"):
        await app.execute(asking, "bad", id="bad")
    await app.cancel("bad")
    with pytest.raises(FlowChangedError):
        await app.execute(asking, "bad", id="bad", retry=True)
