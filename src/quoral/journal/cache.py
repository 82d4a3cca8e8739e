"""A bounded cache for what has been worked out from long journals. Its users check each entry against the store."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from msgspec import Raw
from msgspec.structs import astuple

from quoral.core.encoding.ropes import Rope
from quoral.journal.events import Event, RequestMade

T = TypeVar("T")

MIN_EVENTS = 64
"""A shorter journal is simply read again."""
MAX_ENTRIES = 32
MAX_BYTES = 32 * 2**20
"""The latest entry stays even if it is larger, since the process has only just held as much."""
_BYTES_PER_EVENT = 200


class JournalCache(Generic[T]):
    """By execution id. It drops the entry that was put in longest ago."""

    def __init__(self, on_drop: Callable[[T], object] | None = None) -> None:
        self._entries: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self._bytes = 0
        self._on_drop = on_drop

    def __iter__(self) -> Iterator[str]:
        return iter(tuple(self._entries))

    def get(self, execution_id: str) -> T | None:
        return self._entries[execution_id][0] if execution_id in self._entries else None

    def take(self, execution_id: str) -> T | None:
        """Remove an entry, which is then the caller's."""
        if execution_id not in self._entries:
            return None
        value, size = self._entries.pop(execution_id)
        self._bytes -= size
        return value

    def drop(self, execution_id: str) -> None:
        if (value := self.take(execution_id)) is not None and self._on_drop is not None:
            self._on_drop(value)

    def put(self, execution_id: str, value: T, size: int) -> None:
        (self.take if self.get(execution_id) is value else self.drop)(execution_id)
        self._entries[execution_id] = value, size
        self._bytes += size
        while len(self._entries) > MAX_ENTRIES or (self._bytes > MAX_BYTES and len(self._entries) > 1):
            self.drop(next(iter(self._entries)))


def is_worth_keeping(event_count: int) -> bool:
    return event_count >= MIN_EVENTS


def size_of(events: Iterable[Event]) -> int:
    """About how many bytes they take in memory."""
    size = 0
    for event in events:
        fields = event.contents.values() if type(event) is RequestMade else astuple(event)
        size += _BYTES_PER_EVENT + sum([_own_bytes(field) for field in fields if type(field) in (Raw, Rope)])
    return size


def _own_bytes(value: Raw | Rope) -> int:
    """A rope shares the rest with an earlier value."""
    return sum(len(piece) for piece in value.pieces if type(piece) is bytes) if isinstance(value, Rope) else len(value)
