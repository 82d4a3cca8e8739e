"""Backs off from an execution whose owners keep dying, since one of its steps may be what kills them.

Each takeover repeats the calls that were in flight, in this execution and in the others of the same worker.
The waits differ between executions, so those that only shared a worker with the faulty one soon run without it.
"""

from collections.abc import Sequence

from quoral.core.errors import RepeatedCrashError
from quoral.core.paths import ROOT
from quoral.engine.environment import Environment
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev

FREE_DEATHS = 3
MAX_DEATHS = 10
"""After this many in a row, the execution fails."""
_RESULTS = (ev.StepFinished, ev.PartRecorded, ev.ArbiterChecked, ev.UndoFinished)


def count_deaths(journal: JournalWriter) -> int:
    """How many owners in a row died with no result to show. 0 if the last one let go, or ran no step of its own."""
    replay = journal.replay
    if replay.stop is not None or journal.epoch == 1 or replay.own_queue is not None:
        return 0
    children = (replay.children.get(path) for path in replay.open_below(ROOT))
    if any(child and child.report is None and not child.started.is_queued for child in children):
        return 0
    return _earlier_deaths(journal.events) + 1


def crash_error(env: Environment, deaths: int) -> RepeatedCrashError:
    found = f"the process that ran execution {env.id} died {deaths} times in a row before a step finished"
    if deaths >= MAX_DEATHS:
        return RepeatedCrashError(f"{found}. If one of its steps kills the process, fix it and retry")
    wait = (0.5 + int(env.digest(deaths)[:4], 16) / 2**17) * 3.0 ** (deaths - FREE_DEATHS - 1)
    return RepeatedCrashError(
        f"{found}. Workers try again in {wait:.0f} s. If one of its steps kills the process, fix it or cancel it",
        retry_at=env.clock.time() + wait,
    )


def _earlier_deaths(events: Sequence[ev.Event]) -> int:
    for event in reversed(events):
        if type(event) in _RESULTS:
            break
        if isinstance(event, ev.ExecutionContinued) and (event.deaths or event.is_retry):
            return event.deaths
    return 0
