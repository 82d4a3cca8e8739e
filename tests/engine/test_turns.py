"""How an owner's turn ends, and what it attends to meanwhile."""

import asyncio

import pytest

from quoral import (
    App,
    ChildFailedError,
    Context,
    ProviderUnreachableError,
    Question,
    QuestionExpiredError,
    ThisWorkflow,
    Workflow,
    action,
    route,
    router,
    seconds,
    start,
)
from quoral.stores.memory.store import MemoryStore
from quoral.testing import VirtualClock


def sleeper(name, duration):
    async def sleep(value: int, ctx: Context) -> int:
        await ctx.clock.sleep(seconds(duration))
        return duration

    return action(sleep, name=name)


def after_a_slow_loser(step, **options):
    race = start(int).parallel(sleeper("quick", 1), sleeper("slow", 50)).join_quorum(min=1, losers="finish")
    return Workflow("race", race.to(step, **options).to(sleeper("last", 1)).finish(int))


def seconds_until(result, step):
    return next(entry.span[1] for entry in result.trace if entry.name == step) - result.span[0]


async def test_an_answered_path_does_not_wait_for_a_loser():
    clock = VirtualClock(autojump=True)
    async with App(store="memory", clock=clock) as app:
        handle = await app.start(after_a_slow_loser(Question("ask", input=int, output=int)), 0)
        await clock.sleep(seconds(3))
        await app.answer((await app.pauses())[0].id, 7)
        result = await handle.result()
    assert (seconds_until(result, "last"), seconds_until(result, "slow")) == (4, 50)


async def test_a_path_does_not_wait_for_a_loser_once_its_queued_child_has_ended():
    child = Workflow("child", start(int).to(sleeper("inner", 2)).finish(int))
    async with App(store="memory", clock=VirtualClock(autojump=True)) as app:
        result = await app.execute(after_a_slow_loser(child, placement="any_instance"), 0)
    assert (seconds_until(result, "last"), seconds_until(result, "slow")) == (4, 50)


async def test_a_question_expires_on_time_while_a_loser_finishes():
    async with App(store="memory", clock=VirtualClock(autojump=True)) as app:
        with pytest.raises(QuestionExpiredError) as caught:
            await app.execute(after_a_slow_loser(Question("ask", input=int, output=int, expires=seconds(5))), 0)
    assert seconds_until(caught.value.result, "ask") == 6


@pytest.mark.parametrize("is_in_branch", [False, True])
def test_a_loop_that_ends_under_an_open_app_interrupts_its_steps_and_does_not_fail_them(is_in_branch):
    store, slow = MemoryStore(), sleeper("slow", 50)
    path = start(int).parallel(slow.times(8)).join_quorum(min=1) if is_in_branch else start(int).to(slow)
    workflow = Workflow("slow", path.finish(int))

    async def leave_it_open():
        clock = VirtualClock()
        app = await App(store=store, clock=clock).__aenter__()
        await app.start(workflow, 0, id="left")
        await clock.idle()

    asyncio.run(leave_it_open())
    store.kill()
    app = App(store=store, clock=VirtualClock(autojump=True))
    assert app.execute_sync(workflow, 0, id="left").output == 50


async def test_a_failure_deep_in_a_recursion_names_the_step_once():
    @router
    async def deeper(value: int, ctx: Context) -> str:
        return "down" if ctx.depth < 5 else str(1 / 0)

    path = start(int).route(deeper, route("down").to(ThisWorkflow), route("stop").to(sleeper("last", 1)))
    async with App(store="memory") as app:
        with pytest.raises(ChildFailedError, match=r"^ThisWorkflow failed: deeper failed: ZeroDivisionError"):
            await app.execute(Workflow("deep", path.finish(int), max_depth=9), 0)


async def test_a_join_that_skips_failures_does_not_skip_an_outage_in_a_map():
    is_down, asked = True, []

    @action
    async def ask(value: int, ctx: Context) -> int:
        asked.append(ctx.step.copy_number)
        if ctx.step.copy_number == 3 and is_down:
            raise ProviderUnreachableError("down")
        return ctx.step.copy_number

    workflow = Workflow("rows", start(int).parallel(ask.times(3)).join(failures="skip").finish(list[int]))
    async with App(store="memory") as app:
        assert [row.status async for row in app.map(workflow, [0], id="rows")] == ["interrupted"]
        assert (await app.execute(workflow, 0)).output == [1, 2]
        is_down, asked[:] = False, []
        assert [row.output async for row in app.map(workflow, [0], id="rows")] == [[1, 2, 3]]
    assert asked == [3]


async def test_a_worker_that_can_no_longer_claim_says_so():
    class Broken(MemoryStore):
        async def claim_ready(self, *args, **options):
            raise RuntimeError("broken")

    async with App(store=Broken(), workflows=[Workflow("idle", start(int).finish(int))]) as app:
        with pytest.raises(RuntimeError, match="broken"):
            await app.serve()
