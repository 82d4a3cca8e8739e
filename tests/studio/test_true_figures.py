"""The figures of the list and of statistics, against the events of random executions."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from math import ceil

import pytest

from quoral import (
    Agent,
    App,
    ModelArbiter,
    QuoralError,
    Reject,
    Retry,
    ThisWorkflow,
    Workflow,
    action,
    seconds,
    start,
    to,
)
from quoral.app.listing import batches_with_open_calls, with_open_calls
from quoral.journal import events as ev
from quoral.stores.contract import Write
from quoral.studio.window import Window
from quoral.testing import Reply, ScriptedModel, VirtualClock
from tests.studio.pages import words
from tests.studio.samples import family, panel, script
from tests.support.writes import append, eventually

draft = Agent("draft", input=int, output=float)
polish = Agent("polish", input=float, output=str, retry=Retry(attempts=3))
rival = Agent("rival", input=int, output=str, retry=Retry(attempts=3))
critic = ModelArbiter("critic", prompt="Check.", criteria=dict.fromkeys((polish, rival), "Sound."))
JOINS = {
    "quorum": lambda launch: launch.join_quorum(min=1, max=1).finish(list[str]),
    "vote": lambda launch: launch.join_vote(agree=2).finish(str),
    "all": lambda launch: launch.join().finish(list[str]),
}


def moody(seed):
    chance = random.Random(seed)

    def reply(value):
        return Reply(value, delay=seconds(chance.uniform(0.1, 4)), input_tokens=chance.randint(1, 999), output_tokens=9)

    def answer(request):
        return reply(ValueError("flaky") if chance.random() < 0.35 else chance.choice("aab"))

    return ScriptedModel(
        {
            draft: lambda request: reply(0.5),
            polish: answer,
            rival: answer,
            critic: lambda request: reply(Reject("weak") if chance.random() < 0.35 else True),
        }
    )


async def window_of(workflow, inputs, seed):
    async with App(store="memory", model=moody(seed), clock=VirtualClock(autojump=True)) as app:
        for number, input in enumerate(inputs):
            with suppress(QuoralError):
                await app.execute(workflow, input, id=str(number))
        window = Window(app.store, workflow.name)
        await window.read(is_bounded=False)
        rows = await app.store.summaries(with_children=True, limit=10_000)
        return window, [await app.store.read(row.id) for row in rows]


def of_type(kind, events):
    return [event for event in events if type(event) is kind]


def cost_of(events):
    return sum(event.usage.usd or 0 for event in of_type(ev.CallEnded, events))


def counted_by_hand(events):
    """For each step and figure, from the events of a workflow with one launch."""
    figures, ends = Counter(), {event.index: event for event in of_type(ev.BranchEnded, events)}
    decided = next((one for one in of_type(ev.JoinDecided, events)), None)
    join = of_type(ev.LaunchStarted, events)[0].join
    winners = set(decided.answers) if decided and decided.is_reached else set()
    if join == "vote" and winners:
        key = bytes(ends[decided.answers[0]].key)
        winners = {index for index, end in ends.items() if end.verdict == "counted" and bytes(end.key) == key}
    for index, step in {(int(one.path.split("/")[1]), one.step) for one in of_type(ev.StepStarted, events)}:
        figures[step, "runs"] += 1
        figures[step, "contests"] += join != "all" and decided is not None
        figures[step, "wins"] += join != "all" and index in winners
    for check in of_type(ev.ArbiterChecked, events):
        step = "rival" if int(check.path.split("/")[1]) > 1 else "polish"
        for name in (step, "critic"):
            figures[name, "judged"] += 1
            figures[name, "rejections"] += not check.is_accepted
    for call in of_type(ev.CallEnded, events):
        is_loser = join != "all" and decided is not None and int(call.path.split("/")[1]) not in winners
        figures["all", "wasted"] += (call.usage.usd or 0) * is_loser
    return figures


@pytest.mark.parametrize("revisions", [0, 2])
@pytest.mark.parametrize("join", JOINS)
async def test_each_rate_is_what_the_journal_says(join, revisions):
    launch = start(int).parallel(to(draft).to(polish).times(2), rival.times(2))
    workflow = Workflow("contest", JOINS[join](launch.accepted_by(critic, revisions=revisions)))
    window, journals = await window_of(workflow, range(25), seed=f"{join}{revisions}")
    expected, figures = sum(map(counted_by_hand, journals), Counter()), window.figures
    assert expected["rival", "rejections"] > 0
    assert any(run.attempts > 1 for run in figures.steps["rival"].runs)
    for name, step in figures.steps.items():
        shown = len(step.runs), step.contests, step.wins, step.judged, step.rejections
        assert shown == tuple(expected[name, each] for each in ("runs", "contests", "wins", "judged", "rejections")), (
            name
        )
    checks = figures.arbiters["critic"]
    assert (checks.judged, checks.rejections) == (expected["critic", "judged"], expected["critic", "rejections"])
    assert figures.spend.known_usd == sum(map(cost_of, journals))
    assert figures.on_losers.known_usd == expected["all", "wasted"]


@action
async def halves(size: int) -> list[int]:
    return [size - 1, size - 2] if size > 1 else []


@action
async def total(parts: list[int]) -> int:
    return sum(parts)


@pytest.mark.parametrize("seed", range(3))
async def test_a_recursive_run_counts_each_call_once(seed):
    leaf = Workflow("leaf", start(int).to(draft).finish(float))
    path = start(int).to(leaf).to(halves).for_each(ThisWorkflow).join().to(total).finish(int)
    window, journals = await window_of(Workflow("tree", path, max_depth=9), [2 + seed, 1, 4], seed)
    assert window.figures.spend.known_usd == sum(map(cost_of, journals)) > 0
    assert (window.size, window.size + window.figures.nested) == (3, len(journals) // 2)


async def test_a_run_that_died_at_any_event_costs_in_the_list_what_it_does_on_its_page(run, viewer, client):
    events, store = list((await run(panel, "cv")).events), viewer.store
    for length in range(1, len(events)):
        await append(store, Write(f"cut-{length}", 1, 0, events[:length], (f"cut-{length}",)))
        await store.abandon(f"cut-{length}", 1)
    booked = await store.summaries(limit=1000)
    rows = await with_open_calls(store, booked)
    assert rows != booked
    for row in rows:
        spend = (await viewer.get(row.id)).spend
        assert (row.spend.usd, row.spend.tokens, row.spend.calls) == (spend.known_usd, spend.tokens, spend.calls)
        assert row.is_spend_estimated == spend.is_estimated
    short = next(row for row, before in zip(rows, booked, strict=True) if row != before)
    assert (await viewer.get(short.id)).spend.cost in words(await client.get("", params={"id": short.id}))


async def test_calls_in_flight_in_children_count_for_their_root_and_batch(address):
    async with App(store=address, model=script(), clock=VirtualClock()) as app:
        running = asyncio.ensure_future(anext(app.map(family, ["a,b"], id="batch")))

        async def all_in_flight():
            roots = await app.store.summaries()
            return roots and (await app.get(roots[0].id)).spend.calls == 8 and roots

        [row] = await with_open_calls(app.store, await eventually(all_in_flight))
        [batch] = await batches_with_open_calls(app.store, [await app.store.batch("batch")])
        assert row.spend.usd == batch.spent.amount.usd == (await app.get(row.id)).spend.usd > Decimal(0)
        running.cancel()
        await asyncio.wait([running])


@pytest.mark.parametrize("seed", range(3))
async def test_each_percentile_is_a_rank_among_the_journals_times(seed):
    workflow = Workflow("timed", start(int).parallel(draft.times(3)).join().finish(list[float]))
    window, journals = await window_of(workflow, range(11), seed)
    steps = []
    for events in journals:
        began = {event.path: event.at for event in of_type(ev.StepStarted, events)}
        steps += [event.at - began[event.path] for event in of_type(ev.StepFinished, events)]
    figures, wholes = window.figures, [events[-1].at - events[0].at for events in journals]
    for shown, times in ((figures.steps["draft"].seconds, steps), (figures.seconds, wholes)):
        assert figures.percentiles(shown) == [sorted(times)[ceil(len(times) * p) - 1] for p in (0.5, 0.9, 0.99)]
