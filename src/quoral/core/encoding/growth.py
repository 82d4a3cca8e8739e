"""Writes and reads a value that grows from step to step, at the cost of what it gained.

A `Growth` remembers the long lists, dicts and texts in the latest value, and where their JSON is. When the next value
begins with the same items, the codec gets it without them, and their JSON is put back in as pieces of a rope. The bytes
are those that the codec would have written for the whole value. Whatever is in doubt goes to the codec whole.
"""

import marshal
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from itertools import islice
from operator import is_
from typing import Any

from msgspec import DecodeError, Raw, json

from quoral.core.encoding import stored
from quoral.core.encoding.codec import MAX_VALUE_BYTES, Codec, CodecError
from quoral.core.encoding.equality import parts_of
from quoral.core.encoding.long_members import MemberPath, long_members, members_of, with_member
from quoral.core.encoding.ropes import LARGE, Data, Piece, Rope
from quoral.core.encoding.snapshots import ObjectSnapshot

UNREAD: Any = object()
"""In place of a decoded copy, when none is ready."""

_Span = tuple[int, int]
_OPENINGS: dict[type, bytes] = {list: b"[", dict: b"{", str: b'"'}
_decode_members = json.Decoder(dict[str, Raw]).decode


class _Known:
    """What one long member held in the latest value."""

    def __init__(self, kind: type) -> None:
        self.items: Any = kind()
        self.snapshot = ObjectSnapshot()
        self.span: _Span = 0, 0
        """The offset and length of its JSON, without the brackets or quotes."""
        self.unset_span: _Span = 0, 0
        """The same for its entries in the list of unset fields."""

    def rest_of(self, member: Any) -> Any:
        """What `member` has after the known items, or `None` if it does not begin with them."""
        items, count = self.items, len(self.items)
        if type(member) is not type(items) or len(member) < count or not self.snapshot.is_unchanged():
            return None
        if isinstance(member, str):
            return member[count:] if member.startswith(items) else None
        if isinstance(member, list):
            return member[count:] if self._begins_with(member, items) else None
        is_extended = self._begins_with(member, items.keys()) and self._begins_with(member.values(), items.values())
        return dict(islice(member.items(), count, None)) if is_extended else None

    def extend(self, rest: Any, member: Any) -> None:
        """`rest` is the copy that was read back of what `member` has gained."""
        if type(member) is str:
            self.items = member
        elif isinstance(rest, dict):
            self.items |= rest
            self.snapshot.add(rest.values())
        else:
            self.items += rest
            self.snapshot.add(rest)

    def _begins_with(self, items: Iterable[Any], known: Any) -> bool:
        """Validation copies dicts and lists. For built-in types, `marshal` shows all that `==` overlooks."""
        if all(map(is_, items, known)):
            return True
        if self.snapshot.has_bytes:  # `marshal` writes any buffer as bytes.
            return False
        try:
            return marshal.dumps(list(islice(items, len(known))), 2) == marshal.dumps(list(known), 2)
        except ValueError:
            return False


class Growth:
    """One line of values of one type, each made from the one before."""

    def __init__(self, codec: Codec, data: Data) -> None:
        self.data = data
        """The latest value."""
        self._codec = codec
        self._known: dict[MemberPath, _Known] = {}
        self._short = b""
        """The latest value without what was known before it."""
        self._variant = 0
        """That of the latest value. Another variant may read the same JSON differently."""
        self._misses: Counter[MemberPath] = Counter()

    def decode(self, data: Data, variant: int) -> Any:
        """Like `Codec.decode`. The result shares nothing that can change with anything that the user can reach."""
        if data is self.data and self._known:
            if all(known.snapshot.is_free() for known in self._known.values()):
                value = self._codec.decode(self._short, variant)
                for path, known in self._known.items():
                    value = with_member(value, path, shallow_copy(known.items))
                return value
            self._known = {}
        return self._codec.decode(bytes(data), variant)

    def encode(self, value: Any) -> tuple[int, bytes | Rope, Any]:
        """Like `Codec.encode`, but the copy may be `UNREAD`."""
        known, self._known, short = self._known, {}, value
        followed: dict[MemberPath, _Known] = {}
        for member in long_members(self._codec, value):
            path, rest = member.path, known[member.path].rest_of(member.value) if member.path in known else None
            if rest is not None and _has_plain_keys(rest):
                followed[path], short = known[path], with_member(short, path, rest)
                del self._misses[path]
                continue
            self._misses[path] += 1
            # Following a member costs something, so one that never grows is tried ever more rarely.
            if self._misses[path] > 1 and self._misses[path].bit_count() == 1 and _has_plain_keys(member.value):
                followed[path] = _Known(type(member.value))
        if followed:
            with suppress(CodecError, DecodeError, LookupError):  # The whole value then gives the error, if any.
                return self._encode_rest(value, short, followed)
        written = self._codec.encode(value)
        self.data = written[1]
        return written

    def _encode_rest(self, value: Any, short: Any, followed: dict[MemberPath, _Known]) -> tuple[int, bytes | Rope, Any]:
        """Raises `LookupError` if the JSON has another form than is known."""
        has_known = short is not value
        was_exact = has_known and stored.is_exact(self._short)
        given = "" if was_exact else None  # An empty digest asks for the exact form.
        variant, data, copy = self._codec.encode(short, given=given)
        if has_known and (variant != self._variant or stored.is_exact(data) != was_exact):
            raise LookupError
        pieces = _Pieces()
        body, unset = stored.split_unset(data)
        has_unset = bool(unset) or any(known.unset_span[1] for known in followed.values())
        if has_unset:
            pieces.add(stored.BEFORE_UNSET)
            _add_unset(pieces, unset, followed, copy)
            pieces.add(stored.AFTER_UNSET)
        _add_body(pieces, body, followed)
        pieces.add(b"}" if has_unset else b"")
        if pieces.size > MAX_VALUE_BYTES:
            raise LookupError
        for path, known in followed.items():
            known.extend(_member_at(copy, path), _member_at(value, path))
        rope = Rope(self.data, pieces.pieces)
        written = data if not has_known else rope if len(rope) >= LARGE else bytes(rope)
        self.data, self._short, self._variant, self._known = written, data, variant, followed
        return variant, written, UNREAD


class _Pieces:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.size = 0

    def add(self, piece: Piece) -> None:
        if size := _size(piece):
            self.pieces.append(piece)
            self.size += size

    def add_joined(self, pieces: Iterable[Piece], separator: bytes) -> _Span:
        start = self.size
        for piece in filter(_size, pieces):
            self.add(separator if self.size > start else b"")
            self.add(piece)
        return start, self.size - start


def _size(piece: Piece) -> int:
    return len(piece) if isinstance(piece, bytes) else piece[1]


def _add_body(pieces: _Pieces, body: bytes, followed: dict[MemberPath, _Known]) -> None:
    done = 0
    places = {_inside(body, path, type(known.items)): known for path, known in followed.items()}
    for (start, stop), known in sorted(places.items(), key=lambda place: place[0]):
        pieces.add(body[done:start])
        known.span = pieces.add_joined((known.span, body[start:stop]), b"" if type(known.items) is str else b",")
        done = stop
    pieces.add(body[done:])


def _inside(body: bytes, path: MemberPath, kind: type) -> tuple[int, int]:
    """Where the JSON of the member at `path` starts and stops, without its brackets or quotes."""
    is_exact = stored.is_exact(body)
    start = len(stored.BEFORE_EXACT) if is_exact else 0
    member = memoryview(body)[start : -1 if is_exact else None]
    for key in path:
        members = _decode_members(member)
        if is_exact and bytes(members.get(stored.TAG, b"")).startswith((b'"json', b'"field')):
            raise LookupError
        member, names = memoryview(members[key]), list(members)
        start += sum(len(json.encode(name)) + len(members[name]) + 2 for name in names[: names.index(key)])
        start += len(json.encode(key)) + 2
    is_tagged = is_exact and bytes(member[:5]) == b'{"$":'
    if is_tagged or member[:1] != _OPENINGS[kind] or not body.startswith(member, start):
        raise LookupError
    return start + 1, start + len(member) - 1


def _add_unset(pieces: _Pieces, unset: stored.UnsetFields, followed: dict[MemberPath, _Known], copy: Any) -> None:
    """The entries are in the order of the value, and a new item's position counts the known ones."""
    places = {_spelled(copy, path): known for path, known in followed.items()}
    runs: dict[tuple[Any, ...], list[Piece]] = {place: [known.unset_span] for place, known in places.items()}
    for entry, names in unset:
        path = tuple(entry)
        if (place := next((each for each in places if path[: len(each)] == each), None)) is not None:
            depth = len(place)
            path = (*place, int(path[depth]) + len(places[place].items), *path[depth + 1 :])
        runs.setdefault(path if place is None else place, []).append(json.encode((path, names)))
    start = pieces.size
    for place in sorted(runs, key=lambda path: list(_positions(copy, path))):
        pieces.add(b"," if pieces.size > start and any(map(_size, runs[place])) else b"")
        span = pieces.add_joined(runs[place], b",")
        if place in places:
            places[place].unset_span = span


def _spelled(value: Any, path: MemberPath) -> tuple[str | int, ...]:
    """`path` as the list of unset fields has it, where a dict's member is named by its position."""
    if not path:
        return ()
    key = list(value).index(path[0]) if isinstance(value, dict) else path[0]
    return key, *_spelled(members_of(value)[path[0]], path[1:])


def _positions(value: Any, path: Sequence[str | int]) -> Iterator[int]:
    for key in path:
        members = parts_of(value) or {}
        yield (position := key if isinstance(key, int) else list(members).index(key))
        value = list(members.values())[position]


def _member_at(value: Any, path: MemberPath) -> Any:
    for key in path:
        value = members_of(value)[key]
    return value


def _has_plain_keys(member: Any) -> bool:
    """Two keys of other types, such as `1` and `"1"`, may be one in JSON."""
    return not isinstance(member, dict) or {str}.issuperset(map(type, member))
