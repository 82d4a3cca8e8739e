"""The walk of an execution's own path, which can rest where it waits and go on from there under a later claim.

A resting walk is a coroutine that no task runs, and it has no timer. It is only a shortcut: the journal says all that
it knows, so it can be dropped at any time, and the path is then walked from its start.
"""

from collections.abc import Callable, Coroutine, Generator
from typing import Any

from quoral.core.runtime import Suspended
from quoral.journal.events import ExecutionStopped

_Walking = Coroutine[Any, Any, ExecutionStopped]


class PathWalk:
    """Awaiting it gives the path's stop, or raises `Suspended`. It can then be awaited again."""

    __slots__ = ("_from_start", "_resting")

    def __init__(self, from_start: Callable[[], _Walking]) -> None:
        self._from_start = from_start
        self._resting: _Walking | None = None

    @property
    def is_resting(self) -> bool:
        return self._resting is not None

    def __await__(self) -> Generator[Any, None, ExecutionStopped]:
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
            stop: ExecutionStopped = end.value
            return stop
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
