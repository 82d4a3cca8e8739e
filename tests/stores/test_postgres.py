import asyncio
import logging
import signal
import traceback
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import asyncpg
import pytest

from quoral.core.errors import StoreError
from quoral.stores.address import store_at
from quoral.stores.contract import Release
from quoral.stores.postgres import connections, function, keeper
from tests.support.servers import Postgres, free_port, shared
from tests.support.writes import Pen, call, child, eventually, started, step

pytestmark = [pytest.mark.fleet, pytest.mark.parametrize("address", ["postgres"], indirect=True)]


@pytest.fixture
def schema(address):
    return address.rpartition("=")[2]


@pytest.fixture
async def admin(schema):
    connection = await asyncpg.connect(shared(Postgres).address, server_settings={"search_path": schema})
    yield connection
    connection.terminate()


async def test_a_commit_whose_answer_is_lost_takes_effect_once(store, monkeypatch):
    fetchval, sent = asyncpg.Connection.fetchval, []

    async def lose_every_other_answer(connection, query, *arguments):
        answer = await fetchval(connection, query, *arguments)
        sent.append(query)
        if sent.count(function.CALL) % 2:
            raise ConnectionResetError
        return answer

    monkeypatch.setattr(asyncpg.Connection, "fetchval", lose_every_other_answer)
    pen = await Pen.create(store, "a")
    await pen.write(call("0.5"), release=Release(is_ready=True))
    [claim] = await store.claim_ready(["w"], now=0, limit=1)
    assert (claim.epoch, claim.events) == (2, [started(), call("0.5")])
    assert (await store.summary("a")).spend.usd == Decimal("0.5")
    assert sent == [function.CALL] * 6


async def test_writes_ride_out_a_crash_of_the_server(store):
    async def write_steps(pen):
        for n in range(150):
            await pen.write(step(n))

    pens = [await Pen.create(store, f"e{n}") for n in range(5)]
    writing = asyncio.gather(*map(write_steps, pens))
    await store.read("e0")
    shared(Postgres).stop(signal.SIGQUIT)
    await asyncio.to_thread(shared(Postgres).start)
    await writing
    for pen in pens:
        assert await store.read(pen.id, 1) == [step(n) for n in range(150)]


async def test_a_claim_that_fails_in_a_long_outage_strands_nothing(store, monkeypatch):
    await Pen.create(store, "a", release=Release(is_ready=True))

    async def fail(*_):
        raise ConnectionResetError

    with monkeypatch.context() as patch:
        patch.setattr(connections, "OUTAGE_SECONDS", 0)
        patch.setattr(asyncpg.Connection, "fetch", fail)
        with pytest.raises(StoreError, match="cannot be reached"):
            await store.claim("a")
    assert await eventually(lambda: store.list_ready(["w"], now=0, limit=1)) == ["a"]


async def test_a_claim_passes_over_a_row_that_another_has_locked(store, admin):
    await Pen.create(store, "a", children=[child(name, "a", is_queued=True) for name in ("locked", "free")])
    async with admin.transaction():
        await admin.execute("SELECT FROM executions WHERE id = 'locked' FOR UPDATE")
        assert [claim.execution_id for claim in await store.claim_ready(["w"], now=0, limit=1)] == ["free"]


async def test_an_owner_whose_lease_ran_out_does_not_rob_itself(store, admin):
    pen = await Pen.create(store, "a")
    await eventually(lambda: admin.fetchval("SELECT now() > pg_postmaster_start_time() + interval '3 s'"))
    await admin.execute("UPDATE owners SET expires_at = 1")
    assert await store.claim_ready(["w"], now=0, limit=1) == []
    await pen.write(step())


async def test_a_write_too_large_to_send_is_refused_alone(store, monkeypatch):
    monkeypatch.setattr(function, "MAX_BATCH_BYTES", 10_000)
    writes = (Pen.create(store, f"e{n}", step("x" * size)) for n, size in enumerate([1, 6000, 6000, 10_000]))
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert [isinstance(outcome, StoreError) for outcome in outcomes] == [False, False, False, True]


async def test_a_release_is_announced_to_listeners(store, admin, schema):
    heard = asyncio.Queue()
    await admin.add_listener(schema, lambda *notice: heard.put_nowait(notice[-1]))
    await Pen.create(store, "a", release=Release())
    assert (await heard.get()).endswith(" work")


async def test_it_keeps_to_its_own_schema_and_refuses_a_newer_or_foreign_one(new_owner, admin):
    await (await new_owner()).close()
    assert await admin.fetchval("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 0
    await admin.execute("UPDATE quoral_format SET version = version + 1")
    with pytest.raises(StoreError, match=r"newer.*Upgrade Quoral"):
        await new_owner()
    await admin.execute("DROP TABLE quoral_format")
    with pytest.raises(StoreError, match="not a Quoral store"):
        await new_owner()


async def test_a_role_that_owns_only_the_schema_is_enough(address, admin, schema):
    await admin.execute(f"CREATE ROLE {schema} LOGIN PASSWORD 'a/b@c'; CREATE SCHEMA AUTHORIZATION {schema}")
    limited = f"postgresql://{schema}:a%2Fb%40c@{address.partition('@')[2]}"
    store = store_at(limited, lease=timedelta(seconds=30))
    await store.open()
    await Pen.create(store, "a")
    assert await store.read("a") == [started()]
    await store.close()


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("tester:", "tester:x", "password authentication failed"),
        ("/postgres?", "/absent?", "does not exist"),
        (":{port}/", ":{closed}/", "cannot be reached"),
        ("?schema", "?sslmode=maybe&schema", "sslmode"),
    ],
)
async def test_a_failure_to_connect_names_its_cause_and_no_password(address, right, wrong, cause, caplog):
    caplog.set_level(logging.DEBUG)
    server = shared(Postgres)
    address = address.replace(right.format(port=server.port), wrong.format(closed=free_port()))
    with pytest.raises(StoreError, match=cause) as caught:
        await store_at(address, lease=timedelta(seconds=30)).open()
    assert server.password not in "".join(traceback.format_exception(caught.value)) + caplog.text


async def test_owners_get_time_to_renew_however_long_the_recovery_from_a_crash_took(new_owner, admin):
    await Pen.create(first := await new_owner(), "a")
    await first.close()
    await admin.execute("INSERT INTO owners SELECT owner, date_part('epoch', now()) FROM executions")
    shared(Postgres).stop(signal.SIGQUIT)
    await asyncio.to_thread(shared(Postgres).start)
    await asyncio.sleep(function.RESTART_GRACE_SECONDS)  # As if it had taken no connections for this long.
    store = await new_owner()
    assert await store.claim("a") is None
    assert await eventually(lambda: store.claim("a"))


async def test_a_store_that_gave_up_on_its_server_works_again_when_it_is_back(store, monkeypatch):
    pen = await Pen.create(store, "a")
    store.give_up_if_unreachable()
    await pen.write(step())
    with shared(Postgres).away(is_silent=False), monkeypatch.context() as patch:
        patch.setattr(keeper, "SILENCE_SECONDS", 0)
        writing = asyncio.create_task(pen.write(step()))
        await asyncio.sleep(0)
        store.give_up_if_unreachable()
        with pytest.raises(StoreError, match="stopped waiting"):
            await writing

    async def read():
        with suppress(StoreError):
            return await store.read("a")

    assert await eventually(read) == [started(), step()]


async def test_a_large_write_is_compressed_by_the_quick_method(store, admin):
    await Pen.create(store, "a", *[step()] * 500)
    assert await admin.fetchval("SELECT pg_column_compression(events) FROM chunks") == "lz4"
