"""Budgets, provider limits and streams across real processes, one of which is killed with its calls open."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from quoral import BudgetExceededError
from tests.models.victim import SLOTS, app_on, start_tree
from tests.support.model_server import Say


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/q.db"


@pytest.fixture
def victim(store, server):
    command = [sys.executable, "-m", "tests.models.victim", store, server.url]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        yield process
        process.kill()


async def test_a_budget_a_provider_limit_and_a_stream_all_outlast_a_killed_process(server, store, victim):
    async def reply(seen):
        if victim.returncode is None:
            await seen.closed.wait()
        return Say("bug", output_tokens=100)

    server.replies = reply
    await server.has_seen(SLOTS)
    async with app_on(store, server.url) as app:
        handle, events = await start_tree(app), []
        async for event in handle.events():
            events.append(event)
            if victim.returncode is None and len(events) > 30:
                assert len(server.requests) == SLOTS
                victim.kill()
                await asyncio.to_thread(victim.wait)
        with pytest.raises(BudgetExceededError) as caught:
            await handle.result()

    result = caught.value.result
    assert server.peak == SLOTS < len(server.requests) <= 10
    assert result.spend.usd <= 1 and result.spend.is_estimated
    assert [event.data for event in events if event.execution_id == "tree" and event.sequence] == result.events
