"""Real processes share one SQLite file, and are killed at random moments. `QUORAL_TEST_KILLS` says how many."""

import asyncio
import os
import random
import signal
from collections import Counter

import pytest
from msgspec import json

from quoral.journal.events import (
    ArbiterChecked,
    BranchEnded,
    ExecutionContinued,
    JoinDecided,
    StepFinished,
    UndoFinished,
)
from tests.crash.victim import ITEMS, app_in, bookings, mixed

KILLS = int(os.environ.get("QUORAL_TEST_KILLS", "15"))
BATCH = 1000
"""More executions than a process can finish before it is killed."""


def results_in(tree):
    """Each recorded step and verdict, as its execution and path."""
    events = ((result.id, event) for result in tree for event in result.events)
    return [(id, event.path) for id, event in events if isinstance(event, StepFinished | ArbiterChecked)]


async def survey(app, first):
    """What is recorded of the executions from `first` on, and the first that has not finished."""
    recorded, number, unfinished = set(), first, None
    while await app.store.summary(str(number)):
        result = await app.get(str(number))
        recorded.update(results_in(result.tree))
        if unfinished is None and result.status != "finished":
            unfinished = number
        number += 1
    return recorded, number if unfinished is None else unfinished


def check_outcome(result, runs):
    number, events = int(result.id), result.events
    counted = [event for event in events if isinstance(event, BranchEnded) and event.verdict == "counted"]
    outputs = {event.path: json.decode(event.output) for event in events if isinstance(event, StepFinished)}
    signatures = [outputs[f"parallel/{event.index}/sign"] for event in counted]
    total = sum(2 * (number + offset) ** 2 for offset in range(ITEMS))
    assert [event.sequence for event in counted] == [1, 2]
    assert [event.path for event in events if isinstance(event, JoinDecided)] == ["for_each", "parallel"]
    assert all(each.startswith(f"{total}/") and not each.startswith(f"{total}/1/") for each in signatures)
    assert result.output == ",".join(signatures)
    assert {run.value for run in runs if (run.execution_id, run.path) == (result.id, "publish")} == {result.output}
    assert [each.status for each in result.tree] == ["finished"] * (1 + 2 * ITEMS)
    assert max(Counter(results_in(result.tree)).values()) == 1


@pytest.mark.timeout(120 + 5 * KILLS)
async def test_killed_processes_lose_nothing_and_repeat_nothing_that_was_recorded(yard):
    rng, first, recorded, kills, seen = random.Random(0), 0, set(), 0, 0
    async with app_in(yard.folder) as app:
        while kills < KILLS:
            rivals = [
                yard.spawn(mixed, *range(first, first + BATCH)) for _ in range(min(rng.choice((1, 2)), KILLS - kills))
            ]
            for process in rng.sample(rivals, len(rivals)):
                await asyncio.sleep(rng.random() * 0.25)
                process.kill()
                assert process.wait() == -signal.SIGKILL
                kills += 1
                found, first = await survey(app, first)
                runs = yard.runs()
                assert recorded.isdisjoint((run.execution_id, run.path) for run in runs[seen:])
                recorded, seen = recorded | found, len(runs)
        results = [await app.execute(mixed, number, id=str(number)) for number in range(first + 1)]
    runs = yard.runs()
    assert recorded.isdisjoint((run.execution_id, run.path) for run in runs[seen:])
    for result in results:
        check_outcome(result, runs)
    places = Counter((run.execution_id, run.path) for run in runs)
    assert len({(run.execution_id, run.path, run.key) for run in runs}) == len(places)
    resumed = sum(isinstance(event, ExecutionContinued) for result in results for event in result.events)
    assert resumed and len(runs) > len(places), "no kill caught a step in flight"
    print(f"{kills} kills, {len(results)} trees, {len(places)} steps, {len(runs) - len(places)} ran again in flight")


@pytest.mark.timeout(120 + 5 * KILLS)
async def test_killed_processes_undo_every_unused_step_and_repeat_no_recorded_undo(yard):
    rng, first, recorded, seen = random.Random(0), 0, set(), 0
    async with app_in(yard.folder) as app:
        for _ in range(KILLS // 3):
            process = yard.spawn(bookings, *range(first, first + BATCH))
            await asyncio.sleep(0.05 + rng.random() * 0.25)
            process.kill()
            process.wait()
            runs, earlier, (_, first) = yard.runs(), first, await survey(app, first)
            assert recorded.isdisjoint(run.key for run in runs[seen:])
            stored = [event for id in range(earlier, first + 1) for event in await app.store.read(str(id))]
            recorded |= {f"{event.key}-undo" for event in stored if isinstance(event, UndoFinished)}
            seen = len(runs)
        results = [await app.execute(bookings, number, id=str(number)) for number in range(first + 1)]
    runs, used = yard.runs(), {key for result in results for key in result.output}
    assert recorded and recorded.isdisjoint(run.key for run in runs[seen:])
    last = {run.key.removesuffix("-undo"): run.value for run in runs}
    assert {key for key, value in last.items() if value == "booked"} == used
    assert not any(f"{key}-undo" in recorded for key in used)
