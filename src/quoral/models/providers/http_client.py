"""An HTTP client whose cost for a request does not grow with the number of open connections.

HTTPX2's pool looks at each of its connections twice for every request, which at a hundred connections is a third of
a model call's work. Here every connection is a pool of its own, and the one used last is used next.
"""

from collections.abc import AsyncIterator, Callable
from typing import cast
from urllib.request import getproxies

import httpx2

from quoral.models.providers.bodies import limit_body

_TIMEOUT = httpx2.Timeout(None, connect=5)
"""The meter bounds each attempt as a whole."""


def new_client() -> httpx2.AsyncClient:
    # HTTPX2 applies the environment's proxies only to transports that it builds itself.
    transport = None if getproxies().keys() & {"http", "https", "all"} else _ConnectionStack()
    return httpx2.AsyncClient(
        timeout=_TIMEOUT,
        limits=httpx2.Limits(max_keepalive_connections=100),
        transport=transport,
        event_hooks={"response": [limit_body]},
    )


class _ConnectionStack(httpx2.AsyncBaseTransport):
    def __init__(self) -> None:
        self._tls = httpx2.create_ssl_context()
        self._all: list[httpx2.AsyncHTTPTransport] = []
        self._free: list[httpx2.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if not self._free:
            self._all.append(httpx2.AsyncHTTPTransport(verify=self._tls))
            self._free.append(self._all[-1])
        connection = self._free.pop()
        try:
            response = await connection.handle_async_request(request)
        except BaseException:
            self._free.append(connection)
            raise
        response.stream = _Body(cast(httpx2.AsyncByteStream, response.stream), lambda: self._free.append(connection))
        return response

    async def aclose(self) -> None:
        for connection in self._all:
            await connection.aclose()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, on_close: Callable[[], None]) -> None:
        self._stream = stream
        self._on_close = on_close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._stream.__aiter__()

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._on_close()
