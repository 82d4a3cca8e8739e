"""A provider's response as a turn: only what is the answer, with tool calls that can be told apart.

This is done before the turn is recorded, so Quoral's agents, arbiters, routers and a user's own Pydantic AI agent
all read the same thing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from uuid import uuid4

from msgspec import Struct
from pydantic_ai import (
    FinishReason,
    ModelResponse,
    ModelResponsePart,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    ToolCallPart,
    ToolCallPartDelta,
)

from quoral.models.agents.json_text import is_json_object
from quoral.models.agents.reasoning import without_reasoning
from quoral.models.exchange import Fault, Message, ModelTurn, Request, well_formed
from quoral.models.providers.translation import STOPS, to_response, to_turn

_ABNORMAL_ENDS = frozenset({"abort", "error", "other"})
_AS_FINISH_REASON: dict[str | None, FinishReason] = {"length": "length", "refused": "content_filter"}
_ID_CHARS = 9
"""Mistral takes no other length."""


def read_reply(response: ModelResponse, request: Request) -> ModelTurn:
    """`response` as a turn. Raises a `garbled` `Fault` if the model broke it off."""
    reason = well_formed(str((response.provider_details or {}).get("finish_reason") or ""))
    end = response.finish_reason or reason.lower()
    schema, is_own_agent = request.template.form.schema, request.native is not None
    parts = _with_distinct_ids(without_reasoning(response, schema), request.messages)
    # A user's own agent joins the pieces of a paused turn by itself.
    if not is_own_agent and isinstance(last := request.messages[-1], ModelTurn) and last.stop == "paused":
        parts = [*to_response(last).parts, *parts]
    finish = response.finish_reason or _AS_FINISH_REASON.get(STOPS.get(end))
    if parts != response.parts or finish != response.finish_reason:
        response = replace(response, parts=parts, finish_reason=finish)
    turn = to_turn(response, keeps_native=is_own_agent)
    # JSON shows by itself that it is complete. Servers mend cut tool arguments, so a cut call is never trusted.
    is_whole = schema is not None and not turn.calls and is_json_object(turn.text)
    if turn.stop == "length" and is_whole:
        return to_turn(replace(response, finish_reason="stop"), keeps_native=is_own_agent)
    if turn.calls:
        is_whole = all(call.arguments != "{}" and is_json_object(call.arguments) for call in turn.calls)
    if end in _ABNORMAL_ENDS or not (end in STOPS or is_whole or turn.stop == "paused"):
        raise Fault("garbled", f"it broke off its answer with the reason {reason[:80] or 'error'!r}", is_billed=True)
    return turn


def _with_distinct_ids(parts: list[ModelResponsePart], earlier: Sequence[Message]) -> list[ModelResponsePart]:
    """Results are matched to calls by id, and some providers refuse a conversation that uses one twice."""
    used = {"", *(call.id for message in earlier if isinstance(message, ModelTurn) for call in message.calls)}
    for position, part in enumerate(parts):
        if isinstance(part, ToolCallPart):
            if part.tool_call_id in used:
                parts[position] = replace(part, tool_call_id=_new_id())
            used.add(part.tool_call_id)
    return parts


def _new_id() -> str:
    return uuid4().hex[:_ID_CHARS]


class _StreamedToolCall(Struct):
    name: str
    id: str | None
    pieces: list[str]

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
                self._calls[event.index] = [_StreamedToolCall(part.tool_name, part.tool_call_id, [part.args or ""])]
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
                    calls.append(_StreamedToolCall(name, delta.tool_call_id, [arguments]))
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
                whole = ToolCallPart(call.name, "".join(call.pieces), call.id or _new_id())
                yield replace(whole, provider_name=part.provider_name, provider_details=part.provider_details)
