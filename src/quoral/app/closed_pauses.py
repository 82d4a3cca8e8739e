"""What somebody who answers a closed pause is told: why it is closed, and which pause has taken its place."""

from quoral.core.paths import branches_above
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event, ExecutionStopped, PauseClosed
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Store, StoredPause

_WHY_CLOSED = {
    "answered": "it has been answered",
    "expired": "it has expired",
    "withdrawn": "it was withdrawn",
    "invalid": "its answer was not valid",
    "open": "its time is up, or its launch no longer needs it",
}
_ENDINGS = {ExecutionStatus.FAILED: "failed", ExecutionStatus.CANCELLED: "was cancelled"}


class Withdrawals:
    """How the run that withdrew each pause of one execution ended. The replay state forgets that at a retry."""

    def __init__(self) -> None:
        self.endings: dict[str, ExecutionStatus] = {}
        self._in_this_run: list[str] = []

    def apply(self, event: Event) -> None:
        if type(event) is PauseClosed and event.reason == "withdrawn":
            self._in_this_run.append(event.id)
        elif type(event) is ExecutionStopped:
            self.endings.update(dict.fromkeys(self._in_this_run, event.status))
            self._in_this_run.clear()


async def why_closed(store: Store, pause: StoredPause, replay: ReplayState, withdrawals: Withdrawals) -> str:
    """It quotes no error, since the person who answers may be a stranger to the workflow."""
    reason, may_be_retried = _WHY_CLOSED[pause.state], False
    if pause.state == "withdrawn":
        decisions = [launch.decided for launch, _ in branches_above(replay.launches, pause.path) if launch.decided]
        if any(decision.is_reached for decision in decisions):
            reason += " when its launch was decided without it"
        elif (ending := withdrawals.endings.get(pause.id)) in _ENDINGS:
            reason, may_be_retried = f"{reason} when the execution {pause.execution_id!r} {_ENDINGS[ending]}", True
        elif decisions:
            reason += " when its launch failed"
    latest = replay.pauses.get(pause.path)
    again = None if latest is None or latest.opened.id == pause.id else await store.pause(latest.opened.id)
    if again is None or again.name != pause.name:
        return reason + "; if a retry asks it again, it gets a new id" * may_be_retried
    changed = "" if again.input == pause.input else ", with another input,"
    state = "" if again.state == "open" else f", which is closed too: {_WHY_CLOSED[again.state]}"
    return f"{reason}; it was asked again{changed} as {again.id}{state}"
