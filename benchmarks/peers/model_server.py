"""A loopback Chat Completions server that gives one fixed answer at once, in a process of its own."""

import asyncio
import json
import multiprocessing
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from benchmarks.peers.common import MODEL, TEXT

ANSWER = json.dumps({"n": 1, "text": TEXT})
STREAM_PIECES = 8
PACE_SECONDS = 0.001
USAGE = {"prompt_tokens": 90, "completion_tokens": 60, "total_tokens": 150}
ENVELOPE = {"id": "chatcmpl-1", "created": 1, "model": MODEL}


def _http(content_type: str, body: str) -> bytes:
    return f"HTTP/1.1 200 OK\r\ncontent-type: {content_type}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


def _whole() -> bytes:
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": ANSWER}}
    body = ENVELOPE | {"object": "chat.completion", "choices": [choice], "usage": USAGE}
    return _http("application/json", json.dumps(body))


def _streamed() -> bytes:
    size = len(ANSWER) // STREAM_PIECES + 1
    deltas = [{"role": "assistant", "content": ANSWER[at : at + size]} for at in range(0, len(ANSWER), size)]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}, {"choices": [], "usage": USAGE}]
    lines = [json.dumps(ENVELOPE | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return _http("text/event-stream", "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"]))


async def _serve(listener: socket.socket, is_paced: bool) -> None:
    whole, streamed = _whole(), _streamed()
    *early, last = re.split(rb"(?<=\n\n)(?=data)", streamed) if is_paced else [streamed]

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                is_streamed = json.loads(body).get("stream")
                for event in early if is_streamed else ():
                    writer.write(event)
                    await asyncio.sleep(PACE_SECONDS)
                writer.write(last if is_streamed else whole)
        writer.close()

    await (await asyncio.start_server(answer, sock=listener, backlog=4096)).serve_forever()


def _main(listener: socket.socket, is_paced: bool) -> None:
    asyncio.run(_serve(listener, is_paced))


@contextmanager
def model_server(*, is_paced: bool = False) -> Iterator[str]:
    """Gives the server's base address. A paced server sends a stream's events one by one, and any other all at once."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_main, args=(listener, is_paced), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            process.kill()
            process.join()
