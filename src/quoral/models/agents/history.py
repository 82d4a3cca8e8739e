"""The conversation that agents share: what is stored of it, and the messages that a model is sent."""

from collections.abc import Iterable

from msgspec import Struct, json

from quoral.core.history import ChatMessage
from quoral.models.exchange import Message, ModelTurn, Prompt


class Exchange(Struct, frozen=True):
    """What one agent adds to the conversation history."""

    agent: str
    prompt: str
    answer: str


_ENTRY = json.Decoder(Exchange | list[ChatMessage])
"""The list is what the execution's caller gave."""


def messages_of(history: Iterable[bytes]) -> list[Message]:
    messages: list[Message] = []
    for entry in map(_ENTRY.decode, history):
        if isinstance(entry, Exchange):
            messages += (Prompt(entry.prompt), ModelTurn(entry.answer))
        else:
            messages += map(_message_of, entry)
    return messages


def _message_of(given: ChatMessage) -> Message:
    if given.role == "assistant":
        return ModelTurn(given.content)
    return Prompt(given.content, is_system=given.role == "system")
