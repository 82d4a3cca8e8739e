"""A digest of all that a user's own Pydantic AI agent sends, without what differs from one run to the next."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic_ai import ModelMessage, RetryPromptPart, ToolDefinition
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from quoral.journal.requests import content_digest

_OF_ONE_RUN = frozenset(
    {"timestamp", "run_id", "conversation_id", "usage", "request_timestamp", "duration", "model_id"}
)
"""Never sent. Pydantic AI stamps `model_id` on a response, and without a key that is a stand-in's."""


def native_digest(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> str:
    sent = [[_sent(message, "parts", "metadata"), [_sent_part(part) for part in message.parts]] for message in messages]
    return content_digest(to_json([sent, _sent(parameters)], bytes_mode="base64", fallback=repr))


def _sent_part(part: Any) -> dict[str, Any]:
    has_random_id = isinstance(part, RetryPromptPart) and part.tool_name is None
    return _sent(part, "tool_call_id") if has_random_id else _sent(part)


def _sent(record: Any, *left_out: str) -> dict[str, Any]:
    names = [field.name for field in fields(record)] if is_dataclass(record) else list(vars(record))
    kept = (name for name in names if name not in _OF_ONE_RUN and name not in left_out and not name.startswith("_"))
    return {name: _stable(getattr(record, name)) for name in kept}


def _stable(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list):
        return [_sent(each, "metadata") if isinstance(each, ToolDefinition) else each for each in value]
    return value
