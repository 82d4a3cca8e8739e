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
from quoral.results.result import Result
from quoral.server.bodies import budget_from, idempotent_id, read_body, tags_from
from quoral.server.errors import HttpError, invalid, json_response
from quoral.server.openapi import documented
from quoral.server.presenting import execution_body, listed, pause_body
from quoral.server.runs import BehindPauseError, RequestedRun, unless_behind_pause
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
        thread: str | None = None,
        before: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
        limit: PageSize = 50,
    ) -> Response:
        """Root executions, newest first."""
        for name in filter(None, (workflow, thread, before)):
            check_id(name)
        if before is not None and await service.host.store.summary(before) is None:
            raise invalid(f"no execution has the id {before!r}; list again from the first page", "before")
        rows = await service.host.store.summaries(
            limit=limit + 1, workflow=workflow, status=status, tags=parse_tags(tag), thread=thread, before=before
        )
        following = rows[limit - 1].id if len(rows) > limit else None
        return json_response(ExecutionPage(list(map(listed, rows[:limit])), following))

    @router.get(
        "/v1/executions/{id:path}/events", response_class=EventStream, status_code=200, **documented(may_stream=True)
    )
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
        return json_response(await _current_body(service, id))

    return router


def _add_start(router: APIRouter, service: Service, workflow: Workflow[Any, Any]) -> None:
    name = workflow.name
    options = documented(takes=f"StartBody.{name}", gives=f"ExecutionBody.{name}", may_go_on=True, is_keyed=True)

    @router.post(f"/v1/workflows/{name}/executions", name=f"start_{name}", **options)
    async def start(request: Request) -> Response:
        """Store an execution and run it. The status is 202 while it has neither ended nor paused."""
        body = await read_body(request, StartBody)
        if body.id is not None and ("/" in body.id or body.id in (".", "..")):
            raise invalid("an id is part of a URL, so it cannot hold a slash, or be . or ..", "id")
        stored: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        id, host = idempotent_id(request) if body.id is None else body.id, service.host
        if id is not None:
            check_id(id)
        asked = RequestedRun(
            workflow=workflow,
            input=parse_input(workflow, bytes(body.input)),
            budget=budget_from(body.budget),
            history=body.history or [],
            tags=tags_from(tags=body.tags),
            thread=body.thread,
            retry=body.retry,
        )
        asked.check("history")

        async def run() -> Result[Any] | None:
            handle = await asked.begin(host, service.app.start, id, is_id_new=id is None)
            stored.set_result(handle.id)
            try:
                with suppress(QuoralError):  # The execution's body shows its error.
                    return await unless_behind_pause(service, handle.id, body.thread, handle.result())
            except BehindPauseError:
                if (follower := host.followers.get(handle.id)) is not None:
                    follower.cancel()  # The worker takes the execution when it is first in its thread.
            return None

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
        result = running.result() if running.done() and not running.cancelled() and not running.exception() else None
        if result is not None and result.status is ExecutionStatus.FINISHED:  # That is final, so it is not read again.
            return json_response(execution_body(result))
        return await execution_response(service, stored.result())


async def execution_response(service: Service, id: str) -> Response:
    body = await _current_body(service, id)
    status = ExecutionStatus(body["status"])
    return json_response(body, 200 if status.has_ended or status is ExecutionStatus.PAUSED else 202)


async def _current_body(service: Service, id: str) -> dict[str, Any]:
    """One that has an answer or a retry in its inbox is running, though its journal does not say so yet."""
    check_id(id)
    summary, result = await service.host.dispatcher.summary(id), await service.app.get(id)
    was_woken = summary.status is result.status and not summary.is_at_rest
    is_retried = was_woken and result.status in (ExecutionStatus.FAILED, ExecutionStatus.CANCELLED)
    if is_retried or (result.status is ExecutionStatus.PAUSED and not result.pauses):
        return execution_body(result) | {"status": ExecutionStatus.RUNNING, "error": None}
    if result.status is ExecutionStatus.PAUSED and was_woken:
        open_ids = {
            row.id for row in await service.host.store.pauses(now=service.app.clock.time(), root_id=summary.root_id)
        }
        pauses = [pause_body(pause) for pause in result.pauses if pause.id in open_ids]
        return execution_body(result) | {"status": ExecutionStatus.RUNNING, "pauses": pauses}
    return execution_body(result)


async def _events(service: Service, id: str, after: int) -> AsyncGenerator[bytes]:
    async with aclosing(service.host.broadcast.listen(id, after, service.own_json.event)) as stream:
        async for event in stream:
            yield f"id: {event.cursor}\nevent: {event.type}\ndata: {event.to_json()}\n\n".encode()
