import asyncio
from contextlib import asynccontextmanager

import pytest

from quoral import Question, Workflow, start
from tests.support.flows import step
from tests.support.writes import eventually

pytestmark = pytest.mark.fleet

ask = Question("ask", input=int, output=int)
double = step("double", int, gives=int, does=lambda value: value * 2)


def nesting(path):
    return Workflow("outer", start(int).to(Workflow("inner", path.finish(int)), placement="any_instance").finish(int))


old = nesting(start(int).to(ask))
longer = nesting(start(int).to(ask).to(double))
guarded = nesting(start(int).to(double).to(ask).to(double).to(double))


@asynccontextmanager
async def worker(fleet, workflow):
    async with fleet.app(workflows=[workflow]) as app:
        serving = asyncio.create_task(app.serve(stop=(stop := asyncio.Event())))
        try:
            yield app
        finally:
            stop.set()
            await serving


async def test_a_worker_leaves_what_it_cannot_run_to_one_that_fits(fleet, caplog):
    async def has_refused():
        return "left execution a to a worker whose code fits it" in caplog.text

    async def has_finished():
        return (await app.get("a")).status == "finished"

    async with worker(fleet, old) as app:
        (pause,) = (await app.execute(old, 1, id="a")).pauses
    async with worker(fleet, guarded) as app:
        before = await app.store.read("a")
        await app.answer(pause.id, 5)
        await eventually(has_refused)
        assert await app.store.read("a") == before
        async with worker(fleet, longer):
            await eventually(has_finished, 60)
        assert (await app.get("a")).output == 10
