"""Runs users' functions: awaited if they are async, and otherwise in a thread.

The standard executor has a handful of threads, and joins them at exit, so one blocked loser could hold up its
siblings or the process. These threads are daemons, and one whose caller has left is abandoned: it no longer counts
against its app. Python cannot stop it, and it outlives the app, so abandoned threads have a limit for the process.
"""

import asyncio
import inspect
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from quoral.core.clock import resolve
from quoral.core.errors import LimitError

MAX_THREADS = 256
"""How many plain functions run at once in one app. More wait."""
MAX_IDLE_THREADS = 32
MAX_ABANDONED = 512
"""With this many abandoned threads in the process, no plain function starts until one has returned."""
HUNG_SECONDS = 10.0
"""Once none of them has returned for this long, plain functions fail instead of waiting."""
_POLL_SECONDS = 0.05
_Tracking = tuple[str | None, Callable[[object], None] | None]
_tracking: ContextVar[_Tracking] = ContextVar("tracking", default=(None, None))


class _PlainCall:
    def __init__(self, name: str, call: Callable[[], Any]) -> None:
        self.name = name
        self._calls = [call]
        self.outcome: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        """The value and the error. The caller empties it, since the next step may begin while it is still held."""
        self.has_returned = False
        self.key, self.on_late = _tracking.get()
        self.waiters: tuple[asyncio.Future[None], ...] = ()

    def call(self) -> Any:
        """Lets go of the arguments, so that they can be lent to the next step."""
        return self._calls.pop()()

    def report_late(self, value: object, error: BaseException | None) -> None:
        if self.on_late is not None and error is None:
            self.on_late(value)


class _Abandoned:
    """The jobs that still run after their caller has left. Each change is one operation on a dict, so needs no lock."""

    def __init__(self) -> None:
        self._jobs: dict[_PlainCall, None] = {}
        self._changed_at = 0.0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._jobs.clear)

    def add(self, job: _PlainCall) -> None:
        self._jobs[job], self._changed_at = None, time.monotonic()
        if job.has_returned:
            self.discard(job)

    def discard(self, job: _PlainCall) -> None:
        if self._jobs.pop(job, False) is None:
            self._changed_at = time.monotonic()

    def is_full(self) -> bool:
        return len(self._jobs) >= MAX_ABANDONED

    def is_hung(self) -> bool:
        return self.is_full() and time.monotonic() - self._changed_at >= HUNG_SECONDS

    def describe(self) -> str:
        counts = Counter(job.name for job in self._jobs.copy())
        names = ", ".join(f"{count} of {name}" for name, count in counts.most_common(3))
        return (
            f"{counts.total()} cancelled calls of plain functions have not returned ({names}), and Python cannot stop "
            "their threads. Give what they wait for a timeout, or make them async"
        )


_abandoned = _Abandoned()


@contextmanager
def tracked_as(key: str, on_late: Callable[[object], None]) -> Iterator[None]:
    """Lets `Threads.outwait` find the plain functions that are called inside the block.

    `on_late` gets what one of them returns after its caller has left.
    """
    outer = _tracking.get()
    _tracking.set((key, on_late))
    try:
        yield
    finally:
        _tracking.set(outer)  # A token would fail if the garbage collector closed the block in another context.


class Threads:
    def __init__(self) -> None:
        self._awaited = 0
        self._outwaited = 0
        self._tracked: dict[str, set[_PlainCall]] = {}
        self._backlog: deque[_PlainCall] = deque()
        self._idle: list[SimpleQueue[_PlainCall | None]] = []
        self._poll: asyncio.TimerHandle | None = None
        """Set while the backlog waits for an abandoned thread, which may belong to another event loop."""
        self._is_closed = False

    def is_busy(self) -> bool:
        return self._awaited > 0 or self._outwaited > 0 or self._poll is not None

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        code = getattr(function, "__code__", None)
        if (code is not None and code.co_flags & inspect.CO_COROUTINE) or _is_async(function):
            awaitable: Awaitable[Any] = function(*args, **kwargs)
            return awaitable
        name = getattr(function, "__name__", type(function).__name__)
        return self._call_plain(name, partial(copy_context().run, function, *args, **kwargs))

    async def outwait(self, key: str) -> None:
        """Wait until the plain functions that were `tracked_as(key)` have returned, though their callers have left."""
        while jobs := self._tracked.get(key):
            job = next(iter(jobs))
            job.waiters += (asyncio.get_running_loop().create_future(),)
            self._outwaited += 1
            try:
                await job.waiters[-1]
            finally:
                self._outwaited -= 1

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().put(None)

    async def _call_plain(self, name: str, call: Callable[[], Any]) -> Any:
        job = _PlainCall(name, call)
        self._backlog.append(job)
        self._start_backlog()
        try:
            value, error = await job.outcome
        except asyncio.CancelledError:
            if job.outcome.done() and not job.outcome.cancelled():
                job.report_late(*job.outcome.result())
            raise
        job.outcome.result().clear()
        if isinstance(error, StopIteration):
            raise RuntimeError("the function raised StopIteration") from error
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value

    def _start_backlog(self) -> None:
        while self._backlog and self._awaited < MAX_THREADS:
            job = self._backlog[0]
            if job.outcome.cancelled():
                pass
            elif not _abandoned.is_full():
                self._start(job)
            elif _abandoned.is_hung():
                job.outcome.set_result([None, LimitError(f"{job.name} cannot start: {_abandoned.describe()}")])
            else:
                self._poll = self._poll or job.outcome.get_loop().call_later(_POLL_SECONDS, self._look_again)
                return
            self._backlog.popleft()

    def _look_again(self) -> None:
        self._poll = None
        self._start_backlog()

    def _start(self, job: _PlainCall) -> None:
        try:
            inbox = self._idle.pop() if self._idle else self._new_thread()
        except RuntimeError as error:  # The system's own limit on threads is lower than ours.
            job.outcome.set_result([None, LimitError(f"{job.name} cannot start: {error}")])
            return
        self._awaited += 1
        if job.key is not None:
            self._tracked.setdefault(job.key, set()).add(job)
        job.outcome.add_done_callback(partial(self._left, job))
        inbox.put(job)

    def _new_thread(self) -> "SimpleQueue[_PlainCall | None]":
        inbox: SimpleQueue[_PlainCall | None] = SimpleQueue()
        threading.Thread(target=self._work, args=(inbox,), name="quoral-step", daemon=True).start()
        return inbox

    def _left(self, job: _PlainCall, _: object) -> None:
        if job.outcome.cancelled():
            _abandoned.add(job)
        self._awaited -= 1
        self._start_backlog()

    def _work(self, inbox: "SimpleQueue[_PlainCall | None]") -> None:
        while (job := inbox.get()) is not None:
            try:
                outcome = [job.call(), None]
            except BaseException as error:
                outcome = [None, error]
            job.has_returned = True
            _abandoned.discard(job)
            with suppress(RuntimeError):  # The loop has closed since.
                job.outcome.get_loop().call_soon_threadsafe(self._finished, inbox, job, outcome)
                del job, outcome
                continue
            return

    def _finished(self, inbox: "SimpleQueue[_PlainCall | None]", job: _PlainCall, outcome: Any) -> None:
        if self._is_closed or len(self._idle) >= MAX_IDLE_THREADS + len(self._backlog):
            inbox.put(None)
        else:
            self._idle.append(inbox)
        if not job.outcome.done():
            job.outcome.set_result(outcome)
        else:
            job.report_late(*outcome)
        if job.key is not None:
            self._tracked[job.key].remove(job)
            if not self._tracked[job.key]:
                del self._tracked[job.key]
        for waiter in job.waiters:
            resolve(waiter)


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
