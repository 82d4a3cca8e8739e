import re
from decimal import Decimal

from quoral import Workflow, start
from quoral.studio import window
from quoral.studio.statistics import Statistics
from tests.studio.pages import words
from tests.studio.reporting import figures_on
from tests.studio.samples import panel, solver, vote


def figures_of(*results):
    statistics = Statistics()
    for result in results:
        statistics.add(result)
    return statistics


async def test_the_page_gives_each_steps_rates_latency_and_waste(client, run):
    await run(panel, "cv", id="one")
    await run(panel, "cv", id="two")
    page = words(await figures_on(client, "workflow?name=panel"))
    assert "Over the latest 2 executions" in page
    assert "skills 2 \u2013 100% of 2 0% of 2 1.5 s 1.5 s 1.5 s $0.0056 \u2013" in page
    assert re.search(r"growth 2 \u2013 0% of 2 \u2013 (> [\d.]+ s ){3}", page)
    assert "risks 2 \u2013 0% of 2 100% of 2 1 s 1 s 1 s $0.0028 $0.0028" in page


async def test_losers_cost_what_the_rejected_and_cancelled_branches_did_with_their_arbiters(run):
    result = await run(panel, "cv")
    figures = figures_of(result)
    losers = [branch for branch in result.launches[0].branches if branch.state != "counted"]
    assert figures.on_losers.usd == sum(branch.spend.usd for branch in losers) > Decimal(0)
    assert figures.spend.usd == result.spend.usd
    assert figures.steps["growth"].seconds == []


async def test_every_vote_for_the_winning_key_wins(run):
    solvers = figures_of(await run(vote, "6 x 7")).steps["solver"]
    assert (solvers.wins, solvers.contests, solvers.on_losers.calls) == (3, 5, 2)


async def test_a_losing_child_is_wasted_whole(run):
    race = Workflow("race", start(str).parallel(panel, solver).join_quorum(min=1, max=1).finish(list[str | float]))
    result = await run(race, "cv")
    assert figures_of(result).on_losers.usd == result.children[0].spend.usd > Decimal(0)


def test_percentiles_are_times_that_were_seen():
    assert Statistics.percentiles(range(100, 0, -1)) == [50, 90, 99]
    assert Statistics.percentiles([]) == [None] * 3


def test_cancelled_runs_do_not_make_a_step_look_fast():
    assert Statistics.percentiles([1], [5, 5, 5]) == [None] * 3
    assert Statistics.percentiles([1, 9, 10], [5, 5]) == [9, 10, 10]


async def test_the_window_is_bounded_and_stated(client, run, monkeypatch):
    for number in range(3):
        events = len((await run(vote, "6 x 7", id=str(number))).events)
    monkeypatch.setattr(window, "WINDOW_EVENTS", events * 2)
    assert "Over the latest 2 executions" in words(await figures_on(client, "workflow?name=vote"))
    monkeypatch.setattr(window, "WINDOW_EVENTS", 1)
    assert "Over the latest 1 execution," in words(await figures_on(client, "workflow?name=vote"))
