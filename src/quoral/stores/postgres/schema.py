"""Creates or migrates the store's own schema, safely when many workers start at once."""

from quoral.journal.format import FORMAT_VERSION
from quoral.stores.postgres.address import PostgresAddress
from quoral.stores.postgres.connections import Connection
from quoral.stores.postgres.function import MACROS
from quoral.stores.sql.database import expand
from quoral.stores.sql.schema import foreign, in_use, migration_from

_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = $1"
_RUNNING_OWNERS = "SELECT count(*) FROM owners WHERE NOT pg_try_advisory_xact_lock(id)"
_BOOKKEEPING = (
    """CREATE TABLE quoral_format (version integer NOT NULL);
    INSERT INTO quoral_format VALUES (0);
    CREATE TABLE receipts (owner bigint PRIMARY KEY, batch bigint NOT NULL, answers jsonb NOT NULL)""",
    # It has one row at most. A crash or a failover empties an unlogged table, which is how they are noticed.
    """CREATE UNLOGGED TABLE recovery (is_only boolean PRIMARY KEY, at double precision NOT NULL);
    INSERT INTO recovery VALUES (TRUE, 0)""",
)
"""For each format, the tables that only PostgreSQL needs."""


async def prepare(connection: Connection, address: PostgresAddress) -> None:
    if not migration_from(await format_of(connection, address), address.shown):
        return
    async with connection.transaction():
        await connection.execute(
            "SELECT pg_advisory_xact_lock(hashtext('quoral schema'), hashtext($1))", address.schema
        )
        # IF NOT EXISTS would ask for the right to create schemas even when an administrator has made this one.
        if not await connection.fetchval("SELECT count(*) FROM pg_namespace WHERE nspname = $1", address.schema):
            await connection.execute(f'CREATE SCHEMA "{address.schema}"')
        found = await format_of(connection, address)
        statements = [expand(statement, MACROS) for statement in migration_from(found, address.shown)]
        if 0 < found < FORMAT_VERSION and await connection.fetchval(_RUNNING_OWNERS):
            raise in_use(found, address.shown)
        await connection.execute(
            ";".join([*_BOOKKEEPING[found:], *statements, f"UPDATE quoral_format SET version = {FORMAT_VERSION}"])
        )


async def format_of(connection: Connection, address: PostgresAddress) -> int:
    tables = [name for (name,) in await connection.fetch(_TABLES, address.schema)]
    if not tables:
        return 0
    if "quoral_format" not in tables:
        raise foreign(address.shown)
    return int(await connection.fetchval(f'SELECT version FROM "{address.schema}".quoral_format'))
