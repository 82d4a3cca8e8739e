"""The loop that gets a valid answer from a model.

A turn that calls tools is answered with their results, up to `max_turns`. Any other turn is read as the answer, and
sent back with the problem if it is invalid, up to `max_repairs`. Failed requests are retried below, by the meter.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from quoral.flow.tools import ANSWER_TOOL
from quoral.models.agents.forms import InvalidReplyError, Repair
from quoral.models.agents.transcript import Transcript
from quoral.models.exchange import Backend, Message, ModelTurn, Request, ToolResult

T = TypeVar("T")
UseTools = Callable[[ModelTurn], Awaitable[Sequence[ToolResult]]]

MAX_QUOTED_CHARS = 300
MAX_CONTINUATIONS = 10
"""Of one turn that the provider pauses while it runs its built-in tools."""


async def converse(
    transcript: Transcript,
    backend: Backend,
    request: Request,
    read: Callable[[ModelTurn], Awaitable[T]],
    *,
    max_repairs: int,
    max_turns: int = 1,
    use_tools: UseTools | None = None,
) -> T:
    """What `read` makes of the first turn for which it raises no `InvalidReplyError`. Repairs do not count as turns."""
    messages = request.messages = list(request.messages)
    repairs = turns = 0
    while True:
        turn = await _next_turn(transcript, backend, request)
        turns += 1
        messages.append(turn)
        if use_tools and _calls_tools(turn):
            if turns - repairs >= max_turns:
                raise transcript.abandon(f"{backend.model_id} was still calling tools after max_turns={max_turns}")
            messages.extend(await use_tools(turn))
            continue
        problem = transcript.recorded_repair()
        if problem is None:
            try:
                return await read(turn)
            except InvalidReplyError as error:
                problem = str(error)
                transcript.record_repair(problem)
        if repairs == max_repairs:
            tries = f"{repairs + 1} {'tries' if repairs else 'try'}"
            raise transcript.abandon(f"{backend.model_id} gave no valid answer in {tries}: {problem}")
        repairs += 1
        messages.extend(_ask_for_repair(turn, problem))


async def recall(transcript: Transcript, use_tools: UseTools | None, answer: str, feedback: str) -> list[Message]:
    """The recorded dialogue of a run that has ended, and then `feedback`. It calls neither a model nor a tool.

    If the model never gave an answer and a hook did, `answer` takes the place of the turn that led nowhere.
    """
    messages: list[Message] = []
    while (turn := transcript.take_recorded_turn()) is not None:
        if turn.stop == "paused":
            continue
        is_last = transcript.recorded_turn() is None
        if use_tools and _calls_tools(turn):
            messages += () if is_last else (turn, *await use_tools(turn))
        elif (problem := transcript.recorded_repair()) is not None:
            messages += () if is_last else (turn, *_ask_for_repair(turn, problem))
        else:
            return [*messages, turn, *_reply_to(turn, feedback)]
    return [*messages, ModelTurn(answer), Repair(feedback)]


def _calls_tools(turn: ModelTurn) -> bool:
    return any(call.name != ANSWER_TOOL for call in turn.calls)


async def _next_turn(transcript: Transcript, backend: Backend, request: Request) -> ModelTurn:
    """The next complete turn. A paused one is sent back to be continued, and the turn that follows includes it."""
    turn = await transcript.next_turn(backend, request)
    for _ in range(MAX_CONTINUATIONS):
        if turn.stop == "paused":
            turn = await transcript.next_turn(backend, replace(request, messages=[*request.messages, turn]))
    if turn.stop == "paused":
        raise transcript.abandon(f"{backend.model_id} had not ended its turn after {MAX_CONTINUATIONS} continuations")
    if turn.stop == "refused":
        reason = f": {turn.text[:MAX_QUOTED_CHARS]!r}" if turn.text else ""
        raise transcript.abandon(f"{backend.model_id} refused to answer{reason}")
    if turn.stop == "length":
        raise transcript.abandon(
            f"the answer of {backend.model_id} was cut short by its output limit. "
            'Allow more with settings={"max_tokens": ...}, or ask for less'
        )
    return turn


def _ask_for_repair(turn: ModelTurn, problem: str) -> Sequence[Message]:
    return _reply_to(turn, f"That answer cannot be used: {problem}. Give the whole answer again, corrected.")


def _reply_to(turn: ModelTurn, text: str) -> Sequence[Message]:
    """An answer that was given by calling a tool must be followed by that call's result."""
    return [ToolResult(call.id, call.name, text, is_error=True) for call in turn.calls] or [Repair(text)]
