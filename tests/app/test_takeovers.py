import asyncio
from itertools import pairwise

import pytest

from quoral import Context, RepeatedCrashError, Workflow, seconds, start
from quoral.engine.crashes import FREE_DEATHS, MAX_DEATHS
from quoral.testing import VirtualClock
from tests.support.flows import Doc, Score, step
from tests.support.sites import Site, serving, settled, until


@pytest.fixture
def site(tmp_path):
    return Site("memory", tmp_path)


class Killer:
    """A step that kills the owner that runs it."""

    def __init__(self, site, placement=None):
        self.site, self.deaths, self.is_fixed = site, [], False
        self._died = asyncio.Event()
        self.flow = Workflow("killing", start(Doc).to(step("kill", Context, gives=Score, does=self._run)).finish(Score))
        if placement:
            self.flow = Workflow("flow", start(Doc).to(self.flow, placement=placement).finish(Score))

    async def _run(self, context):
        if not self.is_fixed:
            self.deaths.append(self.site.elapsed)
            context.deps["app"].store.kill()
            self._died.set()
            await asyncio.Event().wait()
        return Score()

    async def die(self, work):
        deps = {}
        async with self.site.app(workflows=[self.flow], deps=deps) as deps["app"]:
            task = asyncio.create_task(work(deps["app"]))
            await self._died.wait()
            self._died.clear()
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def kill(self, workers):
        await self.die(lambda app: app.execute(self.flow, Doc(), id="x"))
        for _ in range(workers):
            await self.die(lambda app: app.serve())


@pytest.mark.parametrize("placement", [None, "same_instance", "any_instance"])
async def test_workers_back_off_from_a_step_that_kills_them_and_finish_it_once_it_is_fixed(site, placement):
    killer = Killer(site, placement)
    await killer.kill(workers=MAX_DEATHS - 2)
    waits = [later - earlier for earlier, later in pairwise(killer.deaths)]
    assert waits[:FREE_DEATHS] == [0] * FREE_DEATHS
    assert all(0 < earlier < later for earlier, later in pairwise(waits[FREE_DEATHS:]))
    killer.is_fixed = True
    async with serving(site, killer.flow) as worker:
        assert (await settled(worker, "x")).output == Score()


@pytest.mark.parametrize("placement", [None, "same_instance"])
async def test_a_caller_who_asks_for_the_execution_does_not_back_off(site, placement):
    killer = Killer(site, placement)
    for _ in range(8):
        await killer.die(lambda app: app.execute(killer.flow, Doc(), id="x"))
    assert killer.deaths == [0] * 8


async def test_the_execution_says_why_workers_leave_it(site):
    killer = Killer(site)
    await killer.kill(workers=FREE_DEATHS)
    site.clock = VirtualClock()
    async with serving(site, killer.flow) as worker:
        result = await until(lambda: worker.get("x"), lambda result: result.error)
    assert (result.status, type(result.error)) == ("interrupted", RepeatedCrashError)
    assert "died 4 times in a row" in str(result.error)


async def test_a_replaced_owner_does_not_start_a_child_that_it_had_queued(tmp_path):
    site = Site("sqlite", tmp_path)
    child = Workflow("child", start(Doc).to(site.step("work", is_gated=True)).finish(Score))
    flow = Workflow("flow", start(Doc).parallel(child.times(2)).join().finish(list[Score]), max_concurrent_executions=1)
    async with site.app() as old, site.app() as new:
        await old.start(flow, Doc(), id="x")
        await site.started["work"].wait()
        await site.clock.sleep(seconds(60))
        for result in (await new.get("x")).children:
            await new.store.claim(result.id, force=True)
        site.gates["work"].set()
        await site.clock.sleep(seconds(60))
        assert site.runs["work"] == 1


async def test_a_step_that_keeps_killing_workers_fails_its_execution_until_it_is_retried(site):
    killer = Killer(site, None)
    await killer.kill(workers=MAX_DEATHS - 1)
    async with serving(site, killer.flow) as worker:
        assert type((await settled(worker, "x")).error) is RepeatedCrashError
        killer.is_fixed = True
        assert (await worker.execute(killer.flow, Doc(), id="x", retry=True)).output == Score()
