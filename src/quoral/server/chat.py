"""`POST /v1/chat/completions` and `GET /v1/models`: each workflow is a model.

Until a workflow has finished, any answer in it may still lose, so a stream carries the answer in one chunk.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter
from msgspec import json
from starlette.requests import Request
from starlette.responses import Response

from quoral.analysis.workflow import Workflow
from quoral.core.errors import BudgetExceededError, QuoralError, UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.engine.admission import connected_id
from quoral.results.result import Result
from quoral.results.spend import Spend
from quoral.server.bodies import budget_from, idempotent_id, read_body
from quoral.server.chat_reply import (
    ChatCompletion,
    ModelBody,
    ModelList,
    PromptDetails,
    ReplyChoice,
    ReplyMessage,
    ReplyUsage,
)
from quoral.server.chat_request import ChatRequest, chat_request, input_from, split_messages
from quoral.server.errors import HttpError, http_error, invalid, json_response
from quoral.server.openapi import documented
from quoral.server.response_format import check_answer, wanted_schema
from quoral.server.runs import RequestedRun, unless_behind_pause
from quoral.server.service import Service
from quoral.server.streams import EventStream, until_disconnected

ID_PREFIX = "chatcmpl-"
HEAD_SECONDS = 0.5
"""A stream begins this late at most. Until then, a refusal or a quick failure still gets its own HTTP status."""


def chat_routes(service: Service) -> APIRouter:
    router, created = APIRouter(), int(time.time())

    def model(name: str) -> ModelBody:
        return ModelBody(id=_workflow(service, name).name, created=created)

    @router.post(
        "/v1/chat/completions",
        **documented(takes="ChatRequest", gives="ChatCompletion", may_stream=True, is_keyed=True),
    )
    async def create_chat_completion(request: Request) -> Response:
        """Run the workflow that `model` names on the last user message, as OpenAI's Chat Completions API."""
        asked = chat_request(await read_body(request, dict[str, Any]))
        return await _Completion(service, asked, idempotent_id(request, ID_PREFIX)).respond(request)

    @router.get("/v1/models", **documented(gives="ModelList"))
    async def list_models() -> Response:
        """The workflows, as OpenAI's models."""
        return json_response(ModelList(data=list(map(model, service.workflows))))

    @router.get("/v1/models/{name:path}", **documented(gives="ModelBody"))
    async def get_model(name: str) -> Response:
        return json_response(model(name))

    return router


def _workflow(service: Service, name: str) -> Workflow[Any, Any]:
    if name not in service.workflows:
        message = f"no workflow is named {name[:80]!r}; there are: {', '.join(service.workflows)}"
        raise HttpError(404, "model_not_found", message, param="model")
    return service.workflows[name]


class _Completion:
    """One request. Making it begins the execution."""

    def __init__(self, service: Service, asked: ChatRequest, keyed_id: str | None) -> None:
        workflow = _workflow(service, asked.model)
        text, history = split_messages(asked.messages)
        options = RequestedRun(
            workflow=workflow,
            input=input_from(workflow, text),
            budget=budget_from(asked.budget),
            history=history,
            tags=asked.all_tags(),
            thread=asked.thread,
            retry=bool(asked.retry),
        )
        options.check("messages")
        if asked.retry and keyed_id is None:
            raise invalid("retry needs the Idempotency-Key of the request that failed", "retry")
        self._schema = wanted_schema(workflow.plan, asked.response_format)
        self._service = service
        self._asked = asked
        self._is_keyed = keyed_id is not None
        self._id = keyed_id or connected_id(service.app.store)
        self._headers = {"x-request-id": self._id}
        self._created = int(time.time())
        self._run = service.run(lambda: self._execute(options))

    async def _execute(self, options: RequestedRun) -> Result[Any]:
        host = self._service.host
        work = options.begin(host, self._service.app.execute, self._id, is_id_new=not self._is_keyed)
        return await unless_behind_pause(self._service, self._id, options.thread, work)

    async def respond(self, request: Request) -> Response:
        left = asyncio.create_task(until_disconnected(request.receive))
        waits: list[asyncio.Task[Any]] = [self._run, left]
        timeout, is_streamed = HEAD_SECONDS if self._asked.stream else None, False
        try:
            is_streamed = not (await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0]
        finally:
            left.cancel()
            if not is_streamed:
                self._let_go()
        if not self._run.done() and not is_streamed:
            return Response(status_code=499)  # The client has left, so only a log shows this.
        if is_streamed:
            return EventStream(self._chunks(), headers=self._headers, on_close=self._let_go)
        content, spend = self._answer()
        if self._asked.stream:
            return EventStream(self._chunks(), headers=self._headers)
        choices = [ReplyChoice(message=ReplyMessage(content=content))]
        reply = ChatCompletion(
            id=self._id, created=self._created, model=self._asked.model, choices=choices, usage=_usage(spend)
        )
        return json_response(reply, headers=self._headers)

    def _let_go(self) -> None:
        """The client is gone, or about to be. Without a key it cannot come back, so nothing more is spent for it."""
        run = self._run
        if self._is_keyed or (run.cancelled() and self._asked.thread is None):
            return
        if run.done() and not run.cancelled():
            error = run.exception()
            if error is None or isinstance(error, UsageError):
                return
            if isinstance(error, QuoralError) and error.result is not None and error.result.status.has_ended:
                return
        self._service.abandon(self._id, run)

    def _answer(self) -> tuple[str, Spend]:
        """The final answer, once the run is done. Raises `HttpError` if there is none."""
        try:
            result = self._finished()
            answer = result.output_json
            if self._schema is not None:
                check_answer(answer, self._schema)
        except Exception as error:
            failure = http_error(error, self._service.app.store.address)
            failure.headers |= self._headers
            if self._is_keyed and isinstance(error, BudgetExceededError) and error.result is not None:
                failure.body.error.message += '. To retry, repeat this request and its key with "retry": true'
            raise failure from None
        is_text = self._schema is None and answer.startswith(b'"')
        return json.decode(answer) if is_text else answer.decode(), result.spend

    def _finished(self) -> Result[Any]:
        result = None if self._run.cancelled() else self._run.result()
        if result is not None and result.status is ExecutionStatus.FINISHED:
            return result
        where = f"GET /v1/executions/{self._id}"
        if result is not None and result.status is ExecutionStatus.PAUSED:
            raise HttpError(409, "paused", f"the execution waits for a person; {where} lists its pauses")
        message = f"the execution was interrupted, and goes on when a server takes it; {where} gives its outcome"
        if not self._is_keyed and self._asked.thread is not None:
            message = "the execution was interrupted, and adds nothing to its thread; ask again"
        raise HttpError(503, "interrupted", message, may_retry=self._is_keyed)

    async def _chunks(self) -> AsyncGenerator[bytes]:
        yield self._chunk({"role": "assistant", "content": ""})
        await asyncio.wait([self._run])
        try:
            content, spend = self._answer()
        except HttpError as error:
            yield _data(error.body)
            return
        last = self._chunk({"content": content}) + self._chunk({}, "stop")
        if self._asked.stream_options is not None and self._asked.stream_options.include_usage:
            last += _data(self._chunk_body([], _usage(spend)))
        yield last + b"data: [DONE]\n\n"

    def _chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return _data(self._chunk_body([choice], None))

    def _chunk_body(self, choices: list[dict[str, Any]], usage: ReplyUsage | None) -> dict[str, Any]:
        head = {"id": self._id, "object": "chat.completion.chunk", "created": self._created, "model": self._asked.model}
        return {**head, "choices": choices, "usage": usage}


def _usage(spend: Spend) -> ReplyUsage:
    return ReplyUsage(spend.input_tokens, spend.output_tokens, spend.tokens, PromptDetails(spend.cached_tokens))


def _data(body: object) -> bytes:
    return b"data: " + json.encode(body) + b"\n\n"
