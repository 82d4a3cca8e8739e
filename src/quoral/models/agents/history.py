"""The conversation that agents share: what is stored of it, and the messages that a model is sent."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import count

from msgspec import Struct, json

from quoral.core.history import ChatMessage
from quoral.core.runtime import StepRuntime
from quoral.flow.agents import Agent
from quoral.flow.tools import ANSWER_TOOL
from quoral.models.exchange import NO_HISTORY, Message, ModelTurn, Prompt, SentHistory, ToolCall, ToolResult
from quoral.models.fingerprints import chained_records
from quoral.models.metering.sizing import texts_of


class ToolUse(Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: str
    result: str
    is_error: bool = False


class ToolRound(Struct, frozen=True):
    """A model's turn that called tools, with their results."""

    text: str
    uses: tuple[ToolUse, ...]


class Exchange(Struct, frozen=True, omit_defaults=True):
    """What one agent adds to the conversation history."""

    agent: str
    prompt: str
    answer: str
    tool_rounds: tuple[ToolRound, ...] = ()


_ENTRY = json.Decoder(Exchange | list[ChatMessage])
"""The list is what the execution's caller gave."""


def latest(history: list[bytes], most: int | None) -> list[bytes]:
    """The last `most` exchanges, and all system messages. In a caller's list, each user message begins an exchange."""
    if most is None or not history:
        return history
    given = _ENTRY.decode(history[0])
    own = history if isinstance(given, Exchange) else history[1:]
    kept = own[max(len(own) - most, 0) :]
    if isinstance(given, Exchange):
        return kept
    room, wanted = most - len(kept), []
    for message in reversed(given):
        if room > 0 or message.role == "system":
            wanted.append(message)
            room -= message.role == "user"
    return [json.encode(wanted[::-1]), *kept]


def tool_rounds_in(dialogue: Sequence[Message]) -> tuple[ToolRound, ...]:
    """The calls that were answered, as text. Results follow their turn in the order of its calls."""
    rounds = []
    for position, turn in enumerate(dialogue, 1):
        if isinstance(turn, ModelTurn):
            uses = tuple(
                ToolUse(call.name, call.arguments, result.content, result.is_error)
                for call, result in zip(turn.calls, dialogue[position : position + len(turn.calls)], strict=False)
                if isinstance(result, ToolResult) and call.name != ANSWER_TOOL
            )
            if uses:
                rounds.append(ToolRound(turn.text, uses))
    return tuple(rounds)


def history_for(agent: Agent, runtime: StepRuntime) -> SentHistory:
    """What `agent` is sent of the conversation."""
    if not agent.history:
        return NO_HISTORY
    if agent.max_history is not None:
        return history_of(latest(runtime.history(), agent.max_history), with_tools=agent.history_tools)
    return runtime.fold_history(_ADDERS[agent.history_tools]) or NO_HISTORY


def history_of(entries: Iterable[bytes], *, with_tools: bool) -> SentHistory:
    return reduce(_ADDERS[with_tools], entries, NO_HISTORY)


def messages_of(history: Iterable[bytes], *, with_tools: bool = False) -> list[Message]:
    return history_of(history, with_tools=with_tools).messages


def _extended(before: SentHistory | None, data: bytes, *, with_tools: bool) -> SentHistory:
    before, entry = before or NO_HISTORY, _ENTRY.decode(data)
    # The calls come from many conversations and providers, so they get new ids: nine letters and digits suit all.
    call_ids = (f"h{number:08d}" for number in count(before.calls + 1))
    if isinstance(entry, Exchange):
        rounds = entry.tool_rounds if with_tools else ()
        used = (message for tool_round in rounds for message in _messages_in(tool_round, call_ids))
        added = [Prompt(entry.prompt), *used, ModelTurn(entry.answer)]
    else:
        added = list(map(_message_of, entry))
    shared = before.shared if 0 < before.length == len(before.shared) else before.messages
    shared += added
    records = tuple(chained_records(added, before.digest))
    return SentHistory(
        before,
        shared,
        len(shared),
        before.exchanges + 1,
        before.calls + sum(isinstance(message, ToolResult) for message in added),
        before.text_bytes + sum(len(text) for message in added for text in texts_of(message)),
        records[-1][0] if records else before.digest,
        records,
    )


_ADDERS = {with_tools: partial(_extended, with_tools=with_tools) for with_tools in (False, True)}


def _messages_in(tool_round: ToolRound, call_ids: Iterator[str]) -> list[Message]:
    uses = {next(call_ids): use for use in tool_round.uses}
    calls = tuple(ToolCall(call_id, use.name, use.arguments) for call_id, use in uses.items())
    results = (ToolResult(call_id, use.name, use.result, is_error=use.is_error) for call_id, use in uses.items())
    return [ModelTurn(tool_round.text, calls), *results]


def _message_of(given: ChatMessage) -> Message:
    if given.role == "assistant":
        return ModelTurn(given.content)
    return Prompt(given.content, is_system=given.role == "system")
