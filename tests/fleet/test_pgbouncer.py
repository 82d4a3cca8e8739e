import asyncio

import asyncpg
import pytest

from quoral import App, StoreError
from tests.support.servers import PgBouncer, Postgres, shared
from tests.support.writes import Pen, eventually, started, step

pytestmark = pytest.mark.fleet


async def tables_in(schema):
    admin = await asyncpg.connect(shared(Postgres).address)
    try:
        return await admin.fetchval("SELECT count(*) FROM pg_tables WHERE schemaname = $1", schema)
    finally:
        await admin.close()


async def test_session_mode_works_and_keeps_each_store_in_its_own_schema():
    for _ in range(2):  # The second store gets the server connections that the first has used.
        address = shared(PgBouncer).fresh_address("session")
        async with App(store=address) as app, App(store=address) as other:
            assert await app.store.exists()
            await asyncio.gather(*(Pen.create(app.store, f"e{n}", step()) for n in range(20)))
            assert await other.store.read("e7") == [started(), step()]
            assert await other.store.claim("e7") is None
        assert await tables_in(address.rpartition("=")[2]) > 0
    assert await tables_in("public") == 0


async def test_an_owner_goes_on_after_the_pooler_restarts():
    async with App(store=shared(PgBouncer).fresh_address("session")) as app:
        pen = await Pen.create(app.store, "a")
        shared(PgBouncer).stop()
        await asyncio.to_thread(shared(PgBouncer).start)
        await pen.write(step())
        assert await eventually(lambda: app.store.read("a", 1)) == [step()]


@pytest.mark.parametrize("mode", ["transaction", "statement"])
async def test_a_mode_that_shares_connections_is_refused_by_name(mode):
    address = shared(PgBouncer).fresh_address(mode)
    for attempt in (App(store=address).__aenter__, App(store=address).store.exists) * 2:
        with pytest.raises(StoreError, match=rf"{mode} mode.*pool_mode = session"):
            await attempt()
    assert await tables_in(address.rpartition("=")[2]) == await tables_in("public") == 0
