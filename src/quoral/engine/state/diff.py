"""Turns what a step did to its copy of the state into edits.

It walks the tree before and after beside the live value, whose watch says what was assigned. A container that
was changed in place gives edits for its changed members only. An assigned dict writes each of its leaves; an
assigned model, dataclass or list is one leaf, unless the list was built by adding to the old one.
"""

from collections.abc import Iterable, Iterator
from itertools import compress, count
from operator import is_not
from typing import Any

from msgspec import Struct
from pydantic_core import to_json

from quoral.core.encoding.equality import SCALARS, parts_of
from quoral.core.encoding.stored import HEADER, TAG, tag_of
from quoral.engine.state.patch import ABSENT, Edit, child_of
from quoral.engine.state.tracking import Watch


class _Position(Struct):
    """One place in the state."""

    path: tuple[str | int, ...]
    old: Any
    new: Any
    live: Any
    watch: Watch | None
    is_assigned: bool

    @property
    def is_vacant(self) -> bool:
        return self.old is ABSENT or self.old is None

    @property
    def is_in_place(self) -> bool:
        return self.watch is not None and self.watch.container is self.live

    def untouched(self, members: Iterable[tuple[Any, Any]]) -> set[Any]:
        """The keys of the text and numbers that the step left alone, which most members are."""
        if self.watch is None or not self.is_in_place:
            return set()
        held = self.watch.members
        same = {key for key, live in members if type(live) in SCALARS and held.get(key, ABSENT) is live}
        return same - self.watch.assigned

    def below(self, key: str | int, live_key: Any, live: Any) -> "_Position":
        watch = self.watch.watches.get(live_key) if self.watch else None
        is_assigned = live_key in self.watch.assigned if self.watch and self.is_in_place else self.is_assigned
        return _Position((*self.path, key), child_of(self.old, key), self.new[key], live, watch, is_assigned)


def diff(old: Any, new: Any, live: Any, watch: Watch | None) -> Iterator[Edit]:
    return _edits(_Position((), old, new, live, watch, False))


def _edits(at: _Position) -> Iterator[Edit]:
    """What is stored as its own JSON does not look like its live value, and is one leaf."""
    new, live = at.new, at.live
    is_equal = not at.is_assigned and at.old == new and not (at.watch and at.watch.has_assignments())
    if is_equal and to_json(at.old) == to_json(new):  # Unlike `==`, the JSON shows the order of keys.
        return iter(())
    if isinstance(new, list) and (at.is_vacant or isinstance(at.old, list)):
        if isinstance(live, list) and len(live) == len(new):
            return _list_edits(at)
    elif isinstance(new, dict) and (at.is_vacant or (isinstance(at.old, dict) and tag_of(at.old) == tag_of(new))):
        kind = tag_of(new).partition(" ")[0]
        if kind in ("set", "frozenset"):
            return _set_edits(at)
        if isinstance(live, dict) and kind not in ("json", "field") and len(live) == len(new) - bool(kind):
            return _dict_edits(at)
        is_instance = kind in ("model", "root", "dataclass")
        if is_instance and at.is_in_place and not at.is_vacant and at.old.keys() ^ new.keys() <= HEADER:
            return _instance_edits(at)
    return iter([("set", at.path, new)] if at.is_assigned or at.old != new else [])


def _instance_edits(at: _Position) -> Iterator[Edit]:
    members = parts_of(at.live) or {}
    skipped = at.untouched(members.items()) | HEADER
    was_unset = at.old.get("$unset", [])
    if (unset := [name for name in was_unset if name in at.new.get("$unset", ())]) != was_unset:
        yield "open", at.path, {"$unset": unset}
    for name in at.new:
        if name not in skipped:
            yield from _edits(at.below(name, name, members.get(name)))


def _dict_edits(at: _Position) -> Iterator[Edit]:
    old = {} if at.is_vacant else at.old
    if at.is_vacant:
        yield "open", at.path, {TAG: at.new[TAG]} if TAG in at.new else None
    elif at.is_assigned and not at.is_in_place and not at.live:
        yield "set", at.path, at.new
        return
    yield from (("delete", (*at.path, key), None) for key in old if key not in at.new)
    remaining, untouched = iter(old), at.untouched(at.live.items())
    written = () if at.watch is None else at.watch.assigned if at.is_in_place else at.watch.united
    for key, (live_key, live) in zip((key for key in at.new if key != TAG), at.live.items(), strict=True):
        if live_key in written and key in old and old[key] == at.new[key]:
            yield "claim", (*at.path, key), "again"
        if key not in remaining and key in old:
            # The key has moved, and a dict keeps its order.
            yield "delete", (*at.path, key), None
            yield "set", (*at.path, key), at.new[key]
        elif live_key not in untouched:
            yield from _edits(at.below(key, live_key, live))


def _list_edits(at: _Position) -> Iterator[Edit]:
    kept = 0 if at.is_vacant else len(at.old)
    if at.watch is not None and _has_items_in_place(at, kept):
        for position in sorted(at.watch.watches.keys() | at.watch.assigned):  # The rest are the same text and numbers.
            if position < kept:
                yield from _edits(at.below(position, position, at.live[position]))
    elif not _extends_old(at, kept):
        yield "set", at.path, at.new
        return
    if at.is_vacant or len(at.new) > kept:
        yield "append", at.path, at.new[kept:]


def _has_items_in_place(at: _Position, kept: int) -> bool:
    if at.watch is None or not at.is_in_place or not len(at.watch.members) == kept <= len(at.live):
        return False
    return at.watch.assigned.issuperset(compress(count(), map(is_not, at.live, at.watch.members)))


def _extends_old(at: _Position, kept: int) -> bool:
    if at.is_vacant:
        return not at.is_assigned
    is_built_on_old = 0 < kept < len(at.new) or not at.is_assigned or bool(at.watch and at.watch.was_added_to)
    return is_built_on_old and to_json(at.new[:kept]) == to_json(at.old)


def _set_edits(at: _Position) -> Iterator[Edit]:
    """A set's items are stored as a list, and adding to it is an append."""
    old = set() if at.is_vacant else set(map(to_json, at.old["value"]))
    new = {to_json(item): item for item in at.new["value"]}
    if (at.is_assigned and not at.is_in_place) or not old <= new.keys():
        yield "set", at.path, at.new
    elif at.is_vacant or len(new) > len(old):
        if at.is_vacant:
            yield "open", at.path, {TAG: at.new[TAG]}
        yield "append", (*at.path, "value"), [item for text, item in new.items() if text not in old]
