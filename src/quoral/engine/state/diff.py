"""Turns what a step did to its copy of the state into edits.

It walks the tree before and after beside the live value, whose watch says what was assigned. A container that
was changed in place gives edits for its changed members only. An assigned dict writes each of its leaves; an
assigned model, dataclass or list is one leaf, unless the list was built by adding to the old one.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from pydantic_core import to_json

from quoral.core.encoding.stored import HEADER, TAG, tag_of
from quoral.engine.state.patch import ABSENT, Edit, child_of
from quoral.engine.state.tracking import SCALARS, Watch, members_of


class _Spot(Struct):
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
        return {key for key, live in members if type(live) in SCALARS and held.get(key) is live} - self.watch.assigned

    def below(self, key: str | int, live_key: Any, live: Any) -> "_Spot":
        watch = self.watch.watches.get(live_key) if self.watch else None
        is_assigned = live_key in self.watch.assigned if self.watch and self.is_in_place else self.is_assigned
        return _Spot((*self.path, key), child_of(self.old, key), self.new[key], live, watch, is_assigned)


def diff(old: Any, new: Any, live: Any, watch: Watch | None) -> Iterator[Edit]:
    return _edits(_Spot((), old, new, live, watch, False))


def _edits(spot: _Spot) -> Iterator[Edit]:
    """What is stored as its own JSON does not look like its live value, and is one leaf."""
    new, live = spot.new, spot.live
    if isinstance(new, list) and (spot.is_vacant or isinstance(spot.old, list)):
        if isinstance(live, list) and len(live) == len(new):
            return _list_edits(spot)
    elif isinstance(new, dict) and (spot.is_vacant or (isinstance(spot.old, dict) and tag_of(spot.old) == tag_of(new))):
        kind = tag_of(new).partition(" ")[0]
        if kind in ("set", "frozenset"):
            return _set_edits(spot)
        if isinstance(live, dict) and kind not in ("json", "field") and len(live) == len(new) - bool(kind):
            return _dict_edits(spot)
        is_instance = kind in ("model", "root", "dataclass")
        if is_instance and spot.is_in_place and not spot.is_vacant and spot.old.keys() == new.keys():
            return _instance_edits(spot)
    return iter([("set", spot.path, new)] if spot.is_assigned or spot.old != new else [])


def _instance_edits(spot: _Spot) -> Iterator[Edit]:
    members = {**(getattr(spot.live, "__pydantic_private__", None) or {}), **(members_of(spot.live) or {})}
    skipped = spot.untouched(members.items()) | HEADER
    for name in spot.new:
        if name not in skipped:
            yield from _edits(spot.below(name, name, members.get(name)))


def _dict_edits(spot: _Spot) -> Iterator[Edit]:
    old = {} if spot.is_vacant else spot.old
    if spot.is_vacant:
        yield "open", spot.path, {TAG: spot.new[TAG]} if TAG in spot.new else None
    elif spot.is_assigned and not spot.is_in_place and not spot.live:
        yield "set", spot.path, spot.new
        return
    yield from (("delete", (*spot.path, key), None) for key in old if key not in spot.new)
    unpassed, untouched = iter(old), spot.untouched(spot.live.items())
    for key, (live_key, live) in zip((key for key in spot.new if key != TAG), spot.live.items(), strict=True):
        if key not in unpassed and key in old:
            # The key has moved, and a dict keeps its order.
            yield "delete", (*spot.path, key), None
            yield "set", (*spot.path, key), spot.new[key]
        elif live_key not in untouched:
            yield from _edits(spot.below(key, live_key, live))


def _list_edits(spot: _Spot) -> Iterator[Edit]:
    kept = 0 if spot.is_vacant else len(spot.old)
    if _has_items_in_place(spot, kept):
        untouched = spot.untouched(enumerate(spot.live))
        for position in range(kept):
            if position not in untouched:
                yield from _edits(spot.below(position, position, spot.live[position]))
    elif not _extends_old(spot, kept):
        yield "set", spot.path, spot.new
        return
    if spot.is_vacant or len(spot.new) > kept:
        yield "append", spot.path, spot.new[kept:]


def _has_items_in_place(spot: _Spot, kept: int) -> bool:
    if spot.watch is None or not spot.is_in_place or not len(spot.watch.members) == kept <= len(spot.live):
        return False
    assigned = spot.watch.assigned
    return all(position in assigned or spot.live[position] is item for position, item in spot.watch.members.items())


def _extends_old(spot: _Spot, kept: int) -> bool:
    if spot.is_vacant:
        return not spot.is_assigned
    is_built_on_old = 0 < kept < len(spot.new) or not spot.is_assigned or bool(spot.watch and spot.watch.was_added_to)
    return is_built_on_old and to_json(spot.new[:kept]) == to_json(spot.old)


def _set_edits(spot: _Spot) -> Iterator[Edit]:
    """A set's items are stored as a list, and adding to it is an append."""
    old = set() if spot.is_vacant else set(map(to_json, spot.old["value"]))
    new = {to_json(item): item for item in spot.new["value"]}
    if (spot.is_assigned and not spot.is_in_place) or not old <= new.keys():
        yield "set", spot.path, spot.new
    elif spot.is_vacant or len(new) > len(old):
        if spot.is_vacant:
            yield "open", spot.path, {TAG: spot.new[TAG]}
        yield "append", (*spot.path, "value"), [item for text, item in new.items() if text not in old]
