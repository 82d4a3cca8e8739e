"""Serves the studio on loopback."""

import errno
import gc
import secrets
import socket

import uvicorn

from quoral.app.app import App
from quoral.core.errors import ConfigurationError
from quoral.studio.site import make_site

HOST = "127.0.0.1"


def listen(port: int) -> socket.socket:
    """Port 0 takes any free one."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise ConfigurationError(f"port {port} {cause}; choose another with --port, or --port 0 for any") from None


def collect_garbage_rarely() -> None:
    """A large journal folds into objects by the hundred thousand, which the default would scan again and again."""
    gc.freeze()
    gc.set_threshold(200_000, 1, 1)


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
