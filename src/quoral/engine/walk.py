"""The walk of an execution's path or of a branch, which can rest where it waits and go on from there later.

A resting walk is a coroutine that no task runs, and it has no timer. It is only a shortcut: the journal says all that
it knows, so it can be dropped at any time, and the path is then walked from its start.
"""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from quoral.core.runtime import Suspended

T = TypeVar("T")


class PathWalk(Generic[T]):
    """Awaiting it gives the path's outcome, or raises `Suspended`. It can then be awaited again."""

    __slots__ = ("_from_start", "_resting")

    def __init__(self, from_start: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._from_start = from_start
        self._resting: Coroutine[Any, Any, T] | None = None

    @property
    def is_resting(self) -> bool:
        return self._resting is not None

    def __await__(self) -> Generator[Any, None, T]:
        walking, self._resting = self._resting or self._from_start(), None
        try:
            awaited = walking.send(None)
            while type(awaited) is not Rest:
                try:
                    yield awaited
                except BaseException as error:
                    thrown = [error]
                else:
                    thrown = []
                awaited = walking.throw(thrown.pop()) if thrown else walking.send(None)
        except StopIteration as end:
            outcome: T = end.value
            return outcome
        self._resting = walking
        raise Suspended.together([awaited.suspended])

    def close(self) -> None:
        if self._resting is not None:
            self._resting.close()
            self._resting = None


class Rest:
    """Awaited on the path itself, it has the `PathWalk` raise `suspended`, and returns when that is awaited again."""

    __slots__ = ("suspended",)

    def __init__(self, suspended: Suspended) -> None:
        self.suspended = suspended

    def __await__(self) -> Generator["Rest", None, None]:
        yield self
