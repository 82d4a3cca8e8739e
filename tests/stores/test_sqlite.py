import asyncio
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from quoral import App, Workflow, start
from quoral.core.errors import StoreError
from quoral.journal.events import StepNoted
from quoral.journal.format import FORMAT_VERSION
from quoral.stores.contract import StoreGoneError
from quoral.stores.sql import schema
from quoral.stores.sqlite import file, writer
from tests.support.writes import Pen, child, started, step

pytestmark = pytest.mark.parametrize("address", ["sqlite"], indirect=True)


@pytest.fixture
def path(address):
    return Path(address.removeprefix("sqlite:///"))


@pytest.fixture
async def stored(new_owner):
    """A closed store that holds the execution `a`."""
    store = await new_owner()
    await Pen.create(store, "a", step())
    await store.close()


def run_sql(path, script):
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def writers_connection(store):
    return store._database._writer._connection


async def test_a_commit_waits_for_the_disk(store):
    settings = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
    assert writers_connection(store).execute(settings).fetchall() == [("wal", 2)]
    assert writers_connection(store).execute("PRAGMA fullfsync").fetchall() == [(1,)]


async def test_its_files_are_private_and_only_the_database_is_left(store, path):
    await Pen.create(store, "a")
    assert {stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()} == {0o600}
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    await store.read("a")
    await store.close()
    assert list(path.parent.iterdir()) == [path]


async def test_the_next_owner_clears_up_after_one_that_never_closed(address, path, new_owner):
    command = [sys.executable, "-m", "tests.stores.owner_process", address, "600"]
    subprocess.run(command, cwd=Path(__file__).parents[2], input=b"", capture_output=True, check=True)
    store = await new_owner()
    assert (await store.summary("a")).status == "interrupted"
    await store.close()
    assert list(path.parent.iterdir()) == [path]


async def test_a_full_disk_gives_a_clear_error_and_loses_nothing(store):
    pen = await Pen.create(store, "a", step())
    writers_connection(store).execute("PRAGMA max_page_count = 1").fetchall()
    with pytest.raises(StoreError, match="the disk is full"):
        await pen.write(step("x" * 100_000))
    assert await store.read("a") == [started(), step()]
    writers_connection(store).execute("PRAGMA max_page_count = 100000").fetchall()
    await pen.write(step("x" * 100_000))


async def test_a_locked_store_can_be_read_and_refuses_writes_until_it_is_free(stored, path, new_owner, monkeypatch):
    monkeypatch.setattr(file, "BUSY_SECONDS", 0.05)
    with closing(sqlite3.connect(path, isolation_level=None)) as blocker:
        blocker.execute("BEGIN EXCLUSIVE")
        store = await new_owner()
        assert await store.read("a") == [started(), step()]
        with pytest.raises(StoreError, match="is locked"):
            await Pen.create(store, "b")
    await Pen.create(store, "b")


async def test_reads_do_not_queue_behind_a_write(store, path):
    pen = await Pen.create(store, "a")
    with closing(sqlite3.connect(path, isolation_level=None)) as blocker:
        blocker.execute("BEGIN EXCLUSIVE")
        writing = asyncio.create_task(pen.write(step()))
        assert await store.read("a") == [started()]
        assert store.is_busy()
    await writing


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("Dear diary. " * 100), "not a SQLite database"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "is corrupt"),
        (lambda path: run_sql(path, f"PRAGMA user_version = {FORMAT_VERSION + 1}"), "newer.*Upgrade Quoral"),
        (lambda path: (path.unlink(), run_sql(path, "CREATE TABLE customers (name)")), "not a Quoral store"),
    ],
)
async def test_a_file_that_cannot_be_used_is_named_and_left_as_it_is(stored, path, new_owner, spoil, message):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message) as caught:
        await new_owner()
    assert str(path) in str(caught.value)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


async def test_a_folder_in_place_of_the_file_gives_a_clear_error(path, new_owner):
    path.mkdir(parents=True)
    with pytest.raises(StoreError, match="must be a file"):
        await new_owner()


async def test_a_record_that_names_an_unknown_type_is_only_reported(stored, path, new_owner):
    run_sql(path, """UPDATE chunks SET events = CAST('[{"type":"this.s","at":1}]' AS blob)""")
    with pytest.raises(StoreError, match="corrupt: a record of execution 'a'"):
        await (await new_owner()).read("a")
    assert "this" not in sys.modules


async def test_a_value_that_cannot_be_stored_fails_its_own_write_alone(store):
    events = step(), StepNoted(1.0, "step", {"socket": object()}), step()
    writes = [*(Pen.create(store, f"e{n}", event) for n, event in enumerate(events)), Pen.create(store, "\ud800")]
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert [isinstance(outcome, StoreError) for outcome in outcomes] == [False, True, False, True]


async def test_an_older_format_is_migrated_whole_or_not_at_all(stored, path, new_owner, monkeypatch):
    def release_next_format(*statements):
        monkeypatch.setattr(schema, "MIGRATIONS", (*current, statements))
        for module in (schema, file):
            monkeypatch.setattr(module, "FORMAT_VERSION", FORMAT_VERSION + 1)

    current, add_column = schema.MIGRATIONS, "ALTER TABLE executions ADD COLUMN label text"
    assert len(current) == FORMAT_VERSION
    release_next_format(add_column, "not SQL")
    with pytest.raises(StoreError):
        await new_owner()
    release_next_format(add_column)
    for _ in range(2):
        assert await (await new_owner()).read("a") == [started(), step()]
    run_sql(path, "SELECT label FROM executions")


async def test_writes_that_wait_together_share_a_commit(store):
    commits, commit = [], store._database.commit
    store._database.commit = lambda *batch: (commits.append(batch), commit(*batch))
    await asyncio.gather(*(Pen.create(store, f"e{n}") for n in range(100)))
    assert len(commits) <= 3


async def test_a_batch_keeps_to_the_variable_limit_of_an_old_build(new_owner, monkeypatch):
    def connect(*arguments, real=file.connect, **options):
        connection = real(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(file, "connect", connect)
    store = await new_owner()
    await Pen.create(store, "a", children=[child(f"c{n}", "a") for n in range(200)])
    assert len(await store.summaries(with_children=True, limit=500)) == 201


@pytest.mark.parametrize("suffix", ["", "-wal"])
async def test_no_write_or_read_succeeds_once_a_file_is_deleted(store, path, suffix):
    pen = await Pen.create(store, "a")
    Path(f"{path}{suffix}").unlink()
    for call in (pen.write(step()), store.read("a")):
        with pytest.raises(StoreGoneError, match=rf"quoral\.db{suffix} was deleted"):
            await call


async def test_a_write_in_flight_fails_if_the_store_is_deleted(store, path):
    pen = await Pen.create(store, "a")
    with closing(sqlite3.connect(path, isolation_level=None)) as blocker:
        blocker.execute("BEGIN EXCLUSIVE")
        writing = asyncio.create_task(pen.write(step()))
        await asyncio.sleep(0)
        shutil.rmtree(path.parent)
    with pytest.raises(StoreGoneError):
        await writing
    await store.close()
    assert not path.parent.exists()


async def test_a_backup_that_replaces_the_open_file_is_noticed_and_stays_as_it_was(stored, path, new_owner):
    backup = Path(shutil.copy(path, path.with_name("backup")))
    store = await new_owner()
    pen = await Pen.create(store, "b")
    backup.replace(path)
    with pytest.raises(StoreGoneError, match="was replaced"):
        await pen.write(step())
    await store.close()
    assert [row.id for row in await (await new_owner()).summaries()] == ["a"]


def run_and_checkpoint(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"{script}; PRAGMA wal_checkpoint(TRUNCATE)")


GROW = "INSERT INTO flows VALUES ('large', zeroblob(100000))"


async def test_a_store_that_is_vacuumed_while_it_is_open_goes_on(store, path):
    for name in "ab":
        run_and_checkpoint(path, GROW)
        pen, size = await Pen.create(store, name), path.stat().st_size
        run_and_checkpoint(path, "DELETE FROM flows WHERE digest = 'large'; VACUUM")
        await pen.write(step())
        assert path.stat().st_size < size
        assert len(await store.read(name)) == 2


async def test_a_worker_stops_when_its_store_is_deleted(address, path):
    async with App(store=address, workflows=[Workflow("echo", start(str).finish(str))]) as app:
        shutil.rmtree(path.parent)
        with pytest.raises(StoreError, match="was deleted"):
            await app.serve()


async def test_a_large_commit_begins_while_the_event_loop_is_still_busy(store, monkeypatch):
    monkeypatch.setattr(writer, "HANDOVER_SECONDS", 30)
    pen = await Pen.create(store, "a")
    writing = asyncio.create_task(pen.write(step(), children=[child(f"c{n}", "a") for n in range(20)]))
    await asyncio.sleep(0)
    assert store.is_busy() and store._database._writer._batches.empty()
    await writing
