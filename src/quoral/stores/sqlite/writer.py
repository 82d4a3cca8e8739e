"""The one thread that writes.

Between commits it renews the lease and polls for other processes' commits and deaths. The lease therefore
outlives a blocked event loop, but not a frozen process.
"""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from quoral.core.errors import StoreError
from quoral.stores.sql.database import Committed, Row
from quoral.stores.sql.operations import Operation
from quoral.stores.sql.thread import Notify, StoreThread
from quoral.stores.sqlite.file import FAILURES, BusyTimeout, explain, open_for_writing
from quoral.stores.sqlite.forks import fork_guard
from quoral.stores.sqlite.identity import FileIdentity
from quoral.stores.sqlite.lease import Lease
from quoral.stores.sqlite.triggers import Triggers
from quoral.stores.watchers import ALL_TOPICS

COMMIT_POLL_SECONDS = 0.025
"""How soon another process's commit is noticed."""
OWNER_POLL_SECONDS = 0.5
"""How soon another process's death is noticed."""


class SqliteWriter(StoreThread):
    identity: FileIdentity
    _connection: sqlite3.Connection
    _lease: Lease
    _busy_timeout: BusyTimeout
    _triggers: Triggers

    def __init__(self, path: Path, address: str, owner: int, lease: float, notify: Notify) -> None:
        super().__init__("quoral-sqlite-writer", notify)
        self._path = path
        self._address = address
        self._owner = owner
        self._lease_seconds = lease
        self._batches: SimpleQueue[tuple[list[Operation], Committed] | None] = SimpleQueue()
        self._version: object = None
        self._is_gone = False
        self._poll_commits_at = self._poll_owners_at = 0.0

    def commit(self, operations: list[Operation], done: Committed) -> None:
        self._batches.put((operations, done))

    def _ask_to_stop(self) -> None:
        self._batches.put(None)

    def _work(self) -> None:
        try:
            with fork_guard:
                self._connection = open_for_writing(self._path, self._address)
            try:
                self._serve()
            finally:
                with fork_guard:
                    self._connection.close()
        except FAILURES as error:
            raise explain(error, self._address) from None

    def _serve(self) -> None:
        with fork_guard:
            self._lease = Lease(self._connection, self._path, self._owner, self._lease_seconds)
            self._busy_timeout = BusyTimeout(self._connection)
            self._triggers = Triggers(self._connection, self._owner)
        self.identity = FileIdentity(self._path, self._address)
        self._poll()
        self._report_open()
        while self._commit_next() and not self._is_loop_closed():
            if time.monotonic() >= self._poll_commits_at:
                self._poll()
        with fork_guard:
            self._lease.end()
        self._is_gone = False
        self._check_files()

    def _check_files(self) -> None:
        """Once the file has gone, empty the WAL into it: SQLite would apply what is left to the next file there."""
        was_gone, self._is_gone = self._is_gone, self.identity.error() is not None
        if self._is_gone and not was_gone:
            with fork_guard, suppress(*FAILURES):
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _commit_next(self) -> bool:
        """False once the store is closing."""
        try:
            batch = self._batches.get(timeout=COMMIT_POLL_SECONDS)
        except Empty:
            return True
        if batch is not None:
            self._on_loop(batch[1], self._apply(batch[0]))
        return batch is not None

    def _apply(self, operations: list[Operation]) -> Sequence[Row] | StoreError:
        try:
            with fork_guard, self._busy_timeout:
                self._lease.renew()
                return self._triggers.apply(operations)
        except Exception as error:
            return explain(error, self._address)

    def _poll(self) -> None:
        are_owners_due, version = time.monotonic() >= self._poll_owners_at, self._version
        if are_owners_due:
            self._check_files()
        # What fails here is tried again, and the next commit reports it.
        with fork_guard, suppress(*FAILURES), self._busy_timeout:
            if not self._is_gone:
                [(version,)] = self._connection.execute("PRAGMA data_version")
                if self._lease.is_taken:
                    self._lease.renew()
                if are_owners_due:
                    self._lease.remove_dead_owners()
        self._poll_commits_at = time.monotonic() + COMMIT_POLL_SECONDS
        if are_owners_due:
            self._poll_owners_at = time.monotonic() + OWNER_POLL_SECONDS
        if are_owners_due or version != self._version:
            self._version = version
            self._notify_loop(ALL_TOPICS)
