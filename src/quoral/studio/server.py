"""Serves the studio on loopback."""

import asyncio
import gc
import socket
import time

import uvicorn

from quoral.app.app import App
from quoral.studio.site import make_site
from quoral.web.access import new_token
from quoral.web.listening import server_config, url_of

_QUIET_SECONDS = 0.2
_MOST_SECONDS_UNCOLLECTED = 2.0


class Studio:
    """One start of the studio, with a token of its own."""

    def __init__(self, app: App, listener: socket.socket) -> None:
        token = new_token()
        self.address = f"{url_of(listener)}/{token}/"
        self._listener = listener
        self._server = uvicorn.Server(server_config(make_site(app, token), shutdown_seconds=2))

    async def serve(self) -> None:
        """Until `stop`, SIGINT or SIGTERM."""
        await self._server.serve([self._listener])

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
