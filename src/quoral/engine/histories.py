"""Remembers what was worked out from an execution's conversation, so that each agent adds only the latest exchanges."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_Link = tuple[Any, bytes]
"""One of a frame's history: those before it, and an exchange."""


class Histories:
    def __init__(self) -> None:
        self.recorded: set[str] = set()
        """The digest of the last message of each history that a journalled request began with."""
        self._folds: dict[tuple[Hashable, int], tuple[_Link, Any]] = {}

    def fold(self, history: _Link | None, add: Callable[[T | None, bytes], T]) -> T | None:
        """Apply `add` to each exchange in turn, apart from those that it has been applied to before."""
        new = []
        while history is not None and (add, id(history)) not in self._folds:
            new.append(history)
            history = history[0]
        result: T | None = None if history is None else self._folds[add, id(history)][1]
        for link in reversed(new):
            result = add(result, link[1])
            self._folds[add, id(link)] = link, result  # Holding the link keeps its id from being used again.
        return result
