import asyncio
from datetime import timedelta

import pytest

from quoral.core.errors import LeaseLostError
from quoral.stores.memory.database import MemoryDatabase
from quoral.stores.memory.store import MemoryStore
from quoral.testing import VirtualClock
from tests.support.writes import Pen, step


async def test_a_stalled_owner_keeps_what_nobody_claims_and_loses_the_rest():
    database = MemoryDatabase(clock := VirtualClock(autojump=False))
    stalled, other = (MemoryStore(database, lease=timedelta(seconds=30)) for _ in range(2))
    tasks, heard = asyncio.all_tasks(), []
    await stalled.open()
    await other.open()
    kept, lost = await Pen.create(stalled, "kept"), await Pen.create(stalled, "lost")
    other.watch(heard.append)
    stalled.stall()
    await clock.advance(timedelta(seconds=29))
    assert (await other.claim("lost"), heard) == (None, [])
    await clock.advance(timedelta(seconds=1))
    assert "work" in heard
    assert await other.claim("lost")
    stalled.revive()
    await kept.write(step())
    with pytest.raises(LeaseLostError):
        await lost.write(step())
    assert await other.claim("kept") is None
    assert asyncio.all_tasks() == tasks
