"""Divides the list of a `for_each` among its branches."""

from typing import Any, get_args, get_origin

from msgspec import Raw, json
from pydantic import BaseModel

from quoral.analysis.plan import Items
from quoral.core.encoding.codec import Codec
from quoral.core.encoding.growth import UNREAD
from quoral.engine.scope import Held, Value, validated

_split_array = json.Decoder(list[Raw]).decode


class DividedList:
    """One value for each branch: an item, or a batch of them."""

    __slots__ = ("_codec", "_items", "_source", "_stored", "dropped")

    def __init__(self, source: Held, options: Items) -> None:
        items: list[Any] = source.take()
        most, size = options.max_items, options.batch_size
        self.dropped = 0 if most is None else max(len(items) - most, 0)
        """How many were past `max_items`."""
        if self.dropped:
            items = items[:most]
        self._source = source
        self._codec = options.output.codec
        self._items = items if size is None else [items[at : at + size] for at in range(0, len(items), size)]
        self._stored = _stored_items(source, self._codec) if size is None else None

    def __len__(self) -> int:
        return len(self._items)

    def value_at(self, index: int) -> Value:
        """A new one for each run of the branch. Raises `CodecError`."""
        source, codec, item = self._source, self._codec, self._items[index]
        if self._stored is None:
            return Value(codec, *codec.encode(validated(source, item)), source.producer, source.path, 1, index)
        self._items[index] = UNREAD
        return Value(codec, 0, bytes(self._stored[index]), item, source.producer, source.path, 1, index)


def _stored_items(source: Held, codec: Codec) -> list[Raw] | None:
    """The stored form of each item, if the list's own is just those in brackets, so that none is written again."""
    if type(source) is not Value or not (data := bytes(source.data)).startswith(b"["):
        return None
    whole, item = source.codec.variants[source.variant], codec.annotation
    if get_origin(whole) is not list or get_args(whole) != (item,):
        return None
    is_written_alike = item in (str, int, bool) or (isinstance(item, type) and issubclass(item, BaseModel))
    if not is_written_alike or codec.traits.runs_code or codec.traits.writes_bad_json:
        return None
    return _split_array(data)
