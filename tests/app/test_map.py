import asyncio
import itertools
from contextlib import aclosing

import pytest

from quoral import (
    Agent,
    Budget,
    BudgetExceededError,
    Context,
    ExecutionConflictError,
    InputError,
    Keyed,
    Question,
    Workflow,
    seconds,
    start,
)
from quoral.testing import Reply, ScriptedModel
from tests.support.flows import Doc, Score, step

label = Agent("label", input=int, output=int)
labelling = Workflow("labelling", start(int).to(label).finish(int))


def double(number):
    if number == 13:
        raise OverflowError
    return 2 * number


def doubling(site, **options):
    return Workflow("doubling", start(int).to(site.step("double", int, int, does=double, **options)).finish(int))


async def collect(results):
    return {result.id: result async for result in results}


def outputs(results):
    return {id: result.output for id, result in results.items() if result.status == "finished"}


async def test_results_come_as_they_end_under_ids_that_name_their_inputs(site):
    async def wait(number, context):
        await context.clock.sleep(seconds(number))
        return number

    flow = Workflow("flow", start(int).to(step("wait", int, Context, gives=int, does=wait)).finish(int))
    async with site.app() as app:
        assert await collect(app.map(flow, [])) == {}
        results = await collect(app.map(flow, [3, 1, 2], id="m"))
    assert list(outputs(results).items()) == [("m:1", 1), ("m:2", 2), ("m:0", 3)]


async def test_an_endless_input_is_read_only_as_there_is_room(site):
    numbers = itertools.count()
    async with site.app() as app, aclosing(app.map(doubling(site, takes=1), numbers, max_concurrency=3)) as results:
        for _ in range(6):
            await anext(results)
        await site.clock.advance(seconds(60))
    assert site.peak == 3
    assert next(numbers) <= 9


async def test_inputs_may_be_async(site):
    async def numbers():
        for number in (1, 2):
            await site.clock.sleep(seconds(1))
            yield number

    async with site.app() as app:
        assert outputs(await collect(app.map(doubling(site), numbers(), id="m"))) == {"m:0": 2, "m:1": 4}


async def test_a_failure_or_a_bad_input_does_not_sink_the_rest(site):
    flow = doubling(site)
    async with site.app() as app:
        results = await collect(app.map(flow, [1, 13, "junk", None, 2], id="m"))
        assert outputs(results) == {"m:0": 2, "m:4": 4}
        assert isinstance(results["m:1"].error.__cause__, OverflowError)
        assert isinstance(results["m:2"].error, InputError)
        assert isinstance(results["m:3"].error, InputError)
        corrected = await collect(app.map(flow, [1, 13, 3, 4, 2], id="m"))
    assert outputs(corrected) == {"m:0": 2, "m:2": 6, "m:3": 8, "m:4": 4}
    assert site.runs["double"] == 5


async def test_an_error_from_the_inputs_comes_after_the_results_of_those_read(site):
    def numbers():
        yield from (1, 2)
        raise OSError("the file is gone")

    seen = []
    async with site.app() as app:
        with pytest.raises(OSError, match="gone"):
            async for result in app.map(doubling(site, takes=1), numbers()):
                seen.append(result.output)
    assert sorted(seen) == [2, 4]


async def test_leaving_early_stops_the_work_and_a_rerun_continues(site):
    flow = doubling(site, takes=1)
    async with site.app() as app:
        async with aclosing(app.map(flow, range(10), id="m", max_concurrency=2)) as results:
            for _ in range(3):
                await anext(results)
            await site.clock.idle()
        assert site.running == 0
    async with site.app() as app:
        assert outputs(await collect(app.map(flow, range(10), id="m"))) == {f"m:{n}": 2 * n for n in range(10)}
    assert site.runs["double"] - len(site.cancelled) == 10


async def test_a_plain_break_stops_the_work_too(site):
    async with site.app() as app:
        async for _ in app.map(doubling(site, takes=1), range(100), max_concurrency=2):
            break
        await site.clock.advance(seconds(60))
        assert site.running == 0
    assert site.runs["double"] == 2


async def test_retry_reruns_only_the_failed_inputs(site):
    flow = doubling(site, fails=2)
    async with site.app() as app:
        assert len(outputs(await collect(app.map(flow, range(5), id="m")))) == 3
        assert len(outputs(await collect(app.map(flow, range(5), id="m")))) == 3
        assert len(outputs(await collect(app.map(flow, range(5), id="m", retry=True)))) == 5
    assert site.runs["double"] == 7


async def test_a_rerun_never_gives_an_input_the_result_of_another(site):
    flow = doubling(site)
    async with site.app() as app:
        await collect(app.map(flow, [1, 2], id="m"))
        shifted = await collect(app.map(flow, [0, 1, 2], id="m"))
        assert outputs(shifted) == {"m:2": 4}
        assert isinstance(shifted["m:0"].error, ExecutionConflictError)


async def test_keyed_inputs_may_come_in_another_order_or_twice(site):
    flow, a, b = doubling(site, takes=1), Keyed("a", 1), Keyed("b", 2)
    async with site.app() as app:
        await collect(app.map(flow, [a, a], id="m"))
        assert outputs(await collect(app.map(flow, [b, a], id="m"))) == {"m:a": 2, "m:b": 4}
    assert site.runs["double"] == 2


async def test_paused_inputs_are_yielded_and_take_no_room(site):
    flow = Workflow("flow", start(Doc).to(Question("rate", input=Doc, output=Score)).finish(Score))
    async with site.app() as app:
        paused = await collect(app.map(flow, [Doc()] * 3, id="m", max_concurrency=1))
        await app.answer(paused["m:1"].pauses[0].id, Score())
        assert outputs(await collect(app.map(flow, [Doc()] * 3, id="m"))) == {"m:1": Score()}


async def test_one_budget_covers_the_whole_map_across_restarts(site):
    model = ScriptedModel({label: 1}, delay=seconds(1))
    for count in (3, 10):
        async with site.app(model=model) as app:
            results = await collect(app.map(labelling, range(count), id="m", budget=Budget(calls=5)))
    assert (len(outputs(results)), len(model.requests)) == (5, 5)
    assert all(isinstance(each.error, BudgetExceededError) for each in results.values() if each.status != "finished")
    async with site.app(model=model) as app:
        results = await collect(app.map(labelling, range(10), id="m", budget=Budget(calls=10), retry=True))
    assert (len(outputs(results)), len(model.requests)) == (10, 10)


async def test_a_rerun_that_names_no_budget_keeps_the_earlier_one(site):
    model = ScriptedModel({label: 1})
    async with site.app(model=model) as app:
        await collect(app.map(labelling, range(3), id="m", budget=Budget(calls=5)))
        await collect(app.map(labelling, range(10), id="m"))
    assert len(model.requests) == 5


@pytest.mark.parametrize("is_voted", [False, True])
async def test_an_outage_stops_the_map_and_loses_no_input(site, is_voted):
    flow = Workflow("voting", start(int).parallel(label.times(3)).join_vote().finish(int)) if is_voted else labelling
    failing = ScriptedModel({label: lambda request: Reply(status=503) if request.input >= 4 else request.input})
    async with site.app(model=failing) as app:
        results = await collect(app.map(flow, range(50), id="m", max_concurrency=2))
    assert {result.status for result in results.values()} == {"finished", "interrupted"}
    assert len(results) <= 6
    healthy = ScriptedModel({label: lambda request: request.input})
    async with site.app(model=healthy) as app:
        assert outputs(await collect(app.map(flow, range(50), id="m"))) == {f"m:{n}": n for n in range(50)}
    assert min(request.input for request in healthy.requests) == 4


async def test_leaving_the_app_interrupts_the_map(site):
    flow = doubling(site, is_gated=True)
    async with site.app() as app:
        reading = asyncio.create_task(collect(app.map(flow, range(9), id="m", max_concurrency=2)))
        await site.clock.idle()
    assert [result.status for result in (await reading).values()] == ["interrupted"] * 2


async def test_two_apps_that_run_one_map_share_the_work(site):
    flow = doubling(site, takes=1)
    async with site.app() as one, site.app() as other:
        both = await asyncio.gather(
            *(collect(app.map(flow, range(9), id="m", max_concurrency=3)) for app in (one, other))
        )
    assert outputs(both[0]) == outputs(both[1]) == {f"m:{n}": 2 * n for n in range(9)}
    assert site.runs["double"] == 9


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_the_children_of_a_map_share_its_budget_and_its_outage(site, placement):
    flow = Workflow("flow", start(int).to(labelling, placement=placement).finish(int))
    async with site.app(model=ScriptedModel({label: Reply(status=503)})) as app:
        results = await collect(app.map(flow, range(6), id="m", max_concurrency=2, budget=Budget(calls=4)))
    assert {result.status for result in results.values()} == {"interrupted"}
    async with site.app(model=ScriptedModel({label: 1})) as app:
        assert len(outputs(await collect(app.map(flow, range(6), id="m", budget=Budget(calls=4))))) == 4


async def test_a_key_that_cannot_be_an_id_fails_its_row_alone(site):
    flow = Workflow("flow", start(Doc).to(site.step("work")).finish(Score))
    async with site.app() as app:
        bad, good = [result async for result in app.map(flow, [Keyed("k" * 300, Doc()), Keyed("k", Doc())])]
    assert (type(bad.error), good.status) == (InputError, "finished")
