"""Serves the studio on loopback."""

import asyncio
import errno
import gc
import secrets
import socket
import time

import uvicorn

from quoral.app.app import App
from quoral.core.errors import ConfigurationError
from quoral.studio.site import make_site

HOST = "127.0.0.1"
_QUIET_SECONDS = 0.2
_MOST_SECONDS_UNCOLLECTED = 2.0


def listen(port: int) -> socket.socket:
    """Port 0 takes any free one."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise ConfigurationError(f"port {port} {cause}; choose another with --port, or --port 0 for any") from None


class Studio:
    """One start of the studio, with a token of its own."""

    def __init__(self, app: App, listener: socket.socket) -> None:
        token = secrets.token_urlsafe(24)
        self.address = f"http://{HOST}:{listener.getsockname()[1]}/{token}/"
        self._listener = listener
        config = uvicorn.Config(
            make_site(app, token),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # Every line would hold the token.
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)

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
