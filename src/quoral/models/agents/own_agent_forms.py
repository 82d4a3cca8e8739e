"""The requests and tool results of a user's Pydantic AI agent, in the forms that Quoral meters and records."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from uuid import uuid4

from msgspec import Raw
from pydantic import ConfigDict, TypeAdapter
from pydantic_ai import (
    FileUrl,
    InstructionPart,
    ModelMessage,
    ModelResponse,
    ModelSettings,
    TextPart,
    ToolReturn,
    ToolReturnPart,
    UploadedFile,
    UserPromptPart,
)
from pydantic_ai.exceptions import ModelRetry, ToolFailed
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from quoral.models.agents.json_text import find_json
from quoral.models.agents.tools import check_size
from quoral.models.agents.transcript import shorten
from quoral.models.exchange import NOTHING, ModelTurn, Prompt, RequestTemplate, ToolCall, ToolResult, ToolSpec
from quoral.models.providers.translation import from_return, to_response

_RETRY = Raw(b'"retry"')
_RETURNS = TypeAdapter(list[ToolReturn], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))


class PydanticAgentForm:
    """How the agent asked for its answer, so that a script can give one."""

    name = "answer"

    def __init__(self, parameters: ModelRequestParameters) -> None:
        self._parameters = parameters
        self.is_file = parameters.allow_image_output
        self.schema = parameters.output_object.json_schema if parameters.output_object else None
        if tools := parameters.output_tools:
            kinds = [{"title": one.name, "description": one.description, **one.parameters_json_schema} for one in tools]
            self.schema = {"anyOf": kinds}

    def write(self, value: object) -> ModelTurn:
        tools = self._parameters.output_tools
        if isinstance(value, str) and self._parameters.allow_text_output and not self._parameters.output_object:
            return ModelTurn(value)
        if not tools:
            fields = list((self.schema or {}).get("properties", ()))
            is_wrapped = fields == ["response"] and not hasattr(value, "response")
            return ModelTurn(to_json({"response": value} if is_wrapped else value).decode())
        tool = next((tool for tool in tools if tool.name.endswith(f"_{type(value).__name__}")), tools[0])
        arguments = {tool.outer_typed_dict_key: value} if tool.outer_typed_dict_key else value
        return ModelTurn(calls=(ToolCall(f"answer_{uuid4().hex}", tool.name, to_json(arguments).decode()),))


def template_of(settings: ModelSettings | None, parameters: ModelRequestParameters) -> RequestTemplate:
    instructions = InstructionPart.join(parameters.instruction_parts or []) or ""
    tools = [
        ToolSpec(tool.name, tool.description or "", tool.parameters_json_schema) for tool in parameters.function_tools
    ]
    return RequestTemplate(instructions, PydanticAgentForm(parameters), settings or {}, tools)


def has_unseen_input(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> bool:
    """Whether the provider itself fetches or finds some of the input."""
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, UserPromptPart | ToolReturnPart):
            items = part.content if isinstance(part.content, list | tuple) else [part.content]
            if any(isinstance(item, FileUrl | UploadedFile) for item in items):
                return True
    return bool(parameters.native_tools)


def with_bare_answer(turn: ModelTurn, parameters: ModelRequestParameters) -> ModelResponse:
    """The response of `turn`. Where JSON text is expected, it is without any sentence beside the JSON."""
    response = to_response(turn)
    if parameters.output_object is None or turn.calls or turn.stop != "done":
        return response
    answer = find_json(turn.text, parameters.output_object.json_schema)
    if answer is None:
        # Pydantic AI reads the first block between backticks, whatever stands beside it. Tildes make it ask again.
        answer = turn.text if turn.text.startswith("{") else turn.text.replace("```", "~~~")
    if answer == turn.text:
        return response
    others = [part for part in response.parts if not isinstance(part, TextPart)]
    return replace(response, parts=[*others, TextPart(answer)])


def result_of(call_id: str, name: str, outcome: object) -> ToolResult:
    """The record of what a tool returned, or of the error that it raised for the model to read."""
    if isinstance(outcome, ModelRetry | ToolFailed):
        native = _RETRY if isinstance(outcome, ModelRetry) else NOTHING
        return ToolResult(call_id, name, outcome.message, is_error=True, native=native)
    shown = describe_return(name, outcome)
    if isinstance(outcome, str):
        return ToolResult(call_id, name, shown.text)
    returned = outcome if isinstance(outcome, ToolReturn) else ToolReturn(outcome)
    return ToolResult(call_id, name, shorten(shown.text), native=Raw(_RETURNS.dump_json([returned])))


def describe_return(name: str, returned: object) -> Prompt:
    """What a model reads of the value that a Pydantic AI tool returned."""
    shown = from_return(ToolReturnPart(name, returned.return_value if isinstance(returned, ToolReturn) else returned))
    return check_size(name, Prompt(shown.content, shown.files))


def outcome_of(result: ToolResult) -> Any:
    """Return or raise what the tool did."""
    if result.is_error:
        raise (ModelRetry if result.native == _RETRY else ToolFailed)(result.content)
    return result.content if result.native == NOTHING else _RETURNS.validate_json(bytes(result.native))[0]
