"""The one thread that writes. Between commits it renews the lease and looks out for other processes.

The lease therefore outlives a blocked event loop, but not a frozen process.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from quoral.core.errors import StoreError
from quoral.stores.sql.database import Committed, Row
from quoral.stores.sql.operations import Operation
from quoral.stores.sqlite.file import FAILURES, explain, open_for_writing
from quoral.stores.sqlite.lease import Lease
from quoral.stores.sqlite.triggers import Triggers
from quoral.stores.watchers import ALL_TOPICS, Topics

LOOK_SECONDS = 0.025
"""How soon another process's commit is noticed."""
POLL_SECONDS = 0.5
"""How soon another process's death is."""


class Writer(threading.Thread):
    def __init__(self, path: Path, address: str, owner: int, lease: float, notify: Callable[[Topics], None]) -> None:
        super().__init__(name="quoral-sqlite-writer", daemon=True)
        self.batches: SimpleQueue[tuple[list[Operation], Committed] | None] = SimpleQueue()
        """`None` ends the thread."""
        self.opened, self.ended = _uncancellable(), _uncancellable()
        self._path = path
        self._address = address
        self._owner = owner
        self._lease_seconds = lease
        self._notify = notify
        self._loop = asyncio.get_running_loop()
        self._version: object = None
        self._poll_at = 0.0

    def run(self) -> None:
        try:
            with closing(open_for_writing(self._path, self._address)) as connection:
                lease = Lease(connection, self._path, self._owner, self._lease_seconds)
                triggers = Triggers(connection, self._owner)
                self._look_around(connection, lease)
                self.opened.set_result(None)
                self._serve(connection, lease, triggers)
                lease.end()
        except Exception as error:
            self.opened.set_exception(error if isinstance(error, StoreError) else explain(error, self._address))
        finally:
            self.ended.set_result(None)

    def _serve(self, connection: sqlite3.Connection, lease: Lease, triggers: Triggers) -> None:
        look_at = time.monotonic() + LOOK_SECONDS
        while not self._loop.is_closed():
            try:
                batch = self.batches.get(timeout=LOOK_SECONDS)
            except Empty:
                pass
            else:
                if batch is None:
                    return
                self._on_loop(batch[1], self._commit(batch[0], lease, triggers))
                del batch
            if time.monotonic() >= look_at:
                self._look_around(connection, lease)
                look_at = time.monotonic() + LOOK_SECONDS

    def _commit(self, operations: list[Operation], lease: Lease, triggers: Triggers) -> Sequence[Row] | StoreError:
        try:
            lease.renew()
            return triggers.apply(operations)
        except Exception as error:
            return explain(error, self._address)

    def _look_around(self, connection: sqlite3.Connection, lease: Lease) -> None:
        is_poll_due, version = time.monotonic() >= self._poll_at, self._version
        # What fails here is tried again, and the next commit reports it.
        with suppress(*FAILURES):
            [(version,)] = connection.execute("PRAGMA data_version")
            if lease.is_taken:
                lease.renew()
            if is_poll_due:
                lease.bury_the_dead()
        if is_poll_due:
            self._poll_at = time.monotonic() + POLL_SECONDS
        if is_poll_due or version != self._version:
            self._version = version
            self._on_loop(self._notify, ALL_TOPICS)

    def _on_loop(self, callback: Callable[..., None], argument: object) -> None:
        with suppress(RuntimeError):  # The loop was closed without closing the store.
            self._loop.call_soon_threadsafe(callback, argument)


def _uncancellable() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
