"""Gives the branches of a replay the time that the recorded ones got back for waiting in the tree's queue.

A replay has no queue. It could not be the recorded one, since workflows that were tools do not run, and the recorded
duration of each step already holds its wait.
"""

from quoral.core.paths import StepPath, branches_above
from quoral.engine.writer import JournalWriter
from quoral.journal.events import DeadlineResumed, DeadlineStopped
from quoral.testing.playback import Recording

_NEGLIGIBLE_SECONDS = 1e-6


def move_deadlines(journal: JournalWriter, recording: Recording, step: StepPath, now: float) -> None:
    """For the branches around a step that begins, and those of their launches that have not started."""
    for launch, branch in branches_above(journal.replay.timed, step):
        path = launch.started.path
        if (recorded := recording.replay.launches.get(path)) is None:
            continue
        ended_at = (recorded.decided or recording.events[-1]).at
        for index in (None, branch):
            missing = recorded.moved_by(index, ended_at) - launch.moved_by(index, now)
            if missing > _NEGLIGIBLE_SECONDS and now < launch.deadline_of(index):
                journal.add(DeadlineStopped(now, path, index))
                journal.add(DeadlineResumed(now + missing, path, index))
