"""Many callers wait in one thread."""

import asyncio

import pytest

from quoral import App, ExecutionCancelledError, Question, Workflow, action, start


@action
async def same(number: int) -> int:
    return number


turn = Workflow("turn", start(int).to(same).finish(int))
asking = Workflow("asking", start(int).to(Question("go", input=int, output=int)).finish(int))


@pytest.fixture
async def app(tmp_path):
    async with App(store=f"sqlite:///{tmp_path}/quoral.db") as app:
        yield app


async def test_a_queue_costs_a_few_reads_for_each_execution(app, monkeypatch):
    reads, summary = [], app.store.summary
    monkeypatch.setattr(app.store, "summary", lambda id: reads.append(id) or summary(id))
    results = await asyncio.gather(*(app.execute(turn, number, thread="t") for number in range(60)))
    assert [result.output for result in results] == list(range(60))
    assert len(reads) < 60 * 20


async def test_a_caller_far_back_hears_of_its_cancellation_and_the_rest_go_on(app):
    (pause,) = (await app.execute(asking, 0, thread="t")).pauses
    handles = [await app.start(turn, number, thread="t") for number in range(5)]
    async with App(store=app.store.address) as other:
        for handle in (handles[3], handles[0]):
            waiting = asyncio.create_task(handle.result())
            await other.cancel(handle.id)
            with pytest.raises(ExecutionCancelledError):
                await waiting
    await app.resume(pause.id, 1)
    assert [(await handles[number].result()).output for number in (4, 2, 1)] == [4, 2, 1]


async def test_closing_the_app_ends_every_wait():
    async with App(store="memory") as app:
        await app.execute(asking, 0, thread="t")
        handles = [await app.start(turn, number, thread="t") for number in range(3)]
    assert [(await handle.result()).status for handle in handles] == ["queued"] * 3
