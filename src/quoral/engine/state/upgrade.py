"""Reads a patch of format 1, whose edits apply to the state's own JSON instead of its exact tree."""

from typing import Any

from pydantic_core import from_json, to_json

from quoral.core.encoding.codec import Codec
from quoral.core.encoding.stored import HEADER, TAG, plain_key, tag_of
from quoral.engine.state.patch import Edit, Path, apply_edits, child_of


def upgraded(codec: Codec, tree: Any, patch: bytes) -> list[Edit]:
    """Edits that leave `tree` as `patch` leaves its JSON, and that claim the same places."""
    edits = from_json(patch)
    own = codec.whole.serializer.to_json(codec.from_tree(tree), by_alias=False, round_trip=True, warnings=False)
    after = codec.to_tree(codec.decode(to_json(apply_edits(from_json(own), edits))))
    return [("load", (), after), *(_claim(verb, path, tree, after) for verb, path, _ in edits)]


def _claim(verb: str, path: Path, before: Any, after: Any) -> Edit:
    found: list[str | int] = []
    for step in path:
        if tag_of(after).startswith("root "):
            found.append("root")
            before, after = child_of(before, "root"), child_of(after, "root")
        key = _key_in(after, step)
        key = _key_in(before, step) if key is None else key
        if key is None:
            break
        found.append(key)
        before, after = child_of(before, key), child_of(after, key)
    if verb == "append" and tag_of(after) in ("set", "frozenset"):
        found.append("value")
    elif tag_of(after).startswith("root "):
        found.append("root")
    return "claim", found, verb in ("set", "delete")


def _key_in(tree: Any, step: str | int) -> str | int | None:
    if isinstance(step, int) or not isinstance(tree, dict):
        return step if isinstance(tree, list) else None
    for key in (step, TAG + step):
        if key in tree and key not in HEADER:
            return key
    wanted = step.replace("+00:00", "Z")  # Pydantic writes a time in UTC with a Z.
    return next((key for key in tree if key not in HEADER and plain_key(key).replace("+00:00", "Z") == wanted), None)
