"""Notices that an open store's files were deleted, moved, replaced or overwritten. SQLite would write on regardless.

A path that leads to another inode shows the first three. A backup that is copied over the database keeps the inode, so
whenever the file has been written, its stamp is checked. The WAL does not belong to such a copy and would damage it.
It is moved aside, which also tells the other processes.
"""

import os
import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path

from quoral.stores.contract import StoreGoneError
from quoral.stores.sqlite.file import FAILURES, SHORT_TIMEOUT_SECONDS, connect
from quoral.stores.sqlite.forks import fork_guard
from quoral.stores.sqlite.stamps import Stamps, write_stamp

# Two changes within one tick of a file system's clock get the same time. Some count only whole seconds.
_FINE_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000
_open: dict["FileIdentity", tuple[int, os.stat_result]] = {}
"""With the process that opened each, and its database."""


class FileIdentity:
    """Which files the database and its WAL are. Make it while a connection has both open.

    Use it outside `fork_guard`, from any thread.
    """

    def __init__(self, path: Path, address: str) -> None:
        self.is_overwritten = False
        self.needs_stamp = True
        """Whether the file has been written since the last `stamp`."""
        self._address = address
        self._database, self._wal = str(path), f"{path}-wal"
        self._folder = str(path.parent)
        self._folder_with_wal: int | None = None
        """The folder's time when it last held the WAL."""
        self._seen = os.stat(path)
        self._opened_wal = os.stat(self._wal)
        self._kept_wal = f"{self._wal}-kept-{self._opened_wal.st_ino:x}"
        self._is_stamped = self._is_restored = False
        self._lock = threading.Lock()
        with fork_guard:
            self._reader = connect(path, access="mode=ro", timeout=SHORT_TIMEOUT_SECONDS)
            try:
                self._stamps = Stamps(path, self._seen.st_ino, self._reader)
            except BaseException:
                self._reader.close()
                raise
        _open[self] = os.getpid(), self._seen

    def error(self, *, thorough: bool = False) -> StoreGoneError | None:
        """What to fail with, if anything. `thorough` does not rely on the file's time, which may be coarse."""
        database, seen = _stat(self._database), self._seen
        if database is None or not os.path.samestat(database, seen):
            return self._moved(self._database, database)
        is_written = database.st_ctime_ns != seen.st_ctime_ns or database.st_mtime_ns != seen.st_mtime_ns
        if is_written or thorough:
            self._check_stamp(database, is_written)
        has_wal = self._has_wal(thorough)
        if self.is_overwritten or (not has_wal and os.path.exists(self._kept_wal)):
            self.is_overwritten = True
            kept = os.path.basename(self._kept_wal)
            advice = f"Restart every process that uses it, to go on from the copy. The latest commits are in {kept}"
            return self._gone(self._database, "overwritten", advice)
        if self._is_restored:
            return self._gone(self._database, "restored from a backup", "Restart every process that uses it")
        return None if has_wal else self._moved(self._wal, _stat(self._wal))

    def stamp(self, connection: sqlite3.Connection) -> None:
        """The first stamp goes into the file at once, so that it differs from every copy that was made before."""
        if not self._is_stamped:
            with fork_guard:
                write_stamp(connection, self._seen.st_ino)
            if error := self.error(thorough=True):
                raise error
            with fork_guard:
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            if error := self.error(thorough=True):
                raise error
        with fork_guard:
            write_stamp(connection, self._seen.st_ino)
        self._is_stamped, self.needs_stamp = True, False
        with self._lock, fork_guard:
            self._is_restored |= self._stamps.has_gone_back()

    def close(self, writer: sqlite3.Connection) -> None:
        """The last connection to close folds the WAL into the file, unless it is read-only."""
        with self._lock, fork_guard:
            for connection in (writer, self._reader) if self.is_overwritten else (self._reader, writer):
                connection.close()
        del _open[self]

    def _has_wal(self, thorough: bool) -> bool:
        """Once a file's time has been read, Linux updates it at the next write, which makes that fsync longer.

        So the WAL is looked at only if its folder may have changed.
        """
        changed_at = folder.st_mtime_ns if (folder := _stat(self._folder)) else 0
        if changed_at == self._folder_with_wal and not thorough:
            return True
        tick = _FINE_TICK_NS if changed_at % 10**9 else _COARSE_TICK_NS
        is_settled = changed_at > 0 and time.time_ns() - changed_at > tick
        has_wal = (wal := _stat(self._wal)) is not None and os.path.samestat(wal, self._opened_wal)
        self._folder_with_wal = changed_at if has_wal and is_settled else None
        return has_wal

    def _check_stamp(self, database: os.stat_result, is_written: bool) -> None:
        # What fails here is tried again by the next call.
        with self._lock, fork_guard, suppress(*FAILURES):
            if self.is_overwritten:
                return
            if not self._stamps.is_file_a_copy():
                self._is_restored |= self._stamps.has_gone_back()
                self._seen = database
                self.needs_stamp |= is_written
            elif os.path.samestat(os.stat(self._database), database):
                self.is_overwritten = True
                if os.path.samestat(os.stat(self._wal), self._opened_wal):
                    os.rename(self._wal, self._kept_wal)
                    os.unlink(f"{self._database}-shm")

    def _moved(self, file: str, found: os.stat_result | None) -> StoreGoneError:
        what = "deleted or moved" if found is None else "replaced"
        return self._gone(file, what, "Put it back, or restart this process to use what is there now")

    def _gone(self, file: str, what: str, advice: str) -> StoreGoneError:
        name = os.path.basename(file)
        return StoreGoneError(
            f"the store {self._address} cannot be used: {name} was {what} while it was open. {advice}"
        )


def check_not_gone(path: Path) -> None:
    """A process's connections to one file share an index of the WAL, which is wrong while any has lost its WAL."""
    found = _stat(str(path))
    for identity, (pid, database) in _open.copy().items():
        if pid == os.getpid() and found and os.path.samestat(found, database) and (error := identity.error()):
            raise error


def _stat(name: str) -> os.stat_result | None:
    try:
        return os.stat(name)
    except OSError:
        return None
