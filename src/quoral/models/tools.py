"""Running the tool calls of a turn: side by side, each approved if need be, and each recorded once."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct, json
from pydantic_core import from_json

from quoral.core.codec import MAX_VALUE_BYTES, Codec, codec_for
from quoral.core.error_records import message_of
from quoral.core.errors import InvalidOutputError, LimitError
from quoral.core.runtime import Input, StepRuntime, Suspended
from quoral.flow.tools import ANSWER_TOOL, Denial, Tool, ToolError, ToolRequest
from quoral.models.exchange import Prompt, ToolCall, ToolResult, ToolSpec, Turn
from quoral.models.forms import JsonForm, Misfit
from quoral.models.functions import TypedFunction
from quoral.models.prompts import describe_value, prompt_of
from quoral.models.transcript import Note, Transcript, record_result, recorded_result


class ReadyTool(Struct, frozen=True):
    spec: ToolSpec
    read: Callable[[str], Any]
    """Validates the arguments, or raises `Misfit`."""
    run: Callable[[StepRuntime, Any], Awaitable[Prompt]]
    needs_approval: bool | Callable[[ToolRequest], Any] = False


def function_tool(tool: Tool) -> ReadyTool:
    function = TypedFunction(tool.name, tool.target)

    async def run(part: StepRuntime, arguments: dict[str, Any]) -> Prompt:
        return _describe_result(tool.name, await function.call(part, arguments))

    return ReadyTool(ToolSpec(tool.name, tool.description, function.schema), function.read, run, tool.needs_approval)


def workflow_tool(tool: Tool, input: Codec) -> ReadyTool:
    form = JsonForm(input, "input")

    async def run(part: StepRuntime, value: object) -> Prompt:
        return prompt_of([await part.run_child(tool.target, value, tool.placement)])

    return ReadyTool(ToolSpec(tool.name, tool.description, form.schema), form.read, run, tool.needs_approval)


def _describe_result(name: str, value: object) -> Prompt:
    try:
        return check_size(name, describe_value(value))
    except (TypeError, ValueError) as error:
        raise InvalidOutputError(f"the result of the tool {name!r} cannot be sent to a model: {error}") from None


def check_size(name: str, result: Prompt) -> Prompt:
    size = len(result.text) + sum(len(file.data) for file in result.files)
    if size > MAX_VALUE_BYTES:
        raise InvalidOutputError(f"the tool {name!r} returned {size:,} bytes, and the limit is {MAX_VALUE_BYTES:,}")
    return result


async def run_calls(transcript: Transcript, tools: Mapping[str, ReadyTool], turn: Turn) -> Sequence[ToolResult]:
    """The result of every call of `turn`. A call that fails or must wait lets the others finish first."""
    agent = transcript.runtime.step.name

    async def settle(position: int, call: ToolCall) -> ToolResult | Exception | Suspended:
        part = transcript.tool_part(position)
        try:
            result = recorded_result(part)
            if result is None:
                result = await _run_call(agent, tools, call, part)
                record_result(part, result)
        except (Exception, Suspended) as stop:
            return stop
        return result

    if len(turn.calls) == 1:
        return _results([await settle(0, turn.calls[0])])
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(settle(position, call)) for position, call in enumerate(turn.calls)]
    return _results([task.result() for task in tasks])


async def get_approval(part: StepRuntime, request: ToolRequest) -> None:
    """Raises `Suspended` until a person answers, and `ToolError` if they deny the call."""
    question = Input(codec_for(ToolRequest), request)
    answer = await part.part("approval").ask(request.tool, question, codec_for(bool | Denial))
    if answer is not True:
        raise ToolError(f"A person denied this call{f': {answer.reason}' if answer else '.'}")


def _results(outcomes: Sequence[ToolResult | Exception | Suspended]) -> list[ToolResult]:
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if errors:
        raise next((error for error in errors if isinstance(error, LimitError)), errors[0])
    if waiting := [outcome for outcome in outcomes if isinstance(outcome, Suspended)]:
        raise Suspended.together(waiting)
    return [outcome for outcome in outcomes if isinstance(outcome, ToolResult)]


async def _run_call(agent: str, tools: Mapping[str, ReadyTool], call: ToolCall, part: StepRuntime) -> ToolResult:
    try:
        tool, arguments = _read_call(tools, call)
        if tool.needs_approval:
            request = ToolRequest(agent, call.name, from_json(call.arguments))
            if await _needs_approval(tool, request, part):
                await get_approval(part, request)
        await part.durable()
        result = await tool.run(part, arguments)
    except ToolError as error:
        return ToolResult(call.id, call.name, message_of(error), is_error=True)
    return ToolResult(call.id, call.name, result.text, result.files)


def _read_call(tools: Mapping[str, ReadyTool], call: ToolCall) -> tuple[ReadyTool, Any]:
    if call.name == ANSWER_TOOL:
        raise ToolError("Read the results of the other calls first, then answer.")
    if call.name not in tools:
        raise ToolError(f"There is no such tool. The tools are: {', '.join(tools) or 'none'}.")
    try:
        return tools[call.name], tools[call.name].read(call.arguments)
    except Misfit as misfit:
        raise ToolError(f"The arguments are not valid: {misfit}") from None


async def _needs_approval(tool: ReadyTool, request: ToolRequest, part: StepRuntime) -> bool:
    if not callable(tool.needs_approval):
        return tool.needs_approval
    # Recorded, because a rule that changed its mind on a later run would let a denied call through.
    if part.recorded("held") is None:
        if not await part.run(tool.needs_approval, request):
            return False
        part.record("held", "note", json.encode(Note("This call needs approval.")))
    return True
