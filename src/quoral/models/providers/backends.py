"""One backend for each model in use, closed when nothing that used it is left.

A server that builds a model for each request would otherwise keep every one of them, and its connections, until the
app closes. Each user of a backend holds it through a weak key, so the backend is unused once they are all collected.
"""

import logging
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from quoral.core.providers import Price
from quoral.models.exchange import Backend

RECENT_NAMES = 8
"""So many models given by name stay connected without a user, since the next step built may name one again."""
_log = logging.getLogger("quoral")


class _SharedBackend:
    __slots__ = ("__weakref__", "backend")

    def __init__(self, backend: Backend) -> None:
        self.backend = backend


class Backends:
    def __init__(self, prices: Mapping[str, Price]) -> None:
        self._prices = prices
        self._by_model: weakref.WeakValueDictionary[str | int, _SharedBackend] = weakref.WeakValueDictionary()
        self._by_user: weakref.WeakKeyDictionary[object, set[_SharedBackend]] = weakref.WeakKeyDictionary()
        self._recent: deque[_SharedBackend] = deque(maxlen=RECENT_NAMES)
        self._open: set[AsyncExitStack] = set()
        self._unused: deque[AsyncExitStack] = deque()

    def of(self, model: Any, user: object) -> Backend:
        """The backend of a name or a Pydantic AI model. It stays open for as long as `user` exists."""
        if isinstance(model, Backend):
            return model
        key = model if isinstance(model, str) else id(model)
        shared = self._by_model.get(key)
        if shared is None:
            shared = self._by_model[key] = self._connect(model)
        self._by_user.setdefault(user, set()).add(shared)
        return shared.backend

    async def close_unused(self) -> None:
        while self._unused:
            cleanup = self._unused.popleft()
            self._open.discard(cleanup)
            try:
                await cleanup.aclose()
            except Exception as error:  # The step that happens to come next is not at fault.
                _log.warning("a model that is no longer used failed to close: %s", type(error).__name__)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            while self._open:
                stack.push_async_callback(self._open.pop().aclose)

    def _connect(self, model: Any) -> _SharedBackend:
        from quoral.models.providers.connect import connect

        cleanup = AsyncExitStack()
        shared = _SharedBackend(connect(model, self._prices, cleanup))
        cleanup.push_async_callback(shared.backend.close)
        self._open.add(cleanup)
        weakref.finalize(shared, self._unused.append, cleanup)
        if isinstance(model, str):
            self._recent.append(shared)
        return shared
