"""Gives the branches of a replay the time that the recorded ones got back for waiting in the tree's queue.

A replay has no queue. It could not be the recorded one, since workflows that were tools do not run, and the recorded
duration of each step already holds its wait.
"""

from math import inf

from quoral.core.paths import StepPath, branches_above
from quoral.engine.writer import JournalWriter
from quoral.journal.events import DeadlineResumed, DeadlineStopped
from quoral.testing.playback import Recording

_NEGLIGIBLE_SECONDS = 1e-6
_MARGIN_SECONDS = 1.0


def move_deadlines(journal: JournalWriter, recording: Recording, step: StepPath, now: float) -> None:
    """For the branches around a step that begins, and those of their launches that have not started."""
    for launch, branch in branches_above(journal.replay.timed, step):
        path = launch.started.path
        recorded = recording.replay.launches.get(path)
        if recorded is None or recorded.started.deadline is None or launch.started.deadline is None:
            continue
        for index in (None, branch):
            if (closes_at := recorded.closes_at(index)) == inf:  # It was still in the queue at the end.
                closes_at = (recorded.decided or recording.events[-1]).at + _MARGIN_SECONDS
            missing = (closes_at - recorded.started.deadline) - (launch.closes_at(index) - launch.started.deadline)
            if missing > _NEGLIGIBLE_SECONDS and now < launch.deadline_of(index):
                journal.add(DeadlineStopped(now, path, index))
                journal.add(DeadlineResumed(now + missing, path, index))
