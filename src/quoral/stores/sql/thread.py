"""The thread that an open store keeps beside its event loop."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from quoral.stores.watchers import Topics

Notify = Callable[[Topics], None]


class StoreThread(ABC):
    def __init__(self, name: str, notify: Notify) -> None:
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._notify = notify
        self._loop = asyncio.get_running_loop()
        self._opened, self._ended = _uncancellable(), _uncancellable()

    @property
    def is_open(self) -> bool:
        return self._opened.done()

    async def open(self) -> None:
        self._thread.start()
        try:
            await asyncio.wrap_future(self._opened)
        except BaseException:
            self._ask_to_stop()
            raise

    async def close(self) -> None:
        self._ask_to_stop()
        await asyncio.wrap_future(self._ended)

    @abstractmethod
    def _work(self) -> None:
        """Runs in the thread. What it raises before `_report_open` is raised by `open`."""

    @abstractmethod
    def _ask_to_stop(self) -> None: ...

    def _report_open(self) -> None:
        if not self.is_open:
            self._opened.set_result(None)

    def _is_loop_closed(self) -> bool:
        """Whether the event loop ended without closing the store, which must then stop being an owner."""
        return self._loop.is_closed()

    def _notify_loop(self, topics: Topics) -> None:
        self._on_loop(self._notify, topics)

    def _on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _run(self) -> None:
        try:
            self._work()
        except Exception as error:
            if self.is_open:
                raise
            self._opened.set_exception(error)
        finally:
            self._ended.set_result(None)


def _uncancellable() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
