"""Tells a checkpoint from a copy that was written over the database file. Nothing else changes it in WAL mode.

Writers keep a rising stamp in the database, and renew it after each checkpoint, so no two states of the file have the
same one. The file can be read alone, or through the WAL as usual. A checkpoint only ever moves the first view towards
the second. A copy has an earlier stamp, another store's, or another schema version, which is what `.backup` and
`VACUUM INTO` give it.
"""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from quoral.stores.sqlite.file import connect, is_unreadable

_CREATE = "CREATE TABLE IF NOT EXISTS stamp (name text, schema_version bigint, inode text, at bigint)"
_RENEW = """
    INSERT OR REPLACE INTO stamp (rowid, name, schema_version, inode, at)
    SELECT 1, 'stamp', schema_version, ?, max(?, coalesce((SELECT at + 1 FROM stamp), 0)) FROM pragma_schema_version"""
# While a VACUUM is being checkpointed, the table's page may hold anything.
_READ = "SELECT schema_version, inode, at FROM stamp WHERE name = 'stamp'"


class Stamp(Struct, frozen=True):
    """A view's schema version, and its stamp if it has one."""

    schema_version: int
    written_under: int | None = None
    inode: str = ""
    at: int = 0


def write_stamp(connection: sqlite3.Connection, inode: int) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        connection.execute(_CREATE)
        connection.execute(_RENEW, (str(inode), time.time_ns()))
        # This puts the page with the schema version into the WAL, where a copy cannot change it.
        [(version,)] = connection.execute("PRAGMA user_version")
        connection.execute(f"PRAGMA user_version = {version}")


class Stamps:
    """The stamps that one database file has shown. Use it inside `fork_guard`."""

    def __init__(self, path: Path, inode: int, reader: sqlite3.Connection) -> None:
        self._path = path
        self._reader = reader
        self._trusted = self._in_file()
        self._latest = _read(reader)
        self._inodes = {str(inode), self._trusted.inode, self._latest.inode}

    def is_file_a_copy(self) -> bool:
        """It looks twice, because a page that is read while a checkpoint writes it may be torn."""
        return not (self._follows() or self._follows())

    def has_gone_back(self) -> bool:
        """Whether the store is whole but older than at the last call, as after `.restore`."""
        before, self._latest = self._latest, _read(self._reader)
        return self._latest.schema_version != before.schema_version and 0 < self._latest.at < before.at

    def _follows(self) -> bool:
        trusted, found = self._trusted, self._in_file()
        if found == trusted:
            return True
        latest = _read(self._reader)
        if not trusted.schema_version <= found.schema_version <= latest.schema_version:
            return False
        self._inodes.add(latest.inode)
        is_same_schema = latest.schema_version == trusted.schema_version
        if not found.written_under == found.schema_version == latest.schema_version:
            # A change of schema, such as a VACUUM, may have reached only a part of the file.
            return not (is_same_schema and trusted.written_under == trusted.schema_version)
        if is_same_schema and not (found.inode in self._inodes and trusted.at < found.at <= latest.at):
            return False
        self._trusted = found
        return True

    def _in_file(self) -> Stamp:
        # Closing a descriptor of our own would drop the process's locks on the file. SQLite keeps its own open.
        with closing(connect(self._path, access="mode=ro&immutable=1")) as alone:
            # In mid-checkpoint the header may count more pages than the file has, which only this setting allows.
            alone.execute("PRAGMA writable_schema = ON")
            return _read(alone)


def _read(connection: sqlite3.Connection) -> Stamp:
    version, rows = -1, []
    try:
        with connection:
            connection.execute("BEGIN")
            [(version,)] = connection.execute("PRAGMA schema_version")
            rows = connection.execute(_READ).fetchall()
    except sqlite3.Error as error:
        if not is_unreadable(error):
            raise
    return Stamp(version, *rows[0]) if rows else Stamp(version)
