"""The two forms in which a value is stored, and how to read either as plain JSON without its type.

The plain form is the JSON that Pydantic writes. The exact form holds what that JSON would lose. It is a tree in
which lists, dicts and JSON's scalars are themselves, and anything else is an object whose key `$` names its kind:

    {"$": "date", "value": "2027-03-01"}        {"$": "model Ticket", "text": "hi", "$unset": ["id"]}

A dict key that is not text, or that begins with `$`, is written as `$` and the key's own tree as JSON.

The tree is stored in an envelope whose first key is spelled with an escape that Pydantic never writes. So no plain
value, of any format version, can be mistaken for an envelope. A plain value whose models have unset fields gets an
envelope of the same sort, which lists them beside the JSON.
"""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct, json

from quoral.core.encoding.ropes import Data, starts_with

TAG = "$"
HEADER = frozenset({TAG, "$unset", "$hidden"})
"""The keys that describe an object. All its other keys are members."""

BEFORE_EXACT = b'{"\\u0024exact":'
_UNSET_OPENING = b'{"\\u0024unset":'
BEFORE_UNSET, AFTER_UNSET = _UNSET_OPENING + b"[", b'],"value":'
"""What stands around the entries of a plain value's envelope."""
_OPENINGS = BEFORE_EXACT, _UNSET_OPENING
_KINDS_WITH_MEMBERS = frozenset({"", "model", "dataclass", "Counter", "OrderedDict", "defaultdict"})

HIDDEN = re.compile(rb'\$hidden\\*":')
"""Finds private and excluded fields. It matches in a dict's key too, where the quotes are escaped."""

UnsetFields = list[tuple[Sequence[str | int], list[str]]]
"""The path to each model that has unset fields, and their names. A dict's member is named by its position."""


class _WithUnset(Struct, rename={"unset": "$unset"}):
    unset: UnsetFields
    value: Raw


_decode_with_unset = json.Decoder(_WithUnset).decode


def with_unset(data: bytes, unset: UnsetFields) -> bytes:
    return b"".join((BEFORE_UNSET, json.encode(unset)[1:-1], AFTER_UNSET, data, b"}"))


def split_unset(data: bytes) -> tuple[bytes, UnsetFields]:
    """A value in the plain form as its JSON and its unset fields."""
    if not data.startswith(_UNSET_OPENING):
        return data, []
    envelope = _decode_with_unset(data)
    return bytes(envelope.value), envelope.unset


def has_envelope(data: bytes) -> bool:
    """Whether a stored value is more than its type's own JSON."""
    return data.startswith(_OPENINGS)


def is_exact(data: bytes) -> bool:
    return data.startswith(BEFORE_EXACT)


def has_hidden(data: Data) -> bool:
    """Whether a stored value may have private or excluded fields."""
    return starts_with(data, BEFORE_EXACT) and HIDDEN.search(bytes(data)) is not None


def to_envelope(tree: Any, given: str | None = None) -> bytes:
    """`given` is a digest of the data that the value was made from."""
    return b"".join((BEFORE_EXACT, json.encode(tree), b',"given":' + json.encode(given) if given else b"", b"}"))


def with_hidden(envelope: bytes, positions: Sequence[int]) -> bytes:
    """An envelope around a list, whose items at `positions` are left out of its plain JSON."""
    return b"".join((envelope[:-1], b',"$hidden":', json.encode(positions), b"}")) if positions else envelope


def from_envelope(data: bytes) -> tuple[Any, str | None]:
    envelope = json.decode(data)
    return envelope["$exact"], envelope.get("given")


def plain_json(data: Data) -> bytes:
    """A stored value as ordinary JSON, under its fields' names and without private or excluded fields."""
    data = bytes(data)
    return json.encode(plain_value(data)) if is_exact(data) else split_unset(data)[0]


def plain_value(data: Data) -> Any:
    """`plain_json`, decoded."""
    data = bytes(data)
    if not is_exact(data):
        return json.decode(split_unset(data)[0])
    envelope = json.decode(data)
    tree, hidden = envelope["$exact"], set(envelope.get("$hidden", ()))
    return _untagged([item for at, item in enumerate(tree) if at not in hidden] if hidden else tree)


def plain_key(key: str) -> str:
    """A member's key as plain JSON spells it."""
    if not key.startswith(TAG):
        return key
    plain = _untagged(json.decode(key[1:]))
    return plain if isinstance(plain, str) else json.encode(plain).decode()


def tag_of(tree: Any) -> str:
    return tree.get(TAG, "") if isinstance(tree, dict) else ""


def _untagged(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_untagged(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    kind = tag_of(tree).partition(" ")[0]
    if kind not in _KINDS_WITH_MEMBERS:
        return _untagged(tree.get("root" if kind == "root" else "value", []))
    left_out = HEADER.union(tree.get("$hidden", ()))
    return {plain_key(key): _untagged(member) for key, member in tree.items() if key not in left_out}
