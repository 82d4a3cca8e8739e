"""`handle.events()`."""

import asyncio
import json

import pytest

from quoral import App, NotFoundError, Question, UsageError, Workflow, action, start
from quoral.app import listener
from quoral.testing import ScriptedModel
from tests.journal.viewed import SCRIPT, Score, app_with, family, good, panel, single


async def collect(stream):
    return [event async for event in stream]


def journals(stream):
    found = {}
    for event in stream:
        if event.sequence is not None:
            found.setdefault(event.execution_id, []).append(event.data)
            assert len(found[event.execution_id]) == event.sequence
    return found


async def test_a_listener_gets_the_whole_journal_in_order_with_labels():
    async with app_with(SCRIPT) as app:
        handle = await app.start(panel, "x")
        stream = await collect(handle.events())
        result = await handle.result()

    assert journals(stream) == {handle.id: result.events}
    verdicts = [(event.branch.name, event.data.verdict) for event in stream if event.type == "branch_ended"]
    assert verdicts == [("wild", "rejected"), ("good", "counted"), ("fine", "counted")]
    assert [event.step for event in stream if event.type == "step_finished"] == ["wild", "good", "fine"]
    assert json.loads(stream[-1].to_json())["data"]["output"] == [{"score": 7}, {"score": 8}]


async def test_each_chunk_of_two_copies_names_its_branch_copy_and_attempt():
    workflow = Workflow("w", start(str).parallel(good.times(2)).join().finish(list[Score]))
    async with app_with(SCRIPT) as app:
        handle = await app.start(workflow, "x")
        tokens = [event for event in await collect(handle.events()) if event.type == "token"]

    for copy in (1, 2):
        assert json.loads("".join(token.data.text for token in tokens if token.branch.copy_number == copy)) == {
            "score": 7
        }
    assert {(token.step, token.data.attempt) for token in tokens} == {("good", 1)}


@pytest.mark.parametrize("is_live", [True, False])
async def test_childrens_events_come_before_their_report_and_name_the_parents_branch(is_live):
    async with app_with(SCRIPT) as app:
        handle = await app.start(family, "x")
        if not is_live:
            await handle.result()
        stream = await collect(handle.events())
        result = await handle.result()

    assert journals(stream) == {member.id: member.events for member in result.tree}
    for copy, child in enumerate(result.children, 1):
        own = [place for place, event in enumerate(stream) if event.execution_id == child.id]
        (report,) = [at for at, e in enumerate(stream) if e.type == "child_reported" and e.branch.copy_number == copy]
        assert own[-1] < report and {stream[place].branch.copy_number for place in own} == {copy}


async def test_going_on_from_any_cursor_loses_nothing():
    async with app_with(SCRIPT) as app:
        handle = await app.start(family, "x")
        whole = [event for event in await collect(handle.events()) if event.sequence]
        for count, last in enumerate(whole, 1):
            rest = await collect(handle.events(after=str(last.cursor)))
            places = [(event.execution_id, event.sequence) for event in (*whole[:count], *rest)]
            own = [sequence for execution_id, sequence in places if execution_id == handle.id]

            assert len(set(places)) == len(whole) and own == sorted(set(own))


async def test_a_listener_that_falls_behind_loses_no_event_and_does_not_hold_up_the_run(monkeypatch):
    monkeypatch.setattr(listener, "MAX_QUEUED", 2)
    async with app_with(SCRIPT) as app:
        handle = await app.start(family, "x")
        stream = handle.events()
        first = await anext(stream)
        result = await handle.result()

        assert journals([first, *await collect(stream)]) == {member.id: member.events for member in result.tree}


async def test_a_listener_follows_a_run_that_another_app_owns(tmp_path):
    go = asyncio.Event()

    @action
    async def wait(text: str) -> str:
        await go.wait()
        return text

    child = Workflow("child", start(str).to(wait).finish(str))
    store = f"sqlite:///{tmp_path}/q.db"
    async with App(store=store) as owner, App(store=store) as other:
        handle, stream = await owner.start(Workflow("w", start(str).to(child).finish(str)), "x"), []
        async for event in other.handle(handle.id).events():
            stream.append(event)
            if event.step == "wait":
                go.set()

        assert journals(stream) == {member.id: member.events for member in (await handle.result()).tree}


async def test_the_stream_goes_on_while_a_child_works_on_another_instance(tmp_path):
    workflow = Workflow("w", start(str).to(single, placement="any_instance").finish(Score))
    options = {"store": f"sqlite:///{tmp_path}/q.db", "model": ScriptedModel({good: Score(score=7)})}
    async with App(**options) as owner, App(**options) as onlooker:
        handle = await owner.start(workflow, "x")
        stream = await collect(onlooker.handle(handle.id).events())

        assert journals(stream) == {member.id: member.events for member in (await handle.result()).tree}


async def test_the_stream_ends_at_a_pause_and_goes_on_after_the_answer():
    workflow = Workflow("w", start(str).to(Question("ok", input=str, output=bool)).to(good).finish(Score))
    async with app_with(SCRIPT) as app:
        before = await collect((await app.start(workflow, "x")).events())
        handle = await app.resume((await app.pauses())[0].id, True)
        after = await collect(handle.events(after=before[-1].cursor))

    assert (before[-1].data.status, after[-1].data.status) == ("paused", "finished")
    assert len(journals(before + after)) == 1


async def test_leaving_the_app_ends_the_stream_with_the_interruption():
    @action
    async def forever(text: str) -> str:
        return await asyncio.Future()

    async with App(store="memory") as app:
        stream = (await app.start(Workflow("w", start(str).to(forever).finish(str)), "x")).events()
        await anext(stream)

    assert (await collect(stream))[-1].data.status == "interrupted"


async def test_an_unknown_id_or_a_bad_cursor_is_refused():
    async with App(store="memory") as app:
        with pytest.raises(NotFoundError):
            await collect(app.handle("nope").events())
        with pytest.raises(UsageError, match="cursor"):
            await collect(app.handle("nope").events(after="soon"))
