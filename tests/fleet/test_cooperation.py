from itertools import accumulate, pairwise

import pytest

from quoral import Budget, BudgetExceededError
from quoral.journal.events import JoinDecided
from tests.fleet import program
from tests.support.writes import eventually

pytestmark = pytest.mark.fleet


async def test_a_losing_child_on_another_worker_stops_within_a_second(fleet):
    await fleet.submit(program.race, "never", "a")
    await fleet.add(3, "--max-executions", "1")
    holding = await fleet.noted("holding")
    fleet.open_gate("win")
    won, cancelled = await fleet.noted("won"), await fleet.noted("let go")
    assert cancelled["pid"] == holding["pid"] != won["pid"]
    assert cancelled["at"] - won["at"] < 1
    async with fleet.app() as app:
        assert (await app.handle("a").result()).output == 0
        await eventually(lambda: app.store.summaries(workflow="held", status="cancelled", with_children=True))


async def test_a_pause_made_on_one_worker_is_answered_through_another(fleet):
    await fleet.submit(program.delegating, "ship it?", "a")
    await fleet.add(3)
    async with fleet.app() as app:
        await eventually(lambda: app.store.summaries(status="paused"))
        fleet.kill(asker := (await fleet.noted("prepared"))["pid"])
        [pause] = await app.pauses()
        result = await (await app.resume(pause.id, True)).result()
    [reported] = fleet.notes("reported")
    assert (result.output, reported["is_approved"]) == (reported["pid"], True)
    assert reported["pid"] != asker
    assert len(fleet.notes("prepared")) == 1


async def test_a_deadline_fires_with_no_caller_attached(fleet):
    await fleet.add(3)
    async with fleet.app() as app:
        assert (await app.execute(program.timed, "ship it?", id="a")).status == "paused"
    await fleet.noted("gave up")
    async with fleet.app() as app:
        assert ((await app.handle("a").result()).finish, await app.pauses()) == ("late", [])
        assert [event.is_reached for event in await app.store.read("a") if isinstance(event, JoinDecided)] == [False]


async def test_a_trees_limit_on_concurrent_executions_holds_across_workers(fleet):
    await fleet.submit(program.narrow_squares, program.Span(first=0, size=64), "a")
    await fleet.add(3)
    async with fleet.app() as app:
        await eventually(lambda: app.store.summaries(status="finished"), 90)
    begun, ended = fleet.notes("begun"), fleet.notes("ended")
    changes = sorted([(note["at"], 1) for note in begun] + [(note["at"], -1) for note in ended])
    assert max(accumulate(change for _, change in changes)) == 2
    assert len({note["pid"] for note in begun}) > 1


async def test_a_budget_and_a_providers_limit_hold_across_workers(fleet):
    await fleet.submit(program.poll, ["Is it so?"] * 9, "a", Budget(calls=6))
    await fleet.add(3, "--max-executions", "1")
    async with fleet.app() as app:
        await eventually(lambda: app.store.summaries(status="failed"), 60)
        assert isinstance((await app.get("a")).error, BudgetExceededError)
    calls = fleet.notes("called")
    assert len(calls) == 6
    assert len({call["pid"] for call in calls}) > 1
    assert min(later["at"] - earlier["at"] for earlier, later in pairwise(calls)) >= 0.2
