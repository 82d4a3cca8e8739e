"""Flows that change under paused and crashed executions."""

import pytest

from quoral.engine.fit import fit
from quoral.journal import events as ev
from tests.simulation.loop import Violation
from tests.simulation.world import World

SEEDS = range(2, 1000, 5)
"""These have two versions of their flow."""


def statuses_moved_from(world):
    """A crashed execution has recorded no stop."""
    for row in world.database.rows.values():
        status = "crashed"
        for event in row.events:
            if type(event) is ev.ExecutionStopped:
                status = event.status
            elif type(event) is ev.ExecutionContinued and event.migration is not None:
                yield status
            elif type(event) is ev.StepStarted:
                status = "crashed"


def test_every_guarantee_holds_as_executions_move_between_versions():
    moves = [list(statuses_moved_from(World.simulate(seed))) for seed in SEEDS]
    assert {"crashed", "paused", "failed", "interrupted"} <= {status for each in moves for status in each}
    assert sum(len(each) > 1 for each in moves) >= 5


def test_a_move_that_skips_an_added_step_is_caught(monkeypatch):
    monkeypatch.setattr(fit._Walk, "_sequence", lambda *_: None)
    with pytest.raises(Violation):
        for seed in SEEDS:
            World.simulate(seed)
