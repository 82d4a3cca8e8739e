"""Opens the file, checks that it is a store of a known format, and explains what goes wrong with it."""

import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from quoral.core.errors import StoreError
from quoral.journal.format import FORMAT_VERSION
from quoral.stores.sql.database import GuardError, RejectedError
from quoral.stores.sql.schema import foreign, in_use, migration_from
from quoral.stores.sqlite.forks import TrackedConnection, fork_guard
from quoral.stores.sqlite.triggers import GUARD_FAILED, for_sqlite

APPLICATION_ID = int.from_bytes(b"Qrl1")
BUSY_SECONDS = 15.0
SHORT_TIMEOUT_SECONDS = 2.0
MAX_IDLE_WAL_BYTES = 64 * 2**20
FAILURES = (sqlite3.Error, OSError, OverflowError, UnicodeError, MemoryError)

_CAUSES = {
    sqlite3.SQLITE_FULL: "cannot be written: the disk is full. Free some space, then continue the execution",
    sqlite3.SQLITE_BUSY: "is locked: another process has kept it locked for too long",
    sqlite3.SQLITE_CORRUPT: "is corrupt. Restore it from a backup, or try the sqlite3 command '.recover' on a copy",
    sqlite3.SQLITE_NOTADB: "is corrupt, or is not a SQLite database",
    sqlite3.SQLITE_READONLY: "is read-only. The file and its folder must both be writable",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. It must be a file that this user can write, in a writable folder",
    sqlite3.SQLITE_IOERR: "cannot be read or written: the disk is full or failing",
}
# Without `fullfsync`, macOS leaves a commit in the drive's cache. Other systems ignore it.
_SETTINGS = f"""
    PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY;
    PRAGMA journal_size_limit = {MAX_IDLE_WAL_BYTES}"""
_IDENTITY = """
    SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version"""
# Closing any descriptor of a file drops the whole process's locks on it, so none is opened beside a connection.
_creating = threading.Lock()


def explain(error: Exception, address: str) -> StoreError:
    if isinstance(error, StoreError):
        return error
    if isinstance(error, sqlite3.IntegrityError) and str(error) == GUARD_FAILED:
        return GuardError(GUARD_FAILED)
    if isinstance(error, sqlite3.IntegrityError | sqlite3.DataError | OverflowError | UnicodeError | MemoryError):
        return RejectedError(f"the store {address} cannot hold a value: {error}")
    if cause := _CAUSES.get(_primary_code(error)):
        return StoreError(f"the store {address} {cause} ({error})")
    return StoreError(f"the store {address} cannot be used: {error}")


def is_busy(error: Exception) -> bool:
    return _primary_code(error) == sqlite3.SQLITE_BUSY


def is_unreadable(error: Exception) -> bool:
    """Whether the file's contents are at fault: it is damaged, is no database, or lacks a table."""
    return _primary_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def connect(path: Path, *, timeout: float | None = None, access: str = "mode=rw") -> sqlite3.Connection:
    """A connection to a file that exists, in which each statement commits by itself. Use it inside `fork_guard`."""
    connection = sqlite3.connect(
        f"{path.as_uri()}?{access}",
        uri=True,
        timeout=BUSY_SECONDS if timeout is None else timeout,
        isolation_level=None,
        check_same_thread=False,
        factory=TrackedConnection,
    )
    fork_guard.track(connection)
    return connection


class BusyTimeout:
    """Shortens the wait for the write lock just after one has timed out, so that the next calls fail quickly.

    Enter it outside `fork_guard`.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._restore_at: float | None = None

    def __enter__(self) -> None:
        if self._restore_at is not None and time.monotonic() > self._restore_at:
            self._restore_at = None
            self._wait_up_to(BUSY_SECONDS)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and is_busy(error):
            self._restore_at = time.monotonic() + SHORT_TIMEOUT_SECONDS
            self._wait_up_to(BUSY_SECONDS / 60)

    def _wait_up_to(self, seconds: float) -> None:
        with fork_guard:
            self._connection.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")


def create_private(path: Path) -> None:
    """Journals hold prompts and answers. SQLite gives its other files the permissions of this one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _creating, suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def owner_file(path: Path, owner: int) -> Path:
    """The empty file that an owner keeps locked for as long as its process lives."""
    return path.with_name(f"{path.name}-owner-{owner:x}")


def is_unlocked(file: Path) -> bool:
    """False also if the file cannot be opened, in which case only the lease can tell."""
    with suppress(sqlite3.Error), closing(connect(file, timeout=0)) as probe:
        probe.execute("PRAGMA schema_version")
        return True
    return False


def open_for_writing(path: Path, address: str) -> sqlite3.Connection:
    is_new_default_folder = path.parent.name == ".quoral" and not path.parent.exists()
    create_private(path)
    if is_new_default_folder:
        path.with_name(".gitignore").write_text("*\n")
    connection = connect(path)
    try:
        is_behind = bool(_migration(connection, address))
        _use_wal(connection)
        connection.executescript(_SETTINGS)
        if is_behind:
            _migrate(connection, path, address)
        connection.execute("PRAGMA schema_version").fetchall()  # After a change of mode, a read creates the WAL.
    except BaseException:
        connection.close()
        raise
    return connection


def _migration(connection: sqlite3.Connection, address: str) -> list[str]:
    [(application, version, objects)] = connection.execute(_IDENTITY)
    if application != APPLICATION_ID and (application or version or objects):
        raise foreign(address)
    return migration_from(version, address)


def _migrate(connection: sqlite3.Connection, path: Path, address: str) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        [(found,)] = connection.execute("PRAGMA user_version")
        if 0 < found < FORMAT_VERSION:
            files = [owner_file(path, owner) for (owner,) in connection.execute("SELECT id FROM owners")]
            if any(file.exists() and not is_unlocked(file) for file in files):
                raise in_use(found, address)
        for statement in _migration(connection, address):
            connection.execute(for_sqlite(statement))
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _use_wal(connection: sqlite3.Connection) -> None:
    # When several processes change the mode at once, SQLite fails all but one without waiting.
    give_up_at = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() > give_up_at:
                raise
            time.sleep(0.01)


def _primary_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
