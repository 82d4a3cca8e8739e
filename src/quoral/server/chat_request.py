"""A Chat Completions request as a run of a workflow. What cannot be honoured is refused by name."""

from typing import Any

from msgspec import Struct, json

from quoral.analysis.workflow import Workflow
from quoral.app.inputs import parse_input
from quoral.core.errors import InputError
from quoral.core.history import ChatMessage
from quoral.server.bodies import BudgetBody, TagValue, converted, tags_from
from quoral.server.errors import HttpError, invalid

_ASKS_FOR_NOTHING: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "top_p": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "stop": ([],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (True,),
}
"""The values that clients send by default, and that any workflow honours. So does `null`."""
_ROLES: dict[str, Any] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ContentPart(Struct):
    type: str
    text: str = ""


class RequestMessage(Struct):
    role: str
    content: str | list[ContentPart] | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None
    name: Any = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """OpenAI's parameters that a workflow can honour, and `tags`, `thread`, `budget` and `retry`."""

    model: str
    messages: list[RequestMessage]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, TagValue] | None = None
    tags: dict[str, TagValue] | None = None
    thread: str | None = None
    budget: BudgetBody | None = None
    retry: bool | None = None

    def all_tags(self) -> dict[str, str]:
        named = {"user": self.user, "safety_identifier": self.safety_identifier}
        own = {name: {name: value} for name, value in named.items() if value}
        return tags_from(**own, metadata=self.metadata, tags=self.tags)


def chat_request(body: dict[str, Any]) -> ChatRequest:
    refused = [
        name[:80]
        for name, value in body.items()
        if name not in ChatRequest.__struct_fields__ and value not in (None, *_ASKS_FOR_NOTHING.get(name, ()))
    ]
    if refused:
        message = f"{', '.join(refused[:20])} cannot be honoured by a workflow, which has its own settings and tools"
        raise invalid(f"{message}; leave {'them' if refused[1:] else 'it'} out", refused[0], "unsupported_parameter")
    return converted(body, ChatRequest)


def split_messages(given: list[RequestMessage]) -> tuple[str, list[ChatMessage]]:
    """The text of the last user message, and the other messages."""
    messages = [_message(message, f"messages[{index}]") for index, message in enumerate(given)]
    spoken = [index for index, message in enumerate(messages) if message.role != "system"]
    if not spoken or messages[spoken[-1]].role != "user":
        raise invalid("messages must end with a user message, which is the workflow's input", "messages")
    return messages.pop(spoken[-1]).content, messages


def input_from(workflow: Workflow[Any, Any], text: str) -> Any:
    """`text` as JSON if that fits a start that is not text, and otherwise as text."""
    as_text = json.encode(text)
    is_quoted = text.lstrip().startswith('"')
    first, second = (as_text, text.encode()) if is_quoted else (text.encode(), as_text)
    try:
        return parse_input(workflow, first)
    except InputError as error:
        try:
            return parse_input(workflow, second)
        except InputError as other:
            takes_text = all(start.output.codec.schema.get("type") == "string" for start in workflow.plan.starts)
            problem = other if takes_text != is_quoted else error
            hint = "" if takes_text else "; send it as JSON in the last user message"
            raise invalid(f"{problem}{hint}", "messages", problem.code) from None


def _message(message: RequestMessage, place: str) -> ChatMessage:
    if message.role not in _ROLES:
        raise _unsupported(f"{place}.role", f"the role {message.role[:40]!r}")
    for name in ("tool_calls", "function_call", "audio", "name"):
        if getattr(message, name):
            raise _unsupported(f"{place}.{name}", name)
    content = message.content
    if content is None:
        raise invalid(f"{place} has no content", f"{place}.content")
    if not isinstance(content, str):
        for index, part in enumerate(content):
            if part.type != "text":
                raise _unsupported(f"{place}.content[{index}]", f"a part of type {part.type[:40]!r}")
        content = "\n".join(part.text for part in content)
    return ChatMessage(_ROLES[message.role], content)


def _unsupported(param: str, what: str) -> HttpError:
    message = f"{param}: {what} cannot be honoured; a workflow takes system, user and assistant messages of text"
    return invalid(message, param, "unsupported_value")
