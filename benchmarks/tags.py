"""Times the listing of one customer's executions and pauses in a store of a million.

    python -m benchmarks.tags [--executions 1000000] [--store ADDRESS]

The store must be empty; by default it is a temporary SQLite file. Its index tables are filled in bulk, since a listing
reads no journal. Every execution has the tag `plan=pro`, and every tenth has an open pause. One customer has half of
them, one has only the oldest hundred, and the others have about a hundred each.
It prints the plan of each query, and exits with 1 if a median is over the limit.
"""

import argparse
import asyncio
import sqlite3
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sized
from contextlib import asynccontextmanager, closing
from functools import partial
from statistics import median

from benchmarks.report import duration, machine, table
from quoral import App
from quoral.core.statuses import ExecutionStatus
from quoral.stores.sql.database import expand
from quoral.stores.sql.listings import EXECUTION_LISTING, PAUSE_LISTING
from quoral.stores.sqlite.triggers import for_sqlite

LIMIT_SECONDS = 0.1
REPEATS = 9

RunSql = Callable[[str], Awaitable[object]]
Explain = Callable[[str], Awaitable[str]]
QUERIES = {
    "executions": EXECUTION_LISTING.query("parent_id IS NULL", {}, ["a tag"])[0],
    "pauses": PAUSE_LISTING.query("state = 'open'", {}, ["a tag"])[0],
}


def filling(executions: int) -> list[str]:
    """Statements that both databases take."""
    customer = f"""CASE WHEN n <= 100 THEN 'oldest' WHEN n / 10 % 2 = 0 THEN 'largest'
        ELSE 'c' || (n / 20 % {max(executions // 200, 1)}) END"""
    return [
        f"""WITH RECURSIVE counted (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < {executions})
        INSERT INTO executions (
            id, root_id, workflow, stands_alone, status, started_at, updated_at, length, epoch, is_ready, tags)
        SELECT 'e' || n, 'e' || n, 'support', TRUE, CASE WHEN n % 10 = 0 THEN 'paused' ELSE 'finished' END, n, n, 1, 1,
            FALSE, '{{"plan":"pro","customer":"' || {customer} || '"}}' FROM counted""",
        "INSERT INTO spend SELECT id, 1, 1000000, 100, 1, 0, 0 FROM executions",
        """INSERT INTO pauses (
            id, execution_id, root_id, workflow, path, name, state, opened_at, input, answer_schema)
        SELECT 'p' || id, id, id, workflow, 'approve', 'approve', 'open', started_at, [json null], [json null]
        FROM executions WHERE status = 'paused' ORDER BY number""",
        "INSERT INTO execution_tags SELECT 'plan=pro', number FROM executions",
        "INSERT INTO execution_tags SELECT 'customer=' || [customer tags], number FROM executions",
        "INSERT INTO pause_tags SELECT 'plan=pro', number FROM pauses",
        """INSERT INTO pause_tags SELECT 'customer=' || [customer tags], pauses.number
        FROM pauses JOIN executions ON executions.id = execution_id""",
    ]


@asynccontextmanager
async def connected(address: str) -> AsyncIterator[tuple[RunSql, Explain]]:
    """How to run a statement, and how to get the plan that the store would use for one of `QUERIES`."""
    if address.startswith("sqlite:///"):
        macros = {"json": "CAST('{}' AS blob)", "customer": "json_extract({}, '$.customer')"}
        with closing(sqlite3.connect(address.removeprefix("sqlite:///"), isolation_level=None)) as connection:

            async def run(statement: str) -> object:
                return connection.execute(expand(statement, macros))

            async def explain_sqlite(query: str) -> str:
                rows = connection.execute(f"EXPLAIN QUERY PLAN {for_sqlite(query)}", {"tag": "a=b", "limit": 50})
                return "\n".join(row[-1] for row in rows)

            yield run, explain_sqlite
        return
    from quoral.stores.postgres.address import PostgresAddress
    from quoral.stores.postgres.connections import connect
    from quoral.stores.postgres.database import READER_SETTINGS
    from quoral.stores.postgres.function import MACROS

    macros = {"json": "CAST('{}' AS bytea)", "customer": "(CAST({} AS jsonb) ->> 'customer')"}
    server = await connect(PostgresAddress(address))

    async def explain_postgres(query: str) -> str:
        numbered = expand(query, MACROS).replace(":tag", "$1").replace(":limit", "$2")
        async with server.transaction():
            await server.execute("".join(f"SET LOCAL {name} = {value};" for name, value in READER_SETTINGS.items()))
            await server.execute(f"PREPARE listing AS {numbered}")
            rows = await server.fetch("EXPLAIN (COSTS OFF) EXECUTE listing('a=b', 50)")
            await server.execute("DEALLOCATE listing")
        return "\n".join(row[0] for row in rows)

    try:
        yield lambda statement: server.execute(expand(statement, macros)), explain_postgres
    finally:
        await server.close()


async def timed(listing: Callable[[], Awaitable[Sized]]) -> tuple[int, float]:
    """How many rows it gives, and its median time."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        rows = await listing()
        times.append(time.perf_counter() - began)
    return len(rows), median(times)


async def measure(address: str, executions: int) -> dict[str, tuple[int, float]]:
    async with App(store=address) as app:
        if await app.store.summaries(limit=1):
            sys.exit("the store must be empty")
    async with connected(address) as (run, explain):
        for statement in filling(executions):
            await run(statement)
        for name, query in QUERIES.items():
            print(f"The plan for {name}:\n{await explain(query)}\n")
    oldest, largest = {"customer": "oldest"}, {"customer": "largest"}
    async with App(store=address) as app:
        runs, pauses = app.store.summaries, partial(app.store.pauses, now=0, limit=100)
        listings: dict[str, Callable[[], Awaitable[Sized]]] = {
            "Executions of the customer with only the oldest": partial(runs, tags=oldest),
            "The same, with a second tag that all have": partial(runs, tags={"plan": "pro", **oldest}),
            "Executions of the customer with half of all": partial(runs, tags=largest),
            "The same, a page from the middle": partial(runs, tags=largest, before=f"e{executions // 2}"),
            "The same, only paused ones": partial(runs, tags=largest, status=ExecutionStatus.PAUSED),
            "`app.pauses` of a customer with a hundred executions": partial(app.pauses, tags={"customer": "c7"}),
            "A page of pauses of the customer with half of all": partial(pauses, tags=largest),
        }
        return {name: await timed(listing) for name, listing in listings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--executions", type=int, default=1_000_000)
    parser.add_argument("--store")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = asyncio.run(measure(options.store or f"sqlite:///{folder}/tags.db", options.executions))
    print(f"{options.executions:,} executions on {machine()}:\n")
    rows = ([name, str(count), duration(seconds)] for name, (count, seconds) in figures.items())
    print(table(["Listing", "Rows", "Median"], rows))
    sys.exit(any(seconds > LIMIT_SECONDS for _, seconds in figures.values()))


if __name__ == "__main__":
    main()
