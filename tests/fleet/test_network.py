"""Connections that die without a word, as in a failover or behind a firewall that forgets idle ones."""

import asyncio
from contextlib import suppress

import pytest

from quoral import App
from quoral.stores.postgres import connections, keeper
from tests.support.servers import Postgres, shared
from tests.support.writes import Pen, started, step

pytestmark = pytest.mark.fleet


class Relay:
    """Stands between a store and its server."""

    def __init__(self):
        self.is_silent = {}

    def silence(self, *, first=0):
        """Swallow the traffic of the present connections, from the `first` on. New ones work."""
        self.is_silent |= dict.fromkeys(list(self.is_silent)[first:], True)

    async def serve(self, reader, client):
        self.is_silent[client] = False
        answers, server = await asyncio.open_connection("127.0.0.1", shared(Postgres).port)

        async def copy(source, sink):
            with suppress(ConnectionError):
                while data := await source.read(65536):
                    if not self.is_silent[client]:
                        sink.write(data)
            sink.close()

        await asyncio.gather(copy(reader, server), copy(answers, client))


@pytest.fixture
def relay():
    return Relay()


@pytest.fixture
async def store(relay, monkeypatch):
    monkeypatch.setattr(keeper, "CONNECT_SECONDS", 2)
    postgres = shared(Postgres)
    async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as server:
        address = postgres.fresh_address().replace(f":{postgres.port}/", f":{server.sockets[0].getsockname()[1]}/")
        async with App(store=f"{address}&sslmode=disable") as app:
            yield app.store


async def goes_on_after(silence, store):
    pen = await Pen.create(store, "a")
    await asyncio.gather(store.read("a"), store.read("a"))
    silence()
    async with asyncio.timeout(20):
        await pen.write(step())
        return await store.read("a") == [started(), step()]


async def test_a_write_does_not_wait_out_a_server_that_has_vanished(store, relay):
    assert await goes_on_after(relay.silence, store)


async def test_a_connection_that_was_long_idle_is_not_trusted(store, relay, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0)
    assert await goes_on_after(lambda: relay.silence(first=1), store)


async def test_a_statement_that_gets_no_answer_is_sent_again_on_a_new_connection(store, relay, monkeypatch):
    monkeypatch.setattr(connections, "STATEMENT_SECONDS", 2)
    monkeypatch.setattr(connections, "OUTAGE_SECONDS", 2)
    assert await goes_on_after(lambda: relay.silence(first=1), store)
