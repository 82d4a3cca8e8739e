"""Filters that keep a query from going through all that a store holds."""

import pytest
from msgspec import Raw

from quoral.journal.events import CancelRequested, ExecutionContinued, PauseAnswered
from quoral.stores.contract import Message, Release
from quoral.stores.sql import pauses
from tests.support.writes import Pen, question, started, stopped


def ids(rows):
    return [row.id for row in rows]


async def test_unfinished_executions_include_one_that_was_asked_to_retry(store):
    await Pen.create(store, "running")
    for id, status in (("paused", "paused"), ("finished", "finished"), ("failed", "failed"), ("retried", "failed")):
        await (await Pen.create(store, id)).stop(status)
    await store.post([Message("retried", "retry", ExecutionContinued(4.0, is_retry=True))])
    assert ids(await store.summaries(is_unfinished=True)) == ["retried", "paused", "running"]
    assert ids(await store.summaries(is_unfinished=True, before="retried", limit=1)) == ["paused"]
    assert ids(await store.summaries(is_unfinished=False)) == ["failed", "finished"]


@pytest.mark.parametrize("large_from", [1, 5000])
async def test_a_small_map_and_a_large_one_have_the_same_pauses(store, monkeypatch, large_from):
    monkeypatch.setattr(pauses, "MAX_COUNTED", large_from)
    for id, map_id in (("a", "m"), ("b", "other"), ("c", "m")):
        answered = PauseAnswered(3.0, "ask", id=f"{id}-2", answer=Raw(b"true"))
        start = started(map_id=map_id, tags={"row": id})
        await Pen.create(store, id, question(f"{id}-1"), question(f"{id}-2"), answered, start=start)
    assert ids(await store.pauses(now=0, map_id="m")) == ["a-1", "c-1"]
    assert ids(await store.pauses(now=0, map_id="m", tags={"row": "c"})) == ["c-1"]
    assert await store.count_pauses(now=0, map_id="m") == 2
    assert await store.count_pauses(now=0, map_id="m", after="a-1") == 1
    assert ids(await store.answered_pauses(limit=5, map_id="m")) == ["c-2", "a-2"]


async def test_those_that_only_wait_in_a_thread_are_listed(store):
    for id, thread in (("head", "t"), ("waits", "t"), ("cancelled", "t"), ("other", "u"), ("behind", "u")):
        start = started(thread=thread)
        pen = await Pen.create(store, id, start=start, journal=[start])
        if id not in ("head", "other"):
            await pen.write(stopped("queued"), release=Release(), journal=[start])
    await store.post([Message("cancelled", "cancel", CancelRequested(4.0))])
    assert await store.list_queued("t") == ["waits"]
