"""A way to wait for an execution, and to listen to it, without owning it."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping
from typing import Generic, TypeVar

from quoral.analysis.plan import Plan
from quoral.app.blocking import blocking, blocking_iterator
from quoral.app.host import LiveResult
from quoral.app.lifetime import Lifetime
from quoral.results.result import Result
from quoral.results.stream import StreamEvent

OutputT = TypeVar("OutputT")


class Handle(Generic[OutputT]):
    """An execution that goes on whether or not anyone waits for it.

    `App.start`, `App.resume` and `App.handle` make one. Cancelling a wait never cancels the execution; `App.cancel`
    does. `result_sync` and `events_sync` are the blocking forms.

    Attributes:
        id: The execution's id.
    """

    def __init__(
        self, id: str, lifetime: Lifetime, plans: Mapping[str, Plan], follower: "asyncio.Task[LiveResult] | None"
    ) -> None:
        """Made by an app, with its `lifetime` and `plans`. `follower` is the task that runs `id` here, if any."""
        self.id = id
        self._lifetime = lifetime
        self._plans = plans
        self._follower = follower
        self._pid = os.getpid()

    async def result(self) -> Result[OutputT]:
        """Wait until the execution has ended or only pauses remain, and give its result.

        The status is `interrupted` if the app closed first, or if nobody runs the execution.

        Raises:
            QuoralError: The error that failed or cancelled the execution. Its `result` is the whole `Result`.
            NotFoundError: No execution has this id.
        """
        follower = self._follower if self._pid == os.getpid() else None
        if follower is not None and not follower.done() and follower.get_loop() is asyncio.get_running_loop():
            return (await asyncio.shield(follower)).unwrap()
        earlier = follower.result() if follower is not None and follower.done() else None
        if earlier is not None and self._lifetime.current is None:
            return earlier.unwrap()
        latest = await self._lifetime.host.follow(self.id, None, self._plans)
        # Unless it has moved on since, the follower's outcome is the same, and has the error as it was raised.
        is_same = earlier is not None and len(earlier.result.shared_events) == len(latest.result.shared_events)
        return (earlier if earlier is not None and is_same else latest).unwrap()

    def events(self, *, after: int | str | None = None) -> AsyncGenerator[StreamEvent, None]:
        """Yield the events so far, then new ones and tokens, with its children's, until the execution stops.

        A call in flight first gives its text so far, as one token with `offset` 0.

        Args:
            after: The `cursor` of the last event that was seen. `None`, as for a missing `Last-Event-ID`
                header, starts from the first event.

        Raises:
            NotFoundError: No execution has this id.
            UsageError: `after` is not a cursor, or the app is not open.
        """
        return self._lifetime.host.broadcast.listen(self.id, 0 if after is None else after)

    result_sync = blocking(result)
    events_sync = blocking_iterator(events)

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"
