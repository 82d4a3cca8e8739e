"""Notices that an open store's files were deleted, moved, replaced or overwritten. SQLite would write on regardless.

A path that leads to another inode shows the first three. A backup that is copied over the database keeps the inode,
and shows in the size: only `VACUUM` makes a database smaller, and it also raises the schema version.
"""

import os
import threading
from contextlib import closing, suppress
from pathlib import Path

from quoral.stores.contract import StoreGoneError
from quoral.stores.sqlite.file import FAILURES, connect
from quoral.stores.sqlite.forks import fork_guard


class FileIdentity:
    """Which files the database and its WAL are. Make it while a connection has both open, outside `fork_guard`."""

    def __init__(self, path: Path, address: str) -> None:
        self._path = path
        self._address = address
        self._files = {name: _stat(name) for name in (str(path), f"{path}-wal")}
        self._size = 0
        self._schema_version = self._read_schema_version()
        self._is_overwritten = False
        self._lock = threading.Lock()
        self.error()

    def error(self) -> StoreGoneError | None:
        """What to fail with, unless both paths still lead to those files. Call it outside `fork_guard`."""
        with self._lock:
            now = {name: _stat(name) for name in self._files}
            for name, opened in self._files.items():
                if opened is not None and not ((found := now[name]) and os.path.samestat(found, opened)):
                    what = "deleted or moved" if found is None else "replaced"
                    return self._gone(name, what, "Put it back, or restart this process to use what is there now")
            if database := now[str(self._path)]:
                self._note_size(database.st_size)
        if self._is_overwritten:
            return self._gone(self._path, "overwritten", "Stop every process that uses it, then restore it again")
        return None

    def _note_size(self, size: int) -> None:
        if size < self._size:
            before, self._schema_version = self._schema_version, self._read_schema_version()
            self._is_overwritten |= self._schema_version <= before
        self._size = size

    def _read_schema_version(self) -> int:
        with suppress(*FAILURES), fork_guard, closing(connect(self._path)) as connection:
            return int(connection.execute("PRAGMA schema_version").fetchall()[0][0])
        return 0

    def _gone(self, file: str | Path, what: str, advice: str) -> StoreGoneError:
        name = os.path.basename(file)
        return StoreGoneError(
            f"the store {self._address} cannot be used: {name} was {what} while it was open. {advice}"
        )


def _stat(name: str) -> os.stat_result | None:
    try:
        return os.stat(name)
    except OSError:
        return None
