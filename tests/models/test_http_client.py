"""The HTTP client that the SDKs are given, against a server that writes raw bytes."""

import asyncio
import json
import socket
import ssl
import subprocess
import threading
from contextlib import asynccontextmanager

import httpx2
import pytest

from quoral import ProviderAccessError, ProviderUnreachableError
from quoral.models.providers import transport
from quoral.models.providers.http_client import new_client
from tests.models.flows import alone, app_for, run, scorer

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@asynccontextmanager
async def serving(answer, tls=None):
    """The address of a server that runs `answer(reader, writer)` once for a connection, and the requests' heads."""
    heads = []

    async def serve(reader, writer):
        try:
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            await answer(reader, writer)
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


def says(reply):
    async def answer(reader, writer):
        writer.write(reply)

    return answer


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", path]
    names = ["-subj", "/CN=loopback", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", path], check=True, capture_output=True)
    return path


@pytest.fixture
def tls(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return context


@pytest.fixture(params=["http", "https"])
def either_tls(request, tls, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    return tls if request.param == "https" else None


async def test_a_certificate_that_nobody_trusts_is_a_failure_to_connect(tls):
    async with serving(says(OK), tls) as (url, heads), new_client() as client:
        with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await client.post(url)
    assert heads == []


async def test_a_refused_connection_is_a_failure_to_connect():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with new_client() as client:
            with pytest.raises(httpx2.ConnectError):
                await client.post(f"http://127.0.0.1:{unused.getsockname()[1]}")


async def test_the_environments_proxy_is_used(monkeypatch):
    async with serving(says(b"")) as (origin, direct), serving(says(OK)) as (proxy, heads):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        async with new_client() as client:
            assert (await client.post(f"{origin}/v1")).text == "ok"
    assert heads[0].startswith(f"POST {origin}/v1 ".encode()) and not direct


@pytest.mark.parametrize(
    "reply",
    [
        OK,
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.0 200 OK\r\n\r\nok",
        OK.replace(b"OK", b"OK\r\nx: " + b"y" * 50_000),
    ],
    ids=["plain", "interim", "ended by closing", "long header"],
)
async def test_a_response_is_read_and_the_address_is_sent_as_given(either_tls, reply):
    async with serving(says(reply), either_tls) as (url, heads), new_client() as client:
        assert (await client.post(f"{url}/a%2Fb?c=%3A")).text == "ok"
    assert heads[0].startswith(b"POST /a%2Fb?c=%3A HTTP/1.1")


@pytest.mark.parametrize("reply", [b"", b"SSH-2.0\r\n\r\n", OK[:-1], CHUNKED + b"zz\r\n"])
async def test_a_broken_response_may_have_been_billed_and_is_not_sent_again(reply):
    async with serving(says(reply)) as (url, heads), new_client() as client:
        with pytest.raises(httpx2.ReadError):
            await client.post(url)
    assert len(heads) == 1


@pytest.mark.parametrize("ending", [b"", b"no chunk\r\n"])
async def test_what_arrived_before_a_connection_broke_reaches_a_slow_reader(either_tls, ending, monkeypatch):
    monkeypatch.setattr(transport, "_CHECK_SECONDS", 0.01)
    has_begun, has_closed = asyncio.Event(), asyncio.Event()

    async def answer(reader, writer):
        writer.write(CHUNKED + b"3\r\na\n\n\r\n")
        await has_begun.wait()
        writer.write(b"3\r\nb\n\n\r\n")
        while ending and not received:
            await asyncio.sleep(0)
        writer.write(ending)
        writer.close()
        await writer.wait_closed()
        has_closed.set()

    received = b""
    async with serving(answer, either_tls) as (url, _), new_client() as client, client.stream("POST", url) as response:
        has_begun.set()
        if not ending:
            await has_closed.wait()
        for _ in range(10):
            await asyncio.sleep(0)
        with pytest.raises(httpx2.ReadError):
            async for chunk in response.aiter_bytes():
                received += chunk
    assert received == b"a\n\nb\n\n"


@pytest.mark.parametrize("sent", [b"", CHUNKED + b"3\r\na\n\n\r\n"], ids=["before the response", "within it"])
async def test_a_cancelled_request_hangs_up_and_leaves_no_task(either_tls, sent):
    has_asked, has_hung_up = asyncio.Event(), asyncio.Event()

    async def answer(reader, writer):
        writer.write(sent)
        has_asked.set()
        await reader.read()
        has_hung_up.set()

    async with serving(answer, either_tls) as (url, _), new_client() as client:
        asking = asyncio.create_task(client.post(url))
        await has_asked.wait()
        for _ in range(10):
            await asyncio.sleep(0)
        asking.cancel()
        await has_hung_up.wait()
        assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("quoral")]


@pytest.mark.parametrize("sent", [b"", CHUNKED], ids=["before the response", "within it"])
async def test_a_read_timeout_in_the_settings_holds(sent):
    async def answer(reader, writer):
        writer.write(sent)
        await reader.read()

    async with serving(answer) as (url, _), new_client() as client:
        with pytest.raises(httpx2.ReadTimeout):
            await client.post(url, timeout=httpx2.Timeout(None, read=0.02))


async def test_a_line_break_in_a_header_is_refused():
    async with serving(says(OK)) as (url, heads), new_client() as client:
        with pytest.raises(httpx2.LocalProtocolError):
            await client.post(url, headers={"authorization": "key\r\nx: y"})
    assert heads == []


async def test_a_body_larger_than_the_read_ahead_comes_whole_to_a_slow_reader(either_tls, monkeypatch):
    monkeypatch.setattr(transport, "_READ_AHEAD_BYTES", 1_000)
    body, received = b"".join(b"%d\n\n" % number for number in range(300_000)), b""
    reply = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    async with serving(says(reply), either_tls) as (url, _), new_client() as client, client.stream("POST", url) as got:
        async for chunk in got.aiter_bytes():
            received += chunk
            for _ in range(10):
                await asyncio.sleep(0)
    assert received == body


def replies(body, headers=b""):
    """Reads the request's body first, so that closing does not reset the connection."""

    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(b"HTTP/1.1 200 OK\r\n%bcontent-length: %d\r\n\r\n%b" % (headers, len(body), body))

    return answer


def completion(**choice):
    return json.dumps(
        {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}
    ).encode()


PARIS = completion(index=0, message={"role": "assistant", "content": "Paris"}, finish_reason="stop")
JSON = b"content-type: application/json\r\n"
ASK = alone(scorer(output=str))


async def test_an_agent_calls_over_tls_only_a_server_whose_certificate_is_trusted(tls, certificate, monkeypatch):
    async with serving(replies(PARIS, JSON), tls) as (url, heads):
        with pytest.raises(ProviderUnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            await run(ASK, f"m@{url}/v1")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with pytest.raises(ProviderUnreachableError, match="Hostname mismatch"):
            await run(ASK, f"m@{url.replace('127.0.0.1', 'localhost')}/v1")
        assert heads == []
        assert (await run(ASK, f"m@{url}/v1")).output == "Paris"
    assert isinstance(new_client()._transport, transport.AiohttpTransport)


async def test_a_connection_is_reused_unless_the_server_closed_it_while_the_loop_was_blocked(either_tls):
    may_close, has_closed = threading.Event(), threading.Event()

    def serve(listener):
        for requests in (2, 1):
            accepted, _ = listener.accept()
            connection = either_tls.wrap_socket(accepted, server_side=True) if either_tls else accepted
            with connection, connection.makefile("rb") as lines:
                for _ in range(requests):
                    while lines.readline().strip():
                        pass
                    connection.sendall(OK)
                may_close.wait(10)
            has_closed.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        url = f"{'https' if either_tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        (server := threading.Thread(target=serve, args=(listener,), daemon=True)).start()
        async with new_client() as client:
            assert [(await client.post(url)).text for _ in range(2)] == ["ok", "ok"]
            may_close.set()
            assert has_closed.wait(10)
            assert (await client.post(url)).text == "ok"
        server.join()


async def test_a_response_with_many_headers_is_read():
    async with serving(says(OK.replace(b"OK", b"OK" + b"\r\nx: y" * 400))) as (url, _), new_client() as client:
        assert (await client.post(url)).text == "ok"


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        (b"content-length: %d\r\n" % len(PARIS), "Duplicate Content-Length"),
        (b"transfer-encoding: chunked\r\n", "Content-Length can't be present with Transfer-Encoding"),
        (b"x: y\r\n" * 600, "Too many headers"),
    ],
    ids=["two lengths", "a length and chunks", "too many"],
)
async def test_headers_that_cannot_be_read_are_named_and_paid_for_once(headers, reason):
    async with serving(replies(PARIS, JSON + headers)) as (url, heads):
        with pytest.raises(ProviderAccessError, match=f"{reason}.*your own http_client") as caught:
            await run(ASK, f"m@{url}/v1")
    assert len(heads) == caught.value.result.spend.calls == 1


@pytest.mark.parametrize("thought", [["<think>", "Let", " me", "</think>"], ["<", "think", ">", "So", "</", "think>"]])
async def test_an_answer_that_arrives_with_its_think_tags_is_heard_in_its_pieces(thought):
    choices = [
        *({"delta": {"content": text}} for text in [*thought, "Paris", "."]),
        {"delta": {}, "finish_reason": "stop"},
    ]
    stream = b"".join(b"data: %b\n\n" % completion(index=0, **choice) for choice in choices)
    async with (
        serving(replies(stream, b"content-type: text/event-stream\r\n")) as (url, _),
        app_for(f"m@{url}/v1") as app,
    ):
        handle = await app.start(ASK, "cv")
        assert [event.data.text async for event in handle.events() if event.type == "token"][-2:] == ["Paris", "."]
