"""A user's own `pydantic_ai.Agent` as a step.

It runs its own loop, with one capability added for the run: its requests pass the meter, and its turns and tool
results are recorded. When the step runs again, so does the agent, from its start, and it is handed the records.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Union

import pydantic_ai
from pydantic_ai import (
    AbstractToolset,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelResponse,
    ModelSettings,
    RunContext,
    ToolDenied,
    UsageLimits,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelRetry, ToolFailed, UnexpectedModelBehavior, UsageLimitExceeded
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import ToolsetTool

from quoral.core.codec import Codec
from quoral.core.error_records import message_of
from quoral.core.runtime import Input, StepRuntime, Suspended
from quoral.flow.agents import PydanticAgent
from quoral.flow.tools import ToolError, ToolRequest
from quoral.models.exchange import Backend, Request
from quoral.models.foreign_forms import brief_of, has_unseen_input, outcome_of, result_of
from quoral.models.meter import Meter
from quoral.models.prompts import prompt_of
from quoral.models.provider import ProviderBackend
from quoral.models.tools import get_approval
from quoral.models.transcript import Transcript, record_result, recorded_result
from quoral.models.translation import from_messages, to_response, with_files

# The banner also starts Pydantic AI's version check, and a step must neither print nor call out.
pydantic_ai.BANNER_ENABLED = False


class _Waiting(Exception):
    """Carries a `Suspended` out through Pydantic AI, whose tasks expect ordinary exceptions."""


class ForeignRun:
    def __init__(
        self,
        step: PydanticAgent,
        backend: Backend,
        backend_of: Callable[[Model], Backend],
        transcript: Transcript,
        meter: Meter,
    ) -> None:
        self._step = step
        self._backend = backend
        self._backend_of = backend_of
        self._transcript = transcript
        self._meter = meter
        self._inputs: Sequence[Input] = ()
        self._suspended: Suspended | None = None
        self._holds = 0

    async def answer(self, inputs: Sequence[Input], output: Codec, withheld: frozenset[int]) -> object:
        self._inputs = inputs
        prompt = prompt_of(inputs)
        offered = tuple(variant for index, variant in enumerate(output.variants) if index not in withheld)
        try:
            # Its plain functions run in threads that the clock knows nothing of.
            with self._meter.waiting_outside():
                result = await self._step.agent.run(
                    with_files(prompt.text, prompt.files),
                    model=self._model(),
                    output_type=Union[offered] if withheld else None,  # noqa: UP007
                    deps=self._transcript.runtime.deps,
                    usage_limits=UsageLimits(request_limit=self._step.max_calls),
                    capabilities=[_Metering(self)],
                    infer_name=False,
                )
        except (UnexpectedModelBehavior, UsageLimitExceeded) as error:
            raise self._transcript.abandon(f"{self._backend.model_id}: {message_of(error)}") from None
        except _Waiting:
            pass
        if self._suspended is not None:
            raise self._suspended
        return result.output

    async def respond(
        self, model: Model, messages: list[ModelMessage], settings: ModelSettings | None, given: ModelRequestParameters
    ) -> ModelResponse:
        backend, transcript = self._backend, self._transcript
        if isinstance(backend, ProviderBackend) and model is not backend.model:
            backend = self._backend_of(model)
        brief = brief_of(settings, given)
        if not transcript.turns:
            transcript.record_prompt(prompt_of(self._inputs), brief.instructions)
        request = Request(
            step=self._step,
            context=transcript.runtime,
            brief=brief,
            messages=list(from_messages(messages)),
            inputs=tuple(each.value for each in self._inputs),
            native=(messages, given),
            is_open_ended=has_unseen_input(messages, given),
        )
        with self._on_the_loop():
            return to_response(await transcript.next_turn(backend, request))

    async def call_tool(self, context: RunContext[Any], tool: ToolsetTool[Any], call: Callable[[], Any]) -> Any:
        part = self._part(context, context.tool_call_id)
        if part is None:  # Called by another tool, whose own result is recorded.
            return await call()
        result = recorded_result(part)
        if result is None:
            await part.durable()
            try:
                with self._on_the_loop() if _is_async_function(tool) else nullcontext():
                    outcome = await call()
            except (ModelRetry, ToolFailed) as error:
                outcome = error
            result = result_of(context.tool_call_id or "", tool.tool_def.name, outcome)
            record_result(part, result)
        return outcome_of(result)

    async def approve(self, context: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
        results, waiting = DeferredToolResults(), []
        for call in requests.approvals:
            if (part := self._part(context, call.tool_call_id)) is None:
                continue
            try:
                await get_approval(part, ToolRequest(self._step.name, call.tool_name, call.args_as_dict()))
                results.approvals[call.tool_call_id] = True
            except ToolError as denial:
                results.approvals[call.tool_call_id] = ToolDenied(str(denial))
            except Suspended as suspended:
                waiting.append(suspended)
        if waiting:
            self._suspended = Suspended.together(waiting)
            raise _Waiting
        return results

    def _model(self) -> Model | None:
        if not isinstance(self._backend, ProviderBackend):
            # Never asked: the script answers in its place.
            return TestModel(profile={"supports_json_schema_output": True, "supports_image_output": True})
        return None if isinstance(self._step.model, Model) else self._backend.model

    def _part(self, context: RunContext[Any], call_id: str | None) -> StepRuntime | None:
        latest = next(message for message in reversed(context.messages) if isinstance(message, ModelResponse))
        ids = [call.tool_call_id for call in latest.tool_calls]
        return self._transcript.tool_part(ids.index(call_id)) if call_id in ids else None

    @contextmanager
    def _on_the_loop(self) -> Iterator[None]:
        """While the run waits for something that may sleep on the app's clock, virtual time may move."""
        self._meter.busy -= not self._holds
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._meter.busy += not self._holds


def _is_async_function(tool: object) -> bool:
    source = getattr(tool, "source_tool", None)
    return getattr(tool, "is_async", False) if source is None else _is_async_function(source)


class _MeteredModel(WrapperModel):
    def __init__(self, wrapped: Model, run: ForeignRun) -> None:
        super().__init__(wrapped)
        self._run = run

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        return await self._run.respond(self.wrapped, messages, model_settings, model_request_parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=model_request_parameters, replay_events=True)


@dataclass
class _RecordedToolset(WrapperToolset[Any]):
    run: ForeignRun

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        return await self.run.call_tool(ctx, tool, lambda: self.wrapped.call_tool(name, tool_args, ctx, tool))


@dataclass
class _Metering(AbstractCapability[Any]):
    run: ForeignRun

    def get_wrapper_model(self, model: Model) -> Model:
        return _MeteredModel(model, self.run)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _RecordedToolset(toolset, self.run)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        return await self.run.approve(ctx, requests)
