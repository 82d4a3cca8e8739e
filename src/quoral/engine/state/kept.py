"""Lets a step that only reads or adds to a long list or dict of the state do without copying and comparing it.

The typed, watched items of such a member are kept from step to step, and lent to a step if they are as good as new.
If the step leaves them alone, its changes are worked out as if the member had been empty. If it does not, it has all
that a copy of the whole state would have had, and is compared as one.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from operator import is_, ne
from typing import Any

from quoral.core.encoding.codec import Codec
from quoral.core.encoding.long_members import LongMember, MemberPath, long_members, members_of, with_member
from quoral.core.encoding.snapshots import ObjectSnapshot
from quoral.core.encoding.stored import TAG, tag_of
from quoral.engine.state.patch import Edit, apply_edits, child_of
from quoral.engine.state.tracking import Watch, watch

_SEARCH_AFTER = 512
"""By how many bytes a state without long members must change before it is searched for them again."""


class KeptMember:
    """`items` and `watches` are replaced when they grow, so that a step can hold on to those that it was lent."""

    def __init__(self, member: LongMember, state: Any) -> None:
        tree = _tree_at(state, member.path)
        self.path = member.path
        self._owners = _tags_above(state, member.path)
        """The classes on the way to it, which declare its type."""
        self.items: Any = type(tree)()
        self.watches: dict[Any, Watch | None] = {}
        self._is_simple = member.is_simple and _is_own_value(tree)
        """Whether the items are their own trees."""
        self._tree = tree
        self._grown = tree
        """The latest tree of a simple member that is known to read as itself."""
        self._snapshot = ObjectSnapshot()
        self._marks: list[set[Any]] = []
        if self._is_simple:
            self.items = tree
        else:
            self._extend(member.value)

    def catch_up(self, codec: Codec, state: Any) -> bool:
        """Take in what it has gained in the tree `state`. Gives `False` if it has changed in another way."""
        old, tree = self._tree, _tree_at(state, self.path)
        if type(tree) is not type(old) or len(tree) < len(old) or _tags_above(state, self.path) != self._owners:
            return False
        if self._is_simple:
            if tree is not old and tree is not self._grown and not _is_own_value(tree):
                return False
            self.items = tree
        elif tree is not old:
            if not _begins_with(tree, old):
                return False
            self._extend(codec.from_tree(_after(tree, len(old))))
        self._tree = tree
        return True

    def note_edits(self, before: Any, edits: Sequence[Edit], after: Any) -> None:
        """If `edits` only add texts and numbers to a simple member, `catch_up` need not look at its items again."""
        is_latest = self._is_simple and _tree_at(before, self.path) is self._tree
        if is_latest and all(map(self._keeps_it_simple, edits)):
            self._grown = _tree_at(after, self.path)

    def is_free(self) -> bool:
        return self._snapshot.is_free() and not any(self._marks)

    def touched(self, live: Any, lent: Watch, *, is_in_branch: bool) -> Watch | None:
        """A watch over only what a step has written to `live`, or `None` if that cannot be told from the rest."""
        items, is_in_place = lent.members, live is lent.container
        if not isinstance(live, type(items)) or len(live) < len(items):
            return None
        is_dict = isinstance(live, dict)
        if not is_in_place and (len(live) == len(items) or (is_dict and (is_in_branch or type(live) is not dict))):
            return None  # That writes all of it, which a merge must know.
        assigned = set(lent.assigned) if is_in_place else set()
        overwritten = {key: items[key] for key in assigned if (key in items if is_dict else key < len(items))}
        if overwritten and not (self._is_simple and is_dict and {str}.issuperset(map(type, overwritten))):
            return None
        rest = _after(live, len(items))
        if not self._is_simple:
            is_intact = _begins_with(live, items) and self._snapshot.is_unchanged() and not any(self._marks)
        elif is_dict:
            overwritten = dict(sorted(overwritten.items()))
            rest = {key: live.get(key) for key in overwritten} | rest
            expected = items | rest
            is_intact = len(expected) == len(live) and _begins_with(live, expected)
        else:
            is_intact = _begins_with(live, items)
        return Watch(rest, overwritten if is_dict else [], {}, assigned if is_dict else set()) if is_intact else None

    def _keeps_it_simple(self, edit: Edit) -> bool:
        verb, path, value = edit
        if any(map(ne, path, self.path)):
            return True
        if isinstance(self.items, list):
            return verb == "append" and len(path) == len(self.path) and _is_own_value(value)
        return verb == "set" and len(path) == len(self.path) + 1 and _is_own_value({path[-1]: value})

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
        self._size_without_any = 0

    def read(self, tree: Any, size: int) -> tuple[Any, list[KeptMember]]:
        """The value of `tree` with its long members empty, and those members, to `lend`. It takes up to `size`."""
        if abs(size - self._size_without_any) < _SEARCH_AFTER and not self._kept:
            return self._codec.from_tree(tree), []
        taken = []
        for path in list(self._kept):
            kept = self._kept.pop(path, None)
            if kept and kept.catch_up(self._codec, tree) and kept.is_free():
                taken.append(kept)
        value = self._codec.from_tree(apply_edits(tree, [("set", kept.path, type(kept.items)()) for kept in taken]))
        found = self._find(value, tree)
        for kept in found:
            kept.is_free()  # This notes the references that its items have before anyone else knows of them.
        self._size_without_any = 0 if taken or found else size
        return value, taken + found

    def note_edits(self, before: Any, edits: Sequence[Edit], after: Any) -> None:
        """`edits` have made the tree `after` from `before`."""
        for kept in list(self._kept.values()):
            kept.note_edits(before, edits, after)

    def lend(self, members: Iterable[KeptMember], root: Watch) -> None:
        """Fill the empty containers below `root`."""
        for kept in members:
            below = watch_at(root, kept.path)
            below.members, below.watches = kept.items, kept.watches
            (dict.update if isinstance(kept.items, dict) else list.extend)(below.container, kept.items)
            self._kept[kept.path] = kept

    def _find(self, value: Any, tree: Any) -> list[KeptMember]:
        found = []
        for member in long_members(self._codec, value):
            stored = _tree_at(tree, member.path)
            if type(stored) is type(member.value) is not str and len(stored) == len(member.value):
                found.append(KeptMember(member, tree))
                member.value.clear()
        return found


def shortened(value: Any, lent: Watch | None, kept: KeptMember, depth: int = 0, *, is_in_branch: bool) -> Watch | None:
    """The watch over a copy of `value` that has only what the step wrote to `kept`, if that is known."""
    if lent is None:
        return None
    if depth == len(kept.path):
        return kept.touched(value, lent, is_in_branch=is_in_branch)
    if value is not lent.container:
        return None
    key = kept.path[depth]
    below = shortened(members_of(value).get(key), lent.watches[key], kept, depth + 1, is_in_branch=is_in_branch)
    if below is None:
        return None
    return Watch(with_member(value, (key,), below.container), lent.members, lent.watches | {key: below}, lent.assigned)


def watch_at(root: Any, path: MemberPath) -> Watch:
    for key in path:
        root = root.watches[key]
    found: Watch = root
    return found


def _tree_at(tree: Any, path: MemberPath) -> Any:
    for key in path:
        tree = child_of(tree, key)
    return None if isinstance(tree, dict) and TAG in tree else tree


def _tags_above(tree: Any, path: MemberPath) -> list[str]:
    return [tag_of(owner) for owner in accumulate(path[:-1], child_of, initial=tree)]


def _is_own_value(tree: Any) -> bool:
    """Whether a list or dict reads as itself. An enum passes for an `int` or a `str`, but its tree is a dict."""
    if isinstance(tree, dict) and f"\0{TAG}" in "\0".join(["", *tree]):
        return False
    return {int, str}.issuperset(map(type, tree.values() if isinstance(tree, dict) else tree))


def _begins_with(longer: Any, shorter: Any) -> bool:
    """By identity, since an enum equals its value and is stored differently."""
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
