"""When an app is open.

`async with` opens it on the caller's event loop until the block ends. Otherwise it is opened on the loop of the
blocking calls, and stays open while a `with` block, a blocking call or an execution in the background needs it.

A forked child has the parent's connections but not its threads. It never uses or closes what it inherited: the app
counts as closed there, and opening it again makes a new owner.
"""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from quoral.app.blocking import Caller, shared_loop
from quoral.app.broadcast import Broadcast
from quoral.app.host import OpenApp, without_context
from quoral.core.errors import UsageError

_EXIT_SECONDS = 15.0
"""How long an exiting process waits for an app that blocking callers left open."""


class Lifetime:
    def __init__(self, new_broadcast: Callable[[], Broadcast], new_host: Callable[[Broadcast], OpenApp]) -> None:
        self._new_broadcast = new_broadcast
        self._new_host = new_host
        self._inherited: list[OpenApp] = []
        """Kept, because collecting one would close the parent's connections."""
        self._with_blocks = 0
        self._reset()

    def _reset(self) -> None:
        self._broadcast = self._new_broadcast()
        self._host: OpenApp | None = None
        self._is_async_with = False
        self._calls = 0
        self._lock = asyncio.Lock()
        self._closer: asyncio.Task[None] | None = None
        self._at_exit: weakref.finalize[[], Lifetime] | None = None
        """Unlike with `atexit`, taking this back costs the same however often the app has been opened."""
        self._pid = os.getpid()

    @property
    def current(self) -> OpenApp | None:
        """The host that this process has opened, if any."""
        return self._host if self._pid == os.getpid() else None

    @property
    def host(self) -> OpenApp:
        """The open host, for a caller on its event loop. Raises `UsageError` for any other."""
        host = self.current
        if host is None and (self._host is not None or self._inherited):
            raise UsageError(
                "the App was opened before this process forked: open it again here with `async with app:`, "
                "or use a blocking call such as `app.execute_sync(...)`"
            )
        if host is None or host.is_closing:
            raise UsageError(
                "the App is not open: use `async with App(...) as app:`, or a blocking call such as "
                "`app.execute_sync(...)`, which also works in a notebook"
            )
        if asyncio._get_running_loop() not in (host.loop, None):
            raise UsageError("the App is open on another event loop: from here, use a call such as `app.execute_sync`")
        return host

    async def open(self) -> None:
        """For `async with`."""
        self._leave_parent()
        if self._host is not None:
            raise UsageError("this App is already open")
        await self._open(is_async_with=True)

    async def close(self) -> None:
        if (host := self.current) is not None:
            host.services.note_closing()
            try:
                await host.close()
            finally:
                self._host, self._is_async_with = None, False
                if self._at_exit is not None:
                    self._at_exit.detach()

    def enter(self) -> None:
        """For `with`."""

        async def hold() -> None:
            async with self.in_use():
                self._with_blocks += 1

        if self.current is not None and self._is_async_with:
            raise UsageError("this App is already open")
        Caller(shared_loop(), "execute").run(hold)

    def exit(self) -> None:
        async def release() -> None:
            self._leave_parent()
            async with self._lock:
                self._with_blocks -= 1
                if not self._with_blocks:
                    await self.close()

        Caller(shared_loop(), "execute").run(release)

    def loop_for_blocking(self) -> asyncio.AbstractEventLoop:
        host = self.current
        return shared_loop() if host is None else host.loop

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Keep the app open for one blocking call."""
        self._leave_parent()
        if self._is_async_with:
            yield
            return
        if asyncio.get_running_loop() is not shared_loop():
            raise UsageError("the App was closed before this call began")
        self._calls += 1
        try:
            async with self._lock:
                if self._host is None:
                    await without_context(self._open(is_async_with=False))
                    self._at_exit = weakref.finalize(self, self._close_at_exit)
            yield
        finally:
            self._calls -= 1
            await asyncio.shield(self._close_if_unused())

    def _leave_parent(self) -> None:
        if self._pid != os.getpid():
            if self._host is not None:
                self._inherited.append(self._host)
            self._reset()

    async def _open(self, *, is_async_with: bool) -> None:
        self._host, self._is_async_with = self._new_host(self._broadcast), is_async_with
        try:
            await self._host.open()
        except BaseException:
            self._host, self._is_async_with = None, False
            raise

    async def _close_if_unused(self) -> None:
        async with self._lock:
            if self._host is None or self._calls or self._with_blocks or self._is_async_with:
                return
            if not self._host.background:
                await self.close()
            elif self._closer is None:
                self._closer = without_context(self._close_after(self._host))

    async def _close_after(self, host: OpenApp) -> None:
        while host.background:
            await asyncio.wait(host.background)
        self._closer = None
        await self._close_if_unused()

    def _close_at_exit(self) -> None:
        """Hand running executions back to the store, and let observers catch up."""

        async def close() -> None:
            async with self._lock:
                await self.close()

        if (host := self.current) is not None:
            with suppress(TimeoutError, RuntimeError):  # By now, Python's thread pools refuse the last of the cleanup.
                asyncio.run_coroutine_threadsafe(close(), host.loop).result(_EXIT_SECONDS)
