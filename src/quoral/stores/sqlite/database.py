"""A SQLite file in WAL mode, with one writer thread and readers that never wait for it."""

import asyncio
import os
import sqlite3
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

from quoral.stores.contract import inherited
from quoral.stores.sql.database import Committed, Database, Row
from quoral.stores.sql.operations import Operation
from quoral.stores.sql.thread import Notify
from quoral.stores.sqlite.file import FAILURES, connect, explain
from quoral.stores.sqlite.forks import fork_guard
from quoral.stores.sqlite.triggers import for_sqlite
from quoral.stores.sqlite.writer import SqliteWriter
from quoral.stores.watchers import Topics

READERS = 2


class SqliteDatabase(Database):
    _writer: SqliteWriter
    _readers: ThreadPoolExecutor

    def __init__(self, path: Path, *, lease: timedelta) -> None:
        self.address = f"sqlite:///{path}"
        self._path = path
        self._lease = lease.total_seconds()
        self._idle: list[sqlite3.Connection] = []

    async def exists(self) -> bool:
        return os.path.exists(self._path)

    async def open(self, owner: int, notify: Notify) -> None:
        if fork_guard.has_inherited_connections():
            raise inherited(self.address)
        self._idle = []
        self._writer = SqliteWriter(self._path, self.address, owner, self._lease, notify)
        self._readers = ThreadPoolExecutor(READERS, "quoral-sqlite-reader")
        await self._writer.open()

    async def close(self) -> None:
        # The writer goes last, because the last connection folds the WAL into the file and removes it.
        try:
            await asyncio.to_thread(self._close_readers)
        finally:
            await self._writer.close()

    def commit(self, operations: list[Operation], topics: Topics, done: Committed) -> None:
        # The files are looked at on the event loop, where it does not cost the writer a wait for the GIL.
        identity = self._writer.identity
        if error := identity.error():
            asyncio.get_running_loop().call_soon(done, error)
        else:
            self._writer.commit(operations, lambda outcome: done(identity.error() or outcome))

    async def fetch(self, query: str, **parameters: object) -> Sequence[Row]:
        if error := self._writer.identity.error():
            raise error
        return await asyncio.get_running_loop().run_in_executor(self._readers, self._read, query, parameters)

    def _read(self, query: str, parameters: Mapping[str, object]) -> Sequence[Row]:
        try:
            with fork_guard:
                connection = self._borrow()
                try:
                    return connection.execute(for_sqlite(query), parameters).fetchall()
                finally:
                    self._idle.append(connection)
        except FAILURES as error:
            raise explain(error, self.address) from None

    def _borrow(self) -> sqlite3.Connection:
        try:
            return self._idle.pop()
        except IndexError:
            connection = connect(self._path)
            # In WAL mode, NORMAL waits for the disk only at a checkpoint, and still cannot corrupt the file.
            connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON")
            return connection

    def _close_readers(self) -> None:
        self._readers.shutdown()
        with fork_guard:
            while self._idle:
                self._idle.pop().close()
