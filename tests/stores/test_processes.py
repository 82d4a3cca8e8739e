"""Leases between real processes."""

import asyncio
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest

from quoral.stores.address import store_at
from tests.support.writes import eventually

pytestmark = pytest.mark.parametrize(
    "address", ["sqlite", pytest.param("postgres", marks=pytest.mark.fleet)], indirect=True
)


@pytest.fixture
def start_owner(address):
    def start(lease):
        command = [sys.executable, "-m", "tests.stores.owner_process", address, str(lease)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes))
        stack.callback(process.kill)
        assert process.stdout.readline() == "owning\n"
        return process

    with ExitStack() as stack:
        yield start


def ask(process, line="write"):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def freeze_between_commits(process, address):
    if not address.startswith("sqlite"):
        return process.send_signal(signal.SIGSTOP)
    blocker = sqlite3.connect(address.removeprefix("sqlite:///"), isolation_level=None)
    blocker.execute("BEGIN IMMEDIATE")
    process.send_signal(signal.SIGSTOP)
    time.sleep(0.05)
    return blocker.close()


async def test_a_killed_owner_is_taken_over_long_before_its_lease_ends(start_owner, store, address):
    owner, is_sqlite = start_owner(600), address.startswith("sqlite")
    if is_sqlite:
        assert ask(owner, "fork") == "written"  # Its child outlives it.
    assert await store.claim("a") is None
    owner.kill()
    killed_at = time.monotonic()
    await eventually(lambda: store.claim_ready(["w"], now=0, limit=1))
    assert time.monotonic() - killed_at < (2 if is_sqlite else 5)


async def test_a_lease_outlives_a_blocked_event_loop_but_not_a_frozen_process(start_owner, store, address):
    owner = start_owner(1.5)
    await asyncio.sleep(2)
    assert await store.claim("a") is None
    assert ask(owner) == "written"
    freeze_between_commits(owner, address)
    claim = await eventually(lambda: store.claim("a"))
    owner.send_signal(signal.SIGCONT)
    assert ask(owner) == "LeaseLostError"
    assert await store.read("a") == claim.events


async def test_asking_whether_a_store_exists_does_not_create_it(address, new_owner):
    unopened = store_at(address, lease=timedelta(seconds=30))
    assert [await unopened.exists(), await unopened.exists()] == [False, False]
    await new_owner()
    assert await unopened.exists()


async def test_many_owners_can_create_the_store_at_once(new_owner):
    stores = await asyncio.gather(*(new_owner() for _ in range(8)))
    assert [await store.workflows() for store in stores] == [[]] * 8


async def test_watchers_are_called_although_nothing_happens(store):
    heard = []
    store.watch(heard.append)
    await eventually(lambda: asyncio.sleep(0, heard.count("mail") > 1 and heard.count("work") > 1))


async def test_a_forked_child_is_refused_until_it_reopens_and_nobody_loses_a_write(address, new_owner):
    command = [sys.executable, "-W", "ignore", "-m", "tests.stores.forking_process", address]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (0, "")
    journals = await (await new_owner()).read_many(["parent", "first", "second", "lost"])
    assert {id: len(events) for id, events in journals.items()} == {
        "parent": int(ran.stdout),
        "first": 2,
        "second": 2,
    }
