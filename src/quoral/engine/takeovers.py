"""Backs off from an execution whose owners keep dying, since one of its steps may be what kills them.

Each takeover repeats the calls that were in flight, in this execution and in the others of the same worker.
The waits differ between executions, so the innocent ones soon run apart from the guilty one, and record a result.
"""

from collections.abc import Sequence

from quoral.core.errors import RepeatedCrashError
from quoral.engine.session import Session
from quoral.journal import events as ev

FREE_DEATHS = 3
LONGEST_WAIT = 3600.0
_RESULTS = (ev.StepFinished, ev.PartRecorded, ev.ArbiterChecked)


def count_deaths(session: Session) -> int:
    """How many owners in a row died with no result to show. 0 if the last one let go, or ran no step of its own."""
    records = session.records
    if records.stop is not None or session.log.epoch == 1 or records.own_queue is not None:
        return 0
    children = (records.children.get(path) for path in records.open_below(""))
    if any(child and child.report is None and not child.started.is_queued for child in children):
        return 0
    return _earlier_deaths(session.log.events) + 1


def crash_error(session: Session, deaths: int) -> RepeatedCrashError:
    jitter = 0.5 + int(session.digest(deaths)[:4], 16) / 2**17
    wait = jitter * min(3.0 ** min(deaths - FREE_DEATHS - 1, 20), LONGEST_WAIT)
    return RepeatedCrashError(
        f"the process that ran execution {session.id} died {deaths} times in a row before a step finished. "
        f"Workers try again in {wait:.0f} s. If one of its steps kills the process, fix it or cancel the execution",
        retry_at=session.clock.time() + wait,
    )


def _earlier_deaths(events: Sequence[ev.Event]) -> int:
    for event in reversed(events):
        if type(event) in _RESULTS:
            break
        if isinstance(event, ev.ExecutionContinued) and event.deaths:
            return event.deaths
    return 0
