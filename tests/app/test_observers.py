import asyncio
import threading

import pytest

from quoral import App, Observer, Question, Workflow, start
from quoral.app import broadcast, observers
from quoral.stores.memory.store import MemoryStore
from tests.journal.viewed import SCRIPT, Score, app_with, family, good, panel


async def test_plain_and_async_observers_get_every_event_of_the_tree_once():
    plain, awaited, returned = [], [], []

    async def keep(event, into=awaited):
        await asyncio.sleep(0)
        into.append(event)

    async with app_with(SCRIPT, observers=[plain.append, keep, lambda event: keep(event, returned)]) as app:
        result = await app.execute(family, "x")

    assert plain == awaited == returned
    for member in result.tree:
        assert [event.data for event in plain if event.execution_id == member.id] == member.events


async def test_the_hooks_fire_for_a_quorum_and_for_dropped_items_but_not_for_a_plain_join():
    heard = []

    class Audit(Observer):
        def on_quorum_decided(self, event):
            heard.append((event.workflow, event.data.is_reached, event.data.answers))

        async def on_launch_items_truncated(self, event):
            heard.append((event.data.kept, event.data.dropped))

    capped = Workflow("capped", start(list[str]).for_each(good, max_items=1).join().finish(list[Score]))
    async with app_with(SCRIPT, observers=[Audit()]) as app:
        await app.execute(panel, "x")
        await app.execute(capped, ["a", "b", "c"])

    assert heard == [("panel", True, (1, 2)), (1, 2)]


async def test_a_continued_execution_announces_only_what_is_new_and_still_labels_it():
    seen, ask = [], Question("ok", input=str, output=bool)
    workflow = Workflow("w", start(str).parallel(ask).join().finish(list[bool]))
    async with app_with(observers=[seen.append]) as app:
        paused = await app.execute(workflow, "x")
        result = await (await app.resume(paused.pauses[0].id, True)).result()

    assert [event.data for event in seen] == result.events
    assert [(event.step, event.branch.name) for event in seen if event.type == "step_finished"] == [("ok", "ok")]


@pytest.mark.parametrize("error", [ValueError("broken"), SystemExit(1), asyncio.CancelledError()])
async def test_a_failing_observer_fails_neither_the_run_nor_its_own_later_calls(error, caplog):
    calls = []

    def fail(event):
        calls.append(event)
        raise error

    async def fail_later(event):
        fail(event)

    async with app_with(SCRIPT, observers=[fail, fail_later]) as app:
        result = await app.execute(panel, "x")

    assert result.status == "finished" and len(calls) == 2 * len(result.events)
    assert len(caplog.records) == 20


async def test_a_stuck_observer_stalls_nothing_and_its_backlog_is_bounded(monkeypatch, caplog):
    monkeypatch.setattr(broadcast, "DRAIN_SECONDS", 0.05)
    monkeypatch.setattr(observers, "MAX_BACKLOG", 5)
    release = threading.Event()

    async def hang(event):
        await asyncio.Future()

    async with app_with(SCRIPT, observers=[lambda event: release.wait(), hang]) as app:
        result = await app.execute(panel, "x")
    release.set()

    assert result.status == "finished"
    assert caplog.text.count("misses new ones") == caplog.text.count("had not caught up") == 2


def test_an_app_can_be_opened_again_with_its_observers():
    seen = []
    app = app_with(SCRIPT, observers=[seen.append])

    results = app.execute_sync(panel, "x"), app.execute_sync(panel, "y")

    assert len(seen) == sum(len(result.events) for result in results)


def test_the_engine_skips_a_broadcast_that_nobody_hears():
    idle = broadcast.Broadcast(MemoryStore())
    idle.start()

    assert not idle.is_active


def test_a_class_in_place_of_an_observer_is_refused():
    with pytest.raises(TypeError, match="instances of Observer"):
        App(store="memory", observers=[Observer])
