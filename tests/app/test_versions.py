"""Several versions of a workflow in one app, and in workers that share a store."""

import pytest

from quoral import Question, Workflow, seconds, start
from quoral.journal.events import ExecutionContinued
from tests.support.flows import step
from tests.support.sites import serving, settled, until

ask = Question("ask", input=int, output=int)
double = step("double", int, gives=int, does=lambda value: value * 2)
old = Workflow("flow", start(int).to(ask).finish(int))
longer = Workflow("flow", start(int).to(ask).to(double).finish(int))
guarded = Workflow("flow", start(int).to(double).to(ask).to(double).to(double).finish(int))


async def answered(site, workflow, *ids):
    async with site.app() as app:
        for id in ids:
            await app.answer((await app.execute(workflow, 1, id=id)).pauses[0].id, 5)


async def test_an_execution_stays_with_its_own_version(site):
    for id, workflow in {"old": old, "longer": longer, "guarded": guarded}.items():
        await answered(site, workflow, id)
    async with serving(site, old, longer, guarded) as app:
        assert [(await settled(app, id)).output for id in ("old", "longer", "guarded")] == [5, 10, 20]


async def test_without_its_own_version_it_goes_to_the_last_that_fits(site):
    await answered(site, old, "x")
    longest = Workflow("flow", start(int).to(ask).to(double).to(double).to(double).finish(int))
    async with serving(site, longer, longest, guarded) as app:
        assert (await settled(app, "x")).output == 40


async def test_a_worker_passes_over_what_it_cannot_run_and_leaves_it_untouched(site, caplog):
    ids = [f"old-{number}" for number in range(12)]
    await answered(site, old, *ids)
    await answered(site, guarded, "new")
    async with site.app() as app:
        before = await app.store.read_many(ids)
    async with serving(site, guarded) as app:
        assert (await settled(app, "new")).output == 20
        assert await app.store.read_many(ids) == before
        assert len(await app.store.list_ready(["flow"], now=site.clock.time(), limit=50)) == len(ids)
        async with serving(site, old):
            assert {(await settled(app, id)).output for id in ids} == {5}
    assert caplog.text.count("left execution old-0 to a worker whose code fits it: start/double was added") == 1


async def test_a_due_timer_that_it_cannot_serve_does_not_hide_the_next(site):
    def timed(name, wait):
        question = Question(name, input=int, output=int, expires=seconds(wait))
        return Workflow("flow", start(int).to(question).on_error(Exception, double).finish(int))

    served = timed("other", 3600)
    async with site.app() as app:
        await app.execute(timed("ask", 1), 1, id="foreign")
        await app.execute(served, 1, id="own")
    await site.clock.advance(seconds(2))
    async with serving(site, served) as app:
        assert (await settled(app, "own")).output == 2
        assert (await app.get("foreign")).status == "paused"


async def test_a_worker_that_lacks_a_coming_step_leaves_it_however_long_it_waits(site, caplog):
    await answered(site, longer, "x")
    await answered(site, old, "later")
    async with serving(site, old) as app:
        await settled(app, "later")
        await site.clock.advance(seconds(600))
        assert (await app.get("x")).status != "finished" and "double is still to come" in caplog.text
        async with serving(site, longer):
            assert (await settled(app, "x")).output == 10


async def test_a_release_that_names_the_steps_it_lacks_can_roll_back(site):
    await answered(site, longer, "x")
    async with serving(site, Workflow("flow", start(int).to(ask).finish(int), removed_steps=["double"])) as app:
        assert (await settled(app, "x")).output == 5


def nesting(inner):
    return Workflow("outer", start(int).to(inner, placement="any_instance").finish(int))


@pytest.mark.parametrize(("inner", "output"), [(longer, 10), (guarded, None)])
async def test_a_tree_moves_only_if_its_children_fit_too(site, inner, output):
    await answered(site, nesting(old), "x")
    await answered(site, nesting(inner), "later")
    async with serving(site, nesting(inner)) as app:
        await settled(app, "later")
        if output is None:
            assert not any(type(event) is ExecutionContinued and event.migration for event in await app.store.read("x"))
            async with serving(site, nesting(old)):
                assert (await settled(app, "x")).output == 5
        else:
            assert (await settled(app, "x")).output == output


async def test_a_child_that_has_not_begun_takes_the_new_flow_from_its_start(site):
    async with site.app(workflows=[nesting(old)]) as app:
        app.store.claim_ready = nothing_ready = lambda *_, **__: _nothing()
        app.store.list_ready = nothing_ready
        await app.start(nesting(old), 1, id="x")
        await until(lambda: app.store.summary("x"), lambda summary: summary.status == "waiting")
    async with serving(site, nesting(guarded)) as app:
        (pause,) = await until(app.pauses)
        assert pause.input == 2
        await app.answer(pause.id, 5)
        assert (await settled(app, "x")).output == 20


async def _nothing():
    return []
