"""A large execution is read once for all its pages, and never shown as it was."""

import asyncio

import pytest

from quoral import App, Question, Workflow, action, start
from quoral.studio import recent
from quoral.studio.recent import RecentResults

child = Workflow("child", start(int).to(Question("approve", input=int, output=bool)).finish(bool))
parent = Workflow("parent", start(list[int]).for_each(child).join().finish(list[bool]))


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch):
    monkeypatch.setattr(recent, "FEWEST_EVENTS", 1)


@pytest.fixture
def read(viewer):
    results = RecentResults(viewer.store)

    async def read(id):
        return await results.read(await viewer.store.summary(id))

    return read


async def test_the_pages_of_a_large_execution_read_its_children_once(run, client, viewer, monkeypatch):
    await run(parent, [1, 2])
    reads, read_many = [], viewer.store.read_many
    monkeypatch.setattr(viewer.store, "read_many", lambda ids: reads.append(ids) or read_many(ids))
    for page in ("execution?", "launch?path=for_each&", "steps?", "step?path=for_each/1/child&"):
        assert (await client.get(f"{page}id=run")).status_code == 200
    assert len(reads) == 1


async def test_an_answer_deep_in_a_kept_tree_shows(run, read, address):
    first, second = (await run(parent, [1, 2])).pauses
    assert await read("run") is await read("run")
    async with App(store=address, workflows=[parent]) as app:
        await (await app.resume(first.id, True)).result()
        assert [pause.id for pause in (await read("run")).pauses] == [second.id]
        await app.cancel("run")
    assert [member.status for member in (await read("run")).tree] == ["cancelled", "finished", "cancelled"]


async def test_a_running_tree_is_read_each_time(read, address):
    began, may_end = asyncio.Event(), asyncio.Event()

    @action
    async def wait(number: int) -> int:
        began.set()
        await may_end.wait()
        return number

    async with App(store=address) as app:
        handle = await app.start(Workflow("slow", start(int).to(wait).finish(int)), 1, id="run")
        await began.wait()
        assert await read("run") is not await read("run")
        may_end.set()
        await handle.result()
    assert (await read("run")).output == 1


async def test_only_the_last_few_are_kept(run, read):
    ids = [f"run-{number}" for number in range(recent.MOST_KEPT + 1)]
    for id in ids:
        await run(child, 1, id)
    first, *_, last = [await read(id) for id in ids]
    assert await read(ids[-1]) is last
    assert await read(ids[0]) is not first


@pytest.mark.parametrize("viewed", ["top", "parent"])
async def test_a_cancelled_grandchild_shows_at_each_level_above_it(run, read, address, viewed):
    top = Workflow("top", start(list[int]).to(parent).finish(list[bool]))
    ids = {member.workflow: member.id for member in (await run(top, [1, 2])).walk()}
    await read(ids[viewed])
    async with App(store=address, workflows=[top]) as app:
        await app.cancel(ids["child"])
    assert {member.id: member.status for member in (await read(ids[viewed])).walk()}[ids["child"]] == "cancelled"
