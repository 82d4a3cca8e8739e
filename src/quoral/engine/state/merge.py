"""Merges the states that branches ended with.

A branch's edits say only where it wrote; the values come from its final tree. A place that one branch wrote is
taken from that branch. Where several wrote, a reducer decides if there is one; otherwise dicts merge by key,
lists by position and then by appending, and an overwritten place is a conflict.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, field

from quoral.core.encoding.codec import Codec
from quoral.core.encoding.stored import TAG, plain_key, tag_of
from quoral.core.errors import StateConflictError
from quoral.engine.state.patch import ABSENT, Edit, Path, child_of
from quoral.engine.state.reducers import annotation_below, reduce_writes, reducer_of


class WrittenPlace(Struct):
    """A place that a branch wrote, or wrote inside."""

    is_overwritten: bool = False
    below: dict[str | int, "WrittenPlace"] = field(default_factory=dict)
    values: list[Any] = field(default_factory=list)
    """All that the branch set it to."""
    is_reassigned: bool = False
    """Whether the branch assigned this key of a dict the value that it had."""

    def was_meant(self, base: Any) -> bool:
        """Whether the branch did more than carry `base` over into a dict that it built anew."""
        if self.is_reassigned or any(value != base for value in self.values):
            return True
        return any(place.was_meant(child_of(base, key)) for key, place in self.below.items())


class BranchWrites(Struct):
    """What one branch wrote at one place, and the value that it left there."""

    name: str
    claim: WrittenPlace
    value: Any


def claims_of(edits: Iterable[Edit]) -> WrittenPlace:
    root = WrittenPlace()
    for verb, path, value in edits:
        claim = root
        for key in path:
            claim = claim.below.setdefault(key, WrittenPlace())
        if verb in ("set", "delete"):
            claim.is_overwritten = True
            claim.values.append(value if verb == "set" else ABSENT)
        elif verb == "claim":
            claim.is_overwritten |= value is True
            claim.is_reassigned |= value == "again"
    return root


def merge(base: Any, writers: Sequence[BranchWrites], codec: Codec, annotation: Any, path: Path = ()) -> Any:
    """The merged value of the place at `path`, which was `base` at the launch."""
    if len(writers) == 1:
        return writers[0].value
    reducer = reducer_of(annotation)
    if reducer is not None and all(writer.value is not ABSENT for writer in writers):
        written = [(writer.value, _keys_written(writer.claim, base)) for writer in writers]
        try:
            return reduce_writes(reducer, codec, annotation, base, written)
        except Exception as error:
            raise StateConflictError(f"{reducer!r} could not combine the writes to {_spell(path)}: {error}") from error
    first = writers[0]
    for writer in writers[1:]:
        if first.claim.is_overwritten or writer.claim.is_overwritten or _kind(writer.value) != _kind(first.value):
            raise _conflict(first, writer, path)
    merged = base.copy() if type(base) is type(first.value) else type(first.value)()
    if tag := tag_of(first.value):
        merged[TAG] = tag
        if unset := tag_of(base) and base.get("$unset"):
            merged["$unset"] = [name for name in unset if all(name in w.value.get("$unset", ()) for w in writers)]
    kept = len(merged)
    for key, members in _by_key(writers, kept).items():
        merged[key] = merge(child_of(base, key), members, codec, annotation_below(annotation, key), (*path, key))
    if isinstance(merged, list):
        return merged + [item for writer in writers for item in writer.value[kept:]]
    return {key: value for key, value in merged.items() if value is not ABSENT}


def _keys_written(claim: WrittenPlace, base: Any) -> set[str | int]:
    return {key for key, place in claim.below.items() if place.was_meant(child_of(base, key))}


def _kind(tree: Any) -> tuple[type, str]:
    return type(tree), tag_of(tree).partition(" ")[0]


def _by_key(writers: Sequence[BranchWrites], kept: int) -> dict[str | int, list[BranchWrites]]:
    """Who wrote each member, leaving out the items that a branch appended itself."""
    members: dict[str | int, list[BranchWrites]] = {}
    for writer in writers:
        for key, claim in writer.claim.below.items():
            if isinstance(key, str) or key < kept:
                members.setdefault(key, []).append(BranchWrites(writer.name, claim, child_of(writer.value, key)))
    return members


def _conflict(first: BranchWrites, second: BranchWrites, path: Path) -> StateConflictError:
    leaf = _spell(path)
    return StateConflictError(
        f"branches {first.name!r} and {second.name!r} both wrote {leaf}. Give each branch a key of its own, "
        "append to a list, or declare the field as Annotated[T, Reducer(function)]",
        branches=[first.name, second.name],
        leaf=leaf,
    )


def _spell(path: Path) -> str:
    keys = (plain_key(key) if isinstance(key, str) else key for key in path)
    return "state" + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in keys)
