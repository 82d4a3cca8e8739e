"""Serves the site on a socket, for a process that handles its own signals."""

import asyncio
import math
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import uvicorn
from fastapi import FastAPI

from quoral.server.service import Service
from quoral.web.listening import server_config

_LAST_RESPONSES_SECONDS = 2
"""After the grace, for telling clients that their executions were interrupted."""


class _UnsignalledServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve_site(
    site: FastAPI, listener: socket.socket, *, stop: asyncio.Event, grace: timedelta, on_ready: Callable[[], None]
) -> None:
    """Serve what `create_app` made until `stop` is set, or its worker fails."""
    service: Service = site.state.service
    shutdown_seconds = math.ceil(grace.total_seconds()) + _LAST_RESPONSES_SECONDS
    server = _UnsignalledServer(server_config(site, shutdown_seconds=shutdown_seconds))

    def begin_stopping(_: object) -> None:
        service.stop()
        server.should_exit = True

    async with service.running() as worker:
        stopped = asyncio.create_task(stop.wait())
        stopped.add_done_callback(begin_stopping)
        worker.add_done_callback(begin_stopping)
        try:
            on_ready()
            await server.serve([listener])
        except BaseException:
            service.interrupt()
            worker.cancel()
            raise
        finally:
            stopped.cancel()
    worker.result()
