"""A model server on loopback, for the real SDKs to talk to.

It refuses what real ones refuse, and can misbehave in the ways that they do.
"""

import asyncio
import inspect
import json
import time
from dataclasses import dataclass, field, replace

from tests.support.model_server_rules import CAP_FIELDS, Refusal, check
from tests.support.model_server_wires import WIRES

KEY = "loopback-key-0123456789"
MODELS = {
    "chat": "openai-chat:gpt-4o-mini",
    "responses": "openai:gpt-4o-mini",
    "anthropic": "anthropic:claude-haiku-4-5",
}
_PATHS = {"/chat/completions": "chat", "/responses": "responses", "/messages": "anthropic", "/converse": "bedrock"}


@dataclass
class Say:
    """What the server does with one request."""

    text: str = ""
    calls: tuple = ()
    """(name, arguments) for each tool call."""
    call_ids: tuple = ()
    """The id of each call, in place of distinct ones."""
    call_index: int | None = None
    """The index of every call in a chat stream, in place of its position."""
    signature: str | None = None
    """Of a block of thinking before the answer, on the Anthropic wire."""
    stop: str = "done"
    """Or "length" or "refused"."""
    finish: str | None = None
    """The finish reason as it goes over the wire, in place of the one for `stop`."""
    input_tokens: int = 20
    """Including the cached ones."""
    output_tokens: int = 10
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    """On the chat wire. Only the total shows them."""
    has_usage: bool = True
    status: int = 200
    error_code: str | None = None
    stream_error: int | None = None
    """The status of an error that a stream reports after `text`, and any other response has as its own."""
    headers: dict = field(default_factory=dict)
    raw: bytes | None = None
    """A body to send in place of a well-formed one."""
    cut: str | None = None
    """Mid-stream: "abrupt" drops the connection, "neat" ends the body, "stall" goes silent, "drip" sends only
    keep-alives, and "endless" sends `filler` for ever."""
    filler: bytes = b"x" * 2**16
    hangs: bool = False
    """Never send a byte."""


@dataclass
class Seen:
    """One request."""

    wire: str
    body: dict
    headers: dict
    at: float
    closed: asyncio.Event
    """Set when the connection closes."""
    closed_at: float | None = None

    @property
    def text(self):
        return json.dumps(self.body)

    @property
    def cap(self):
        return next((self.body[name] for name in CAP_FIELDS if name in self.body), None)


class ModelServer:
    """Set `replies` to a `Say`, a list of them, or a plain or async function from a `Seen` to one.

    `output_limit` and `context_window` are in tokens, at four bytes of the request each. `cap_field` is the only name
    for the output cap that the chat wire accepts. With `schema_hides_tools`, a chat request that has a response format
    gets no tool calls, as on vLLM and Ollama. A request that is refused uses up no reply.
    """

    def __init__(
        self, replies=None, *, output_limit=None, context_window=None, cap_field=None, schema_hides_tools=False
    ):
        self.replies = replies
        self.output_limit = output_limit
        self.context_window = context_window
        self.cap_field = cap_field
        self.schema_hides_tools = schema_hides_tools
        self.requests = []
        self.connections = 0
        self.peak = 0
        self._answering = 0
        self._tasks = set()
        self._arrived = asyncio.Condition()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        self.host = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url = f"http://{self.host}/v1"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def environment(self):
        """The variables that point each of `MODELS` here."""
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": f"http://{self.host}",
            "ANTHROPIC_API_KEY": KEY,
        }

    async def has_seen(self, count):
        async with self._arrived:
            await self._arrived.wait_for(lambda: len(self.requests) >= count)

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        self.connections += 1
        closed, seen, answering = asyncio.Event(), None, None
        try:
            # Reading goes on while a request is answered, which is how a closed connection is noticed at once.
            while True:
                seen = await _read(reader, closed)
                answering = asyncio.create_task(self._answer(seen, writer))
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            if answering is not None:
                seen.closed_at = time.monotonic()
                answering.cancel()
            closed.set()
            writer.close()
            self._tasks.discard(asyncio.current_task())

    async def _answer(self, seen, writer):
        self._answering += 1
        self.peak = max(self.peak, self._answering)
        try:
            async with self._arrived:
                self.requests.append(seen)
                self._arrived.notify_all()
            check(self, seen)
            say = self.replies.pop(0) if isinstance(self.replies, list) else self.replies
            say = say(seen) if callable(say) else say
            say = await say if inspect.isawaitable(say) else say
            if self.schema_hides_tools and "response_format" in seen.body:
                say = replace(say, calls=())
            if not say.hangs:
                _write(seen, say, writer)
                await _go_on(seen, say, writer)
        except Refusal as refusal:
            _write(seen, Say(str(refusal), status=400, error_code=refusal.code), writer)
        except ConnectionError:
            pass
        except Exception as error:
            _write(seen, Say(f"the test's server failed: {error!r}", status=400), writer)
        finally:
            self._answering -= 1


async def _read(reader, closed):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    body = json.loads(await reader.readexactly(int(headers["content-length"])))
    wire = next(wire for path, wire in _PATHS.items() if path in first)
    return Seen(wire, body, headers, time.monotonic(), closed)


def _write(seen, say, writer):
    if say.stream_error and not seen.body.get("stream"):
        say = Say("Overloaded", status=say.stream_error)
    wire, is_stream = WIRES[seen.wire], seen.body.get("stream") and say.status == 200
    if say.raw is not None:
        pieces = [say.raw]
    elif say.status != 200:
        pieces = [json.dumps(wire.error(say)).encode()]
    elif say.stream_error:
        events = list(wire.events(say, seen.body["model"]))
        last = max((at for at, event in enumerate(events) if wire.holds_text(event)), default=0)
        pieces = [_event(event) for event in (*events[: last + 1], wire.error_event(say.stream_error))]
    elif is_stream:
        pieces = [_event(event) for event in wire.events(say, seen.body["model"])]
    else:
        body = json.dumps(wire.whole(say, seen.body["model"])).encode()
        pieces = [body[: len(body) // 2], body[len(body) // 2 :]]
    if say.cut:
        pieces = pieces[: len(pieces) // 2]
    kind = "text/event-stream" if is_stream else "application/json"
    headers = {"content-type": kind, "transfer-encoding": "chunked", **say.headers}
    head = f"HTTP/1.1 {say.status} X\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items()) + "\r\n"
    end = b"0\r\n\r\n" if say.cut in (None, "neat") else b""
    writer.write(head.encode() + b"".join(map(_chunk, pieces)) + end)
    if say.cut == "abrupt":
        writer.close()


async def _go_on(seen, say, writer):
    while say.cut == "drip":
        writer.write(_chunk(b": keep-alive\n\n" if seen.body.get("stream") else b" "))
        await asyncio.sleep(0.01)
    while say.cut == "endless":
        writer.write(_chunk(say.filler))
        await writer.drain()


def _chunk(piece):
    return b"%x\r\n%s\r\n" % (len(piece), piece)


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
