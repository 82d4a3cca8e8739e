"""Connects to PostgreSQL, retries across its restarts, and explains its errors without the password."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeAlias, TypeVar

import asyncpg

from quoral.core.error_records import describe_error
from quoral.core.errors import StoreError
from quoral.stores.postgres.address import PostgresAddress
from quoral.stores.postgres.forks import ForkSafeConnection
from quoral.stores.postgres.function import GUARD_FAILED
from quoral.stores.sql.database import GuardError, RejectedError

T = TypeVar("T")
Connection: TypeAlias = "asyncpg.Connection[Any]"

CONNECT_SECONDS = 10.0
STATEMENT_SECONDS = 60.0
OUTAGE_SECONDS = 60.0
"""How long a read or write waits for a server that has gone away."""
RETRY_SECONDS = 0.2
IDLE_SECONDS = 120.0
"""Firewalls and load balancers forget a connection that is idle for a few minutes, and may tell neither end."""

# A broken connection, a shutdown or start-up, a deadlock, no free connection, and a demoted primary.
_TRANSIENT_STATES = ("08", "57P", "40", "53300", "25006")
_TRANSIENT = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)
# A bad value, a broken constraint, and a value that is too large.
_REJECTED_STATES = ("22", "23", "54")


async def connect(address: PostgresAddress, **settings: str) -> Connection:
    """Poolers refuse or drop settings that come with the login, so they are made afterwards."""
    settings |= {
        "search_path": f'"{address.schema}"',
        "default_transaction_isolation": "read committed",
        "idle_in_transaction_session_timeout": "10s",
        "jit": "off",
    }
    calls = ", ".join(f"set_config('{name}', '{value}', FALSE)" for name, value in settings.items())
    connection = await _log_in(address)
    try:
        await connection.execute(f"SELECT {calls}", timeout=CONNECT_SECONDS)
    except BaseException:
        connection.terminate()
        raise
    return connection


async def check_pooler(address: PostgresAddress) -> None:
    """Refuse a pooler that shares server processes between clients. The check leaves nothing behind in them."""
    async with AsyncExitStack() as stack:
        stack.callback((first := await _log_in(address, statement_cache_size=0)).terminate)
        if (pid := await _server_process(first)) == first.get_server_pid():
            return  # A pooler makes up the process id that it gives at login.
        stack.callback((second := await _log_in(address, statement_cache_size=0)).terminate)
        seen = [(client is first, await _server_process(client) == pid) for client in (first, second) * 3]
    if any(is_first != has_first_process for is_first, has_first_process in seen):
        raise StoreError(
            f"the store {address.shown} is behind a pooler in transaction mode (or statement mode), and Quoral needs "
            "session mode. Set PgBouncer's pool_mode = session for this database, or connect to PostgreSQL directly"
        )


async def _server_process(connection: Connection) -> int:
    return int(await connection.fetchval("SELECT pg_backend_pid()", timeout=CONNECT_SECONDS))


async def _log_in(address: PostgresAddress, **options: Any) -> Connection:
    return await asyncpg.connect(
        address.dsn,
        timeout=CONNECT_SECONDS,
        command_timeout=STATEMENT_SECONDS,
        connection_class=ForkSafeConnection,
        server_settings={"application_name": "quoral"},
        **options,
    )


def explain(error: Exception, address: PostgresAddress) -> StoreError:
    if isinstance(error, StoreError):
        return error
    state, text = _state(error), address.mask(describe_error(error).partition("\n")[0])
    if state == GUARD_FAILED:
        return GuardError(text)
    if state.startswith(_REJECTED_STATES) or isinstance(error, UnicodeError):
        return RejectedError(f"the store {address.shown} cannot hold a value: {text}")
    if isinstance(error, OSError):
        return StoreError(f"the store {address.shown} cannot be reached: {text}")
    return StoreError(f"the store {address.shown} cannot be used: {text}")


class Connections:
    """Up to `size` connections, made when needed and replaced when they break."""

    def __init__(self, address: PostgresAddress, size: int, setup: str = "", **settings: str) -> None:
        self._address = address
        self._setup = setup
        self._settings = settings
        self._slots = asyncio.Semaphore(size)
        self._idle: dict[Connection, float] = {}
        """When each was last used."""
        self._busy: set[Connection] = set()
        self._is_closed = False
        self._waits: set[asyncio.Timeout] = set()
        self._has_given_up = False

    async def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `work`, which must be safe to repeat, until it gets an answer or the outage has lasted too long."""
        if not self._has_given_up:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        return await self._keep_trying(work)
                    finally:
                        self._waits.discard(wait)
        raise StoreError(f"the store {self._address.shown} cannot be reached, and this process has stopped waiting")

    def give_up(self) -> None:
        """Fail what is in flight, and all that comes before `resume`."""
        self._has_given_up = True
        while self._waits:
            self._waits.pop().reschedule(0)

    def resume(self) -> None:
        self._has_given_up = False

    async def _keep_trying(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        give_up_at = None
        while True:
            try:
                async with self._slots:
                    return await self._attempt(work)
            except Exception as error:
                give_up_at = give_up_at or time.monotonic() + OUTAGE_SECONDS
                if not _is_transient(error) or self._is_closed or time.monotonic() >= give_up_at:
                    raise explain(error, self._address) from None
                self._drop_idle(0)
            await asyncio.sleep(RETRY_SECONDS)

    def reset(self) -> None:
        """Replace every connection. What is in flight is sent again."""
        self._drop_idle(0)
        for connection in self._busy:
            connection.terminate()

    async def close(self) -> None:
        self._is_closed = True
        idle, self._idle = self._idle, {}
        await asyncio.gather(*(connection.close(timeout=1) for connection in idle), return_exceptions=True)

    async def _attempt(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        self._drop_idle(IDLE_SECONDS)
        is_new = not self._idle
        connection = await connect(self._address, **self._settings) if is_new else self._idle.popitem()[0]
        self._busy.add(connection)
        is_reusable = False
        try:
            if is_new and self._setup:
                await connection.execute(self._setup)
            try:
                result = await work(connection)
            except asyncpg.PostgresError as error:
                is_reusable = not _is_transient(error)
                raise
            is_reusable = True
            return result
        finally:
            self._busy.remove(connection)
            if is_reusable and not self._is_closed:
                self._idle[connection] = time.monotonic()
            else:
                connection.terminate()

    def _drop_idle(self, seconds: float) -> None:
        for connection, used_at in tuple(self._idle.items()):
            if time.monotonic() - used_at >= seconds:
                del self._idle[connection]
                connection.terminate()


def _state(error: Exception) -> str:
    return getattr(error, "sqlstate", None) or ""


def _is_transient(error: Exception) -> bool:
    return _state(error).startswith(_TRANSIENT_STATES) or (
        isinstance(error, _TRANSIENT) and not isinstance(error, ValueError)
    )
