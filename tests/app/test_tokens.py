"""Token streams: the text so far, offsets, and listeners in other processes."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

import pytest
from pydantic_ai.models.function import FunctionModel

from quoral import Agent, App, Question, Workflow, start
from quoral.app import listener
from quoral.app.app import open_host
from tests.support.servers import Postgres, shared

writer = Agent("writer", instructions="Write.", input=str, output=str)
essay = Workflow("essay", start(str).to(writer).finish(str))


class Dictation:
    """A model that streams what the test says."""

    def __init__(self):
        self._pieces = asyncio.Queue()
        self.model = FunctionModel(stream_function=self._stream)

    async def _stream(self, *_):
        while (piece := await self._pieces.get()) is not None:
            yield piece
            self._pieces.task_done()

    async def say(self, *pieces):
        for piece in pieces:
            self._pieces.put_nowait(piece)
        await self._pieces.join()

    def end(self, *pieces):
        for piece in (*pieces, None):
            self._pieces.put_nowait(piece)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.fleet)])
def address(request, tmp_path):
    return shared(Postgres).fresh_address() if request.param == "postgres" else f"sqlite:///{tmp_path}/q.db"


@pytest.fixture(params=["own", "other"])
def apps(request, address):
    """Opens the app that runs, and the one that listens."""

    @asynccontextmanager
    async def open_both(model):
        async with App(store=address, model=model) as owner, App(store=address) as other:
            yield owner, owner if request.param == "own" else other

    return open_both


async def next_token(stream):
    async for event in stream:
        if event.type == "token":
            return event
    raise AssertionError("the stream ended without a token")


async def text_of(stream, text=""):
    """Put the rest of the tokens together, each of which must begin where the last one ended."""
    has_ended = False
    async for event in stream:
        has_ended |= event.type == "call_ended"
        if event.type == "token":
            assert event.data.offset == len(text) and not has_ended
            text += event.data.text
    return text


async def test_a_late_listener_gets_the_text_so_far_and_then_every_token_to_the_last(apps):
    model = Dictation()
    async with apps(model.model) as (owner, onlooker):
        handle = await owner.start(essay, "x")
        await model.say("Żółć ", "🙂 ", "one ")
        stream = onlooker.handle(handle.id).events()
        first = await next_token(stream)
        await model.say("two ")
        second = await next_token(stream)
        model.end("three ", "four")

        assert (first.data.offset, first.data.text, first.step) == (0, "Żółć 🙂 one ", "writer")
        assert (second.data.offset, second.data.text) == (11, "two ")
        assert await text_of(stream, "Żółć 🙂 one two ") == (await handle.result()).output


async def test_a_listener_that_reconnects_loses_no_token(apps):
    model = Dictation()
    async with apps(model.model) as (owner, onlooker):
        handle = await owner.start(essay, "x")
        await model.say("seen ")
        stream = onlooker.handle(handle.id).events()
        last = await next_token(stream)
        await stream.aclose()
        await model.say("missed ")
        stream = onlooker.handle(handle.id).events(after=last.cursor)
        first = await next_token(stream)
        model.end("end")

        assert first.data.offset == 0
        assert await text_of(stream, first.data.text) == "seen missed end"


async def test_a_listener_that_falls_behind_loses_no_token(apps, monkeypatch):
    monkeypatch.setattr(listener, "MAX_QUEUED", 1)
    model = Dictation()
    async with apps(model.model) as (owner, onlooker):
        handle = await owner.start(essay, "x")
        await model.say("a")
        stream = onlooker.handle(handle.id).events()
        await next_token(stream)
        model.end(*"b" * 200)
        await handle.result()

        assert await text_of(stream, "a") == "a" + "b" * 200


async def test_two_listeners_in_another_process_each_get_the_text_once(address):
    model = Dictation()
    async with App(store=address, model=model.model) as owner, App(store=address) as other:
        handle = await owner.start(essay, "x")
        await model.say("a")
        early, late = other.handle(handle.id).events(), other.handle(handle.id).events()
        await next_token(early)
        await model.say("b")
        first = await next_token(late)
        model.end("c")

        assert await asyncio.gather(text_of(early, "a"), text_of(late, first.data.text)) == ["abc", "abc"]


async def test_a_worker_streams_a_call_for_a_listener_elsewhere(address):
    model, stop = Dictation(), asyncio.Event()
    asked = Workflow("asked", start(str).to(Question("go", input=str, output=str)).to(writer).finish(str))
    async with App(store=address, model=model.model, workflows=[asked]) as worker, App(store=address) as web:
        paused = await worker.execute(asked, "x")
        await web.answer(paused.pauses[0].id, "yes")
        reading = asyncio.create_task(text_of(web.handle(paused.id).events()))
        while not open_host(worker).broadcast.has_listeners(paused.id):
            await asyncio.sleep(0.01)
        serving = asyncio.create_task(worker.serve(stop=stop))
        model.end("from ", "afar")

        assert await reading == "from afar"
        stop.set()
        await serving


@pytest.mark.parametrize("has_own_listener", [False, True])
async def test_without_a_listener_elsewhere_no_token_is_written_and_none_outlives_its_call(
    has_own_listener, tmp_path, monkeypatch
):
    model = Dictation()
    async with App(store=f"sqlite:///{tmp_path}/q.db", model=model.model) as app:
        writes = []
        for name in ("publish", "subscribe", "sweep"):
            monkeypatch.setattr(app.store.tokens, name, lambda *arguments: writes.append(arguments))
        handle = await app.start(essay, "x")
        await model.say("a")
        stream = handle.events()
        if has_own_listener:
            await next_token(stream)
        model.end("b")
        await handle.result()
        await stream.aclose()

        assert writes == []
        assert not open_host(app).broadcast.is_active


async def test_relayed_tokens_share_writes_that_skip_the_disk_and_are_deleted_afterwards(tmp_path):
    model, address = Dictation(), f"sqlite:///{tmp_path}/q.db"

    def rows(table):
        with closing(sqlite3.connect(tmp_path / "q.db")) as connection:
            return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    async with App(store=address, model=model.model) as owner, App(store=address) as other:
        handle = await owner.start(essay, "x")
        await model.say("a")
        stream = other.handle(handle.id).events()
        await next_token(stream)
        model.end(*"b" * 1000)
        await handle.result()

        assert 0 < rows("tokens") < 100
        assert await owner.store._fetch("PRAGMA synchronous") == [(1,)]
        assert len(await text_of(stream, "a")) == 1001
    assert (rows("tokens"), rows("subscriptions")) == (0, 0)
