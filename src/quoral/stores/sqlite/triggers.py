"""Operations as temporary triggers on a view, so that a whole batch is a single INSERT.

Python gives up the GIL several times in every `sqlite3` call, and a busy event loop can keep it for 5 ms
each time. One statement keeps that to a minimum, and no Python runs between taking and freeing the write
lock unless an operation answers. Each row enters every trigger of its view, so the frequent kinds have a second view
to themselves.

`benchmarks/sqlite_triggers.py` compares this with one `execute` for each statement. The CPU time is the same, and so is
the elapsed time of one execution at a time. With 32 at once, plain statements take 1.3 times as long, and 1.6 times
when the steps keep the event loop busy.
"""

import sqlite3
from functools import cache

from msgspec.structs import astuple

from quoral.stores.sql.database import PARAMETER, Row, expand
from quoral.stores.sql.operations import CODES, FREQUENT, Operation, body_of

_MACROS = {
    "now": "((julianday('now') - 2440587.5) * 86400)",
    "least": "min({})",
    "greatest": "max({})",
    "in": "IN ({})",
    "items": "SELECT value FROM json_each({})",
    "tags": "SELECT key || '=' || value AS tag FROM json_each({})",
    "text_index": "CREATE VIRTUAL TABLE {} USING fts5(terms, tokenize = ascii, detail = none, columnsize = 0)",
    "compact": "INSERT INTO {0} ({0}) VALUES ('optimize')",
    "terms": "{}",
    "matching": "SELECT rowid FROM words WHERE words MATCH {}",
    "matches": "number IN ([matching {}])",
    "skip_locked": "",
    "serial": "INTEGER PRIMARY KEY",
    "bytes": "blob",
}
GUARD_FAILED = "a guard changed no row"

_GUARD = f"SELECT RAISE(ABORT, '{GUARD_FAILED}') WHERE changes() = 0"
_ANSWER = "SELECT answer(:ticket, {}) FROM {}"
_WIDTH = 1 + max(len(kind.__struct_fields__) for kind in CODES)
_MAX_ROWS = 1024
_VIEWS: dict[str, frozenset[type[Operation]]] = {"frequent": frozenset(FREQUENT), "operations": frozenset(CODES)}
_PADDING = {kind: (0,) * (_WIDTH - 1 - len(kind.__struct_fields__)) for kind in CODES}


@cache
def for_sqlite(sql: str) -> str:
    return expand(sql, _MACROS)


class Triggers:
    def __init__(self, connection: sqlite3.Connection, owner: int) -> None:
        self._connection = connection
        self._answers: list[Row] = []
        fitting = connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // _WIDTH
        self._max_rows = min(_MAX_ROWS, 1 << (fitting.bit_length() - 1))
        """A power of two, because `_insert` rounds up to one."""
        connection.create_function("answer", -1, lambda *row: self._answers.append(row))
        self._owner = owner
        self._views: set[str] = set()

    def apply(self, operations: list[Operation]) -> list[Row]:
        self._answers = []
        view = "frequent" if _VIEWS["frequent"].issuperset(map(type, operations)) else "operations"
        if view not in self._views:
            self._create(view)
        if len(operations) <= self._max_rows:
            self._insert(view, operations)
        else:
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                for first in range(0, len(operations), self._max_rows):
                    self._insert(view, operations[first : first + self._max_rows])
        return self._answers

    def _create(self, view: str) -> None:
        columns = ", ".join(f"0 AS c{position}" for position in range(_WIDTH))
        triggers = "".join(_trigger(view, kind, self._owner) for kind in _VIEWS[view])
        with self._connection:
            self._connection.executescript(f"BEGIN; CREATE TEMP VIEW {view} AS SELECT {columns}; {triggers}")
        self._views.add(view)

    def _insert(self, view: str, operations: list[Operation]) -> None:
        values: list[object] = []
        for operation in operations:
            kind = type(operation)
            values += (CODES[kind], *astuple(operation), *_PADDING[kind])
        # Rows that fire no trigger round the size up, so that only a few statements are ever prepared.
        rows = 1 << (len(operations) - 1).bit_length()
        values += (0,) * (rows * _WIDTH - len(values))
        self._connection.execute(_insert_of(view, rows), values)


@cache
def _insert_of(view: str, rows: int) -> str:
    return f"INSERT INTO {view} VALUES " + ", ".join([f"({', '.join('?' * _WIDTH)})"] * rows)


def _trigger(view: str, kind: type[Operation], owner: int) -> str:
    code = CODES[kind]
    values = {name: f"NEW.c{position}" for position, name in enumerate(kind.__struct_fields__, 1)}
    values["owner"] = str(owner)
    body = PARAMETER.sub(lambda found: values[found[1]], for_sqlite(body_of(kind, guard=_GUARD, answer=_ANSWER)))
    return f"CREATE TEMP TRIGGER {view}_{code} INSTEAD OF INSERT ON {view} WHEN NEW.c0 = {code} BEGIN {body}; END;"
