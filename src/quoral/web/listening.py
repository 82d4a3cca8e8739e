"""The socket that a command listens on, and how Uvicorn serves it."""

import errno
import socket

import uvicorn
from starlette.types import ASGIApp

from quoral.core.errors import ConfigurationError

LOOPBACK = "127.0.0.1"


def listen(port: int, host: str = LOOPBACK) -> socket.socket:
    """Port 0 takes any free one. Raises `ConfigurationError`."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        fix = "choose another with --port, or --port 0 for any" if host == LOOPBACK else "check --host and --port"
        raise ConfigurationError(f"port {port} {cause}; {fix}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_config(site: ASGIApp, *, shutdown_seconds: int) -> uvicorn.Config:
    return uvicorn.Config(
        site,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # The studio's token is in every path.
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=shutdown_seconds,
    )
