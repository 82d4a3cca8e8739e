"""Encodes a chunk of a journal, with what it repeats stored once."""

from collections.abc import Sequence
from operator import is_

from msgspec.json import encode

from quoral.core.encoding.ropes import LARGE
from quoral.journal.events import Event, ExecutionStopped
from quoral.journal.repeats import shortened


def encode_chunk(events: Sequence[Event], position: int, journal: Sequence[Event]) -> bytes:
    """Encode the events that follow the first `position` of `journal`. Without a journal, nothing is shortened."""
    try:
        chunk = encode(events)
    except TypeError:  # One of them holds a rope.
        return encode(list(shortened(events, position, journal)))
    if len(chunk) < LARGE or (position and ExecutionStopped not in map(type, events)):
        return chunk
    stored = list(shortened(events, position, journal))
    return chunk if all(map(is_, stored, events)) else encode(stored)
