"""Observers: a user's code that is told of every event, and that can neither stall nor fail a run."""

import asyncio
import inspect
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from quoral.core.error_records import describe_error
from quoral.journal import events
from quoral.results.stream import StreamEvent

MAX_BACKLOG = 200_000
"""How many events may wait for one observer. Past that, it misses events until it has caught up."""
_MAX_LOGGED_FAILURES = 10
_MAX_CALLS_AT_ONCE = 1_000

log = logging.getLogger("quoral")

Hook = Callable[[StreamEvent[Any]], object]
_Calls = list[tuple[Hook, StreamEvent]]
_Batch = tuple[_Calls, Future[tuple[int, object]]]


class Observer:
    """Override any of these, as plain or async methods. They are called in order, shortly after each commit.

    Plain methods run in a thread of the observer's own. Async ones run on the app's loop, and must not block it.
    """

    def on_event(self, event: StreamEvent) -> Awaitable[None] | None:
        """Called with each `event` of every execution that the app runs."""

    def on_quorum_decided(self, event: StreamEvent[events.JoinDecided]) -> Awaitable[None] | None:
        """Called when a quorum, a group quorum or a vote is decided. `event` holds the decision, reached or not."""

    def on_launch_items_truncated(self, event: StreamEvent[events.LaunchItemsTruncated]) -> Awaitable[None] | None:
        """Called when `max_items` drops items of a `for_each`. `event` says how many."""


AnyObserver = Observer | Callable[[StreamEvent], object]

_FILTERS: dict[str, Callable[[StreamEvent], bool]] = {
    "on_event": lambda event: True,
    "on_quorum_decided": lambda event: isinstance(event.data, events.JoinDecided) and event.join != "all",
    "on_launch_items_truncated": lambda event: isinstance(event.data, events.LaunchItemsTruncated),
}


class ObserverQueue:
    """Queues events for one observer and delivers them in order, so that a slow observer delays nobody else."""

    def __init__(self, observer: AnyObserver) -> None:
        self._name = getattr(observer, "__qualname__", type(observer).__qualname__)
        self._hooks = _hooks_of(observer)
        self._is_async = all(inspect.iscoroutinefunction(hook) for hook, _ in self._hooks)
        self._backlog: deque[tuple[Hook, StreamEvent]] = deque()
        self._task: asyncio.Task[None] | None = None
        self._jobs: SimpleQueue[_Batch | None] | None = None
        self._failures = self._missed = 0

    def offer(self, items: Sequence[StreamEvent]) -> None:
        if len(self._backlog) >= MAX_BACKLOG:
            if not self._missed:
                log.warning("observer %s is %d events behind, and misses new ones", self._name, len(self._backlog))
            self._missed += len(items)
            return
        self._backlog.extend((hook, item) for item in items for hook, wants in self._hooks if wants(item))
        if self._backlog and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._deliver(), name=f"quoral observer {self._name}")

    async def aclose(self, timeout: float) -> None:
        """Give the observer `timeout` seconds to catch up."""
        if self._task is not None and (await asyncio.wait([self._task], timeout=timeout))[1]:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=0.1)
            log.warning("observer %s had not caught up when the app closed", self._name)
        if self._missed:
            log.warning("observer %s missed %d events", self._name, self._missed)
        if self._jobs is not None:
            self._jobs.put(None)
        self._backlog.clear()
        self._task, self._jobs, self._missed = None, None, 0

    async def _deliver(self) -> None:
        while self._backlog:
            calls = [self._backlog.popleft() for _ in range(min(len(self._backlog), _MAX_CALLS_AT_ONCE))]
            while calls:
                made, outcome = self._call(calls) if self._is_async else await self._call_in_thread(calls)
                del calls[:made]
                if inspect.isawaitable(outcome):
                    await self._finish(outcome)
            await asyncio.sleep(0)  # An async observer that never waits must still let the run go on.

    async def _finish(self, outcome: Awaitable[object]) -> None:
        try:
            await outcome
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._report(error)
        except (Exception, SystemExit) as error:
            self._report(error)

    def _call(self, calls: _Calls) -> tuple[int, object]:
        """Make calls until one has to be awaited. Gives how many were made, and that awaitable."""
        for made, (hook, item) in enumerate(calls, 1):
            try:
                outcome = hook(item)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                self._report(error)
            else:
                if outcome is not None and inspect.isawaitable(outcome):
                    return made, outcome
        return len(calls), None

    async def _call_in_thread(self, calls: _Calls) -> tuple[int, object]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            # A daemon, unlike a pool's thread, lets the process exit while the observer is stuck.
            threading.Thread(target=self._work, args=(self._jobs,), name="quoral observer", daemon=True).start()
        done: Future[tuple[int, object]] = Future()
        self._jobs.put((calls, done))
        return await asyncio.wrap_future(done)

    def _work(self, jobs: SimpleQueue[_Batch | None]) -> None:
        for calls, done in iter(jobs.get, None):
            if done.set_running_or_notify_cancel():
                done.set_result(self._call(calls))

    def _report(self, error: BaseException) -> None:
        self._failures += 1
        if self._failures <= _MAX_LOGGED_FAILURES:
            more = "; further failures are not logged" if self._failures == _MAX_LOGGED_FAILURES else ""
            log.error("observer %s failed: %s%s", self._name, describe_error(error), more)


def _hooks_of(observer: AnyObserver) -> list[tuple[Hook, Callable[[StreamEvent], bool]]]:
    if isinstance(observer, Observer):
        return [
            (hook, wants)
            for name, wants in _FILTERS.items()
            if getattr(hook := getattr(observer, name), "__func__", None) is not getattr(Observer, name)
        ]
    if isinstance(observer, type) or not callable(observer):
        raise TypeError(f"observers takes functions and instances of Observer, not {observer!r}")
    return [(observer, _FILTERS["on_event"])]
