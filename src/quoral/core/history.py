"""The conversation that a caller gives an execution to begin with."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from quoral.core.encoding.codec import MAX_VALUE_BYTES
from quoral.core.errors import InputError


class ChatMessage(Struct, frozen=True, forbid_unknown_fields=True):
    """One earlier message of a conversation."""

    role: Literal["system", "user", "assistant"]
    content: str


GivenHistory = Sequence[Mapping[str, str] | ChatMessage]
"""Messages such as `{"role": "user", "content": "Hello"}`, oldest first."""


def encode_history(history: GivenHistory | None) -> bytes | None:
    """A JSON array of the messages, `null` for an empty one, or `None` if none was given. Raises `InputError`."""
    if history is None:
        return None
    try:
        messages = msgspec.convert(history, list[ChatMessage])
        data = msgspec.json.encode(messages)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(
            f'history takes a list of {{"role": "system", "user" or "assistant", "content": TEXT}}: {error}'
        ) from None
    if len(data) > MAX_VALUE_BYTES:
        raise InputError(f"the history takes {len(data):,} bytes, and the limit is {MAX_VALUE_BYTES:,}")
    return data if messages else b"null"
