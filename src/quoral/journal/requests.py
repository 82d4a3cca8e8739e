"""The records that a `RequestMade` event is made of. They are part of the stored format.

Each record is named by its digest, and a journal holds it once, in the first request that needs it. A message names
the one before it, so one digest stands for a whole conversation, and a further turn stores only what is new.
"""

from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct

from quoral.journal.events import RequestMade

RequestKey = tuple[str, str, str]


class FileRecord(Struct, frozen=True, omit_defaults=True):
    """An attachment. Its bytes are in the input, output or tool result that it came from."""

    media_type: str
    size: int
    digest: str
    name: str = ""


class ToolCallRecord(Struct, frozen=True):
    id: str
    name: str
    arguments: str


class MessageRecord(Struct, frozen=True, omit_defaults=True):
    """One message of a request."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    files: tuple[FileRecord, ...] = ()
    calls: tuple[ToolCallRecord, ...] = ()
    tool: str = ""
    """The tool whose result this is, in answer to the call `call_id`."""
    call_id: str = ""
    is_error: bool = False
    is_repair: bool = False
    """Whether it asks the model to correct an answer."""
    native: str = ""
    """A digest of what else the provider is sent, such as signed thinking."""
    previous: str = ""
    """The digest of the message before it."""


class SetupRecord(Struct, frozen=True, omit_defaults=True):
    """All that a request holds besides its model and messages. Secrets in `settings` are masked."""

    instructions: str = ""
    settings: dict[str, Any] = {}
    tools: list[dict[str, Any]] = []
    schema: dict[str, Any] | None = None
    answer_name: str = ""
    wants_file: bool = False


class FramingRecord(Struct, frozen=True, omit_defaults=True):
    """How the answer was asked of one provider. It follows from the rest of the request, so reuse ignores it."""

    output_mode: str = ""
    schema_message: str = ""
    """The text that shows the schema to the model, after the instructions."""
    repair_suffix: str = ""
    """The text that follows each request for a repair."""


def content_digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def request_key(request: RequestMade) -> RequestKey:
    """Equal for two requests that send the same, whichever model they go to."""
    return request.setup, request.messages, request.native
