"""A file that is copied over an open store is noticed and left whole, and no checkpoint is taken for such a copy."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from quoral.stores.address import store_at
from quoral.stores.contract import StoreGoneError
from tests.support.writes import Pen, step

pytestmark = pytest.mark.parametrize("address", ["sqlite"], indirect=True)
CHECKPOINT = "PRAGMA wal_checkpoint(TRUNCATE)"


@pytest.fixture
def path(address):
    return Path(address.removeprefix("sqlite:///"))


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup.db"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def back_up(source, target):
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
        one.backup(other)


def copy(source, target):
    """From another process, because closing a file drops this one's locks on it."""
    subprocess.run(["cp", "-p", source, target], check=True)


async def open_store(path):
    await (store := store_at(f"sqlite:///{path}", lease=timedelta(seconds=30))).open()
    return store


async def fill(path, *ids):
    store = await open_store(path)
    await asyncio.gather(*(Pen.create(store, id, step()) for id in ids))
    await store.close()


async def assert_noticed(pen, path, backup, *stores):
    copy(backup, path)
    with pytest.raises(StoreGoneError, match="was overwritten"):
        await pen.write(step())
    for store in stores:
        with pytest.raises(StoreGoneError, match=r"was overwritten.*quoral\.db-wal-kept-"):
            await store.read("b")
        await store.close()
    assert path.read_bytes() == backup.read_bytes()
    assert [file.name.rpartition("-")[0] for file in path.parent.iterdir() if file != path] == ["quoral.db-wal-kept"]


@pytest.mark.parametrize("growth", [0, 100_000], ids=["equal", "smaller"])
async def test_a_copy_of_the_closed_store_is_noticed_and_is_the_store_after_a_restart(path, backup, new_owner, growth):
    await fill(path, "a")
    copy(path, backup)
    store, other = await new_owner(), await new_owner()
    if growth:
        run_sql(path, f"INSERT INTO flows VALUES ('large', zeroblob({growth})); {CHECKPOINT}")
    pen = await Pen.create(store, "b")
    assert (path.stat().st_size > backup.stat().st_size) == bool(growth)
    await assert_noticed(pen, path, backup, store, other)
    assert [row.id for row in await (await new_owner()).summaries()] == ["a"]


@pytest.mark.parametrize("size", [1, 200])
@pytest.mark.parametrize("is_clone", [False, True])
async def test_another_store_that_was_written_meanwhile_is_noticed(path, backup, new_owner, size, is_clone):
    await fill(path, "a")
    if is_clone:
        copy(path, backup)
    pen = await Pen.create(store := await new_owner(), "b")
    await fill(backup, *(f"e{n}" for n in range(size)))
    await Pen.create(other := await new_owner(), "c")
    await assert_noticed(pen, path, backup, store, other)
    assert len(await (await new_owner()).summaries(limit=500)) == size + is_clone


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("make", [back_up, lambda path, backup: run_sql(path, f"VACUUM INTO '{backup}'")])
async def test_a_backup_that_was_made_while_it_was_open_is_noticed(store, path, backup, make, is_checkpointed):
    pen = await Pen.create(store, "b")
    make(path, backup)
    if is_checkpointed:
        run_sql(path, CHECKPOINT)
    await pen.write(step())
    await assert_noticed(pen, path, backup, store)


async def test_the_file_as_it_was_one_checkpoint_ago_is_noticed(store, path, backup):
    pen = await Pen.create(store, "b")
    run_sql(path, CHECKPOINT)
    copy(path, backup)
    await pen.write(step())
    run_sql(path, CHECKPOINT)
    await pen.write(step())
    await assert_noticed(pen, path, backup, store)


@pytest.mark.parametrize("content", [b"", b"not a database" * 1000], ids=["empty", "text"])
async def test_a_file_that_is_no_database_is_noticed(store, path, backup, content):
    backup.write_bytes(content)
    await assert_noticed(await Pen.create(store, "b"), path, backup, store)


async def test_a_later_backup_is_noticed_before_the_first_write(path, backup, new_owner):
    await fill(path, "a")
    earlier = path.read_bytes()
    await fill(path, "b")
    copy(path, backup)
    path.write_bytes(earlier)
    store = await new_owner()
    copy(backup, path)
    with pytest.raises(StoreGoneError, match="was overwritten"):
        await Pen.create(store, "c")


async def test_closing_leaves_a_copy_whole_that_no_call_has_met(path, backup, new_owner):
    await fill(backup, "a")
    await Pen.create(store := await new_owner(), "b")
    copy(backup, path)
    await store.close()
    assert path.read_bytes() == backup.read_bytes()


async def test_the_kept_wal_gives_back_what_was_committed_since_a_recent_backup(store, path, backup, new_owner):
    await Pen.create(store, "a")
    back_up(path, backup)
    await assert_noticed(await Pen.create(store, "b"), path, backup, store)
    next(path.parent.glob("*-kept-*")).rename(f"{path}-wal")
    assert [row.id for row in await (await new_owner()).summaries()] == ["b", "a"]


async def test_what_sqlite_itself_does_to_the_file_is_not_a_copy(store, other, path, backup):
    pen = await Pen.create(store, "a")
    for script in ["ANALYZE", "VACUUM", "CREATE INDEX mine ON flows (shape)", "DROP INDEX mine", "SELECT 1"] * 2:
        run_sql(path, script)
        await pen.write(step())
        run_sql(path, CHECKPOINT)
        os.utime(path)
        assert await other.read("a")
    assert len(await other.read("a")) == 11


async def test_a_restore_through_sqlite_is_noticed_and_keeps_its_wal(path, backup, new_owner):
    await fill(path, "a")
    back_up(path, backup)
    pen = await Pen.create(store := await new_owner(), "b")
    back_up(backup, path)
    run_sql(path, CHECKPOINT)
    with pytest.raises(StoreGoneError, match="was restored from a backup"):
        await pen.write(step())
    await store.close()
    assert list(path.parent.iterdir()) == [path]
    assert [row.id for row in await (await new_owner()).summaries()] == ["a"]


async def test_a_folder_that_was_copied_with_its_wal_goes_on(store, path, tmp_path):
    await Pen.create(store, "a")
    moved = Path(shutil.copytree(path.parent, tmp_path / "moved")) / path.name
    copied = await open_store(moved)
    run_sql(moved, CHECKPOINT)
    await Pen.create(copied, "b")
    assert len(await copied.summaries()) == 2
    await copied.close()


async def test_checking_the_file_keeps_the_locks_on_it(store, path):
    await Pen.create(store, "a")
    visit = f"import sqlite3; c = sqlite3.connect({str(path)!r}); c.execute('SELECT * FROM flows'); c.close()"
    subprocess.run([sys.executable, "-c", visit], check=True)
    assert Path(f"{path}-wal").exists()


async def test_a_store_behind_a_symbolic_link_is_watched_too(path, backup, tmp_path):
    await fill(path, "a")
    copy(path, backup)
    (link := tmp_path / "link.db").symlink_to(path)
    store = await open_store(link)
    await assert_noticed(await Pen.create(store, "b"), path, backup, store)


async def test_a_backup_that_is_not_in_wal_mode_opens(path, backup):
    await fill(path, "a")
    run_sql(path, f"VACUUM INTO '{backup}'")
    await fill(backup, "b")
    with closing(sqlite3.connect(backup)) as connection:
        assert connection.execute("SELECT id FROM executions ORDER BY id").fetchall() == [("a",), ("b",)]


async def test_the_wal_is_looked_at_only_when_its_folder_has_changed(store, path, monkeypatch):
    pen, real, looks = await Pen.create(store, "a"), os.stat, []
    os.utime(path.parent, (1000, 1000))
    monkeypatch.setattr(os, "stat", lambda name, **options: looks.append(name) or real(name, **options))
    for _ in range(50):
        await pen.write(step())
    assert looks.count(f"{path}-wal") < 25
    os.unlink(f"{path}-wal")
    with pytest.raises(StoreGoneError, match="-wal was deleted"):
        await pen.write(step())


async def test_the_process_cannot_open_the_copy_until_it_has_closed_the_store(path, backup, new_owner):
    await fill(backup, "a")
    await Pen.create(store := await new_owner(), "b")
    copy(backup, path)
    with pytest.raises(StoreGoneError, match="was overwritten"):
        await new_owner()
    await store.close()
    assert [row.id for row in await (await new_owner()).summaries()] == ["a"]
