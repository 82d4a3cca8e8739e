"""A limit on what is read of a response. The SDKs set none, so a body without end would fill the memory."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import cast

import httpx2

from quoral.core.encoding.codec import MAX_VALUE_BYTES
from quoral.models.providers.deltas import JOINER, DeltaJoiner

MAX_BODY_BYTES = MAX_VALUE_BYTES
"""For a whole response, and for one event of a stream."""
MAX_STREAM_BYTES = 4 * MAX_VALUE_BYTES
"""Each token of a stream comes in an event of a few hundred bytes, so this is about a million tokens."""
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n", b"\r\r")


class ResponseTooLarge(httpx2.ReadError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"its response passed {limit:,} bytes, and the rest was not read")


class HeadersRefused(httpx2.ReadError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"its response has headers that cannot be read ({reason}). Correct the server or its proxy, or pass a "
            "Pydantic AI model with your own http_client"
        )


async def limit_body(response: httpx2.Response) -> None:
    """A response hook of an HTTPX2 client. It decompresses the body first, so that the limit is on the memory."""
    sent = cast(httpx2.AsyncByteStream, response.stream)
    if "content-encoding" in response.headers:
        sent = _DecompressedBody(response)
        del response.headers["content-encoding"]
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        response.stream = _LimitedBody(sent, MAX_STREAM_BYTES, JOINER.get())
    else:
        response.stream = _LimitedBody(sent, MAX_BODY_BYTES, None)


class _DecompressedBody(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._sent = httpx2.Response(
            response.status_code, headers=response.headers, stream=response.stream, request=response.request
        )

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._sent.aiter_bytes()

    async def aclose(self) -> None:
        await self._sent.aclose()


class _LimitedBody(httpx2.AsyncByteStream):
    def __init__(self, sent: httpx2.AsyncByteStream, limit: int, joiner: DeltaJoiner | None) -> None:
        self._sent = sent
        self._limit = limit
        self._joiner = joiner
        self._events = self._read()

    def __aiter__(self) -> AsyncIterator[bytes]:
        # OpenAI's SDK asks a second time, to read to the end so that the connection can be used again.
        return self._events

    async def _read(self) -> AsyncIterator[bytes]:
        # An event is held until it is whole, because the SDKs copy all of it again for each piece that arrives.
        total, held = 0, bytearray()
        async with aclosing(cast("AsyncGenerator[bytes]", aiter(self._sent))) as chunks:
            async for chunk in chunks:
                total += len(chunk)
                held += chunk
                if total > self._limit or len(held) > MAX_BODY_BYTES:
                    held.clear()  # The traceback would keep it.
                    raise ResponseTooLarge(self._limit if total > self._limit else MAX_BODY_BYTES)
                if chunk.endswith(_EVENT_ENDS) or _ends_event(held, len(chunk)):
                    whole, held = bytes(held), bytearray()
                    if passed := self._joiner.join(whole) if self._joiner else whole:
                        yield passed
        if self._joiner:
            held[:0] = self._joiner.flush()
        if held:
            yield bytes(held)

    async def aclose(self) -> None:
        await self._sent.aclose()


def _ends_event(held: bytearray, new_bytes: int) -> bool:
    return any(held.find(end, -new_bytes - len(end)) >= 0 for end in _EVENT_ENDS)
