"""Keeps what a journal repeats once. A loop that passes on a growing list would otherwise keep it in every round.

A large value is compared with a few earlier ones of its execution. If most of it stands in one of them, it becomes a
`Rope` in memory, and is stored as `{"\\u0024repeat": [POSITION, KEY, PIECES]}`: the value at KEY of the event at
POSITION is its base, and each piece is an offset and a length in the base, or new bytes in base64. No encoder writes
`$` as an escape, so no value begins like that.

So a value of the events in `SHARING` is read with `bytes()`, and they are encoded after `whole` or `shortened`.
An execution's start and stop travel beyond its journal, and are always whole in memory.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from msgspec import Raw
from msgspec.json import Decoder, encode
from msgspec.structs import replace

from quoral.core.encoding.codec import MAX_VALUE_BYTES
from quoral.core.encoding.ropes import LARGE, Piece, Rope
from quoral.core.paths import ROOT, natural_order
from quoral.journal import events as ev
from quoral.journal.differences import pieces_of

MARK = b'{"\\u0024repeat":'
EVENTS_SEARCHED = 200
_VALUES_CONSIDERED = 12
_BASES_TRIED = 3
_VALUES_IN_REQUEST = 16
_FIELDS: dict[type[ev.Event], tuple[str, ...]] = {
    ev.ExecutionStarted: ("input",),
    ev.ExecutionStopped: ("output", "state"),
    ev.StepFinished: ("output", "state", "history"),
    ev.PartRecorded: ("data",),
    ev.StateSaved: ("state",),
    ev.PauseOpened: ("input",),
    ev.EffectStarted: ("state",),
    ev.EffectFinished: ("output",),
    ev.RequestMade: (),
}
SHARING = frozenset(_FIELDS) - {ev.ExecutionStarted, ev.ExecutionStopped}
"""The events that may hold a rope."""
_ARGUMENT = "arguments."

_Value = Raw | Rope
_Source = tuple[int, str]
_Place = tuple[object, ...]
"""The type of an event, and the names and numbers in its path."""
_decoder = Decoder(tuple[int, str, list[Piece]])


class MissingBaseError(LookupError):
    """A repeat refers to an event that is not among those given."""


class Repeats:
    """Finds bases among the events of one journal, from the position `first` on."""

    __slots__ = ("_by_identity", "_by_place", "_journal", "_latest", "_seen")

    def __init__(self, journal: Sequence[ev.Event], first: int = 0) -> None:
        self._journal = journal
        self._seen = first
        self._by_identity: dict[int, _Source] = {}
        self._by_place: dict[_Place, _Source] = {}
        self._latest: deque[tuple[_Place, _Source]] = deque(maxlen=_VALUES_CONSIDERED)

    def share(self, event: ev.Event) -> ev.Event:
        """The journal's next event, with a rope for each value that mostly repeats an earlier one."""
        for key, value in large_values(event):
            if (rope := self.find(value, event, len(self._journal))) is None:
                continue
            if isinstance(value, Rope):  # It stays the same object, since it may be the base of the next one.
                value.base, value.pieces, value.source = rope.base, rope.pieces, rope.source
            else:
                event = with_value(event, key, rope)
        return event

    def find(self, value: _Value, event: ev.Event, position: int) -> Rope | None:
        """A value of the event at `position`, as a rope over a value before it. Positions must not go back."""
        self._read_up_to(position)
        if len(value) > _largest_repeat(event):
            return None
        if isinstance(value, Rope) and (source := self._by_identity.get(id(value.base))):
            return Rope(value.base, value.pieces, source)
        if not self._latest:
            return None
        data, best, limit = bytes(value), None, len(value) // 2
        for source in self._likely_bases(_place(event), len(data)):
            pieces = pieces_of(bytes(base := self._at(source)), data)
            if (size := sum(map(len, pieces))) < limit:
                best, limit = Rope(base, pieces, source), size // 2
                if size < len(data) // 16:
                    break
        return best

    def _likely_bases(self, place: _Place, size: int) -> list[_Source]:
        """The same step one round earlier, however long a round is, and then the closest of the latest values."""
        numbers = [(at, part) for at, part in enumerate(place) if isinstance(part, int)]
        before = (self._by_place.get((*place[:at], number - 1, *place[at + 1 :])) for at, number in reversed(numbers))
        names = _names(place)
        latest = sorted(self._latest, key=lambda each: (each[0] != names, abs(len(self._at(each[1])) - size)))
        sources = [*[source for source in before if source][: _BASES_TRIED - 1], *(source for _, source in latest)]
        return list(dict.fromkeys(sources))[:_BASES_TRIED]

    def _read_up_to(self, position: int) -> None:
        for at in range(self._seen, position):
            for key, value in sorted(large_values(event := self._journal[at]), key=lambda each: len(each[1])):
                place = _place(event)
                self._by_identity[id(value)] = self._by_place[place] = source = at, key
                self._latest.appendleft((_names(place), source))
        self._seen = position

    def _at(self, source: _Source) -> _Value:
        return dict(_values(self._journal[source[0]]))[source[1]]


def shortened(events: Sequence[ev.Event], first: int, journal: Sequence[ev.Event]) -> Iterator[ev.Event]:
    """The events that follow the first `first` of `journal`, with their repeats as they are stored."""
    repeats = Repeats(journal, max(first - EVENTS_SEARCHED, 0))
    for position, event in enumerate(events, first):
        stored = event
        for key, value in large_values(event):
            rope = None
            if isinstance(value, Rope) and _is_in_place(value, position, journal):
                rope = value
            elif journal and (isinstance(value, Rope) or not first or type(event) not in SHARING):
                rope = repeats.find(value, event, position)  # The writer has looked for a base for all others.
            if rope is not None or isinstance(value, Rope):
                stored = with_value(stored, key, Raw(bytes(value)) if rope is None else as_stored(rope))
        yield stored


def as_stored(rope: Rope) -> Raw:
    assert rope.source is not None
    return Raw(b"%b%b}" % (MARK, encode((*rope.source, rope.pieces))))


def whole(event: ev.Event) -> ev.Event:
    """`event` without ropes."""
    for key, value in large_values(event):
        if isinstance(value, Rope):
            event = with_value(event, key, Raw(bytes(value)))
    return event


def restore(events: list[ev.Event], first: int, wanted: int) -> None:
    """Turn stored repeats into ropes in place, from the position `wanted` on. `events` begins at the position `first`.

    Raises:
        MissingBaseError: A base comes before `first`.
        ValueError: A repeat is damaged.
    """
    for position in range(first if wanted < first + len(events) else wanted, first + len(events)):
        event = events[position - first]
        for key, value in _values(event):
            if _is_repeat(value):
                try:
                    rope = _read(value, position, events, first)
                except MissingBaseError:
                    if position < wanted:
                        continue
                    raise
                event = with_value(event, key, rope if type(event) in SHARING else Raw(bytes(rope)))
        events[position - first] = event


def large_values(event: ev.Event) -> list[tuple[str, _Value]]:
    return [each for each in _values(event) if len(each[1]) >= LARGE] if type(event) in _FIELDS else []


def has_large_value(event: Any) -> bool:
    """For an event in `SHARING`. Every step passes here, so it builds nothing."""
    if type(event) is ev.StepFinished:
        return len(event.output) >= LARGE or len(event.state) >= LARGE or len(event.history) >= LARGE
    return any(len(value) >= LARGE for _, value in _values(event))


def with_value(event: Any, key: str, value: _Value) -> ev.Event:
    changed: dict[str, Any] = {key: value}
    if type(event) is ev.RequestMade:
        changed = {"contents": event.contents | changed}
    elif key.startswith(_ARGUMENT):
        name = key.removeprefix(_ARGUMENT)
        changed = {"arguments": event.arguments | {name: (event.arguments[name][0], value)}}
    result: ev.Event = replace(event, **changed)
    return result


def _values(event: Any) -> list[tuple[str, _Value]]:
    if type(event) is ev.RequestMade:
        return list(event.contents.items())
    values = [(name, getattr(event, name)) for name in _FIELDS.get(type(event), ())]
    if type(event) is ev.EffectStarted:
        values += ((_ARGUMENT + name, value) for name, (_, value) in event.arguments.items())
    return values


def _place(event: ev.Event) -> _Place:
    return type(event), *chain.from_iterable(natural_order(getattr(event, "path", ROOT)))


def _names(place: _Place) -> _Place:
    """The same for one step in every round of a loop."""
    return tuple(part for part in place if not isinstance(part, int))


def _is_in_place(rope: Rope, position: int, journal: Sequence[ev.Event]) -> bool:
    """A fork's journal holds the ropes of another, at other positions."""
    if rope.source is None or rope.source[0] >= min(position, len(journal)):
        return False
    return dict(_values(journal[rope.source[0]])).get(rope.source[1]) is rope.base


def _largest_repeat(event: ev.Event) -> int:
    """Anything larger is stored whole, so that a small damaged record cannot claim to be it."""
    return MAX_VALUE_BYTES * (_VALUES_IN_REQUEST if type(event) is ev.RequestMade else 1)


def _is_repeat(value: _Value) -> bool:
    return isinstance(value, Raw) and memoryview(value)[: len(MARK)] == MARK


def _read(value: Any, position: int, events: Sequence[ev.Event], first: int) -> Rope:
    base_position, key, pieces = _decoder.decode(memoryview(value)[len(MARK) : -1])
    if 0 <= base_position < first:
        raise MissingBaseError
    bases = dict(_values(events[base_position - first])) if 0 <= base_position < position else {}
    if key not in bases:
        raise ValueError(f"event {position} repeats a value that does not exist")
    if _is_repeat(bases[key]):
        raise MissingBaseError
    rope = Rope(bases[key], pieces, (base_position, key))
    if not LARGE <= len(rope) <= _largest_repeat(events[position - first]):
        raise ValueError(f"event {position} has a repeat of {len(rope):,} bytes")
    return rope
