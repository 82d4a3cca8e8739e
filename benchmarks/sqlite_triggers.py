"""What the SQLite store gains by applying a batch through triggers, against one `execute` for each statement.

Run `python benchmarks/sqlite_triggers.py [EXECUTIONS]`. "busy" cases keep the event loop computing, as steps do.
"""

import asyncio
import sqlite3
import sys
import time
from functools import cache
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from msgspec.structs import asdict

from quoral import App, Workflow, action, start
from quoral.stores.sqlite import triggers, writer

ROUNDS = 3
CASES = {"one at a time": (1, 0.0), "32 at once": (32, 0.0), "32 at once, busy": (32, 0.0005)}


class PlainStatements:
    """The obvious alternative to `triggers.Triggers`."""

    def __init__(self, connection, owner):
        self.connection, self.owner = connection, owner

    def apply(self, operations):
        rows = []
        with self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            for operation in operations:
                values = asdict(operation) | {"owner": self.owner}
                for position, statement in enumerate(statements_of(type(operation))):
                    cursor = self.connection.execute(statement, values)
                    if operation.is_guard and position == 0 and cursor.rowcount == 0:
                        raise sqlite3.IntegrityError(triggers.GUARD_FAILED)
                    rows += cursor.fetchall()
        return rows


@cache
def statements_of(kind):
    answers = ["SELECT :ticket, {} FROM {}".format(*kind.answer)] if kind.answer else []
    return [triggers.for_sqlite(statement) for statement in (*kind.statements, *answers)]


@action
async def compute(seconds: float) -> float:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass
    return seconds


chain = Workflow("chain", start(float).to(compute).to(compute).to(compute).finish(float))


async def measure(executions, concurrency, seconds):
    """CPU time and elapsed time for each execution, in microseconds."""
    with TemporaryDirectory() as folder:
        async with App(store=f"sqlite:///{folder}/runs.db") as app:
            await app.execute(chain, 0.0)
            cpu, elapsed = time.process_time(), time.perf_counter()
            async for result in app.map(chain, [seconds] * executions, max_concurrency=concurrency):
                assert result.output == seconds
            return (time.process_time() - cpu) / executions * 1e6, (time.perf_counter() - elapsed) / executions * 1e6


def main(executions):
    print("| Case | Applied by | CPU, µs | Elapsed, µs |\n|---|---|---|---|")
    for name, case in CASES.items():
        times = {triggers.Triggers: [], PlainStatements: []}
        for kind in list(times) * ROUNDS:
            with patch.object(writer, "Triggers", kind):
                times[kind].append(asyncio.run(measure(executions, *case)))
        for kind, rounds in times.items():
            cpu, elapsed = map(median, zip(*rounds, strict=True))
            print(f"| {name} | {kind.__name__} | {cpu:,.0f} | {elapsed:,.0f} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
