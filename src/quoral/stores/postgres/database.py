"""A PostgreSQL schema, through one connection that writes, two that read and one that keeps the lease."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from itertools import count

from msgspec.json import decode

from quoral.stores.postgres import function
from quoral.stores.postgres.address import PostgresAddress
from quoral.stores.postgres.connections import Connections, check_pooler, connect, explain
from quoral.stores.postgres.keeper import LeaseKeeper
from quoral.stores.postgres.schema import format_of
from quoral.stores.sql.database import PARAMETER, Committed, Database, Row, expand
from quoral.stores.sql.operations import Operation
from quoral.stores.sql.thread import Notify
from quoral.stores.watchers import Topics

READERS = 2
PLAN_SETTINGS = {"enable_seqscan": "off", "plan_cache_mode": "force_generic_plan"}
"""A plan outlives the small table that it was made for, so it must not depend on the table being small."""
READER_SETTINGS = {**PLAN_SETTINGS, "random_page_cost": "1"}
"""With the usual cost, a page from a small table is planned as a sort of all the rows that match."""
_WAIT_FOR_DISK = (
    "SELECT set_config('synchronous_commit', 'on', FALSE) WHERE current_setting('synchronous_commit') = 'off'"
)
_COMPRESS_QUICKLY = """
    SELECT set_config(name, 'lz4', FALSE) FROM pg_settings
    WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY (enumvals)"""
"""The default method takes longer than all the rest of a large write. An administrator's own choice stands."""


class PostgresDatabase(Database):
    announcement = "SELECT pg_notify(current_schema(), '0 mail')"
    _owner: int
    _keeper: LeaseKeeper
    _writer: Connections
    _readers: Connections
    _committing: asyncio.Task[None]

    def __init__(self, address: str, *, lease: timedelta) -> None:
        self._address = PostgresAddress(address)
        self.address = self._address.shown
        self._lease = lease.total_seconds()
        self._batches = count(1)

    async def exists(self) -> bool:
        try:
            await check_pooler(self._address)
            connection = await connect(self._address)
            try:
                return await format_of(connection, self._address) > 0
            finally:
                connection.terminate()
        except Exception as error:
            raise explain(error, self._address) from None

    async def open(self, owner: int, notify: Notify) -> None:
        self._owner = owner
        setup = f"{_WAIT_FOR_DISK}; {_COMPRESS_QUICKLY}; {function.definition(self._address.schema)}"
        self._writer = Connections(self._address, 1, setup, **PLAN_SETTINGS)
        self._readers = Connections(self._address, READERS, synchronous_commit="off", **READER_SETTINGS)

        def on_keeper_notice(topics: Topics) -> None:
            if self._keeper.is_server_answering:
                self._writer.resume()
                self._readers.resume()
            notify(topics)

        self._keeper = LeaseKeeper(self._address, owner, self._lease, on_keeper_notice, self._reset)
        await self._keeper.open()

    async def close(self) -> None:
        await asyncio.gather(self._keeper.close(), self._writer.close(), self._readers.close())

    def give_up_if_unreachable(self) -> None:
        if not self._keeper.is_server_answering:
            self._writer.give_up()
            self._readers.give_up()

    def commit(self, operations: list[Operation], topics: Topics, done: Committed) -> None:
        self._committing = asyncio.get_running_loop().create_task(self._commit(operations, topics, done))

    async def fetch(self, query: str, **parameters: object) -> Sequence[Row]:
        text, names = _numbered(query)
        values = [parameters[name] for name in names]
        return [tuple(row) for row in await self._readers.run(lambda connection: connection.fetch(text, *values))]

    def _reset(self) -> None:
        """The keeper is the first to notice a server that has vanished without closing its connections."""
        self._writer.reset()
        self._readers.reset()

    async def _commit(self, operations: list[Operation], topics: Topics, done: Committed) -> None:
        try:
            arguments = self._owner, next(self._batches), " ".join(topics), *function.arguments(operations)
            outcome = decode(await self._writer.run(lambda connection: connection.fetchval(function.CALL, *arguments)))
        except Exception as error:
            outcome = explain(error, self._address)
        done(outcome)


@cache
def _numbered(query: str) -> tuple[str, list[str]]:
    """The query with `$1` for its first parameter and so on, and their names."""
    text = expand(query, function.MACROS)
    names = list(dict.fromkeys(PARAMETER.findall(text)))
    return PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", text), names
