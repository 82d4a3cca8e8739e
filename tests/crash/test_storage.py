"""What a user of `App` sees when the store fails, and what is left afterwards."""

import asyncio
import os
import resource
import sqlite3
import sys
from contextlib import closing, contextmanager
from typing import Any

import pytest

from quoral import (
    Agent,
    App,
    Context,
    InputError,
    InvalidOutputError,
    Question,
    StepFailedError,
    StoreError,
    Workflow,
    action,
    start,
)
from quoral.journal.format import FORMAT_VERSION
from quoral.stores.sqlite import file
from quoral.testing import CallTool, ScriptedModel


@action
async def greet(name: str, ctx: Context) -> str:
    ctx.deps.runs.append("greet")
    return f"Hello, {name}."


@action
async def repeat(greeting: str, ctx: Context) -> list[str]:
    ctx.deps.runs.append("repeat")
    ctx.deps.mishap()
    return [greeting] * 50_000


@action
async def count(greetings: list[str], ctx: Context) -> int:
    ctx.deps.runs.append("count")
    return len(greetings)


greeter = Workflow("greeter", start(str).to(greet).to(repeat).to(count).finish(int))


class Office:
    """A store that holds one finished run, and a way to make something go wrong in the middle of the next."""

    def __init__(self, path):
        self.path = path
        self.runs = []
        self.mishap = lambda: None

    def app(self, **options):
        return App(store=f"sqlite:///{self.path}", deps=self, **options)

    def sql(self, statement, *parameters):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(statement, parameters).fetchall()

    async def check_whole(self):
        assert self.sql("PRAGMA integrity_check") == [("ok",)]
        async with self.app() as app:
            assert (await app.get("earlier")).output == 50_000


@pytest.fixture
async def office(tmp_path):
    office = Office(tmp_path / "quoral.db")
    async with office.app() as app:
        await app.execute(greeter, "Ada", id="earlier")
    office.runs.clear()
    return office


@contextmanager
def no_file_may_pass(size):
    """The system refuses the write, as on a full disk. Python ignores the signal that comes with that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def check_goes_on(app, office):
    office.mishap = lambda: None
    assert office.runs == ["greet", "repeat"]
    assert (await app.execute(greeter, "Bo", id="later")).output == 50_000
    assert office.runs == ["greet", "repeat", "repeat", "count"]


async def test_a_full_disk_interrupts_the_run_which_goes_on_once_there_is_room(office):
    async with office.app() as app:
        with no_file_may_pass(400_000), pytest.raises(StoreError, match=r"quoral\.db .*the disk is full"):
            await app.execute(greeter, "Bo", id="later")
        await check_goes_on(app, office)
    await office.check_whole()


async def test_a_locked_database_interrupts_the_run_which_goes_on_once_it_is_free(office, monkeypatch):
    monkeypatch.setattr(file, "BUSY_SECONDS", 0.2)
    async with office.app() as app:
        with closing(sqlite3.connect(office.path, isolation_level=None)) as intruder:
            office.mishap = lambda: intruder.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match=r"quoral\.db is locked"):
                await app.execute(greeter, "Bo", id="later")
        await check_goes_on(app, office)
    await office.check_whole()


async def test_a_corrupt_database_is_named_and_left_as_it_is(office):
    os.truncate(office.path, 6000)
    before = office.path.read_bytes()
    with pytest.raises(StoreError, match=r"quoral\.db is corrupt"):
        async with office.app() as app:
            await app.execute(greeter, "Bo")
    assert (office.path.read_bytes(), office.runs) == (before, [])


async def test_a_database_of_a_newer_format_is_refused_and_left_as_it_is(office):
    office.sql(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = office.path.read_bytes()
    with pytest.raises(StoreError, match=r"newer than this version of Quoral.*Upgrade"):
        async with office.app() as app:
            await app.execute(greeter, "Bo")
    assert (office.path.read_bytes(), office.runs) == (before, [])


@pytest.mark.parametrize("value", [object(), "\ud800"], ids=["object", "text"])
async def test_a_value_that_cannot_be_stored_fails_its_step_alone(office, value):
    @action
    async def careless(greeting: str) -> dict[str, Any]:
        return {"value": value}

    workflow = Workflow("careless", start(str).to(greet).to(careless).finish(dict[str, Any]))
    async with office.app() as app:
        with pytest.raises(InvalidOutputError, match="careless failed"):
            await app.execute(workflow, "Bo", id="later")
        with pytest.raises(InputError, match="does not fit echo"):
            await app.execute(Workflow("echo", start(dict[str, Any]).finish(dict[str, Any])), {"value": value})
        stored = await app.get("later")
    assert (stored.status, stored.trace[0].output) == ("failed", "Hello, Bo.")
    await office.check_whole()


async def test_a_record_that_names_an_undeclared_type_imports_and_calls_nothing(office):
    office.mishap = lambda: 1 / 0
    async with office.app() as app:
        with pytest.raises(StepFailedError):
            await app.execute(greeter, "Bo", id="later")
    renamed = "CAST(replace(CAST(events AS text), ?, ?) AS blob)"
    office.sql(f"UPDATE chunks SET events = {renamed}", "builtins:ZeroDivisionError", "tabnanny:NannyNag")
    async with office.app() as app:
        with pytest.raises(StepFailedError, match="division by zero") as caught:
            await app.execute(greeter, "Bo", id="later")
    assert "tabnanny:NannyNag" in caught.value.result.error_record.cause.classes
    assert "tabnanny" not in sys.modules


async def test_twice_the_turns_take_twice_the_bytes(tmp_path):
    async def look_up(page: int) -> str:
        return "text " * 200

    async def bytes_for(turns):
        office = Office(tmp_path / f"{turns}.db")
        reader = Agent("reader", input=str, output=str, instructions="Read.", tools=[look_up], max_turns=100)
        model = ScriptedModel({reader: [*(CallTool("look_up", page=page) for page in range(turns)), "Done."]})
        async with office.app(model=model) as app:
            await app.execute(Workflow("reading", start(str).to(reader).finish(str)), "a book")
        return office.sql("SELECT sum(length(events)) FROM chunks")[0][0]

    assert 1.8 < await bytes_for(40) / await bytes_for(20) < 2.1


async def test_a_worker_sets_a_corrupt_journal_aside_and_runs_the_others(office, caplog):
    asking = Workflow("asking", start(str).to(Question("go", input=str, output=bool)).finish(bool))
    async with office.app(workflows=[asking]) as app:
        for name in ("bad", "good"):
            await app.answer((await app.execute(asking, name, id=name)).pauses[0].id, True)
        office.sql(
            "UPDATE chunks SET events = x'7b' WHERE execution = (SELECT number FROM executions WHERE id = 'bad')"
        )
        worker = asyncio.create_task(app.serve())
        assert (await app.handle("good").result()).output is True
        worker.cancel()
    assert caplog.text.count("a record of execution 'bad' cannot be read") == 1


async def test_the_wait_for_a_lock_is_not_repeated_on_the_way_out(office, monkeypatch):
    monkeypatch.setattr(file, "BUSY_SECONDS", 0.6)
    with closing(file.connect(office.path)) as intruder, closing(file.connect(office.path)) as connection:
        intruder.execute("BEGIN IMMEDIATE")
        busy_timeout = file.BusyTimeout(connection)
        with pytest.raises(sqlite3.OperationalError), busy_timeout:
            connection.execute("BEGIN IMMEDIATE")
        with busy_timeout:
            assert connection.execute("PRAGMA busy_timeout").fetchall() == [(10,)]
        monkeypatch.setattr(file.time, "monotonic", lambda: float("inf"))
        with busy_timeout:
            monkeypatch.undo()
            assert connection.execute("PRAGMA busy_timeout").fetchall() == [(600,)]
