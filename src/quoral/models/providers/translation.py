"""Quoral's messages as Pydantic AI's, and back."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, cast

from msgspec import Raw
from pydantic_ai import (
    BinaryContent,
    FilePart,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import to_json

from quoral.core.files import File
from quoral.models.exchange import NOTHING, Message, ModelTurn, Prompt, ToolCall, ToolResult, well_formed

STOPS: dict[str | None, Literal["done", "length", "refused"]] = {
    **dict.fromkeys(("stop", "stop_sequence", "eos", "eos_token", "end", "end_turn", "complete", "completed"), "done"),
    **dict.fromkeys(("tool_call", "tool_calls", "tool_use", "finished", ""), "done"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "content_filtered", "guardrail_intervened", "refusal", "safety"), "refused"),
}
"""Pydantic AI's finish reasons, and those that it leaves unmapped when a server imitates another's API."""


def to_messages(messages: Sequence[Message]) -> list[ModelMessage]:
    translated: list[ModelMessage] = []
    parts: list[ModelRequestPart] = []
    for message in messages:
        if isinstance(message, ModelTurn):
            translated += (ModelRequest(parts), to_response(message))
            parts = []
        elif isinstance(message, Prompt) and message.is_system:
            parts.append(SystemPromptPart(message.text))
        elif isinstance(message, Prompt):
            parts.append(UserPromptPart(with_files(message.text, message.files)))
        else:
            content = with_files(message.content, message.files)
            outcome: Any = "failed" if message.is_error else "success"
            parts.append(ToolReturnPart(message.name, content, message.id, outcome=outcome))
    return [*translated, ModelRequest(parts)] if parts else translated


def to_response(turn: ModelTurn) -> ModelResponse:
    if turn.native != NOTHING:
        return cast(ModelResponse, ModelMessagesTypeAdapter.validate_json(bytes(turn.native))[0])
    parts: list[ModelResponsePart] = [TextPart(turn.text)] if turn.text else []
    parts += (FilePart(to_binary(file)) for file in turn.files)
    parts += (ToolCallPart(call.name, call.arguments, call.id) for call in turn.calls)
    return ModelResponse(parts, finish_reason="length" if turn.stop == "length" else None)


def to_turn(response: ModelResponse, *, keeps_native: bool = False) -> ModelTurn:
    text, narration, calls, files, is_plain = "", "", [], [], True
    for part in response.parts:
        if isinstance(part, TextPart):
            text += part.content
        elif isinstance(part, ToolCallPart):
            calls.append(to_call(part))
            is_plain = is_plain and not part.id and not part.provider_details
        elif isinstance(part, FilePart):
            files.append(to_file(part.content))
        else:
            is_plain = False
            if isinstance(part, NativeToolCallPart):
                text, narration = "", text or narration
    if not calls:
        text = text or narration  # Gemini lists its searches after the answer that they ground.
    native, is_paused = NOTHING, response.state == "suspended"
    if keeps_native or is_paused or (calls and not is_plain):
        native = Raw(ModelMessagesTypeAdapter.dump_json([response], exclude_none=True))
    stop = STOPS.get(response.finish_reason, "done")
    if stop == "refused":
        text = text or str((response.provider_details or {}).get("refusal", ""))
    return ModelTurn(well_formed(text), tuple(calls), tuple(files), "paused" if is_paused else stop, native)


def to_call(part: ToolCallPart) -> ToolCall:
    arguments = part.args if isinstance(part.args, str) else to_json(part.args or {}).decode()
    return ToolCall(part.tool_call_id, part.tool_name, well_formed(arguments).strip() or "{}")


def from_messages(messages: Sequence[ModelMessage]) -> Iterator[Message]:
    """A user's agent's conversation, as far as it must be known to size it and to script its replies."""
    for message in messages:
        if isinstance(message, ModelResponse):
            is_plain = all(isinstance(part, TextPart | ToolCallPart) for part in message.parts)
            yield to_turn(message, keeps_native=not is_plain)
            continue
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                yield from_return(part)
            elif isinstance(part, UserPromptPart):
                items = [part.content] if isinstance(part.content, str) else part.content
                text = "\n".join(_text_of(item) for item in items if not isinstance(item, BinaryContent))
                yield Prompt(text, _files_among(items))
            else:
                text = part.model_response() if hasattr(part, "model_response") else _text_of(part)
                yield Prompt(text, is_system=isinstance(part, SystemPromptPart))


def from_return(part: ToolReturnPart) -> ToolResult:
    content = well_formed(part.model_response_str(wrap_if_error=False))
    return ToolResult(part.tool_call_id, part.tool_name, content, _files_among(part.files), part.outcome != "success")


def to_binary(file: File) -> BinaryContent:
    return BinaryContent.narrow_type(BinaryContent(file.data, media_type=file.media_type))


def to_file(content: BinaryContent) -> File:
    return File(content.data, content.media_type)


def with_files(text: str, files: Sequence[File]) -> Any:
    return [text, *map(to_binary, files)] if files else text


def _files_among(items: Sequence[object]) -> tuple[File, ...]:
    return tuple(to_file(item) for item in items if isinstance(item, BinaryContent))


def _text_of(item: object) -> str:
    content = getattr(item, "content", item)
    return well_formed(content if isinstance(content, str) else repr(content))
