"""Stores what a journal repeats once. A loop that passes on a growing list would otherwise store it in every round.

A large value is compared with a few earlier ones of its execution. If most of it stands in one of them, it is stored as
`{"\\u0024repeat": [POSITION, KEY, PIECES]}`: the value at KEY of the event at POSITION is its base, and each piece is
an offset and a length in the base, or new bytes in base64. No encoder writes `$` as an escape, so no value begins like
that. Events are whole again when they are read, and nothing above the store sees a repeat.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Raw
from msgspec.json import Decoder, encode
from msgspec.structs import replace

from quoral.journal import events as ev

MARK = b'{"\\u0024repeat":'
_SMALLEST_VALUE = 2048
_ANCHOR = 48
"""How many bytes must match before a match is followed."""
_MAX_SEARCHES = 48
_EVENTS_SEARCHED = 200
_VALUES_CONSIDERED = 12
_BASES_TRIED = 2
_DIGITS = str.maketrans("", "", "0123456789")
_FIELDS: dict[type[ev.Event], tuple[str, ...]] = {
    ev.ExecutionStarted: ("input",),
    ev.ExecutionStopped: ("output", "state"),
    ev.StepFinished: ("output", "state", "history"),
    ev.PartRecorded: ("data",),
    ev.StateSaved: ("state",),
    ev.PauseOpened: ("input",),
    ev.EffectFinished: ("output",),
}

_Piece = tuple[int, int] | bytes
_decoder = Decoder(tuple[int, str, list[_Piece]])


class MissingBaseError(LookupError):
    """A repeat refers to an event that is not among those given."""


def encode_chunk(events: Sequence[ev.Event], position: int, journal: Sequence[ev.Event]) -> bytes:
    """Encode the events that follow the first `position` of `journal`. Without a journal, nothing is shortened."""
    chunk = encode(events)
    if len(chunk) < _SMALLEST_VALUE or not journal:
        return chunk
    shortened = None
    for index, event in enumerate(events):
        for key, value in _large_values(event):
            if (repeat := _as_repeat(bytes(value), key, position + index, journal)) is not None:
                shortened = shortened or list(events)
                shortened[index] = _with_value(shortened[index], key, repeat)
    return chunk if shortened is None else encode(shortened)


def restore(events: list[ev.Event], first: int, wanted: int) -> None:
    """Make the values whole in place, from the position `wanted` on. `events` begins at the position `first`.

    Raises:
        MissingBaseError: A base comes before `first`.
        ValueError: A repeat is damaged.
    """
    for position in range(wanted, first + len(events)):
        for key, value in _values(events[position - first]):
            if _is_repeat(value):
                whole = _rebuild(value, position, events, first)
                events[position - first] = _with_value(events[position - first], key, whole)


def _values(event: Any) -> list[tuple[str, Raw]]:
    if type(event) is ev.RequestMade:
        return list(event.contents.items())
    return [(name, getattr(event, name)) for name in _FIELDS.get(type(event), ())]


def _large_values(event: ev.Event) -> list[tuple[str, Raw]]:
    return [(key, value) for key, value in _values(event) if len(value) >= _SMALLEST_VALUE]


def _with_value(event: Any, key: str, value: bytes) -> ev.Event:
    changed = {"contents": {**event.contents, key: Raw(value)}} if type(event) is ev.RequestMade else {key: Raw(value)}
    result: ev.Event = replace(event, **changed)
    return result


def _is_repeat(value: Raw) -> bool:
    return memoryview(value)[: len(MARK)] == MARK


def _as_repeat(value: bytes, key: str, position: int, journal: Sequence[ev.Event]) -> bytes | None:
    place = _place(journal[position])
    bases = sorted(
        islice(_earlier_values(position, journal), _VALUES_CONSIDERED),
        key=lambda base: (_place(journal[base[0]]) != place, abs(len(base[2]) - len(value))),
    )
    best, limit = None, len(value) // 2
    for base_position, base_key, base in bases[:_BASES_TRIED]:
        pieces = _pieces(bytes(base), value)
        if sum(len(piece) for piece in pieces) < limit:
            best = b"%b%b}" % (MARK, encode((base_position, base_key, pieces)))
            limit = len(best) // 2
    return best


def _place(event: ev.Event) -> tuple[type[ev.Event], str]:
    """The same for one step in every round of a loop."""
    return type(event), getattr(event, "path", "").translate(_DIGITS)


def _earlier_values(position: int, journal: Sequence[ev.Event]) -> Iterator[tuple[int, str, Raw]]:
    for earlier in range(position - 1, max(position - _EVENTS_SEARCHED, 0) - 1, -1):
        for key, value in _large_values(journal[earlier]):
            yield earlier, key, value


def _pieces(base: bytes, value: bytes) -> list[_Piece]:
    """Each miss doubles the stride, so two unrelated values cost only a few searches."""
    pieces: list[_Piece] = []
    done = at = expected = 0
    stride = _ANCHOR
    for _ in range(_MAX_SEARCHES):
        anchor = value[at : at + _ANCHOR]
        if len(anchor) < _ANCHOR:
            break
        if (found := base.find(anchor, expected)) < 0 and (found := base.find(anchor, 0, expected + _ANCHOR)) < 0:
            at, stride = at + stride, stride * 2
            continue
        before = _common_length(base[max(found - (at - done), 0) : found][::-1], 0, value[done:at][::-1], 0)
        after = _common_length(base, found, value, at)
        pieces += (value[done : at - before], (found - before, before + after))
        done = at = at + after
        expected, stride = found + after, _ANCHOR
    return [piece for piece in (*pieces, value[done:]) if piece]


def _common_length(one: bytes, one_start: int, other: bytes, other_start: int) -> int:
    view, length = memoryview(other)[other_start:], 0
    most = min(len(one) - one_start, len(view))
    while length < most:
        middle = (length + most + 1) // 2
        if one.startswith(view[length:middle], one_start + length):
            length = middle
        else:
            most = middle - 1
    return length


def _rebuild(value: Raw, position: int, events: Sequence[ev.Event], first: int) -> bytes:
    chain = []
    while _is_repeat(value):
        base_position, key, pieces = _decoder.decode(memoryview(value)[len(MARK) : -1])
        if 0 <= base_position < first:
            raise MissingBaseError
        bases = dict(_values(events[base_position - first])) if 0 <= base_position < position else {}
        if key not in bases:
            raise ValueError(f"event {position} repeats a value that does not exist")
        chain.append(pieces)
        value, position = bases[key], base_position
    whole = bytes(value)
    for pieces in reversed(chain):
        whole = b"".join(piece if type(piece) is bytes else _copied(whole, *piece) for piece in pieces)
    return whole


def _copied(base: bytes, offset: int, length: int) -> memoryview:
    if not 0 <= offset <= offset + length <= len(base):
        raise ValueError("a repeat reaches outside its base")
    return memoryview(base)[offset : offset + length]
