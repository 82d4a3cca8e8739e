"""Lets a step that only reads or adds to a long list or dict of the state do without copying and comparing it.

The typed, watched items of such a member are kept from step to step, and lent to a step if they are as good as new.
If the step leaves them alone, its changes are worked out as if the member had been empty. If it does not, it has all
that a copy of the whole state would have had, and is compared as one.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from operator import is_
from typing import Any

from quoral.core.encoding.codec import Codec
from quoral.core.encoding.equality import is_equal
from quoral.core.encoding.long_members import LongMember, MemberPath, long_members, members_of, with_member
from quoral.core.encoding.snapshots import ObjectSnapshot
from quoral.core.encoding.stored import TAG
from quoral.engine.state.patch import apply_edits, child_of
from quoral.engine.state.tracking import Watch, watch


class KeptMember:
    """`items` and `watches` are replaced when they grow, so that a step can hold on to those that it was lent."""

    def __init__(self, member: LongMember, tree: Any) -> None:
        self.path = member.path
        self.items: Any = type(tree)()
        self.watches: dict[Any, Watch | None] = {}
        self._is_simple = member.is_simple and {int, str}.issuperset(map(type, tree))
        """Whether the items are their own trees."""
        self._tree = tree
        self._snapshot = ObjectSnapshot()
        self._marks: list[set[Any]] = []
        if self._is_simple:
            self.items = tree
        else:
            self._extend(member.value)

    def catch_up(self, codec: Codec, tree: Any) -> bool:
        """Take in what `tree` has gained. Gives `False` if it has changed in another way."""
        old = self._tree
        if type(tree) is not type(old) or len(tree) < len(old):
            return False
        if self._is_simple:
            self.items = tree
        elif tree is not old:
            if not _begins_with(tree, old):
                return False
            self._extend(codec.from_tree(_after(tree, len(old))))
        self._tree = tree
        return True

    def is_free(self) -> bool:
        return self._snapshot.is_free() and not any(self._marks)

    def rest_of(self, live: Any, lent: Watch, *, is_in_branch: bool) -> Any:
        """What a step has added to `live`, or `None` if it has done more than that."""
        items = lent.members
        if not isinstance(live, type(items)) or len(live) < len(items):
            return None
        if live is lent.container:
            if any(key in items if isinstance(items, dict) else key < len(items) for key in lent.assigned):
                return None
        elif len(live) == len(items) or (isinstance(live, dict) and (is_in_branch or type(live) is not dict)):
            return None  # That writes all of it, which a merge must know.
        rest = _after(live, len(items))
        if self._is_simple:
            return rest if is_equal(items + rest if rest else items, live) else None
        return rest if _begins_with(live, items) and self._snapshot.is_unchanged() and not any(self._marks) else None

    def _extend(self, value: Any) -> None:
        added = watch(value)[1]
        assert added is not None
        if isinstance(value, dict):
            self.items, self.watches = self.items | added.members, self.watches | added.watches
        else:
            self.watches = self.watches | {len(self.items) + at: each for at, each in added.watches.items()}
            self.items = self.items + added.members
        self._snapshot.add(added.members.values() if isinstance(value, dict) else added.members)
        self._marks += _marks_in(added.watches.values())


class KeptMembers:
    """Those of one execution's state, which all its branches and threads draw on."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._kept: dict[MemberPath, KeptMember] = {}

    def __bool__(self) -> bool:
        return bool(self._kept)

    def read(self, tree: Any) -> tuple[Any, list[KeptMember]]:
        """The value of `tree` with its long members empty, and those members, to `lend`."""
        taken = []
        for path in list(self._kept):
            kept = self._kept.pop(path, None)
            if kept and kept.catch_up(self._codec, _tree_at(tree, path)) and kept.is_free():
                taken.append(kept)
        value = self._codec.from_tree(emptied(tree, taken))
        found = self._find(value, tree)
        for kept in found:
            kept.is_free()  # This notes the references that its items have before anyone else knows of them.
        return value, taken + found

    def lend(self, members: Iterable[KeptMember], root: Watch) -> None:
        """Fill the empty containers below `root`."""
        for kept in members:
            below: Any = root
            for key in kept.path:
                below = below.watches[key]
            below.members, below.watches = kept.items, kept.watches
            (dict.update if isinstance(kept.items, dict) else list.extend)(below.container, kept.items)
            self._kept[kept.path] = kept

    def _find(self, value: Any, tree: Any) -> list[KeptMember]:
        found = []
        for member in long_members(self._codec, value):
            stored = _tree_at(tree, member.path)
            if type(stored) is type(member.value) is not str and len(stored) == len(member.value):
                found.append(KeptMember(member, stored))
                member.value.clear()
        return found


def emptied(tree: Any, members: Iterable[KeptMember]) -> Any:
    return apply_edits(tree, [("set", kept.path, type(kept.items)()) for kept in members])


def shortened(
    value: Any, lent: Watch | None, kept: KeptMember, depth: int = 0, *, is_in_branch: bool
) -> tuple[Any, Watch] | None:
    """`value` and its watch as if `kept` had been lent empty, unless the step has changed what it was lent."""
    if lent is None:
        return None
    if depth == len(kept.path):
        rest = kept.rest_of(value, lent, is_in_branch=is_in_branch)
        assigned = lent.assigned if isinstance(rest, dict) and value is lent.container else set()
        return None if rest is None else (rest, Watch(rest, type(rest)(), {}, assigned))
    if value is not lent.container:
        return None
    key = kept.path[depth]
    below = shortened(members_of(value).get(key), lent.watches[key], kept, depth + 1, is_in_branch=is_in_branch)
    if below is None:
        return None
    copy = with_member(value, (key,), below[0])
    return copy, Watch(copy, lent.members, lent.watches | {key: below[1]}, lent.assigned)


def _tree_at(tree: Any, path: MemberPath) -> Any:
    for key in path:
        tree = child_of(tree, key)
    return None if isinstance(tree, dict) and TAG in tree else tree


def _begins_with(longer: Any, shorter: Any) -> bool:
    is_same = all(map(is_, longer, shorter))
    return is_same and (isinstance(shorter, list) or all(map(is_, longer.values(), shorter.values())))


def _after(items: Any, count: int) -> Any:
    if isinstance(items, list):
        return items[count:]
    return dict(reversed(list(islice(reversed(items.items()), len(items) - count))))


def _marks_in(watches: Iterable[Watch | None]) -> Iterator[set[Any]]:
    for each in filter(None, watches):
        yield from each.marks
        yield from _marks_in(each.watches.values())
