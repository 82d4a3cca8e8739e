"""Stores once what a journal repeats: in its chunks, and in the index of its pauses.

The row of an open pause has its whole input. Once it is closed, an input that is a repeat is left to the journal alone.
"""

from collections.abc import Sequence
from contextlib import suppress
from operator import is_

from msgspec.json import encode
from msgspec.structs import replace

from quoral.core.encoding.ropes import LARGE, Rope, Shared
from quoral.journal.events import NOTHING, Event, ExecutionStopped, PauseOpened
from quoral.journal.repeats import EVENTS_SEARCHED, shortened
from quoral.stores.contract import CorruptError, Store, StoredPause, Write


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


def repeating_pauses(write: Write) -> set[str]:
    """The ids of the recent pauses whose input is a repeat."""
    recent = write.journal[max(write.position - EVENTS_SEARCHED, 0) : write.position + len(write.events)]
    return {event.id for event in recent if type(event) is PauseOpened and isinstance(event.input, Rope)}


async def with_inputs(store: Store, pauses: list[StoredPause]) -> list[StoredPause]:
    """Fill in the inputs that only the journal has. Where that is corrupt or was just pruned, the input is null."""
    inputs: dict[str, Shared] = {}
    for execution_id in {pause.execution_id for pause in pauses if not len(pause.input)}:
        with suppress(CorruptError):
            inputs |= {each.id: each.input for each in await store.read(execution_id) if type(each) is PauseOpened}
    return [pause if len(pause.input) else replace(pause, input=inputs.get(pause.id, NOTHING)) for pause in pauses]
