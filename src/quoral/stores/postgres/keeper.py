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
COALESCE_SECONDS = 0.02
"""Notifications that come within this time of another are forwarded together, so that they cannot swamp a worker."""
SILENCE_SECONDS = 2.0
"""A server that has not answered for this long counts as down."""

logger = logging.getLogger("quoral")

_TICK = f"""
    WITH renewed AS (
        INSERT INTO owners VALUES ($1, {CLOCK} + $2) ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at)
    UPDATE owners SET expires_at = {CLOCK} + {GRACE_SECONDS} WHERE id IN (
        SELECT id FROM owners
        WHERE CASE WHEN id <> $1 AND expires_at > {CLOCK} + {GRACE_SECONDS} THEN pg_try_advisory_xact_lock(id) END
        FOR UPDATE SKIP LOCKED)"""
_NOTE_RECOVERY = f"INSERT INTO recovery VALUES (TRUE, {CLOCK}) ON CONFLICT DO NOTHING"
_DELETE_OWNERS = f"""
    WITH forgotten AS (
        DELETE FROM owners WHERE id IN (
            SELECT id FROM owners WHERE id = $1 OR expires_at < {CLOCK} - 86400 FOR UPDATE SKIP LOCKED)
        RETURNING id)
    DELETE FROM receipts WHERE owner IN (SELECT id FROM forgotten)"""


class LeaseKeeper(StoreThread):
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
        self._topics: set[str] | None = None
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
        """A stop does not wait for a server that is down. The lease then runs out by itself."""
        keeping, stopped = asyncio.create_task(self._keep()), asyncio.create_task(self._stopping.wait())
        await asyncio.wait([keeping, stopped], return_when=asyncio.FIRST_COMPLETED)
        if keeping.done() or self.is_server_answering:
            await asyncio.wait([keeping], timeout=2 * SILENCE_SECONDS)
        if keeping.done():
            keeping.result()

    async def _keep(self) -> None:
        while not self._stopping.is_set() and not self._is_loop_closed():
            try:
                await self._session()
            except Exception as error:
                if not self.is_open:
                    raise
                if self._is_connected:
                    logger.warning("%s; trying again", explain(error, self._address))
                    self._on_loop(self._on_lost)
                self._is_connected = False
                await self._sleep(RETRY_SECONDS)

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
            await connection.add_listener(self._address.schema, self._on_notification)
            await self._tick(connection)
            self._report_open()
            self._is_connected = True
            while not await self._sleep(min(TICK_SECONDS, self._lease / 4)) and not self._is_loop_closed():
                await self._tick(connection)
            await self._end_lease(connection)
        finally:
            connection.terminate()

    async def _tick(self, connection: Connection) -> None:
        await connection.execute(_TICK, self._owner, self._lease, timeout=CONNECT_SECONDS)
        self._answered_at = time.monotonic()
        self._notify_loop(ALL_TOPICS)

    async def _end_lease(self, connection: Connection) -> None:
        await connection.execute(_DELETE_OWNERS, self._owner, timeout=GRACE_SECONDS)
        await connection.execute("SELECT pg_notify($1, $2)", self._address.schema, f"{self._owner} work", timeout=1)
        await connection.close(timeout=1)

    async def _sleep(self, seconds: float) -> bool:
        """Wait, and say whether the store is closing."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)
        return self._stopping.is_set()

    def _on_notification(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        sender, *topics = str(payload).split(" ")
        if sender == str(self._owner):
            return
        if self._topics is None:
            self._topics = set(topics)
            self._forward_topics()
        else:
            self._topics.update(topics)

    def _forward_topics(self) -> None:
        if self._topics:
            self._notify_loop(tuple(topic for topic in ALL_TOPICS if topic in self._topics))
            self._topics = set()
            self._own_loop.call_later(COALESCE_SECONDS, self._forward_topics)
        else:
            self._topics = None
