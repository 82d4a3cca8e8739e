"""The loop that gets a valid answer out of a model: turns, tool calls and repairs, all bounded."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from quoral.flow.tools import ANSWER_TOOL
from quoral.models.agents.forms import InvalidReplyError, Repair
from quoral.models.agents.transcript import Transcript
from quoral.models.exchange import Backend, Message, ModelTurn, Request, ToolResult

T = TypeVar("T")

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
    use_tools: Callable[[ModelTurn], Awaitable[Sequence[ToolResult]]] | None = None,
) -> T:
    """What `read` makes of the first turn for which it raises no `InvalidReplyError`. Repairs do not count as turns."""
    messages = request.messages = list(request.messages)
    repairs = turns = 0
    while True:
        turn = await _next_turn(transcript, backend, request, messages)
        turns += 1
        _check_is_whole(turn, backend, transcript)
        messages.append(turn)
        if use_tools and any(call.name != ANSWER_TOOL for call in turn.calls):
            if turns - repairs >= max_turns:
                raise transcript.abandon(f"{backend.model_id} was still calling tools after max_turns={max_turns}")
            messages.extend(await use_tools(turn))
            continue
        problem = transcript.recorded_repair()
        if problem is None:
            try:
                return await read(turn)
            except InvalidReplyError as misfit:
                problem = str(misfit)
                transcript.record_repair(problem)
        if repairs == max_repairs:
            tries = f"{repairs + 1} {'tries' if repairs else 'try'}"
            raise transcript.abandon(f"{backend.model_id} gave no valid answer in {tries}: {problem}")
        repairs += 1
        messages.extend(_ask_for_repair(turn, problem))


async def _next_turn(transcript: Transcript, backend: Backend, request: Request, messages: list[Message]) -> ModelTurn:
    """A paused turn is sent back to be continued, and the turn that follows includes it."""
    turn = await transcript.next_turn(backend, request)
    continuations = 0
    while turn.stop == "paused":
        if continuations == MAX_CONTINUATIONS:
            raise transcript.abandon(f"{backend.model_id} had not ended its turn after {continuations} continuations")
        continuations += 1
        messages.append(turn)
        turn = await transcript.next_turn(backend, request)
        messages.pop()
    return turn


def _check_is_whole(turn: ModelTurn, backend: Backend, transcript: Transcript) -> None:
    if turn.stop == "refused":
        reason = f": {turn.text[:MAX_QUOTED_CHARS]!r}" if turn.text else ""
        raise transcript.abandon(f"{backend.model_id} refused to answer{reason}")
    if turn.stop == "length":
        raise transcript.abandon(
            f"the answer of {backend.model_id} was cut short by its output limit. "
            'Allow more with settings={"max_tokens": ...}, or ask for less'
        )


def _ask_for_repair(turn: ModelTurn, problem: str) -> Sequence[Message]:
    text = f"That answer cannot be used: {problem}. Give the whole answer again, corrected."
    return [ToolResult(call.id, call.name, text, is_error=True) for call in turn.calls] or [Repair(text)]
