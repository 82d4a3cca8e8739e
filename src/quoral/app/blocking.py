"""Blocking forms of async methods, for scripts, threads and notebooks.

The process has one event loop for them, in a thread of its own, so a client that the user made keeps working from one
call to the next. A call runs there as a task, with the caller's context variables, while the caller's thread waits.
"""

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Generator, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from functools import partial, update_wrapper
from queue import Empty, SimpleQueue
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from quoral.core.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 0.1
_END: Any = object()
_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process id."""


class Resource(Protocol):
    """What a blocking call needs to be open while it runs."""

    def loop_for_blocking(self) -> asyncio.AbstractEventLoop: ...

    def in_use(self) -> AbstractAsyncContextManager[None]: ...


class HasLifetime(Protocol):
    @property
    def _lifetime(self) -> Resource: ...


OwnerT = TypeVar("OwnerT", bound=HasLifetime)


def shared_loop() -> asyncio.AbstractEventLoop:
    """Started on first use, and again in a forked child, which has none of its parent's threads."""
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), loop) is loop:  # No lock: a fork could inherit it while held.
            threading.Thread(target=_run_forever, args=(loop,), name="quoral loop", daemon=True).start()
        else:
            loop.close()
    return _loops[os.getpid()]


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # The task that raised it has it as its outcome.
            loop.run_forever()


class Caller:
    """A thread that waits for work on `loop`, and meanwhile runs what the work hands back to it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str) -> None:
        if asyncio._get_running_loop() is loop:
            raise UsageError(
                f"{name}_sync would block the event loop that must run it: here, use the async form, `{name}`"
            )
        self._loop = loop
        self._pid = os.getpid()
        self._requests: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Give what `work` gives. Ctrl-C cancels it and waits until it has stopped; a second one does not wait."""
        __tracebackhide__ = True
        if self._pid != os.getpid():
            raise UsageError("this iterator was made before the process forked; make a new one")
        tasks: list[asyncio.Future[T]] = []

        def begin() -> None:
            tasks.append(asyncio.ensure_future(work()))
            tasks[0].add_done_callback(lambda _: self._requests.put(None))

        self._loop.call_soon_threadsafe(begin)
        try:
            self._wait(tasks)
        except BaseException:
            self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            self._wait(tasks)
            raise
        return tasks[0].result()

    def finish(self, items: AsyncGenerator[Any, None]) -> None:
        """Close `items`. The garbage collector may call this in any thread, in a forked child, or at exit."""
        if self._pid != os.getpid() or sys.is_finalizing() or self._loop.is_closed():
            return
        if asyncio._get_running_loop() is self._loop:
            asyncio.run_coroutine_threadsafe(items.aclose(), self._loop)
        else:
            self.run(items.aclose)

    async def read(self, source: Iterable[T]) -> AsyncIterator[T]:
        """Iterate in the caller's thread: a generator may block, and a database cursor may belong to that thread."""
        items = await self._hand_back(partial(iter, source))
        while (item := await self._hand_back(partial(next, items, _END))) is not _END:
            yield item

    async def _hand_back(self, function: Callable[[], Any]) -> Any:
        outcome: Future[Any] = Future()

        def call() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function())
                except Exception as error:
                    outcome.set_exception(error)

        self._requests.put(call)
        return await asyncio.wrap_future(outcome)

    def _wait(self, tasks: "list[asyncio.Future[T]]") -> None:
        while not (tasks and tasks[0].done()):
            try:  # On Windows, Ctrl-C does not end a wait that has no timeout.
                request = self._requests.get(timeout=_POLL_SECONDS)
            except Empty:
                if self._loop.is_closed() and not (tasks and tasks[0].done()):
                    raise UsageError("the event loop on which the App was opened has ended") from None
            else:
                if request is not None:
                    request()


def blocking(method: Callable[Concatenate[OwnerT, P], Awaitable[T]]) -> Callable[Concatenate[OwnerT, P], T]:
    """The form of an async method that blocks until it has returned."""

    def call(owner: OwnerT, /, *args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True

        async def work() -> T:
            async with owner._lifetime.in_use():
                return await method(owner, *args, **kwargs)

        return Caller(owner._lifetime.loop_for_blocking(), method.__name__).run(work)

    _name_after(call, method)
    return call


def blocking_iterator(
    method: Callable[Concatenate[OwnerT, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[OwnerT, P], Generator[T, None, None]]:
    """The form of an async generator method for a plain `for` loop. Lazy arguments are read in the caller's thread."""

    def call(owner: OwnerT, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        caller = Caller(owner._lifetime.loop_for_blocking(), method.__name__)

        def passed(value: Any) -> Any:
            return caller.read(value) if isinstance(value, Iterable) and not isinstance(value, Collection) else value

        async def work() -> AsyncGenerator[T, None]:
            opener: Callable[..., AsyncGenerator[T, None]] = method
            options = {name: passed(value) for name, value in kwargs.items()}
            async with owner._lifetime.in_use(), aclosing(opener(owner, *map(passed, args), **options)) as stream:
                async for item in stream:
                    yield item

        items = work()
        finish = weakref.finalize(items, caller.finish, items)  # At exit, if the caller never ends the loop.
        try:
            while (item := caller.run(lambda: anext(items, _END))) is not _END:
                yield item
        finally:
            finish()

    _name_after(call, method)
    return call


@asynccontextmanager
async def as_async_event(event: asyncio.Event | threading.Event | None) -> AsyncIterator[asyncio.Event]:
    """An event to await, which is set soon after `event` is. `None` is never set."""
    if not isinstance(event, threading.Event):
        yield event or asyncio.Event()
        return
    mirror = asyncio.Event()

    async def watch() -> None:
        while not event.is_set():
            await asyncio.sleep(_POLL_SECONDS)
        mirror.set()

    watcher = asyncio.create_task(watch())
    try:
        yield mirror
    finally:
        watcher.cancel()


def _name_after(call: Callable[..., Any], method: Callable[..., Any]) -> None:
    update_wrapper(call, method)
    call.__name__ += "_sync"
    call.__qualname__ += "_sync"
    call.__doc__ = f"The blocking form of `{method.__name__}`.\n\n        {method.__doc__}"
