"""Processes are killed while agents revise their answers and the answers are scored."""

import asyncio
import random
from collections import Counter

import pytest
from msgspec import json

from quoral.journal.events import BranchEnded, JoinDecided, StepFinished, UndoFinished
from tests.crash import contest
from tests.crash.test_kills import BATCH, KILLS, results_in, survey
from tests.crash.victim import app_in


def step_of(run):
    return run.execution_id, run.path.partition("/tool.")[0]


def check_outcome(result, runs):
    outputs = {event.path: json.decode(event.output) for event in result.events if isinstance(event, StepFinished)}
    counted = [event for event in result.events if isinstance(event, BranchEnded) and event.verdict == "counted"]
    (decided,) = (event for event in result.events if isinstance(event, JoinDecided))
    winner = max(counted, key=lambda event: event.score)
    assert [event.score for event in counted] == [outputs[f"parallel/{event.index}/rate#score"] for event in counted]
    assert {event.revisions for event in counted} == {2} and decided.answers == (winner.index,)
    assert result.output == outputs[f"parallel/{winner.index}/drafter#revision-2"]
    assert {run.value for run in runs if (run.execution_id, run.path) == (result.id, "announce")} == {result.output}
    undone = Counter(event.path for event in result.events if isinstance(event, UndoFinished))
    drawn = {run.path for run in runs if run.execution_id == result.id and "/tool." in run.path}
    assert all(undone[path] == (not path.startswith(f"parallel/{winner.index}/")) for path in drawn)
    assert max(Counter(results_in(result.tree)).values()) == 1


@pytest.mark.timeout(120 + 5 * KILLS)
async def test_no_recorded_revision_or_score_runs_again_and_the_winner_stands(yard):
    rng, first, recorded, seen = random.Random(0), 0, set(), 0
    async with app_in(yard.folder) as app:
        for _ in range(max(KILLS // 3, 4)):
            process = yard.spawn(contest.contest, *range(first, first + BATCH), program=contest)
            process.stdout.readline()
            await asyncio.sleep(0.01 + rng.random() * 0.05)
            process.kill()
            process.wait()
            found, first = await survey(app, first)
            runs = yard.runs()
            assert recorded.isdisjoint(map(step_of, runs[seen:]))
            recorded, seen = recorded | found, len(runs)
        results = [await app.execute(contest.contest, number, id=str(number)) for number in range(first + 1)]
    runs = yard.runs()
    assert recorded.isdisjoint(map(step_of, runs[seen:]))
    for result in results:
        check_outcome(result, runs)
    assert len(runs) > len({(run.execution_id, run.path) for run in runs}), "no kill caught a step in flight"
