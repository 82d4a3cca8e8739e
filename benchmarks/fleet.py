"""Executions a second for one and two worker processes on PostgreSQL, and what each step costs the database.

    python -m benchmarks.fleet [EXECUTIONS]

Without EXECUTIONS, it rewrites the table in the docs. It needs the servers of `scripts/install-fleet`.
"""

import asyncio
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path

import asyncpg
from msgspec.structs import replace
from pydantic import BaseModel

from benchmarks.report import DOCS, figure, machine, publish, table
from quoral import App, Workflow, action, start
from quoral.stores.contract import Release, Write
from tests.support.servers import Postgres, Temporal
from tests.support.workers import Workers
from tests.support.writes import append, eventually, stopped

STEPS = 10
LANES = 50
WARM_UP = 20
EXECUTIONS = {"leases": 3000, "Temporal": 400}
HEAD = ("Dispatcher", "Workers", "Executions/s", "Writes/step", "Commits/step", "Journal bytes/step", "WAL bytes/step")

# Every transaction that writes takes an id, so the ids count the commits, lease renewals included.
COUNTERS = """
    SELECT (SELECT count(*) FROM chunks), pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
        (SELECT sum(length(events)) FROM chunks), pg_current_wal_lsn() - '0/0'"""


class Ticket(BaseModel):
    hops: int = 0
    text: str = "x" * 180


def hop(number: int):
    @action(name=f"hop{number}")
    async def step(ticket: Ticket) -> Ticket:
        return Ticket(hops=ticket.hops + 1, text=ticket.text)

    return step


flow = start(Ticket)
for number in range(STEPS):
    flow = flow.to(hop(number))
chain = Workflow("chain", flow.finish(Ticket))


async def submit(app: App, count: int, *, by_temporal: bool) -> None:
    """Under leases a caller runs what it starts, so there it stores copies of a start for the workers to find."""
    numbers, started = iter(range(count)), await app.store.read_start("first")

    async def lane() -> None:
        for _ in numbers:
            if by_temporal:
                await app.start(chain, Ticket())
            else:
                id_, events = secrets.token_hex(10), [replace(started, at=time.time()), stopped("queued", time.time())]
                await append(app.store, Write(id_, 1, 0, events, (id_,), release=Release(is_ready=True)))

    await asyncio.gather(*(lane() for _ in range(LANES)))


async def run_on_workers(store: str, temporal: str | None, database: asyncpg.Connection, count: int) -> float:
    """The seconds from the first submission to the last finish. The caller leaves without waiting."""

    async def last_finish() -> float | None:
        await asyncio.sleep(0.2)
        return await database.fetchval("SELECT max(updated_at) FROM executions HAVING bool_and(status = 'finished')")

    async with App(store=store, temporal=temporal) as app:
        begun = time.time()
        await submit(app, count, by_temporal=temporal is not None)
    return await eventually(last_finish, 900) - begun


async def measure(postgres: Postgres, temporal: str | None, workers: int, count: int) -> list[str]:
    store = postgres.fresh_address()
    schema = os.environ["TEMPORAL_TASK_QUEUE"] = store.rpartition("=")[2]
    async with App(store=store) as app:
        await app.execute(chain, Ticket(), id="first")
    database = await asyncpg.connect(postgres.address, server_settings={"search_path": schema})
    with (
        tempfile.TemporaryDirectory() as folder,
        Workers(f"{Path(__file__).resolve()}:chain", Path(folder), store=store, temporal=temporal) as fleet,
    ):
        await fleet.add(workers, PYTHONPATH=str(DOCS.parent))
        await run_on_workers(store, temporal, database, WARM_UP)
        before = await database.fetchrow(COUNTERS)
        seconds = await run_on_workers(store, temporal, database, count)
        after = await database.fetchrow(COUNTERS)
    await database.close()
    async with App(store=store, workflows=[chain]) as app:
        for row in await app.store.summaries(limit=count):
            assert (await app.get(row.id)).output.hops == STEPS
    per_step = (float(end - begin) / (count * STEPS) for begin, end in zip(before, after, strict=True))
    return [str(workers), figure(count / seconds), *map(figure, per_step)]


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else None
    with Postgres() as postgres, Temporal() as temporal:
        rows = [
            [name, *asyncio.run(measure(postgres, address, workers, count or EXECUTIONS[name]))]
            for name, address in (("leases", None), ("Temporal", temporal.address))
            for workers in (1, 2)
        ]
    print(text := f"{table(HEAD, rows)}\n\nCaller, workers and both servers shared {machine()}.")
    if count is None:
        publish("fleet", text, page="deployment.md")


if __name__ == "__main__":
    main()
