"""The list of executions. It reads the store's index, and no journal."""

from starlette.responses import Response

from quoral.core.errors import UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import parse_tags
from quoral.studio.visit import PAGE_SIZE, Visit


async def executions(visit: Visit) -> Response:
    status = visit.given("status")
    if status is not None and status not in tuple(ExecutionStatus):
        raise UsageError(f"a status is one of {', '.join(ExecutionStatus)}")
    found = await visit.store.summaries(
        workflow=visit.given("workflow"),
        status=None if status is None else ExecutionStatus(status),
        map_id=visit.given("batch"),
        tags=parse_tags(filter(None, [visit.given("tag")])),
        with_children=visit.given("children") is not None,
        before=visit.given("before"),
        limit=PAGE_SIZE + 1,
    )
    return visit.render(
        "executions.html",
        summaries=found[:PAGE_SIZE],
        has_more=len(found) > PAGE_SIZE,
        workflows=await visit.store.workflows(),
        statuses=ExecutionStatus,
    )
