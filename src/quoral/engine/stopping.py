"""Stops a step that goes on charging after its budget's error, whichever of its tasks makes the charge."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from quoral.core.paths import StepPath, prefixes


class StoppableSteps:
    """The running steps of an execution that has a budget."""

    __slots__ = ("_running",)

    def __init__(self) -> None:
        self._running: dict[StepPath, tuple[asyncio.Timeout, object]] = {}

    async def run(self, path: StepPath, body: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Raises `TimeoutError` if it is stopped. The task that it runs in is not left cancelled."""
        async with asyncio.timeout(None) as scope:
            self._running[path] = running = scope, asyncio.current_task()
            try:
                return await body(*args)
            finally:
                if self._running.get(path) is running:  # An attempt that timed out may outlive the next one's start.
                    del self._running[path]

    def stop(self, path: StepPath) -> None:
        """Cancel the step at `path`, or the one that `path` is a part of, if it still runs in another task."""
        for each in prefixes(path):
            if (running := self._running.get(each)) is not None and running[1] is not asyncio.current_task():
                del self._running[each]
                running[0].reschedule(asyncio.get_running_loop().time())
