"""What the studio does while time passes: owners that do not respond, deadlines nobody applies, and garbage."""

import asyncio
import gc
import weakref

import httpx2

from quoral import App, Question, StoreError, Workflow, hours, start
from quoral.studio.server import Studio
from quoral.web.listening import listen
from tests.studio.pages import follow, links, words
from tests.studio.samples import confirm, numbers

ask = Question("ask", input=str, output=bool)
timed = Workflow("timed", start(int).to(numbers).for_each(ask).join_quorum(min=1, deadline=hours(1)).finish(list[bool]))


async def test_a_slow_cancel_answers_at_once_and_is_seen_through(client, run, viewer, monkeypatch):
    await run(confirm, "Go?")
    responds, cancel = asyncio.Event(), viewer.cancel
    ended = asyncio.Event()

    async def cancel_when_the_owner_responds(id):
        await responds.wait()
        await cancel(id)
        ended.set()

    monkeypatch.setattr(viewer, "cancel", cancel_when_the_owner_responds)
    assert "Cancelling. It ends when its owner responds" in words(await client.post("cancel?id=run"))
    responds.set()
    await ended.wait()
    page = words(await client.get("execution?id=run"))
    assert "confirm run cancelled" in page
    assert "Cancelling" not in page


async def test_a_failed_cancel_says_why_and_can_be_tried_again(client, run, viewer, monkeypatch):
    async def refuse(id):
        raise StoreError("the store is locked")

    await run(confirm, "Go?")
    with monkeypatch.context() as patch:
        patch.setattr(viewer, "cancel", refuse)
        assert "Cancelling failed: the store is locked" in words(await client.post("cancel?id=run"))
    assert "Cancelling failed" not in words(await client.post("cancel?id=run"))


async def test_pauses_under_a_passed_deadline_are_left_out_and_none_shows_twice(client, run, viewer):
    late = await run(Workflow("parent", start(int).parallel(timed).join().finish(list[bool])), 30, id="late")
    await run(Workflow("many", start(int).to(numbers).for_each(ask).join().finish(list[bool])), 60)
    await viewer.clock.advance(hours(2))
    first = await client.get("inbox")
    second = await follow(client, first, "Newer")
    assert [page.text.count("<tr data-key") for page in (first, second)] == [50, 10]
    assert "Newer" not in links(second)
    assert "This pause is closed" in words(await client.get("pause", params={"id": late.pauses[0].id}))


async def test_the_page_of_a_withdrawn_pause_says_why(client, run, viewer):
    [pause] = (await run(confirm, "Go?")).pauses
    await viewer.cancel("run")
    page = words(await client.get("pause", params={"id": pause.id}))
    assert "it was withdrawn when the execution" in page and "was cancelled" in page


async def test_a_few_objects_of_garbage_are_collected_after_a_request(address):
    class Cycle:
        def __init__(self):
            self.itself = self

    async with App(store=address) as app, httpx2.AsyncClient(trust_env=False, timeout=60) as browser:
        studio, freed = Studio(app, listen(0)), asyncio.Event()
        serving = asyncio.create_task(studio.serve())
        collector = asyncio.create_task(studio.collect_garbage_between_requests())
        try:
            await browser.get(studio.address)
            weakref.finalize(Cycle(), freed.set)
            await browser.get(studio.address)
            await asyncio.wait_for(freed.wait(), 30)
        finally:
            collector.cancel()
            studio.stop()
            await serving
    assert gc.isenabled()
