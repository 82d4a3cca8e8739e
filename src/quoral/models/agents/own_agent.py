"""A user's own `pydantic_ai.Agent` as a step.

It runs its own loop, with one capability added for the run: its requests pass the meter, and its turns and tool
results are recorded. When the step runs again, so does the agent, from its start, and it is handed the records.
A run that may be revised also records its messages, so that a revision goes on from them and repeats none of its code.

The requests of the agents that it runs in turn pass the meter too. They are not recorded, but the tool's result is.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Union

import pydantic_ai
from pydantic_ai import (
    AbstractToolset,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelSettings,
    RunContext,
    ToolDenied,
    UsageLimits,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ApprovalRequired, ModelRetry, ToolFailed, UnexpectedModelBehavior, UsageLimitExceeded
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import ToolsetTool

from quoral.core.encoding.codec import Codec
from quoral.core.error_records import message_of
from quoral.core.errors import ModelError, UsageError
from quoral.core.revisions import RejectedAnswer
from quoral.core.runtime import Input, StepRuntime, Suspended
from quoral.flow.agents import PydanticAgent
from quoral.flow.steps import Step
from quoral.flow.tools import ToolError
from quoral.models.agents.metered_model import MeteredModel
from quoral.models.agents.nested_agents import NestedAgents, NestedFailures
from quoral.models.agents.own_agent_forms import has_unseen_input, outcome_of, result_of, template_of, with_bare_answer
from quoral.models.agents.prompts import prompt_of
from quoral.models.agents.reported_usage import ReportedUsage, mark_metered, unwatched
from quoral.models.agents.tools import get_approval, must_ask, run_once
from quoral.models.agents.toolsets import leaves_of
from quoral.models.agents.transcript import Transcript
from quoral.models.exchange import Backend, ModelTurn, Prompt, Request, ToolCall, ToolResult
from quoral.models.metering.meter import Meter
from quoral.models.providers.candidates import candidates_of
from quoral.models.providers.provider import ProviderBackend
from quoral.models.providers.translation import from_messages, to_call, with_files

# The banner also starts Pydantic AI's version check, and a step must neither print nor call out.
pydantic_ai.BANNER_ENABLED = False

_CONVERSATION = "conversation"
_log = logging.getLogger("quoral")


class _Waiting(Exception):
    """Carries a `Suspended` out through Pydantic AI, whose tasks expect ordinary exceptions."""


class _Unrecorded:
    """The meter's `TurnLog` for a nested agent."""

    def sending(self, cap: int | None) -> None:
        pass

    def answered(self, turn: ModelTurn) -> None:
        pass


class PydanticAgentRun:
    """One run of a user's agent from its start."""

    def __init__(
        self,
        step: PydanticAgent,
        backend: Backend,
        backend_of: Callable[[Model], Backend],
        transcript: Transcript,
        meter: Meter,
        nested: NestedAgents,
    ) -> None:
        self._step = step
        self._backend = backend
        self._backend_of = backend_of
        self._transcript = transcript
        self._meter = meter
        self._nested = nested
        self._failures = NestedFailures()
        self.reported = ReportedUsage(transcript.runtime)
        self._loop = asyncio.get_running_loop()
        self._is_over = False
        self._stand_in: Model | None = None
        self._inputs: Sequence[Input] = ()
        self._prompt = Prompt("")
        self._suspended: Suspended | None = None
        self._busy = ExitStack()
        self._waits = 0
        self._descriptions: dict[str, str] = {}

    async def answer(
        self,
        inputs: Sequence[Input],
        output: Codec,
        withheld: frozenset[int],
        rejected: Sequence[RejectedAnswer] | None = None,
    ) -> object:
        """`rejected` is `None` unless the answer may be sent back."""
        self._inputs = inputs
        prompt = self._prompt = Prompt(rejected[-1].feedback) if rejected else prompt_of(inputs)
        offered = tuple(variant for index, variant in enumerate(output.variants) if index not in withheld)
        try:
            # Its plain functions run in threads, so a virtual clock must not jump while it runs.
            with self._busy, unwatched(), self._nested.metered_by(self._respond_to_nested), self._failures.restoring():
                self._busy.enter_context(self._meter.waiting_outside())
                result = await self._step.agent.run(
                    with_files(prompt.text, prompt.files),
                    message_history=[message for each in rejected or () for message in _messages_of(each)] or None,
                    model=self._model(),
                    output_type=Union[offered] if withheld else None,  # noqa: UP007
                    deps=self._transcript.runtime.deps,
                    usage=self.reported.shared,
                    usage_limits=UsageLimits(request_limit=self._step.max_calls),
                    capabilities=[_Metering(self)],
                    infer_name=False,
                )
        except (UnexpectedModelBehavior, UsageLimitExceeded) as error:
            raise self._transcript.abandon(f"{self._backend.model_id}: {message_of(error)}") from None
        except _Waiting:
            pass
        finally:
            self._waits += 1  # A task that outlives the run must not mark it busy again.
            self._is_over = True
        await self.reported.book_the_rest()
        if self._suspended is not None:
            raise self._suspended
        if rejected is not None:
            self._transcript.runtime.record(_CONVERSATION, "conversation", result.new_messages_json())
        return output.validated(result.output) if self._step.validates_output else result.output

    async def respond(
        self, model: Model, messages: list[ModelMessage], settings: ModelSettings | None, given: ModelRequestParameters
    ) -> ModelResponse:
        """The next turn, from the journal or through the meter."""
        await self.reported.book_the_rest()
        backend, transcript = self._backend, self._transcript
        if isinstance(backend, ProviderBackend) and model is not backend.model:
            backend = self._backend_of(model)
        request = self._request(self._step, messages, settings, given)
        self._descriptions = {tool.name: tool.description or "" for tool in given.function_tools}
        if not transcript.turns:
            transcript.record_prompt(self._prompt, request.template.instructions)
        with self._letting_time_pass():
            response = with_bare_answer(await transcript.next_turn(backend, request), given)
        self.reported.note_own(response)
        return response

    async def _respond_to_nested(
        self,
        step: Step,
        model: Model,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        given: ModelRequestParameters,
    ) -> ModelResponse:
        is_in_thread = asyncio.get_running_loop() is not self._loop  # That of a plain tool.
        if self._is_over:
            self._check_late_call(step, is_in_thread=is_in_thread)
            return await model.request(messages, settings, given)
        if is_in_thread:
            responding = self._respond_to_nested(step, model, messages, settings, given)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(responding, self._loop))
        backend, request = self._nested_backend(model), self._request(step, messages, settings, given)
        try:
            with self._letting_time_pass():
                turn = await self._meter.ask(backend, request, self._transcript.runtime, _Unrecorded())
        except ModelError as error:
            raised = self._failures.for_caller(error, model)
        else:
            return mark_metered(with_bare_answer(turn, given))
        raise raised

    def _check_late_call(self, step: Step, *, is_in_thread: bool) -> None:
        """A task that outlives the step, such as a worker, may go on unmetered. A tool that was cancelled may not."""
        ended = f"the step {self._step.name} that ran it has ended"
        if is_in_thread:
            raise UsageError(f"{step.name} cannot call a model, since {ended}")
        if self._transcript.runtime.has_budget:
            raise UsageError(
                f"a budget cannot be kept: {step.name} calls a model, but {ended}. Await its run in the tool, "
                "not in a task that outlives the step"
            )
        _log.warning("%s calls a model without being metered, since %s", step.name, ended)

    def _nested_backend(self, model: Model) -> Backend:
        """A script stands in for every model that would reach a provider."""
        backend = self._backend
        if model is self._stand_in or (isinstance(backend, ProviderBackend) and model is backend.model):
            return backend.connected()
        is_scripted = backend.is_scripted and any(each.provider or each.base_url for each in candidates_of(model))
        return backend if is_scripted else self._backend_of(model)

    def _request(
        self, step: Step, messages: list[ModelMessage], settings: ModelSettings | None, given: ModelRequestParameters
    ) -> Request:
        template = template_of(settings, given)
        request = self._transcript.request(step, template, list(from_messages(messages)), self._inputs)
        request.native, request.is_open_ended = (messages, given), has_unseen_input(messages, given)
        return request

    async def call_tool(self, context: RunContext[Any], invoke: Callable[[], Any], *, is_async: bool) -> Any:
        if (found := self._find(context, context.tool_call_id)) is None:
            return await invoke()  # Called by another tool, whose own result is recorded.
        part, call = found
        if must_ask(part, call) and not context.tool_call_approved:
            raise ApprovalRequired

        async def run(_: bool) -> ToolResult:
            try:
                async with self.reported.watching():
                    with self._letting_time_pass() if is_async else nullcontext():
                        outcome = await invoke()
            except (ModelRetry, ToolFailed) as error:
                outcome = error
            return result_of(call.id, call.name, outcome)

        return outcome_of(await run_once(part, call, run))

    async def approve(self, context: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
        """Ask a person about each call that needs it. Unwinds the run while an answer is missing."""
        results, waiting = DeferredToolResults(), []
        for call in requests.approvals:
            if (found := self._find(context, call.tool_call_id)) is None:
                continue
            try:
                await get_approval(*found, self._descriptions.get(call.tool_name, ""))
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
            self._stand_in = TestModel(profile={"supports_json_schema_output": True, "supports_image_output": True})
            return self._stand_in
        return None if isinstance(self._step.model, Model) else self._backend.model

    def _find(self, context: RunContext[Any], call_id: str | None) -> tuple[StepRuntime, ToolCall] | None:
        """The call of the latest turn that has this id, with its runtime."""
        latest = next(message for message in reversed(context.messages) if isinstance(message, ModelResponse))
        for position, call in enumerate(latest.tool_calls):
            if call.tool_call_id == call_id:
                return self._transcript.tool_part(position), to_call(call)
        return None

    @contextmanager
    def _letting_time_pass(self) -> Iterator[None]:
        """While the run waits for something that may sleep on the app's clock, virtual time may move."""
        self._busy.close()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._busy.enter_context(self._meter.waiting_outside())


def _messages_of(rejected: RejectedAnswer) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_json(rejected.runtime.recorded(_CONVERSATION) or b"[]")


def _is_async_function(toolset: AbstractToolset[Any], tool: ToolsetTool[Any]) -> bool:
    """A wrapper may rename a tool, so its function is found by the validator of its arguments."""
    tools = (each for leaf in leaves_of(toolset) if isinstance(leaf, FunctionToolset) for each in leaf.tools.values())
    return any(
        each.function_schema.validator is tool.args_validator and each.function_schema.is_async for each in tools
    )


@dataclass
class _RecordedToolset(WrapperToolset[Any]):
    run: PydanticAgentRun

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        invoke = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        return await self.run.call_tool(ctx, invoke, is_async=_is_async_function(self.wrapped, tool))


@dataclass
class _Metering(AbstractCapability[Any]):
    run: PydanticAgentRun

    def get_wrapper_model(self, model: Model) -> Model:
        return MeteredModel(model, self.run.respond)

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        async with self.run.reported.watching():
            return await handler(output)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _RecordedToolset(toolset, self.run)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        return await self.run.approve(ctx, requests)
