"""Runs users' functions: awaited if they are async, and otherwise in a thread.

The standard executor has a handful of threads, and joins them at exit, so one blocked loser could hold up its
siblings or the process. These threads are daemons, and one whose caller has left no longer counts.
"""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

MAX_THREADS = 256
"""How many plain functions run at once in one app. More wait their turn."""
MAX_IDLE_THREADS = 32

_Job = tuple[Callable[[], Any], "asyncio.Future[tuple[Any, BaseException | None]]"]


class Threads:
    def __init__(self) -> None:
        self._awaited = 0
        self._backlog: deque[_Job] = deque()
        self._idle: list[SimpleQueue[_Job | None]] = []
        self._is_closed = False

    def is_busy(self) -> bool:
        return self._awaited > 0

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        code = getattr(function, "__code__", None)
        if (code is not None and code.co_flags & inspect.CO_COROUTINE) or _is_async(function):
            awaitable: Awaitable[Any] = function(*args, **kwargs)
            return awaitable
        return self._call_plain(partial(copy_context().run, function, *args, **kwargs))

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().put(None)

    async def _call_plain(self, call: Callable[[], Any]) -> Any:
        job: _Job = call, asyncio.get_running_loop().create_future()
        self._backlog.append(job)
        self._start_backlog()
        value, error = await job[1]
        if isinstance(error, StopIteration):
            raise RuntimeError("the function raised StopIteration") from error
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value

    def _start_backlog(self) -> None:
        while self._backlog and self._awaited < MAX_THREADS:
            job = self._backlog.popleft()
            if job[1].cancelled():
                continue
            inbox = self._idle.pop() if self._idle else self._new_thread()
            self._awaited += 1
            job[1].add_done_callback(self._left)
            inbox.put(job)

    def _new_thread(self) -> "SimpleQueue[_Job | None]":
        inbox: SimpleQueue[_Job | None] = SimpleQueue()
        threading.Thread(target=self._work, args=(inbox,), name="quoral-step", daemon=True).start()
        return inbox

    def _left(self, _: object) -> None:
        self._awaited -= 1
        self._start_backlog()

    def _work(self, inbox: "SimpleQueue[_Job | None]") -> None:
        while (job := inbox.get()) is not None:
            try:
                outcome: tuple[Any, BaseException | None] = job[0](), None
            except BaseException as error:
                outcome = None, error
            with suppress(RuntimeError):  # The loop has closed since.
                job[1].get_loop().call_soon_threadsafe(self._finished, inbox, job, outcome)
                del job, outcome
                continue
            return

    def _finished(self, inbox: "SimpleQueue[_Job | None]", job: _Job, outcome: Any) -> None:
        if self._is_closed or len(self._idle) >= MAX_IDLE_THREADS + len(self._backlog):
            inbox.put(None)
        else:
            self._idle.append(inbox)
        if not job[1].done():
            job[1].set_result(outcome)


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
