"""From an address to a store. Each store's driver is imported only when it is asked for."""

import os
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from quoral.core.errors import ConfigurationError
from quoral.stores.contract import Store

DEFAULT_ADDRESS = "sqlite:///.quoral/quoral.db"
_SQLITE = "sqlite:///"
_FORMS = "'memory', 'sqlite:///PATH' or 'postgresql://USER@HOST/DATABASE'"


def store_at(address: str | None, *, lease: timedelta) -> Store:
    """The store at `address`, not yet open. `None` means `QUORAL_STORE`, else a file under `.quoral/`."""
    source = "the store address" if address is not None else "QUORAL_STORE"
    if address is None:
        address = os.environ.get("QUORAL_STORE") or DEFAULT_ADDRESS
    if not isinstance(address, str):
        raise ConfigurationError(f"a store address is {_FORMS}, not a {type(address).__name__}")
    if address == "memory":
        from quoral.stores.memory.store import MemoryStore

        return MemoryStore(lease=lease)
    if address.startswith(_SQLITE):
        return _sqlite_store(address.removeprefix(_SQLITE), lease)
    if address.startswith(("postgresql://", "postgres://")):
        return _postgres_store(address, lease)
    # What is not understood may hold a password anywhere, so only a plain name or a scheme is repeated.
    scheme, separator, _ = address.partition("://")
    shown = f"{scheme}://…" if separator else address
    found = "" if any(sign in shown for sign in "@=") else f", not {shown!r}"
    raise ConfigurationError(f"{source} must be {_FORMS}{found}")


def _sqlite_store(path: str, lease: timedelta) -> Store:
    if path in ("", ":memory:") or "\0" in path:
        raise ConfigurationError("'sqlite:///' needs the path of a file after it. For no file, use the store 'memory'")
    from quoral.stores.sql.store import SqlStore
    from quoral.stores.sqlite.database import SqliteDatabase

    return SqlStore(partial(SqliteDatabase, Path(path).expanduser().resolve(), lease=lease))


def _postgres_store(address: str, lease: timedelta) -> Store:
    if find_spec("asyncpg") is None:
        raise ConfigurationError("a PostgreSQL store needs asyncpg: install Quoral with its extra 'postgres'")
    from quoral.stores.postgres.database import PostgresDatabase
    from quoral.stores.sql.store import SqlStore

    return SqlStore(partial(PostgresDatabase, address, lease=lease))
