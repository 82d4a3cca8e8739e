"""Keeps SQLite safe across `fork`.

SQLite remembers a process's file locks in memory. A child inherits that memory but not the locks, so even a new
connection in the child would go unprotected, and lose its commits when the parent removes the WAL. A fork
therefore waits until no thread is inside SQLite, and the child closes its copy of every connection at once.
The parent's locks are not the child's to release, so the parent notices nothing.
"""

import os
import sqlite3
import threading
from contextlib import suppress
from weakref import WeakSet


class TrackedConnection(sqlite3.Connection):
    """Unlike its base, it can be referred to weakly."""


class ForkGuard:
    """Any number of threads may be inside `with guard:`, but none twice. A fork waits until all have left."""

    _pid: int

    def __init__(self) -> None:
        self._reset()

    def __enter__(self) -> None:
        with self._entrance, self._count_lock:
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._count_lock:
            self._users -= 1
            if self._entrance.locked():
                self._changed.notify()

    def track(self, connection: TrackedConnection) -> None:
        self._connections.add(connection)

    def has_inherited_connections(self) -> bool:
        """True after a fork in C code that ran none of Python's fork handlers."""
        if self._pid != os.getpid() and not self._connections:
            self._pid = os.getpid()
        return self._pid != os.getpid()

    def before_fork(self) -> None:
        self._entrance.acquire()
        with self._changed:
            self._changed.wait_for(lambda: not self._users)

    def after_fork_in_parent(self) -> None:
        self._entrance.release()

    def after_fork_in_child(self) -> None:
        for connection in list(self._connections):
            with suppress(sqlite3.Error):
                connection.close()
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._entrance = threading.Lock()
        self._count_lock = threading.Lock()
        self._changed = threading.Condition(self._count_lock)
        self._users = 0
        self._connections: WeakSet[TrackedConnection] = WeakSet()


fork_guard = ForkGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_guard.before_fork,
        after_in_parent=fork_guard.after_fork_in_parent,
        after_in_child=fork_guard.after_fork_in_child,
    )
