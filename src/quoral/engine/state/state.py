"""The typed state of a workflow.

A `State` is an immutable tree in the exact form of `core.encoding.stored`. A step works on a `Draft`, its own typed
copy, and what it wrote goes to the journal as a patch. A branch begins with `fork`, from when on the state also logs
where it was written, which is what lets `merge` tell a conflict from two independent changes.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from quoral.core.encoding.codec import MAX_VALUE_BYTES, Codec, CodecError, codec_for
from quoral.core.encoding.stored import from_envelope, is_exact, to_envelope, with_hidden
from quoral.core.errors import StateConflictError
from quoral.engine.state.checks import check_writes, checked_tree, validates_assignments
from quoral.engine.state.diff import diff
from quoral.engine.state.kept import KeptMembers, shortened, watch_at
from quoral.engine.state.merge import BranchWrites, claims_of, merge
from quoral.engine.state.patch import Edit, Path, apply_edits, child_of
from quoral.engine.state.tracking import Watch, watch
from quoral.engine.state.upgrade import upgraded

_Log = tuple[Sequence[Edit], "_Log"] | tuple[()]
"""The latest edits, and the log before them."""


class State:
    __slots__ = ("_kept", "_log", "_size", "_tree", "codec")

    def __init__(self, codec: Codec, tree: Any, log: _Log | None, kept: KeptMembers, size: int | None = None) -> None:
        self.codec = codec
        self._tree = tree
        self._log = log
        """`None` outside a branch, where no merge will read it."""
        self._kept = kept
        self._size = size
        """If known, at least as many bytes as it takes."""

    @classmethod
    def initial(cls, state_type: type) -> "State":
        """The type's defaults. Raises `CodecError` if they cannot be stored."""
        codec = codec_for(state_type)
        return cls(codec, checked_tree(codec, state_type()), None, KeptMembers(codec))

    def open(self, patch: bytes | None = None) -> "Draft":
        """A copy to change. `patch` is what an interrupted run of the same step had already written."""
        if patch is None:
            return Draft(self, [])
        edits = self._read(patch)
        return Draft(self._after(edits, apply_edits(self._tree, edits)), edits)

    def apply(self, patch: bytes) -> "State":
        edits = self._read(patch)
        size = None if self._size is None else self._size + len(patch)
        tree = apply_edits(self._tree, edits)
        self._kept.note_edits(self._tree, edits, tree)
        return self._after(edits, tree, size)

    def as_patch(self) -> bytes:
        """The patch that makes any state of its type this one."""
        return to_envelope([("load", (), self._tree)])

    def stored(self) -> bytes:
        """As a value that its codec decodes."""
        return to_envelope(self._tree)

    def fork(self) -> "State":
        return State(self.codec, self._tree, (), self._kept, self._size)

    def merge(self, branches: Sequence[tuple[str, "State"]]) -> "State":
        """Take in the changes of forks of this state, given with their names in listed order."""
        changed = [(name, branch._edits(), branch._tree) for name, branch in branches if branch._log]
        if not changed:
            return self
        writers = [BranchWrites(name, claims_of(edits), tree) for name, edits, tree in changed]
        tree = merge(self._tree, writers, self.codec, self.codec.annotation)
        edits = [edit for _, edits, _ in changed for edit in edits]
        if len(writers) > 1:
            try:
                self.codec.check(self.codec.from_tree(tree))
                check_writes(self.codec, lambda: tree, edits)
            except CodecError as error:
                raise StateConflictError(f"the branches' changes to the state do not fit together: {error}") from None
        return self._after(edits, tree)

    def _read(self, patch: bytes) -> list[Edit]:
        edits: list[Edit] = from_envelope(patch)[0] if is_exact(patch) else upgraded(self.codec, self._tree, patch)
        return edits

    def _after(self, edits: Sequence[Edit], tree: Any, size: int | None = None) -> "State":
        return State(self.codec, tree, None if self._log is None else (edits, self._log), self._kept, size)

    def _most_bytes(self) -> int:
        """Patches that overwrite make the bound too high, so it is measured again where that would matter."""
        size = self._size
        if size is None or size > MAX_VALUE_BYTES // 2:
            size = self._size = len(self.stored())
        return size

    def _edits(self) -> list[Edit]:
        """All since the fork, the oldest first."""
        found: list[Sequence[Edit]] = []
        log = self._log
        while log:
            found.append(log[0])
            log = log[1]
        return [edit for edits in reversed(found) for edit in edits]


class Draft:
    """One step's copy of the state."""

    __slots__ = ("_codec", "_is_in_branch", "_lent", "_resumed", "_room", "_tree", "_watch", "value")

    def __init__(self, state: State, resumed: list[Edit]) -> None:
        self._codec = codec = state.codec
        self._resumed = resumed
        self._tree = state._tree
        self._is_in_branch = state._log is not None
        size = state._most_bytes()
        self._room = MAX_VALUE_BYTES - size
        value, self._lent = state._kept.read(self._tree, size)
        if validates_assignments(codec):
            value.model_fields_set.clear()  # So that `watch` sees each assignment.
        self.value, self._watch = watch(value)
        if self._lent and self._watch is not None:
            state._kept.lend(self._lent, self._watch)

    def changes(self) -> bytes | None:
        """All that was written since `open`, as a patch. Raises `CodecError` if the value cannot be stored."""
        tree, edits = (self._lent and self._edits_beside_lent()) or self._edits(self._tree, self.value, self._watch)
        if edits and not validates_assignments(self._codec):
            check_writes(self._codec, lambda: apply_edits(self._tree, edits) if self._lent else tree, edits)
        if not (all_edits := [*self._resumed, *edits]):
            return None
        hidden = [at for at, (_, path, _) in enumerate(all_edits) if _is_hidden(tree, path) or self._was_hidden(path)]
        return with_hidden(to_envelope(all_edits), hidden)

    def _was_hidden(self, path: Path) -> bool:
        """A resumed edit may lead into a member that was left out."""
        return bool(self._lent) and _is_hidden(self._tree, path)

    def _edits_beside_lent(self) -> tuple[Any, list[Edit]] | None:
        """Leaves out the members whose items are as they were lent. `None` if the whole state must be compared."""
        value, root, paths = self.value, self._watch, []
        for kept in self._lent:
            if (shorter := shortened(value, root, kept, is_in_branch=self._is_in_branch)) is not None:
                value, root = shorter.container, shorter
                paths.append(kept.path)
        old = apply_edits(self._tree, [("set", path, watch_at(root, path).members) for path in paths])
        with suppress(CodecError):  # The whole state gives the error, with the positions that the user knows.
            tree, edits = self._edits(old, value, root)
            if len(to_envelope(edits)) <= self._room and not any(_overwrites(edit, paths) for edit in edits):
                return tree, edits
        return None

    def _edits(self, old: Any, value: Any, root: Watch | None) -> tuple[Any, list[Edit]]:
        tree = checked_tree(self._codec, value)
        edits = list(diff(old, tree, value, root))
        if any(verb == "set" and isinstance(written, dict | list) for verb, _, written in edits):
            # An equal value may be stored differently, as when its class had another name in the process that wrote it.
            edits = list(diff(self._codec.to_tree(self._codec.from_tree(old)), tree, value, root))
        return tree, edits


def _overwrites(edit: Edit, members: Sequence[Path]) -> bool:
    verb, path, _ = edit
    return verb == "set" and any(member[: len(path)] == path for member in members)


def _is_hidden(tree: Any, path: Path) -> bool:
    """Whether the path leads through a private or excluded field."""
    for key in path:
        if isinstance(tree, dict) and key in tree.get("$hidden", ()):
            return True
        tree = child_of(tree, key)
    return False
