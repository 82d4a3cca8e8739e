import re

import pytest

from benchmarks.tags import QUERIES, connected, filling, measure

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
