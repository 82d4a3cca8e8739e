"""An owner's lease on a SQLite file, and how it tells that other owners' processes are gone.

Each owner keeps an empty file beside the store locked, and the system unlocks it when the process ends.
SQLite does the locking: that works on Windows too, is not inherited by a forked child, and also holds
between two owners in one process. Whoever finds a file unlocked removes it along with its owner.
"""

import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from quoral.stores.sqlite.file import FAILURES, connect, create_private, is_unlocked, owner_file
from quoral.stores.sqlite.triggers import for_sqlite

RENEWALS_PER_LEASE = 4

_RENEW = for_sqlite("INSERT OR REPLACE INTO owners VALUES (?, [now] + ?)")
_OTHERS = for_sqlite("SELECT id, expires_at > [now] FROM owners WHERE id <> ?")


class Lease:
    """Nothing is written until the first `renew`, so a process that only reads needs no room and no lock."""

    def __init__(self, connection: sqlite3.Connection, path: Path, owner: int, seconds: float) -> None:
        self._connection = connection
        self._path = path
        self._owner = owner
        self._seconds = seconds
        self._lock: sqlite3.Connection | None = None
        self._renew_at = 0.0

    @property
    def is_taken(self) -> bool:
        return self._lock is not None

    @property
    def is_due(self) -> bool:
        return not (now := time.time()) < self._renew_at <= now + self._seconds

    def renew(self) -> None:
        now = time.time()
        if self._lock is None:
            create_private(owner_file(self._path, self._owner))
            self._lock = connect(owner_file(self._path, self._owner))
            self._lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        self._connection.execute(_RENEW, (self._owner, self._seconds))
        self._renew_at = now + self._seconds / RENEWALS_PER_LEASE

    def remove_dead_owners(self) -> None:
        for owner, is_current in self._connection.execute(_OTHERS, (self._owner,)).fetchall():
            file = owner_file(self._path, owner)
            if is_unlocked(file) or not (is_current or file.exists()):
                self._remove(owner)

    def end(self, *, may_write: bool) -> None:
        if self._lock is not None:
            self._lock.close()
            # If this fails, the next owner finds the file unlocked and finishes the job.
            with suppress(*FAILURES):
                if may_write:
                    self._connection.execute("PRAGMA busy_timeout = 1000")
                    self._remove(self._owner)
                else:
                    owner_file(self._path, self._owner).unlink()

    def _remove(self, owner: int) -> None:
        self._connection.execute("DELETE FROM owners WHERE id = ?", (owner,))
        owner_file(self._path, owner).unlink(missing_ok=True)
