"""The one thread that writes.

Between commits it renews the lease and polls for other processes' commits and deaths. The lease therefore
outlives a blocked event loop, but not a frozen process.
"""

import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TypeAlias

from quoral.core.errors import StoreError
from quoral.stores.sql.database import Committed, Row
from quoral.stores.sql.operations import Operation
from quoral.stores.sql.thread import Notify, StoreThread
from quoral.stores.sqlite.file import FAILURES, BusyTimeout, explain, open_for_writing
from quoral.stores.sqlite.forks import fork_guard
from quoral.stores.sqlite.identity import FileIdentity, check_not_gone
from quoral.stores.sqlite.lease import Lease
from quoral.stores.sqlite.triggers import Triggers
from quoral.stores.watchers import ALL_TOPICS

COMMIT_POLL_SECONDS = 0.025
"""How soon another process's commit is noticed."""
OWNER_POLL_SECONDS = 0.5
"""How soon another process's death is noticed."""
HANDOVER_OPERATIONS = 8
HANDOVER_SECONDS = 0.001

_Batch: TypeAlias = "tuple[list[Operation], Committed, threading.Lock | None]"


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
        self._batches: SimpleQueue[_Batch | None] = SimpleQueue()
        self._version: object = None
        self._is_gone = self._has_written = False
        self._poll_commits_at = self._poll_owners_at = 0.0

    def commit(self, operations: list[Operation], done: Committed) -> None:
        """A busy event loop would keep the GIL until it has nothing to do, and only then would the commit begin.

        So under load it stands aside until this thread has the batch, and the two then work at the same time.
        """
        if len(operations) < HANDOVER_OPERATIONS:
            self._batches.put((operations, done, None))
        else:
            (taken := threading.Lock()).acquire()
            self._batches.put((operations, done, taken))
            taken.acquire(timeout=HANDOVER_SECONDS)

    def _ask_to_stop(self) -> None:
        self._batches.put(None)

    def _work(self) -> None:
        check_not_gone(self._path)
        try:
            with ExitStack() as stack:
                with fork_guard:
                    self._connection = open_for_writing(self._path, self._address)
                stack.callback(self._close)
                self.identity = FileIdentity(self._path, self._address)
                stack.callback(self.identity.close, self._connection)
                self._serve()
        except FAILURES as error:
            raise explain(error, self._address) from None

    def _close(self) -> None:
        with fork_guard:
            self._connection.close()

    def _serve(self) -> None:
        with fork_guard:
            self._lease = Lease(self._connection, self._path, self._owner, self._lease_seconds)
            self._busy_timeout = BusyTimeout(self._connection)
            self._triggers = Triggers(self._connection, self._owner)
        self._poll()
        self._report_open()
        while self._commit_next() and not self._is_loop_closed():
            if time.monotonic() >= self._poll_commits_at:
                self._poll()
        self.identity.error(thorough=True)
        with fork_guard:
            self._lease.end(may_write=not self.identity.is_overwritten)
        self._is_gone = False
        self._check_files()

    def _check_files(self, *, thorough: bool = False) -> None:
        """Once the file has gone, empty the WAL into it: SQLite would apply what is left to the next file there."""
        was_gone, self._is_gone = self._is_gone, self.identity.error(thorough=thorough) is not None
        if self._is_gone and not was_gone and not self.identity.is_overwritten:
            with fork_guard, suppress(*FAILURES):
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _commit_next(self) -> bool:
        """False once the store is closing."""
        try:
            batch = self._batches.get(timeout=COMMIT_POLL_SECONDS)
        except Empty:
            return True
        if batch is None:
            return False
        operations, done, taken = batch
        if taken is not None:
            taken.release()
        self._on_loop(done, self._apply(operations))
        return True

    def _apply(self, operations: list[Operation]) -> Sequence[Row] | StoreError:
        try:
            with self._busy_timeout:
                if self.identity.needs_stamp:
                    self.identity.stamp(self._connection)
                self._has_written = True
                with fork_guard:
                    if self._lease.is_due:
                        self._lease.renew()
                    return self._triggers.apply(operations)
        except Exception as error:
            return explain(error, self._address)

    def _poll(self) -> None:
        are_owners_due, version = time.monotonic() >= self._poll_owners_at, self._version
        is_lease_due = self._lease.is_taken and self._lease.is_due
        if are_owners_due or is_lease_due:
            self._check_files(thorough=are_owners_due)
        # What fails here is tried again, and the next commit reports it.
        if not (self._is_gone or self.identity.is_overwritten):
            with suppress(*FAILURES), self._busy_timeout:
                with fork_guard:
                    [(version,)] = self._connection.execute("PRAGMA data_version")
                    if is_lease_due:
                        self._lease.renew()
                    if are_owners_due:
                        self._lease.remove_dead_owners()
                if are_owners_due and self._has_written:  # A snapshot of both files then differs too.
                    self._has_written = False
                    self.identity.stamp(self._connection)
        self._poll_commits_at = time.monotonic() + COMMIT_POLL_SECONDS
        if are_owners_due:
            self._poll_owners_at = time.monotonic() + OWNER_POLL_SECONDS
        if are_owners_due or version != self._version:
            self._version = version
            self._notify_loop(ALL_TOPICS)
