"""An HTTPX2 transport over aiohttp's connections.

HTTPX2's own transport parses HTTP in Python, and its pool looks at each of its connections twice for every request.
Only the connections are aiohttp's. Headers, cookies, redirects, decompression, trusted certificates and the types of
errors stay HTTPX2's, because the SDKs and Pydantic AI go by them.
"""

import asyncio
import re
import select
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any
from weakref import WeakSet

import aiohttp
import httpx2
from aiohttp.connector import Connection
from yarl import URL

from quoral.models.providers.bodies import HeadersRefused

_KEEPALIVE_SECONDS = 5
_MAX_HEADER_BYTES = 100 * 1024
_MAX_HEADERS = 500
_ABOUT_HEADERS = re.compile("header|content-length|transfer-encoding|^got more than", re.IGNORECASE)
"""aiohttp's parser has one type of error for bad headers and for a bad body."""
_READ_AHEAD_BYTES = 2**20
_CHECK_SECONDS = 1.0
_ERRORS: dict[type[Exception], type[httpx2.TransportError]] = {  # A subclass comes before its base.
    aiohttp.ConnectionTimeoutError: httpx2.ConnectTimeout,
    aiohttp.ClientConnectorError: httpx2.ConnectError,
    aiohttp.ServerTimeoutError: httpx2.ReadTimeout,
    aiohttp.NonHttpUrlClientError: httpx2.UnsupportedProtocol,
    ValueError: httpx2.LocalProtocolError,
}
"""Only a failure to connect is sure to be free. Whatever is not listed counts as a broken connection."""


class _Connector(aiohttp.TCPConnector):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._used = WeakSet[object]()

    async def connect(self, *args: Any, **options: Any) -> Connection:
        """Passes over pooled connections that the server has closed.

        aiohttp learns of a close through the event loop, which a step may have blocked. A request that is lost that
        way cannot be told from one that was billed.
        """
        while (connection := await super().connect(*args, **options)).protocol in self._used:
            if _is_open_and_silent(connection):
                return connection
            connection.close()
        self._used.add(connection.protocol)  # A new one is not checked, since TLS may still be sending its tickets.
        return connection

    def __del__(self, *_: object) -> None:
        """aiohttp's would close the connections, which in a forked child are the parent's."""


def _is_open_and_silent(connection: Connection) -> bool:
    socket = None if connection.transport is None else connection.transport.get_extra_info("socket")
    if socket is None or (descriptor := socket.fileno()) < 0:
        return False
    if sys.platform == "win32":
        return not select.select([descriptor], [], [], 0)[0]
    poll = select.poll()  # `select` refuses descriptors from 1,024 on.
    poll.register(descriptor, select.POLLIN)
    return not poll.poll(0)


class AiohttpTransport(httpx2.AsyncBaseTransport):
    def __init__(self, *, uses_tls: bool) -> None:
        self._tls = httpx2.create_ssl_context() if uses_tls else None
        self._connector: _Connector | None = None
        """Made at the first request, because it needs a running event loop."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        body = await request.aread()
        session = self._new_session(request.extensions["timeout"])
        try:
            response = await session.request(
                request.method,
                URL(str(request.url), encoded=True),
                headers=request.headers.multi_items(),
                data=body or None,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, ValueError) as error:
            raise _translated(error) from error
        finally:
            session.detach()
        return httpx2.Response(response.status, headers=response.raw_headers, stream=_ResponseBody(response))

    def _new_session(self, timeouts: Mapping[str, float | None]) -> aiohttp.ClientSession:
        """A session for one request. One that was kept would log an error in a process that exits with an app open."""
        self._connector = self._connector or _Connector(
            ssl=self._tls or True, limit=0, keepalive_timeout=_KEEPALIVE_SECONDS, resolver=aiohttp.ThreadedResolver()
        )
        connect = timeouts["connect"]  # HTTPX2 allows this once for TCP and once for TLS.
        return aiohttp.ClientSession(
            connector=self._connector,
            timeout=aiohttp.ClientTimeout(connect=connect and 2 * connect, sock_read=timeouts["read"]),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            max_headers=_MAX_HEADERS,
        )

    async def aclose(self) -> None:
        if self._connector is not None:
            await self._connector.close()


class _ResponseBody(httpx2.AsyncByteStream):
    """Reads ahead in a task, because aiohttp drops what is still unread when a connection breaks.

    That may be output which was billed, or the server's reason.
    """

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        content = response.content
        self._unread = bytearray(b"" if content.exception() else content.read_nowait())
        self._error: Exception | None = None
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._reading = None if content.at_eof() else asyncio.create_task(self._read(), name="quoral response")

    async def _read(self) -> None:
        self._check_connection()
        try:
            while chunk := await self._response.content.readany():
                self._unread += chunk
                self._has_news.set()
                if len(self._unread) > _READ_AHEAD_BYTES:
                    self._has_room.clear()
                    await self._has_room.wait()
        except Exception as error:
            self._error = error
        finally:
            self._timer.cancel()
            self._has_news.set()

    def _check_connection(self, was_closed: bool = False) -> None:
        """After a malformed chunk aiohttp closes the connection, but would leave its reader waiting.

        A connection that closes in the usual way reports that a moment later, so it is given until the next check.
        """
        connection = self._response.connection
        if was_closed and not self._response.content.is_eof():
            self._response.close()
        is_closed = connection is not None and connection.closed
        self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check_connection, is_closed)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._unread or (self._reading and not self._reading.done()):
            if self._unread:
                chunk, self._unread = bytes(self._unread), bytearray()
                self._has_room.set()
                yield chunk
            else:
                self._has_news.clear()
                await self._has_news.wait()
        if self._error:
            raise _translated(self._error) from self._error

    async def aclose(self) -> None:
        # A response that was read to its end has given its connection back already. Any other is hung up on.
        self._response.close()
        if self._reading:
            self._reading.cancel()


def _translated(error: Exception) -> httpx2.TransportError:
    if isinstance(error, aiohttp.ClientResponseError):
        reason = error.message.partition(":")[0]  # The rest quotes the response.
        if _ABOUT_HEADERS.search(reason):
            return HeadersRefused(reason)
    kind = next((ours for theirs, ours in _ERRORS.items() if isinstance(error, theirs)), httpx2.ReadError)
    return kind(str(error))
