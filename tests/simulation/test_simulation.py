"""The engine under seeded faults. To look at a seed: `python -m tests.simulation --seeds 1 --from SEED --show`."""

import subprocess
import sys
from collections import Counter
from hashlib import sha256
from pathlib import Path

import pytest
from msgspec import json
from msgspec.structs import replace

from quoral.engine.environment import Environment
from quoral.engine.frame import Frame
from quoral.journal import events as ev
from quoral.journal.replay import ReplayState
from quoral.launch.driver import Driver
from tests.simulation.loop import Violation
from tests.simulation.world import World

SEEDS = 700
SWEPT_SEEDS = range(5, 100, 12)
REGRESSIONS = {
    "a retry reopened a child that had finished": 328,
    "a step that timed out left its slot twice": 934,
    "a child crashed between its cancel request and its end": 1236,
    "a cancel request crossed its own process's claim": 6210,
    "a replaced parent kept taking its child": 4153,
    "a new caller did not know of its tree's timer": 4710,
    "a paused launch lost its deadline while the execution queued": 21810,
    "a question expired while the deadline closed it, and lost its answer": 542,
    "a caller left a child to a worker, though its app had the child's version": 25452,
    "a launch paused with no question, while a cancelled step still waited for a budget": 51293,
    "a late wake of a finished child is no answer": 66382,
    "a branch used its extra time and then asked again": 90936,
    "a deadline decided a launch whose answered branch had just been cut off": 91077,
    "a branch whose grace ended while its question was being closed was cancelled twice": 96025,
}
"""A change to the simulator's random choices gives these seeds other runs: undo each fix to find its new seed."""


def traits_of(world):
    yield from world.faults.staged
    for _, write in world.history:
        for event in write.events:
            yield type(event)
            match event:
                case ev.LaunchStarted():
                    yield event.join
                case ev.JoinDecided() | ev.PauseClosed():
                    yield event.reason
                case ev.BranchEnded():
                    yield "veto" if event.is_veto else event.verdict
                    yield "revised" if event.revisions else None
                case ev.ExecutionStopped():
                    yield event.status
                case ev.ExecutionContinued(is_retry=True):
                    yield "retry"


def fingerprint(seeds):
    journals = [[write.events for _, write in World.simulate(seed).history] for seed in seeds]
    return sha256(json.encode(journals)).hexdigest()


def test_every_guarantee_holds_on_random_flows_under_random_faults():
    seen = Counter(trait for seed in range(SEEDS) for trait in set(traits_of(World.simulate(seed))))
    wanted = (
        *("crash", "freeze", "error", "retry", "all", "quorum", "groups", "vote", "veto", "surplus", "deadline"),
        *("best", "revised"),
        *("expired", "withdrawn", "paused", "waiting", "interrupted", "cancelled", "failed", "finished"),
        *(ev.BranchHedged, ev.ChildCancelled, ev.ChildWoken, ev.DeadlineResumed, ev.ErrorHandled, ev.CallStarted),
    )
    assert [trait for trait in wanted if seen[trait] < 5] == [], "the seeds no longer reach these"


def test_the_seeds_reach_executions_that_go_on_from_memory(monkeypatch):
    reopened, reopen = [], Environment.reopen
    monkeypatch.setattr(Environment, "reopen", lambda env: reopened.append(env.depth) or reopen(env))
    for seed in range(1, 400, 3):
        World.simulate(seed)
    assert reopened.count(1) >= 20 and max(reopened) > 1


@pytest.mark.parametrize("seed", SWEPT_SEEDS)
def test_a_crash_before_or_after_any_commit_breaks_nothing(seed):
    boundary = 0
    while World.simulate(seed, boundary).faults.staged:
        boundary += 1
    assert boundary >= 2


@pytest.mark.parametrize("seed", REGRESSIONS.values(), ids=REGRESSIONS)
def test_a_seed_that_once_found_a_bug_passes(seed):
    World.simulate(seed)


def test_a_seed_gives_the_same_journal_in_another_process():
    program = "from tests.simulation.test_simulation import fingerprint; print(fingerprint(range(60)))"
    other = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True)
    assert other.stdout.decode().strip() == fingerprint(range(60))


def start_before_the_commit(monkeypatch):
    monkeypatch.setattr(Frame, "until_ready", lambda frame, now: frame.env.journal.written(1))


def count_afresh_after_a_restart(monkeypatch):
    recover = Driver.recover

    def forgetful(self, history, *, is_decided):
        recover(self, history, is_decided=is_decided)
        self.rule.counted = 0

    monkeypatch.setattr(Driver, "recover", forgetful)


def forget_verdicts_on_a_restart(monkeypatch):
    apply = ReplayState.apply
    monkeypatch.setattr(
        ReplayState, "apply", lambda self, event: type(event) is ev.ArbiterChecked or apply(self, event)
    )


def count_a_veto_as_a_rejection(monkeypatch):
    feed = Driver._feed
    monkeypatch.setattr(Driver, "_feed", lambda self, ended: feed(self, replace(ended, is_veto=False)))


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (start_before_the_commit, "came before .* was stored"),
        (count_afresh_after_a_restart, "should have the sequence number|should be|follows the decision"),
        (forget_verdicts_on_a_restart, "ran again after it was recorded"),
        (count_a_veto_as_a_rejection, "already settled|follows the decision|should be"),
    ],
)
def test_a_planted_bug_is_caught(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        for seed in range(SEEDS):
            World.simulate(seed)
