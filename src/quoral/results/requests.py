"""Requests to models as they were sent, put together from the records that a journal holds once."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

from msgspec import json
from msgspec.structs import replace

from quoral.core.encoding.ropes import Shared
from quoral.journal.events import RequestMade
from quoral.journal.requests import FramingRecord, MessageRecord, SetupRecord

T = TypeVar("T")


class SentRequest:
    """One request to a model. `TraceEntry.requests` gives them.

    Attributes:
        path: Where the model's turn is, among the entry's `parts`.
        model: The model's name.
        instructions: The step's instructions.
        settings: The step's settings, with secrets masked.
        max_tokens: The output cap, from the settings or from a budget.
        tools: The `name`, `description` and `schema` of each tool.
        schema: The JSON schema of the answer, or `None` for text.
        output_mode: How the answer was asked for: `text`, `native`, `tool` or `prompted`. Empty for a script.
        schema_message: The text that showed the schema to the model after the instructions, if any.
    """

    def __init__(self, made: RequestMade, contents: Mapping[str, Shared]) -> None:
        """Read `made`, whose records are among `contents`."""
        self._made = made
        self._contents = contents
        setup = self._read(made.setup, SetupRecord)
        self._framing = self._read(made.framing, FramingRecord) if made.framing else FramingRecord()
        self.path = made.path
        self.model = made.model
        self.instructions = setup.instructions
        self.settings: dict[str, Any] = setup.settings
        self.max_tokens = made.max_tokens
        self.tools = setup.tools
        self.schema = setup.schema
        self.output_mode = self._framing.output_mode
        self.schema_message = self._framing.schema_message

    @cached_property
    def messages(self) -> list[MessageRecord]:
        """The history, the prompt, and the step's earlier turns, tool results and repairs, oldest first.

        In a thread, they begin at the prompt: the history is kept once, with the thread.
        """
        messages, digest = [], self._made.messages
        while digest in self._contents:
            message = self._read(digest, MessageRecord)
            suffix = self._framing.repair_suffix * message.is_repair
            messages.append(replace(message, text=message.text + suffix))
            digest = message.previous
        return messages[::-1]

    def _read(self, digest: str, kind: type[T]) -> T:
        return json.decode(bytes(self._contents[digest]), type=kind)

    def __repr__(self) -> str:
        return f"<SentRequest to {self.model} at {self.path}>"


def requests_of(made: list[RequestMade], contents: Mapping[str, Shared]) -> list[SentRequest]:
    """One request for each turn. Of several attempts at a turn, it is the last."""
    return [SentRequest(each, contents) for each in {each.path: each for each in made}.values()]
