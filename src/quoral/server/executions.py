"""The routes that start, read, list, follow and cancel executions."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query
from starlette.requests import Request
from starlette.responses import Response

from quoral.analysis.workflow import Workflow
from quoral.app.inputs import check_id, parse_input
from quoral.core.errors import QuoralError
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import parse_tags
from quoral.server.bodies import budget_from, idempotent_id, read_body
from quoral.server.errors import HttpError, invalid, json_response
from quoral.server.openapi import documented
from quoral.server.presenting import execution_body, listed
from quoral.server.schemas import ExecutionPage, PageSize, StartBody, TagFilter
from quoral.server.service import Service
from quoral.server.streams import EventStream, until_disconnected

_Cursor = Annotated[int | None, Query(ge=0, lt=10**18, description="The `id` of the last event that was seen.")]


def execution_routes(service: Service) -> APIRouter:
    router, app = APIRouter(), service.app
    for workflow in service.workflows.values():
        _add_start(router, service, workflow)

    @router.get("/v1/executions", **documented(gives="ExecutionPage"))
    async def list_executions(
        workflow: str | None = None,
        status: ExecutionStatus | None = None,
        tag: TagFilter = None,
        before: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
        limit: PageSize = 50,
    ) -> Response:
        """Root executions, newest first."""
        for name in filter(None, (workflow, before)):
            check_id(name)
        rows = await service.host.store.summaries(
            limit=limit + 1, workflow=workflow, status=status, tags=parse_tags(tag), before=before
        )
        following = rows[limit - 1].id if len(rows) > limit else None
        return json_response(ExecutionPage(list(map(listed, rows[:limit])), following))

    @router.get("/v1/executions/{id:path}/events", response_class=EventStream, status_code=200)
    async def follow_events(
        id: str, after: _Cursor = None, last_event_id: Annotated[int | None, Header(ge=0, lt=10**18)] = None
    ) -> Response:
        """The events so far, then new ones and tokens, as server-sent events, until the execution stops."""
        check_id(id)
        await service.host.dispatcher.summary(id)
        cursor = (after or 0) if last_event_id is None else last_event_id
        return EventStream(_events(service, id, cursor), until=service.stopping)

    @router.post("/v1/executions/{id:path}/cancel", **documented(gives="ExecutionBody", may_go_on=True))
    async def cancel_execution(id: str) -> Response:
        """Cancel an execution and all below it. The status is 202 if it has not stopped within a second."""
        check_id(id)
        await service.host.dispatcher.summary(id)
        await service.cancellations.begin(id)
        if service.cancellations.failures.pop(id, None) is not None:
            raise HttpError(503, "store", "the execution could not be cancelled; try again", may_retry=True)
        result = await app.get(id)
        return json_response(execution_body(result), 200 if result.status.has_ended else 202)

    @router.get("/v1/executions/{id:path}", **documented(gives="ExecutionBody"))
    async def get_execution(id: str) -> Response:
        """An execution as it stands."""
        return json_response(execution_body(await app.get(id)))

    return router


def _add_start(router: APIRouter, service: Service, workflow: Workflow[Any, Any]) -> None:
    name = workflow.name
    options = documented(takes=f"StartBody.{name}", gives=f"ExecutionBody.{name}", may_go_on=True)

    @router.post(f"/v1/workflows/{name}/executions", name=f"start_{name}", **options)
    async def start(request: Request) -> Response:
        """Store an execution and run it. The status is 202 while it has neither ended nor paused."""
        body = await read_body(request, StartBody)
        if body.id is not None and "/" in body.id:
            raise invalid("an id is part of a URL, so it cannot hold a slash", "id")
        stored: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        value, budget = parse_input(workflow, bytes(body.input)), budget_from(body.budget)
        id = idempotent_id(request) if body.id is None else body.id

        async def run() -> None:
            handle = await service.app.start(
                workflow, value, id=id, budget=budget, history=body.history, tags=body.tags, thread=body.thread
            )
            stored.set_result(handle.id)
            with suppress(QuoralError):  # The execution's body shows its error.
                await handle.result()

        running, left = service.run(run), asyncio.create_task(until_disconnected(request.receive))
        waits: list[asyncio.Future[Any]] = [running, left] if body.wait else [running, left, stored]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
        if not stored.done():
            if running.done() and not running.cancelled():
                running.result()
            raise HttpError(503, "interrupted", "the request ended before its execution was stored")
        return await execution_response(service, stored.result())


async def execution_response(service: Service, id: str) -> Response:
    result = await service.app.get(id)
    is_at_rest = result.status.has_ended or bool(result.status is ExecutionStatus.PAUSED and result.pauses)
    return json_response(execution_body(result), 200 if is_at_rest else 202)


async def _events(service: Service, id: str, after: int) -> AsyncGenerator[bytes]:
    async with aclosing(service.host.broadcast.listen(id, after, service.own_json.event)) as stream:
        async for event in stream:
            yield f"id: {event.cursor}\nevent: {event.type}\ndata: {event.to_json()}\n\n".encode()
