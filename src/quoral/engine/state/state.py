"""The typed state of a workflow.

A `State` is an immutable tree in the exact form of `core.encoding.stored`. A step works on a `Draft`, its own typed
copy, and what it wrote goes to the journal as a patch. A branch begins with `fork`, from when on the state also logs
where it was written, which is what lets `merge` tell a conflict from two independent changes.
"""

from collections.abc import Sequence
from typing import Any

from quoral.core.encoding.codec import Codec, CodecError, codec_for
from quoral.core.encoding.stored import from_envelope, is_exact, to_envelope, with_hidden
from quoral.core.errors import StateConflictError
from quoral.engine.state.checks import check_writes, checked_tree, validates_assignments
from quoral.engine.state.diff import diff
from quoral.engine.state.merge import BranchWrites, claims_of, merge
from quoral.engine.state.patch import Edit, Path, apply_edits, child_of
from quoral.engine.state.tracking import watch
from quoral.engine.state.upgrade import upgraded

_Log = tuple[Sequence[Edit], "_Log"] | tuple[()]
"""The latest edits, and the log before them."""


class State:
    __slots__ = ("_log", "_tree", "codec")

    def __init__(self, codec: Codec, tree: Any, log: _Log | None) -> None:
        self.codec = codec
        self._tree = tree
        self._log = log
        """`None` outside a branch, where no merge will read it."""

    @classmethod
    def initial(cls, state_type: type) -> "State":
        """The type's defaults. Raises `CodecError` if they cannot be stored."""
        codec = codec_for(state_type)
        return cls(codec, checked_tree(codec, state_type()), None)

    def open(self, patch: bytes | None = None) -> "Draft":
        """A copy to change. `patch` is what an interrupted run of the same step had already written."""
        edits = [] if patch is None else self._read(patch)
        return Draft(self.codec, apply_edits(self._tree, edits), edits)

    def apply(self, patch: bytes) -> "State":
        edits = self._read(patch)
        return self._after(edits, apply_edits(self._tree, edits))

    def as_patch(self) -> bytes:
        """The patch that makes any state of its type this one."""
        return to_envelope([("load", (), self._tree)])

    def stored(self) -> bytes:
        """As a value that its codec decodes."""
        return to_envelope(self._tree)

    def fork(self) -> "State":
        return State(self.codec, self._tree, ())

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
                check_writes(self.codec, tree, edits)
            except CodecError as error:
                raise StateConflictError(f"the branches' changes to the state do not fit together: {error}") from None
        return self._after(edits, tree)

    def _read(self, patch: bytes) -> list[Edit]:
        edits: list[Edit] = from_envelope(patch)[0] if is_exact(patch) else upgraded(self.codec, self._tree, patch)
        return edits

    def _after(self, edits: Sequence[Edit], tree: Any) -> "State":
        return State(self.codec, tree, None if self._log is None else (edits, self._log))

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

    __slots__ = ("_codec", "_resumed", "_tree", "_watch", "value")

    def __init__(self, codec: Codec, tree: Any, resumed: list[Edit]) -> None:
        self._codec = codec
        self._resumed = resumed
        self._tree = tree
        value = codec.from_tree(tree)
        if validates_assignments(codec):
            value.model_fields_set.clear()  # So that `watch` sees each assignment.
        self.value, self._watch = watch(value)

    def changes(self) -> bytes | None:
        """All that was written since `open`, as a patch. Raises `CodecError` if the value cannot be stored."""
        tree = checked_tree(self._codec, self.value)
        edits = list(diff(self._tree, tree, self.value, self._watch))
        if any(verb == "set" and isinstance(value, dict | list) for verb, _, value in edits):
            # An equal value may be stored differently, as when its class had another name in the process that wrote it.
            rewritten = self._codec.to_tree(self._codec.from_tree(self._tree))
            edits = list(diff(rewritten, tree, self.value, self._watch))
        if edits and not validates_assignments(self._codec):
            check_writes(self._codec, tree, edits)
        if not (edits := [*self._resumed, *edits]):
            return None
        return with_hidden(to_envelope(edits), [at for at, (_, path, _) in enumerate(edits) if _is_hidden(tree, path)])


def _is_hidden(tree: Any, path: Path) -> bool:
    """Whether the path leads through a private or excluded field."""
    for key in path:
        if isinstance(tree, dict) and key in tree.get("$hidden", ()):
            return True
        tree = child_of(tree, key)
    return False
