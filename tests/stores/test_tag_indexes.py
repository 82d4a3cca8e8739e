import json
import re
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

import pytest

from benchmarks.tags import QUERIES, connected, filling, measure
from quoral.stores.postgres.address import PostgresAddress
from quoral.stores.postgres.connections import connect
from quoral.stores.postgres.database import READER_SETTINGS, _numbered
from quoral.stores.sqlite.triggers import for_sqlite

WALKS_THE_INDEX = r"SEARCH tagged USING COVERING INDEX|Limit\n *-> +Index Only Scan .*_tags_pkey"
ADDRESSES = ["sqlite", pytest.param("postgres", marks=pytest.mark.fleet)]
pytestmark = pytest.mark.parametrize("address", ADDRESSES, indirect=True)


@pytest.mark.parametrize("has_statistics", [False, True])
async def test_a_listing_by_tag_walks_the_tags_index_in_order_and_scans_no_table(store, address, has_statistics):
    async with connected(address) as (run, explain):
        for statement in filling(4000) + ["ANALYZE"] * has_statistics:
            await run(statement)
        for query in QUERIES.values():
            plan = await explain(query)

            assert re.search(WALKS_THE_INDEX, plan), plan
            assert not re.search(r"(SCAN|Seq Scan on) (executions|pauses|tagged|\w+_tags|spend)", plan), plan
            assert plan.count("TEMP B-TREE FOR ORDER BY") + plan.count("Sort Key") == 1, plan  # Of the one page.


async def test_the_benchmark_lists_what_it_says(address):
    assert [rows for rows, _ in (await measure(address, 2000)).values()] == [50, 50, 50, 50, 50, 10, 95]


@asynccontextmanager
async def work_counter(address):
    """Gives what a query costs with the plan that the store keeps: SQLite's instructions, or PostgreSQL's pages."""
    if address.startswith("sqlite"):
        with closing(sqlite3.connect(address.removeprefix("sqlite:///"))) as connection:

            async def instructions(query, parameters):
                steps = []
                connection.set_progress_handler(lambda: steps.append(None), 20)
                connection.execute(for_sqlite(query), parameters).fetchall()
                return len(steps)

            yield instructions
        return
    async with AsyncExitStack() as stack:
        server, prepared = await connect(PostgresAddress(address), **READER_SETTINGS), {}
        stack.callback(server.terminate)

        async def pages(query, parameters):
            text, names = _numbered(query)
            if text not in prepared:
                prepared[text] = f"query{len(prepared)}"
                await server.execute(f"PREPARE {prepared[text]} AS {text}")
            call = f"{prepared[text]}({', '.join(repr(str(parameters[name])) for name in names)})"
            [explained] = json.loads(await server.fetchval(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) EXECUTE {call}"))
            return explained["Plan"]["Shared Hit Blocks"] + explained["Plan"]["Shared Read Blocks"]

        yield pages


async def test_a_listing_that_was_planned_for_an_empty_store_reads_only_its_page(store, address, monkeypatch):
    size, largest, fetch, costs = 12_000, {"customer": "largest"}, store._database.fetch, []
    listings = {
        "a page from the middle": partial(store.summaries, limit=5, tags=largest, before=f"e{size // 2}"),
        "a tag in a thread": partial(store.summaries, tags=largest, thread="t"),
        "a tag in a map": partial(store.summaries, tags=largest, map_id="m"),
        "a rare word": partial(store.summaries, text="rare"),
        "later pauses": partial(store.pauses, now=0, limit=5, tags=largest, after=f"pe{size // 2}"),
        "pauses of a tag in a tree": partial(store.pauses, now=0, tags=largest, root_id="e200"),
        "counting a rare tag": partial(store.count_pauses, now=0, tags={"customer": "oldest"}),
    }
    async with work_counter(address) as cost_of, connected(address) as (run, _):

        async def counted(query, **parameters):
            costs.append(await cost_of(query, parameters))
            return await fetch(query, **parameters)

        monkeypatch.setattr(store._database, "fetch", counted)
        for listing in listings.values():
            await listing()
        for statement in filling(size):
            await run(statement)
        for name, listing in listings.items():
            costs.clear()
            await listing()
            assert sum(costs) < 200, name
