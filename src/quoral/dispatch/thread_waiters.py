"""The callers in this process that wait in one thread's queue.

If each of them looked at the store whenever it changed, a queue would cost the square of its length. So only the first
does, and the others sleep. One task looks for all of those, and wakes each whose execution is no longer simply queued.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from quoral.core.clock import resolve
from quoral.core.errors import StoreError
from quoral.dispatch.runner import Runner


class ThreadWaiters:
    def __init__(self, runner: Runner, thread: str) -> None:
        self._runner = runner
        self._thread = thread
        self._callers: dict[object, None] = {}
        self._asleep: dict[object, tuple[str, asyncio.Future[None]]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._queued: set[str] | None = None
        """What the watcher last saw, if it has looked."""

    def __bool__(self) -> bool:
        return bool(self._callers)

    @contextmanager
    def joined(self, caller: object) -> Iterator[None]:
        self._callers[caller] = None
        try:
            yield
        finally:
            del self._callers[caller]
            if first := self._asleep.get(next(iter(self._callers), None)):
                resolve(first[1])

    async def sleep(self, caller: object, execution_id: str) -> bool:
        """Sleep until the caller is the first or its execution has changed. `False` if it has not slept."""
        if caller is next(iter(self._callers)) or (self._queued is not None and execution_id not in self._queued):
            return False
        woken = asyncio.get_running_loop().create_future()
        self._asleep[caller] = execution_id, woken
        if self._watcher is None:
            self._watcher = self._runner.spawn(self._watch())
            self._watcher.add_done_callback(self._wake_all)
        try:
            await woken
        finally:
            del self._asleep[caller]
        return True

    async def _watch(self) -> None:
        changes = self._runner.services.changes
        with suppress(StoreError):  # The callers wake, and meet it themselves.
            while self._asleep and not self._runner.is_closing:
                version = changes.version
                self._queued = set(await self._runner.store.list_queued(self._thread))
                for execution_id, woken in self._asleep.values():
                    if execution_id not in self._queued:
                        resolve(woken)
                await changes.wait(version)

    def _wake_all(self, _: object) -> None:
        self._watcher = self._queued = None
        for _, woken in self._asleep.values():
            resolve(woken)
