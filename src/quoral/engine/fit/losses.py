"""Finds stored fields that a changed type no longer has.

Pydantic ignores a field that it does not know. So one that was renamed would validate, and take its new default.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from msgspec import json
from pydantic import BaseModel, RootModel

from quoral.core.encoding.codec import CodecError
from quoral.core.encoding.stored import HEADER, from_envelope, is_exact, split_unset, tag_of
from quoral.engine.state.patch import child_of

_CLASS_KINDS = ("model", "dataclass")


def require_whole(data: bytes, value: Any) -> None:
    """Raises `CodecError` unless `value`, which was read from `data`, has every field that was stored."""
    tree = from_envelope(data)[0] if is_exact(data) else json.decode(split_unset(data)[0])
    for name in _lost_fields(tree, value, is_exact(data)):
        raise CodecError(f"the stored field {name!r} would be lost, since the type no longer has it")


def _lost_fields(tree: Any, value: Any, is_tagged: bool) -> Iterator[str]:
    if not isinstance(tree, dict | list):
        return
    kind = tag_of(tree).partition(" ")[0] if is_tagged else ""
    if kind in ("json", "field"):  # The user's own code reads these.
        return
    if isinstance(value, RootModel):
        yield from _lost_fields(child_of(tree, "root") if kind else tree, value.root, is_tagged)
    elif isinstance(value, list | tuple | deque | set | frozenset):
        items = child_of(tree, "value") if kind else tree
        for item, read in zip(items if isinstance(items, list) else (), value, strict=False):
            # A set has no order, so an item is whole if any member could be it.
            others = value if isinstance(value, set | frozenset) else (read,)
            if all(any(_lost_fields(item, other, is_tagged)) for other in others):
                yield from _lost_fields(item, read, is_tagged)
    elif isinstance(tree, dict):
        stored = {key: member for key, member in tree.items() if not (is_tagged and key in HEADER)}
        members = _members_of(value, stored, tree.get("$hidden", ()) if kind in _CLASS_KINDS else ())
        if members is None:
            return
        for name, member in stored.items():
            if name not in members:
                yield name
            else:
                yield from _lost_fields(member, members[name], is_tagged)


def _members_of(value: Any, stored: Mapping[str, Any], hidden: Sequence[str]) -> Mapping[str, Any] | None:
    """By their stored names. `None` for a value that has no members."""
    if isinstance(value, BaseModel):
        extra = value.__pydantic_extra__ if value.model_config.get("extra") == "allow" else None
        return {**value.__dict__, **(extra or {}), **(value.__pydantic_private__ or {})}
    if is_dataclass(value):
        return {name: getattr(value, name, None) for name in (*(each.name for each in fields(value)), *hidden)}
    if not isinstance(value, Mapping):
        return None
    is_named = all(type(key) is str and not key.startswith("$") for key in value)
    return value if is_named else dict(zip(stored, value.values(), strict=False))
