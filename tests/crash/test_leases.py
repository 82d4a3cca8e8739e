import asyncio
import os
import signal
import sqlite3
import time
from contextlib import closing

from quoral.journal.events import BranchEnded
from tests.crash.victim import app_in, half_done

SHORT_LEASE = 1


async def until(is_true):
    async with asyncio.timeout(30):
        while not await is_true():
            await asyncio.sleep(0.01)


def starts_of(yard, step):
    return [int(run.pid) for run in yard.runs() if run.path.endswith(step)]


async def start_half_done(yard, app, lease=30):
    """A process whose join holds one answer of two."""
    process = yard.spawn(half_done, 3, lease=lease)

    async def holds_one_answer():
        return starts_of(yard, "held_up") and any(isinstance(event, BranchEnded) for event in await app.store.read("3"))

    await until(holds_one_answer)
    return process


async def has_taken_over(yard):
    return os.getpid() in starts_of(yard, "held_up")


async def freeze_between_commits(process, folder):
    """A process that stops inside a commit keeps SQLite's write lock, which no lease can take from it."""
    while True:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        try:
            with closing(sqlite3.connect(folder / "quoral.db", timeout=0.2)) as connection:
                connection.execute("BEGIN IMMEDIATE")
            return
        except sqlite3.OperationalError:
            process.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.05)


async def test_an_answer_that_a_join_held_at_a_kill_is_neither_lost_nor_counted_twice(yard):
    async with app_in(yard.folder) as app:
        process = await start_half_done(yard, app)
        process.kill()
        process.wait()
        yard.release()
        result = await app.execute(half_done, 3, id="3")
    assert result.output == 9 + os.getpid()
    assert starts_of(yard, "square") == [process.pid]
    assert [event.index for event in result.events if isinstance(event, BranchEnded)] == [0, 1]


async def test_a_waiting_process_takes_over_from_a_dead_owner_within_two_seconds(yard):
    async with app_in(yard.folder) as app:
        process = await start_half_done(yard, app, lease=600)
        handle = await app.start(half_done, 3, id="3")
        await asyncio.sleep(0.2)
        assert not await has_taken_over(yard)
        process.kill()
        killed_at = time.monotonic()
        await until(lambda: has_taken_over(yard))
        assert time.monotonic() - killed_at < 2
        yard.release()
        assert (await handle.result()).output == 9 + os.getpid()


async def test_a_frozen_owner_loses_its_lease_and_can_write_nothing_afterwards(yard):
    async with app_in(yard.folder) as app:
        process = await start_half_done(yard, app, lease=SHORT_LEASE)
        await freeze_between_commits(process, yard.folder)
        handle = await app.start(half_done, 3, id="3")
        await until(lambda: has_taken_over(yard))
        yard.release()
        result = await handle.result()
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == f"3 {9 + os.getpid()}\n"
        assert process.wait() == 0
        assert await app.store.read("3") == list(result.events)
    assert starts_of(yard, "add") == [os.getpid()]


async def test_a_healthy_call_outlasts_the_lease_and_runs_once(yard):
    async with app_in(yard.folder) as app:
        process = await start_half_done(yard, app, lease=2 * SHORT_LEASE)
        handle = await app.start(half_done, 3, id="3")
        await asyncio.sleep(4.5 * SHORT_LEASE)
        yard.release()
        assert (await handle.result()).output == 9 + process.pid
    assert starts_of(yard, "held_up") == [process.pid]
