"""The stored form of a change to the state: a list of edits to its exact tree, each `[verb, path, value]`.

`set` and `delete` overwrite what is at the path. `append` adds items to a list and `open` makes an object with the
given header; both leave room for other branches, and create the container if there is none. `load` replaces the
whole tree without claiming any of it, and `claim` claims a place without changing it. With the value
`"again"` it marks a key of a dict that was assigned the value that it had.
"""

from collections.abc import Sequence
from typing import Any, Final, Literal

Path = Sequence[str | int]
Edit = tuple[Literal["set", "delete", "append", "open", "load", "claim"], Path, Any]

ABSENT: Final[Any] = object()
"""In place of the value of a key that a dict does not have."""


def child_of(tree: Any, key: str | int) -> Any:
    if isinstance(tree, list) and isinstance(key, int):
        return tree[key] if key < len(tree) else ABSENT
    return tree.get(key, ABSENT) if isinstance(tree, dict) else ABSENT


def apply_edits(tree: Any, edits: Sequence[Edit]) -> Any:
    """A new tree, which shares with the old one all that the edits leave alone."""
    root = [tree]
    copies: dict[int, Any] = {}

    def own(parent: Any, key: str | int, empty: Any) -> Any:
        child = child_of(parent, key)
        if id(child) not in copies:
            child = parent[key] = child.copy() if isinstance(child, dict | list) else empty
            copies[id(child)] = child
        return child

    for verb, path, value in edits:
        if verb == "claim":
            continue
        parent: Any = root
        key: str | int = 0
        for step in path:
            parent, key = own(parent, key, {}), step
        if verb in ("set", "load"):
            parent[key] = value
        elif verb == "delete":
            parent.pop(key, None)
        elif verb == "append":
            own(parent, key, []).extend(value)
        else:
            own(parent, key, {}).update(value or {})
    return root[0]
