"""Serves the studio on loopback."""

import asyncio
import gc
import socket
import time
from contextlib import suppress

import uvicorn
from starlette.types import Receive, Scope, Send

from quoral.app.app import App
from quoral.core.errors import StoreError
from quoral.studio.site import make_site
from quoral.web.access import new_token
from quoral.web.listening import server_config, url_of

_INDEX_EVERY_SECONDS = 2.0
_QUIET_SECONDS = 0.2
_MOST_SECONDS_UNCOLLECTED = 2.0


class Studio:
    """One start of the studio, with a token of its own."""

    def __init__(self, app: App, listener: socket.socket) -> None:
        self._token = new_token()
        self.address = f"{url_of(listener)}/{self._token}/"
        self._listener = listener
        self.show(app)
        self._server = uvicorn.Server(server_config(self, shutdown_seconds=2))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._site(scope, receive, send)

    def show(self, app: App) -> None:
        """From now on show the store of `app`, which is open."""
        self._store, self._site = app.store, make_site(app, self._token)

    async def serve(self) -> None:
        """Until `stop`, SIGINT or SIGTERM."""
        indexer = asyncio.create_task(self._keep_searchable())
        try:
            await self._server.serve([self._listener])
        finally:
            indexer.cancel()

    async def _keep_searchable(self) -> None:
        while True:
            with suppress(StoreError):  # A search meets the same error, and shows it.
                while await self._store.index_texts():
                    pass
            await asyncio.sleep(_INDEX_EVERY_SECONDS)

    def stop(self) -> None:
        self._server.should_exit = True

    async def collect_garbage_between_requests(self) -> None:
        """Take over from Python's collector until cancelled. For a process that is nothing but the studio.

        Reading a wide execution makes very many objects, and scanning them as they are made would
        double the time that its page takes. Collection goes by time, because a few objects may hold megabytes.
        """
        state = self._server.server_state
        gc.freeze()
        gc.disable()
        try:
            collected_after, clean_at = state.total_requests, time.monotonic()
            while True:
                answered = state.total_requests
                await asyncio.sleep(_QUIET_SECONDS)
                is_quiet = not state.tasks and state.total_requests == answered
                is_due = is_quiet and answered != collected_after
                if is_due or time.monotonic() - clean_at > _MOST_SECONDS_UNCOLLECTED:
                    gc.collect()
                    collected_after, clean_at = answered, time.monotonic()
        finally:
            gc.unfreeze()
            gc.enable()
