"""The routes that list and answer pauses."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from quoral.app.inputs import check_id
from quoral.app.reading import pause_input
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import parse_tags
from quoral.results.pauses import make_pause
from quoral.server.bodies import read_body
from quoral.server.errors import invalid, json_response
from quoral.server.openapi import documented
from quoral.server.presenting import listed, pause_body
from quoral.server.schemas import AnswerBody, PageSize, TagFilter
from quoral.server.service import Service


def pause_routes(service: Service) -> APIRouter:
    router, app = APIRouter(), service.app

    @router.get("/v1/pauses", **documented(gives="PausePage"))
    async def list_pauses(
        execution: Annotated[str | None, Query(description="The id of a root, for the pauses of its tree.")] = None,
        tag: TagFilter = None,
        after: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
        limit: PageSize = 50,
    ) -> Response:
        """The pauses that can be answered now, oldest first."""
        for id in filter(None, (execution, after)):
            check_id(id)
        store, now, tags = service.host.store, app.clock.time(), parse_tags(tag)
        if after is not None and await store.pause(after) is None:
            raise invalid(f"no pause has the id {after!r}; list again from the first page", "after")
        rows = await service.host.offers.open_pauses(
            now=now, limit=limit + 1, root_id=execution, tags=tags, after=after
        )
        typed = partial(pause_input, service.own_json.plans)
        pauses = [pause_body(make_pause(row, typed)) for row in rows[:limit]]
        return json_response({"data": pauses, "next": rows[limit - 1].id if len(rows) > limit else None})

    answering = documented(takes="AnswerBody", gives="ListedExecution", may_go_on=True)

    @router.post("/v1/pauses/{id:path}/answer", **answering)
    async def answer_pause(id: str, request: Request) -> Response:
        """Record the first answer to a pause, and give the root execution as it is listed. That goes on meanwhile."""
        body = await read_body(request, AnswerBody)
        summary = await service.host.dispatcher.summary((await app.resume(id, body.answer)).id)
        if summary.status is ExecutionStatus.PAUSED and not summary.is_at_rest:  # Its answer is still in its inbox.
            summary = replace(summary, status=ExecutionStatus.RUNNING)
        is_stopped = summary.status.has_ended or summary.status is ExecutionStatus.PAUSED
        return json_response(listed(summary), 200 if is_stopped else 202)

    return router
