"""How long an execution was at work."""

from collections.abc import Sequence

from quoral.core.statuses import ExecutionStatus
from quoral.journal import events as ev

_AT_REST = (ExecutionStatus.PAUSED, ExecutionStatus.INTERRUPTED)
_BEFORE_WORK = (ev.ExecutionContinued, ev.PauseAnswered, ev.PauseClosed, ev.CancelRequested)
"""These may bear the time at which they were sent, long before a worker came."""


def working_seconds(events: Sequence[ev.Event]) -> float:
    """From its start to its last event, without the time that it lay stopped for a person, a retry or a worker."""
    idle, stopped_at = 0.0, None
    for event in events:
        if stopped_at is not None and not isinstance(event, _BEFORE_WORK):
            idle, stopped_at = idle + max(0.0, event.at - stopped_at), None
        if isinstance(event, ev.ExecutionStopped) and (event.status.has_ended or event.status in _AT_REST):
            stopped_at = event.at
    return max(0.0, (events[-1].at if stopped_at is None else stopped_at) - events[0].at - idle)
