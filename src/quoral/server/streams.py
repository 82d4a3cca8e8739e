"""Server-sent events, and noticing that a client has left."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

KEEP_ALIVE_SECONDS = 10.0
"""Proxies and clients drop a connection that stays silent."""


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class EventStream(StreamingResponse):
    """Sends `chunks` until they end, the client leaves or `until` is set. Then it calls `on_close`."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes],
        *,
        headers: Mapping[str, str] | None = None,
        until: asyncio.Event | None = None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        unbuffered = {"cache-control": "no-store", "x-accel-buffering": "no"}
        super().__init__(chunks, headers={**unbuffered, **(headers or {})}, media_type="text/event-stream")
        self._chunks = chunks
        self._until = until or asyncio.Event()
        self._on_close = on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(chunk: bytes) -> None:
            await send({"type": "http.response.body", "body": chunk, "more_body": bool(chunk)})

        async def write_all() -> None:
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    await write(chunk)

        tasks: list[asyncio.Task[Any]] = []
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            tasks += map(asyncio.create_task, (write_all(), until_disconnected(receive), self._until.wait()))
            while not (await asyncio.wait(tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                await write(b": keep-alive\n\n")
        finally:
            self._on_close()
            for task in tasks:
                task.cancel()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        await write(b"")
