"""What a step said to its model and heard back, from the records of its requests.

A request repeats the one before it, so a run of requests is shown once, as its last. What followed that request, and
all of a step that was stored in format 1, comes from the step's parts.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Literal

from msgspec import Struct, json

from quoral.core.encoding.ropes import Shared
from quoral.journal.events import PartRecorded, RequestMade
from quoral.journal.requests import MessageRecord
from quoral.results.history import ArbiterAttempt, Attempt
from quoral.results.render.wording import count_of
from quoral.results.requests import SentRequest

_ROLES = {"system": "System", "user": "Prompt"}
_STOPS = {"length": "Cut off at the token limit."}


class ShownMessage(Struct, frozen=True):
    role: str
    kind: Literal["sent", "said", "tool", "broke"]
    text: str
    tool: str = ""
    remark: str = ""


class ShownConversation(Struct, frozen=True):
    request: SentRequest | None
    """The last of its requests. Format 1 has none."""
    sent: list[ShownMessage]
    after: list[ShownMessage]


def conversations_of(source: Attempt | ArbiterAttempt, records: Mapping[str, Shared]) -> list[ShownConversation]:
    """One for each time that the step began afresh. `records` holds what its requests are made of."""
    if not source.requests:
        shown = [message for part in source.parts for message in _from_part(part)]
        return [ShownConversation(None, [], shown)] if shown else []
    found, repeated = [], set[tuple[str, str, str]]()
    for made in reversed(source.requests):
        if (made.setup, made.framing, made.messages) not in repeated:
            request = SentRequest(made, records)
            digests = [made.messages, *(message.previous for message in request.messages)]
            repeated |= {(made.setup, made.framing, digest) for digest in digests}
            found.append(ShownConversation(request, list(_sent(request)), list(_after(made, source.parts))))
    return found[::-1]


def _sent(request: SentRequest) -> Iterator[ShownMessage]:
    if request.instructions:
        yield ShownMessage("Instructions", "sent", request.instructions)
    if request.schema_message:
        yield ShownMessage("Schema", "sent", request.schema_message)
    if not request.messages or request.messages[0].previous:
        yield ShownMessage("History", "sent", "", remark="The messages before this point are no longer stored.")
    for message in request.messages:
        yield from _from_record(message)


def _from_record(message: MessageRecord) -> Iterator[ShownMessage]:
    files = _with([f"{file.name or file.media_type} ({count_of(file.size, 'byte')})" for file in message.files])
    if message.role == "tool":
        yield _tool_result(message.tool, message.text, message.is_error, files)
    elif message.role != "assistant":
        yield ShownMessage("Repair" if message.is_repair else _ROLES[message.role], "sent", message.text, remark=files)
    else:
        yield from _turn(message.text, [(call.name, call.arguments) for call in message.calls], files)


def _after(made: RequestMade, parts: Sequence[PartRecorded]) -> Iterator[ShownMessage]:
    """The turn that answered a request, and the tool results and notes up to the next one."""
    for position, part in enumerate(parts):
        if part.path == made.path:
            rest = takewhile(lambda later: later.kind not in ("turn", "prompt"), parts[position + 1 :])
            yield from (message for each in (part, *rest) for message in _from_part(each))


def _from_part(part: PartRecorded) -> Iterator[ShownMessage]:
    if not isinstance(data := json.decode(bytes(part.data)), dict):
        return
    text, files = data.get("text", ""), data.get("files", ())
    attached = _with([count_of(len(files), "file")] if files else [])
    if part.kind == "prompt":
        if data.get("instructions"):
            yield ShownMessage("Instructions", "sent", data["instructions"])
        earlier = f"After {count_of(data['history'], 'earlier exchange')}. " if data.get("history") else ""
        yield ShownMessage("Prompt", "sent", text, remark=earlier + _with(files))
    elif part.kind == "turn":
        stop = _STOPS.get(data["stop"], "The model refused.") if data.get("stop") else ""
        calls = [(call["name"], call["arguments"]) for call in data.get("calls", ())]
        yield from _turn(text, calls, f"{attached} {stop}".strip())
    elif part.kind == "tool":
        yield _tool_result(data["name"], data.get("content", ""), data.get("is_error", False), attached)
    elif text:
        yield ShownMessage("Note", "tool", text)


def _turn(text: str, calls: Sequence[tuple[str, str]], remark: str) -> Iterator[ShownMessage]:
    if text or remark or not calls:
        yield ShownMessage("Model", "said", text, remark=remark)
    yield from (ShownMessage("Tool call", "said", arguments, name) for name, arguments in calls)


def _tool_result(name: str, text: str, is_error: bool, remark: str) -> ShownMessage:
    return ShownMessage(
        "Tool error" if is_error else "Tool result", "broke" if is_error else "tool", text, name, remark
    )


def _with(files: Sequence[str]) -> str:
    return f"With {', '.join(files)}." if files else ""
