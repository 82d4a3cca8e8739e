"""The names of columns: how they are compared, kept apart and quoted."""

import unicodedata
from collections.abc import Container, Sequence
from functools import lru_cache


@lru_cache(4096)
def fold(name: str) -> str:
    """A column's name without what people vary: case, spaces, underscores and hyphens."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split())


def free_name(name: str, taken: Container[str], prefix: str) -> str:
    """`name`, with `prefix` in front until its folded form is not `taken`."""
    while fold(name) in taken:
        name = prefix + name
    return name


def take_name(name: str, taken: set[str], prefix: str) -> str:
    """Like `free_name`, and adds the result to `taken`."""
    taken.add(fold(name := free_name(name, taken, prefix)))
    return name


def listing(names: Sequence[str], most: int = 12) -> str:
    """The first of `names`, quoted, for a message."""
    return (", ".join(repr(name[:40]) for name in names[:most]) or "none") + (", …" if len(names) > most else "")
