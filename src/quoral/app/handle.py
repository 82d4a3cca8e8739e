"""A way to wait for an execution, and to listen to it, without owning it."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Generic, TypeVar

from quoral.journal.result import Result
from quoral.journal.stream import StreamEvent

OutputT = TypeVar("OutputT")


class Handle(Generic[OutputT]):
    """An execution that goes on whether or not anyone waits for it."""

    def __init__(
        self,
        id: str,
        wait: Callable[[], Awaitable[Result[Any]]],
        listen: Callable[[str, int | str], AsyncGenerator[StreamEvent, None]],
    ) -> None:
        self.id = id
        self._wait = wait
        self._listen = listen

    async def result(self) -> Result[OutputT]:
        """Wait until it has ended or only pauses remain. Raises its error if it failed."""
        return await self._wait()

    def events(self, *, after: int | str = 0) -> AsyncGenerator[StreamEvent, None]:
        """Its events so far, then new ones and tokens until it stops. `after` is an event's `cursor`."""
        return self._listen(self.id, after)

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"
