"""Runs the tool calls of a turn concurrently.

Each call has a runtime of its own (`part`), under which its approval and its result are journalled. When the step runs
again, a call with a recorded result is skipped. A call that fails or waits for approval does not cancel the others.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Annotated, Any

from msgspec import Struct, json
from pydantic import Field
from pydantic_core import from_json

from quoral.core.encoding.codec import MAX_VALUE_BYTES, Codec, codec_for
from quoral.core.error_records import message_of
from quoral.core.errors import InvalidOutputError, LimitError
from quoral.core.runtime import Input, StepRuntime, Suspended
from quoral.flow.tools import ANSWER_TOOL, Denial, Tool, ToolError, ToolRequest
from quoral.models.agents.forms import InvalidReplyError, JsonForm, invalid_reply
from quoral.models.agents.functions import TypedFunction
from quoral.models.agents.prompts import describe_value, prompt_of
from quoral.models.agents.transcript import Note, Transcript
from quoral.models.exchange import ModelTurn, Prompt, ToolCall, ToolResult, ToolSpec


class ApprovalNeeded(Exception):
    """A tool found, as it began, that this call must be approved. It has done nothing yet."""


class ReadyTool(Struct, frozen=True):
    """A function, a workflow or one tool of a toolset, in the one form in which all are called."""

    spec: ToolSpec
    read: Callable[[str], Any]
    """Validates the arguments, or raises `InvalidReplyError` or Pydantic's `ValidationError`."""
    run: Callable[[StepRuntime, Any, bool], Awaitable[Prompt]]
    """Takes the call's runtime, the arguments, and whether a person has approved the call."""
    needs_approval: bool | Callable[[ToolRequest], Any] = False
    is_sequential: bool = False
    """Whether it runs alone: after the calls before it, and before those after it."""


def function_tool(tool: Tool) -> ReadyTool:
    function = TypedFunction(tool.name, tool.target, tool.local_names)

    async def run(part: StepRuntime, arguments: dict[str, Any], is_approved: bool) -> Prompt:
        call, sources = partial(function.call, part, arguments), function.sources_in(arguments)
        value = await (call() if tool.undo is None else part.run_undoable(tool.name, arguments, call))
        try:
            if sources and function.returns is not None:
                value = function.returns.derived(value, sources)
            return check_size(tool.name, describe_value(value, function.returns))
        except (TypeError, ValueError) as error:
            problem = f"the result of the tool {tool.name!r} cannot be sent to a model: {error}"
            raise InvalidOutputError(problem) from None

    return ReadyTool(ToolSpec(tool.name, tool.description, function.schema), function.read, run, tool.needs_approval)


def workflow_tool(tool: Tool, input: Codec) -> ReadyTool:
    form = JsonForm(input, "input")

    async def run(part: StepRuntime, value: object, is_approved: bool) -> Prompt:
        return prompt_of([await part.run_child(tool.target, input.validated(value), tool.placement)])

    return ReadyTool(ToolSpec(tool.name, tool.description, form.schema), form.read, run, tool.needs_approval)


def check_size(name: str, result: Prompt) -> Prompt:
    size = len(result.text) + sum(len(file.data) for file in result.files)
    if size > MAX_VALUE_BYTES:
        raise InvalidOutputError(f"the tool {name!r} returned {size:,} bytes, and the limit is {MAX_VALUE_BYTES:,}")
    return result


async def run_calls(transcript: Transcript, tools: Mapping[str, ReadyTool], turn: ModelTurn) -> Sequence[ToolResult]:
    """The result of every call of `turn`. A call that fails or must wait lets those beside it finish first."""

    async def outcome(position: int) -> ToolResult | Exception | Suspended:
        part, call = transcript.tool_part(position), turn.calls[position]
        try:
            description = tools[call.name].spec.description if call.name in tools else ""
            return await run_once(part, call, partial(_run_call, tools, call, part), description)
        except (Exception, Suspended) as stop:
            return stop

    # Neighbouring calls form one batch, except that a sequential call is a batch of its own.
    sequential = {name for name, tool in tools.items() if tool.is_sequential}
    results: list[ToolResult] = []
    for _, positions in groupby(range(len(turn.calls)), lambda at: at if turn.calls[at].name in sequential else None):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(outcome(position)) for position in positions]
        results += _results([task.result() for task in tasks])
    return results


async def run_once(
    part: StepRuntime, call: ToolCall, run: Callable[[bool], Awaitable[ToolResult]], description: str = ""
) -> ToolResult:
    """The recorded result of `call`, or else that of `run`, which is then recorded. Every tool call passes here.

    `run` is told whether a person has approved the call, and raises `ApprovalNeeded` to have one asked.
    That person is shown the tool's `description`.
    """
    if (recorded := part.recorded("result")) is not None:
        return json.decode(recorded, type=ToolResult)
    try:
        await part.durable()
        try:
            if was_asked(part):
                raise ApprovalNeeded
            result = await run(False)
        except ApprovalNeeded:
            await get_approval(part, call, description)
            await part.durable()
            result = await run(True)
    except ToolError as error:
        result = ToolResult(call.id, call.name, message_of(error), is_error=True)
    part.record("result", "tool", json.encode(result))
    return result


def was_asked(part: StepRuntime) -> bool:
    """Once a person is asked about a call, their answer decides it, even under code that would not ask."""
    return part.part("approval").has_asked


def must_ask(part: StepRuntime, call: ToolCall) -> bool:
    """Whether a call needs approval whatever its tool says: it was asked about, or this code has lost its guard."""
    return was_asked(part) or (part.began_guarded(call.name) and part.recorded("result") is None)


async def get_approval(part: StepRuntime, call: ToolCall, description: str) -> None:
    """Raises `Suspended` until a person answers, and `ToolError` if they deny the call."""
    question = Input(codec_for(ToolRequest), _request(part, call))
    answer = await part.part("approval").ask(call.name, question, _approval_codec(description))
    if answer is not True:
        raise ToolError(f"A person denied this call{f': {answer.reason}' if answer else '.'}")


@lru_cache(maxsize=1024)
def _approval_codec(description: str) -> Codec:
    """The answer's schema carries the tool's description to a process that has no code."""
    return codec_for(Annotated[bool | Denial, Field(description=description)] if description else bool | Denial)


def _request(part: StepRuntime, call: ToolCall) -> ToolRequest:
    return ToolRequest(part.step.name, call.name, from_json(call.arguments))


def _results(outcomes: Sequence[ToolResult | Exception | Suspended]) -> list[ToolResult]:
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if errors:
        raise next((error for error in errors if isinstance(error, LimitError)), errors[0])
    if waiting := [outcome for outcome in outcomes if isinstance(outcome, Suspended)]:
        raise Suspended.together(waiting)
    return [outcome for outcome in outcomes if isinstance(outcome, ToolResult)]


async def _run_call(tools: Mapping[str, ReadyTool], call: ToolCall, part: StepRuntime, is_approved: bool) -> ToolResult:
    if call.name == ANSWER_TOOL:
        raise ToolError("Read the results of the other calls first, then answer.")
    if (tool := tools.get(call.name)) is None:
        raise ToolError(f"There is no such tool. The tools are: {', '.join(tools) or 'none'}.")
    try:
        with invalid_reply():
            arguments = tool.read(call.arguments)
    except InvalidReplyError as error:
        raise ToolError(f"The arguments are not valid: {error}") from None
    if not is_approved and await _needs_approval(tool, call, part):
        raise ApprovalNeeded
    result = await tool.run(part, arguments, is_approved)
    return ToolResult(call.id, call.name, result.text, result.files)


async def _needs_approval(tool: ReadyTool, call: ToolCall, part: StepRuntime) -> bool:
    if part.began_guarded(call.name):
        return True
    if not callable(tool.needs_approval):
        return tool.needs_approval
    # Recorded, because a rule that changed its mind on a later run would let a denied call through.
    if part.recorded("held") is None:
        if not await part.run(tool.needs_approval, _request(part, call)):
            return False
        part.record("held", "note", json.encode(Note("This call needs approval.")))
    return True
