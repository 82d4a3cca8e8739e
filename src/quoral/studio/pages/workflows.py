"""The workflows in the store, and the statistics of one."""

from collections import Counter

from starlette.responses import Response

from quoral.app.reading import read_tree
from quoral.core.errors import NotFoundError
from quoral.results.result import Result
from quoral.stores.contract import Summary
from quoral.studio.statistics import Statistics
from quoral.studio.visit import Visit

WINDOW_EXECUTIONS = 200
WINDOW_EVENTS = 50_000
"""The window closes early once it holds this many, so that wide workflows answer as quickly as narrow ones."""


async def names(visit: Visit) -> Response:
    return visit.render("workflows.html", workflows=await visit.store.workflows())


async def statistics(visit: Visit) -> Response:
    name, store = visit.needed("name"), visit.store
    latest = await store.summaries(workflow=name, with_children=True, limit=WINDOW_EXECUTIONS)
    figures, window, events = Statistics(), list[Summary](), 0
    for summary in latest:
        journals = await read_tree(store, summary.id, await store.read(summary.id))
        events += sum(map(len, journals.values()))
        if not journals[summary.id]:  # Pruned since it was listed.
            continue
        if not window or events <= WINDOW_EVENTS:
            window.append(summary)
            figures.add(Result(summary.id, journals))
        if events > WINDOW_EVENTS:
            break
    if not window:
        raise NotFoundError(f"no workflow named {name!r} has an execution")
    return visit.render(
        "workflow.html",
        name=name,
        window=window,
        statuses=Counter(summary.status for summary in window).most_common(),
        figures=figures,
        limits=(WINDOW_EXECUTIONS, WINDOW_EVENTS),
    )
