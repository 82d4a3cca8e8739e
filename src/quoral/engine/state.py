"""The typed state of a workflow.

A `State` is an immutable JSON tree. A step works on a `Draft`, its own typed copy, and what it wrote goes to
the journal as a patch. A branch begins with `fork`, from when on the state also logs where it was written,
which is what lets `merge` tell a conflict from two independent changes.
"""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json, to_json

from quoral.core.codec import Codec, CodecError, codec_for
from quoral.core.errors import StateConflictError
from quoral.engine.state_diff import diff
from quoral.engine.state_merge import Writer, claims_of, merge
from quoral.engine.state_patch import Edit, apply_edits
from quoral.engine.state_watch import watch

_Log = tuple[Sequence[Edit], "_Log"] | tuple[()]
"""The latest edits, and the log before them."""


class State:
    __slots__ = ("_codec", "_log", "_tree")

    def __init__(self, codec: Codec, tree: Any, log: _Log | None) -> None:
        self._codec = codec
        self._tree = tree
        self._log = log
        """`None` outside a branch, where no merge will read it."""

    @classmethod
    def initial(cls, state_type: type) -> "State":
        """The type's defaults. Raises `CodecError` if they cannot be stored."""
        codec = codec_for(state_type)
        return cls(codec, from_json(codec.encode(state_type())[1]), None)

    def open(self, patch: bytes | None = None) -> "Draft":
        """A copy to change. `patch` is what an interrupted run of the same step had already written."""
        edits = [] if patch is None else from_json(patch)
        return Draft(self._codec, apply_edits(self._tree, edits), edits)

    def apply(self, patch: bytes) -> "State":
        edits = from_json(patch)
        return self._after(edits, apply_edits(self._tree, edits))

    def fork(self) -> "State":
        return State(self._codec, self._tree, ())

    def merge(self, branches: Sequence[tuple[str, "State"]]) -> "State":
        """Take in the changes of forks of this state, given with their names in listed order."""
        changed = [(name, branch._edits(), branch._tree) for name, branch in branches if branch._log]
        if not changed:
            return self
        writers = [Writer(name, claims_of(edits), tree) for name, edits, tree in changed]
        tree = merge(self._tree, writers, self._codec.annotation)
        if len(writers) > 1:
            try:
                self._codec.decode(to_json(tree))
            except CodecError as error:
                raise StateConflictError(f"the branches' changes to the state do not fit together: {error}") from None
        return self._after([edit for _, edits, _ in changed for edit in edits], tree)

    def _after(self, edits: Sequence[Edit], tree: Any) -> "State":
        return State(self._codec, tree, None if self._log is None else (edits, self._log))

    def _edits(self) -> list[Edit]:
        """All since the fork, in no particular order."""
        found: list[Edit] = []
        log = self._log
        while log:
            found += log[0]
            log = log[1]
        return found


class Draft:
    """One step's copy of the state."""

    __slots__ = ("_codec", "_resumed", "_tree", "_watch", "value")

    def __init__(self, codec: Codec, tree: Any, resumed: list[Edit]) -> None:
        self._codec = codec
        self._tree = tree
        self._resumed = resumed
        self.value, self._watch = watch(codec.decode(to_json(tree)))

    def changes(self) -> bytes | None:
        """All that was written since `open`, as a patch. Raises `CodecError` if the value cannot be stored."""
        tree = from_json(self._codec.encode(self.value)[1])
        edits = [*self._resumed, *diff(self._tree, tree, self.value, self._watch)]
        return to_json(edits) if edits else None
