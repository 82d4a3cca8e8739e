"""A thread with a connection of its own, which keeps the lease and listens to the other owners.

The lease therefore outlives a blocked event loop, but not a frozen process. The connection holds an
advisory lock, which the server drops when it closes. An owner whose lock is gone has its lease cut to a
short grace: a healthy one reconnects and renews within it, and a killed one is taken over early.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from quoral.stores.postgres.address import PostgresAddress
from quoral.stores.postgres.connections import (
    CONNECT_SECONDS,
    RETRY_SECONDS,
    Connection,
    check_pooler,
    connect,
    explain,
)
from quoral.stores.postgres.function import CLOCK, GRACE_SECONDS
from quoral.stores.postgres.schema import prepare
from quoral.stores.sql.thread import Notify, StoreThread
from quoral.stores.watchers import ALL_TOPICS

TICK_SECONDS = 0.5
NEWS_SECONDS = 0.02
"""News that follows other news within this time is passed on together, so a busy fleet cannot swamp a worker."""
SILENCE_SECONDS = 2.0
"""A server that has not answered for this long counts as away."""

logger = logging.getLogger("quoral")

_TICK = f"""
    WITH renewed AS (
        INSERT INTO owners VALUES ($1, {CLOCK} + $2) ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at)
    UPDATE owners SET expires_at = {CLOCK} + {GRACE_SECONDS} WHERE id IN (
        SELECT id FROM owners
        WHERE CASE WHEN id <> $1 AND expires_at > {CLOCK} + {GRACE_SECONDS} THEN pg_try_advisory_xact_lock(id) END
        FOR UPDATE SKIP LOCKED)"""
_NOTE_RECOVERY = f"INSERT INTO recovery VALUES (TRUE, {CLOCK}) ON CONFLICT DO NOTHING"
_FORGET = f"""
    WITH forgotten AS (
        DELETE FROM owners WHERE id IN (
            SELECT id FROM owners WHERE id = $1 OR expires_at < {CLOCK} - 86400 FOR UPDATE SKIP LOCKED)
        RETURNING id)
    DELETE FROM receipts WHERE owner IN (SELECT id FROM forgotten)"""


class Keeper(StoreThread):
    def __init__(
        self, address: PostgresAddress, owner: int, lease: float, notify: Notify, on_lost: Callable[[], None]
    ) -> None:
        super().__init__("quoral-postgres-keeper", notify)
        self._address = address
        self._owner = owner
        self._lease = lease
        self._on_lost = on_lost
        self._own_loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._is_connected = False
        self._news: set[str] | None = None
        self._answered_at = time.monotonic()

    @property
    def is_server_answering(self) -> bool:
        return time.monotonic() - self._answered_at < SILENCE_SECONDS

    def _work(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._own_loop) as runner:
                runner.run(self._keep_until_stopped())
        except Exception as error:
            raise explain(error, self._address) from None

    def _ask_to_stop(self) -> None:
        with suppress(RuntimeError):
            self._own_loop.call_soon_threadsafe(self._stopping.set)

    async def _keep_until_stopped(self) -> None:
        """A stop does not wait for a server that is away. The lease then runs out by itself."""
        keeping, stopped = asyncio.create_task(self._keep()), asyncio.create_task(self._stopping.wait())
        await asyncio.wait([keeping, stopped], return_when=asyncio.FIRST_COMPLETED)
        if keeping.done() or self.is_server_answering:
            await asyncio.wait([keeping], timeout=2 * SILENCE_SECONDS)
        if keeping.done():
            keeping.result()

    async def _keep(self) -> None:
        while not self._stopping.is_set() and not self._is_orphan():
            try:
                await self._session()
            except Exception as error:
                if not self.is_open:
                    raise
                if self._is_connected:
                    logger.warning("%s; trying again", explain(error, self._address))
                    self._on_loop(lambda _: self._on_lost(), None)
                self._is_connected = False
                await self._rest(RETRY_SECONDS)

    async def _session(self) -> None:
        if not self.is_open:
            await check_pooler(self._address)
        # A renewal that a crash loses is made again at once, so it need not wait for the disk.
        connection = await connect(self._address, synchronous_commit="off")
        try:
            if not self.is_open:
                await prepare(connection, self._address)
            await connection.execute("SELECT pg_advisory_lock_shared($1)", self._owner, timeout=CONNECT_SECONDS)
            await connection.execute(_NOTE_RECOVERY, timeout=CONNECT_SECONDS)
            await connection.add_listener(self._address.schema, self._hear)
            await self._tick(connection)
            self._report_open()
            self._is_connected = True
            while not await self._rest(min(TICK_SECONDS, self._lease / 4)) and not self._is_orphan():
                await self._tick(connection)
            await self._leave(connection)
        finally:
            connection.terminate()

    async def _tick(self, connection: Connection) -> None:
        await connection.execute(_TICK, self._owner, self._lease, timeout=CONNECT_SECONDS)
        self._answered_at = time.monotonic()
        self._tell(ALL_TOPICS)

    async def _leave(self, connection: Connection) -> None:
        await connection.execute(_FORGET, self._owner, timeout=GRACE_SECONDS)
        await connection.execute("SELECT pg_notify($1, $2)", self._address.schema, f"{self._owner} work", timeout=1)
        await connection.close(timeout=1)

    async def _rest(self, seconds: float) -> bool:
        """Wait, and say whether the store is closing."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)
        return self._stopping.is_set()

    def _hear(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        sender, *topics = str(payload).split(" ")
        if sender == str(self._owner):
            return
        if self._news is None:
            self._news = set(topics)
            self._pass_on_news()
        else:
            self._news.update(topics)

    def _pass_on_news(self) -> None:
        if self._news:
            self._tell(tuple(topic for topic in ALL_TOPICS if topic in self._news))
            self._news = set()
            self._own_loop.call_later(NEWS_SECONDS, self._pass_on_news)
        else:
            self._news = None
