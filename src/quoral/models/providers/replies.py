"""A provider's response as a turn: only what is the answer, with tool calls that can be told apart.

This is done before the turn is recorded, so Quoral's agents, arbiters, routers and a user's own Pydantic AI agent
all read the same thing.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from uuid import uuid4

from pydantic_ai import (
    FinishReason,
    ModelResponse,
    ModelResponsePart,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolCallPartDelta,
)

from quoral.models.agents.forms import is_json_object
from quoral.models.exchange import Message, ModelTurn, Request, well_formed
from quoral.models.providers.translation import to_response, to_turn

_NORMAL_ENDS = frozenset(
    {"stop", "stop_sequence", "eos", "eos_token", "end", "end_turn", "complete", "completed", "tool_calls", "tool_use"}
)
"""What servers that imitate another's API call a normal end, in words that Pydantic AI does not map for that API."""
_BROKEN_ENDS = frozenset({"abort", "error", "other"})
_OTHER_ENDS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_length": "length",
    "content_filtered": "content_filter",
    "guardrail_intervened": "content_filter",
    "refusal": "content_filter",
    "safety": "content_filter",
}
_END_OF_THINKING = re.compile(r"""</think>(?=\r?\n)|(?<![ `'"])</think>""")
"""A tag in quotes or between spaces is one that the answer talks about."""
_BLANK_LINES = re.compile(r"\A\s*\n")
_ID_CHARS = 9
"""Mistral takes no other length."""


def read_reply(response: ModelResponse, request: Request) -> ModelTurn:
    """The turn that `response` is. If it ended abnormally, a `broken` one whose text is the provider's reason."""
    said = str((response.provider_details or {}).get("finish_reason") or "")
    if response.finish_reason is None and said.lower() in _OTHER_ENDS:
        response = replace(response, finish_reason=_OTHER_ENDS[said.lower()])
    is_foreign = request.native is not None
    parts = _with_distinct_ids(_without_reasoning(response.parts), request.messages)
    # A user's own agent joins the pieces of a paused turn by itself.
    if not is_foreign and isinstance(last := request.messages[-1], ModelTurn) and last.stop == "paused":
        parts = [*to_response(last).parts, *parts]
    if parts != response.parts:
        response = replace(response, parts=parts)
    turn = to_turn(response, keeps_native=is_foreign)
    if response.finish_reason == "error" or (
        response.finish_reason is None and turn.stop == "done" and not _is_whole(turn, said.lower(), request)
    ):
        return ModelTurn(well_formed(said) or "error", stop="broken")
    return turn


def _is_whole(turn: ModelTurn, said: str, request: Request) -> bool:
    """After a reason that nobody knows, only JSON shows by itself that it is complete."""
    if not said or said in _NORMAL_ENDS:
        return True
    if said in _BROKEN_ENDS:
        return False
    if turn.calls:
        return all(call.arguments != "{}" and is_json_object(call.arguments) for call in turn.calls)
    return request.brief.form.schema is not None and is_json_object(turn.text)


def _without_reasoning(parts: Sequence[ModelResponsePart]) -> list[ModelResponsePart]:
    """Some chat templates open the think block in the prompt, so that the reply holds only its closing tag."""
    tidy: list[ModelResponsePart] = []
    has_thought = has_text = False
    for part in parts:
        if isinstance(part, ThinkingPart):
            has_thought = True
        elif isinstance(part, TextPart) and not has_text:
            text = part.content
            if not has_thought and (start := _start_of_answer(text)):
                has_thought, text = True, text[start:]
            if has_thought:
                text = _BLANK_LINES.sub("", text)
            has_text = bool(text)
            if text != part.content:
                tidy += [replace(part, content=text)] if text else []
                continue
        tidy.append(part)
    return tidy


def _start_of_answer(text: str) -> int:
    end = _END_OF_THINKING.search(text) if "</think>" in text else None
    if end is None or text.count("```", 0, end.start()) % 2 or is_json_object(text):
        return 0
    return end.end()


def _with_distinct_ids(parts: list[ModelResponsePart], earlier: Sequence[Message]) -> list[ModelResponsePart]:
    """Results are matched to calls by id, and some providers refuse a conversation that uses one twice."""
    if not any(isinstance(part, ToolCallPart) for part in parts):
        return parts
    used = {"", *(call.id for message in earlier if isinstance(message, ModelTurn) for call in message.calls)}
    for position, part in enumerate(parts):
        if isinstance(part, ToolCallPart):
            id = _new_id() if part.tool_call_id in used else part.tool_call_id
            parts[position] = part if id == part.tool_call_id else replace(part, tool_call_id=id)
            used.add(id)
    return parts


def _new_id() -> str:
    return uuid4().hex[:_ID_CHARS]


class _StreamedToolCall:
    def __init__(self, name: str, id: str | None, arguments: str) -> None:
        self.name = name
        self.id = id
        self.pieces = [arguments]

    def is_followed_by(self, id: str | None, arguments: str) -> bool:
        """Whether a piece that names a tool begins another call. Some servers repeat the name in every piece."""
        if id and id != self.id and not any(self.pieces):
            return True
        may_begin = arguments.lstrip().startswith("{") or (not arguments and bool(id) and id != self.id)
        return may_begin and is_json_object("".join(self.pieces))


class StreamedCalls:
    """Keeps apart the tool calls that a server streams under one index, which Pydantic AI joins into one."""

    def __init__(self) -> None:
        self._calls: dict[int, list[_StreamedToolCall]] = {}
        self._renamed: set[int] = set()

    def see(self, event: ModelResponseStreamEvent) -> None:
        if isinstance(event, PartStartEvent):
            if isinstance(part := event.part, ToolCallPart) and not isinstance(part.args, dict):
                self._calls[event.index] = [_StreamedToolCall(part.tool_name, part.tool_call_id, part.args or "")]
        elif (
            isinstance(event, PartDeltaEvent)
            and isinstance(delta := event.delta, ToolCallPartDelta)
            and not isinstance(delta.args_delta, dict)
            and (calls := self._calls.get(event.index))
        ):
            name, arguments, call = delta.tool_name_delta, delta.args_delta or "", calls[-1]
            if name:
                self._renamed.add(event.index)
                if call.is_followed_by(delta.tool_call_id, arguments):
                    calls.append(_StreamedToolCall(name, delta.tool_call_id, arguments))
                    return
                call.name += "" if name == call.name else name
            call.pieces.append(arguments)

    def separate(self, response: ModelResponse) -> ModelResponse:
        """`response`, which is what the events that were seen add up to, with a part for each call."""
        return replace(response, parts=list(self._parts(response))) if self._renamed else response

    def _parts(self, response: ModelResponse) -> Iterator[ModelResponsePart]:
        for index, part in enumerate(response.parts):
            if index not in self._renamed or not isinstance(part, ToolCallPart):
                yield part
                continue
            for call in self._calls[index]:
                yield ToolCallPart(
                    call.name,
                    "".join(call.pieces),
                    call.id or _new_id(),
                    provider_name=part.provider_name,
                    provider_details=part.provider_details,
                )
