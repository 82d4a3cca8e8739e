"""Undos under seeded faults."""

from collections import Counter

import pytest

from quoral.engine.undo.undos import Undos
from quoral.journal import events as ev
from quoral.journal.effects import Effects
from tests.simulation.loop import Violation
from tests.simulation.undoing import UndoWorld

SEEDS = 200


def traits_of(world):
    for event in (event for _, write in world.history for event in write.events):
        yield type(event)
        if isinstance(event, ev.EffectStarted) and event.origin is not None:
            yield "taken over from a child"
        if isinstance(event, ev.EffectStarted) and "/" in event.step:
            yield "tool"
        if isinstance(event, ev.StepsReset) and event.branches:
            yield "branch reset"
        if isinstance(event, ev.UndoFinished):
            yield from (mark for mark in ("#revision", "#score") if mark in event.path)


def test_what_was_not_used_is_undone_once_and_what_was_used_never_is():
    seen = Counter(trait for seed in range(SEEDS) for trait in set(traits_of(UndoWorld.simulate(seed))))
    wanted = (ev.UndoFinished, ev.UndoFailed, ev.UndoAllRequested, "taken over from a child", "tool", "branch reset")
    wanted += ("#revision", "#score")
    assert [trait for trait in wanted if seen[trait] < 3] == [], "the seeds no longer reach these"


@pytest.mark.parametrize("seed", (1, 41))
def test_a_crash_before_or_after_any_commit_loses_no_undo(seed):
    boundary = 0
    while UndoWorld.simulate(seed, boundary).faults.staged:
        boundary += 1
    assert boundary >= 2


def test_a_runner_that_has_closed_claims_nothing():
    UndoWorld.simulate(400)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(273, id="a kept branch does not start again"),
        pytest.param(360, id="an undone loser may finish"),
        pytest.param(490, id="an undo fails again"),
        pytest.param(504, id="a kept branch is partly undone"),
        pytest.param(733, id="a for_each has fewer items"),
    ],
)
def test_a_retry_neither_leaks_nor_repeats_an_effect_when(seed):
    UndoWorld.simulate(seed)


def keep_every_branch(monkeypatch):
    monkeypatch.setattr(Undos, "discard", lambda self, path, used: None)


def discard_the_winners_too(monkeypatch):
    discard = Undos.discard
    monkeypatch.setattr(Undos, "discard", lambda self, path, used: discard(self, path, ()))


def keep_the_key_after_a_reset(monkeypatch):
    monkeypatch.setattr(Effects, "generation", lambda self, path: 0)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (keep_every_branch, "was not undone"),
        (discard_the_winners_too, "nothing stored says that it is unused"),
        (keep_the_key_after_a_reset, "under an undone key|created twice"),
    ],
)
def test_a_planted_bug_is_caught(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        for seed in range(SEEDS):
            UndoWorld.simulate(seed)
