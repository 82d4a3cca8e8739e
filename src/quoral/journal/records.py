"""The fold of a journal into what stands at each path. The engine replays from it, and views read it.

A retry is the one event that removes anything. It forgets each failure that is not *sealed*. A failure is
sealed when later work was built on it: a side path handled it, or a join above it was reached without it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from quoral.core.statuses import BranchStatus, ExecutionStatus
from quoral.journal import events as ev


def prefixes(path: str) -> Iterator[str]:
    """`a/b/c`, `a/b`, `a`, then the execution's own path, which is empty."""
    while path:
        yield path
        path = path.rpartition("/")[0]
    yield ""


class LaunchRecord:
    """A launch's events in order, and its deadline as time in the tree's queue has moved it."""

    __slots__ = ("decided", "decided_after", "history", "queued_for", "queued_since", "started", "waiters")

    def __init__(self, started: ev.LaunchStarted) -> None:
        self.started = started
        self.history: list[ev.BranchEvent] = []
        self.decided: ev.JoinDecided | None = None
        self.decided_after: int | None = None
        """How many of `history` came before the decision."""
        self.waiters: set[str] = set()
        self.queued_since = 0.0
        self.queued_for = 0.0

    @property
    def deadline(self) -> float | None:
        """`None` when there is none, and while it stands still."""
        if self.started.deadline is None or self.waiters:
            return None
        return self.started.deadline + self.queued_for

    def enter_queue(self, waiter: str, at: float) -> None:
        if not self.waiters:
            if self.decided or self.deadline is None or at >= self.deadline:
                return
            self.queued_since = max(at, self.started.at)
        self.waiters.add(waiter)

    def leave_queue(self, waiter: str, at: float) -> None:
        if waiter in self.waiters:
            self.waiters.remove(waiter)
            if not self.waiters:
                self.queued_for += max(at - self.queued_since, 0.0)

    def reopen(self) -> None:
        """Keep only the branches that answered before the decision. The deadline is set afresh on restart."""
        kept = {
            event.index
            for event in self.history[: self.decided_after]
            if type(event) is ev.BranchEnded and event.status is BranchStatus.FINISHED
        }
        self.history = [event for event in self.history if event.index in kept and type(event) is not ev.BranchHedged]
        self.decided = self.decided_after = None


class PauseRecord:
    __slots__ = ("answered", "closed", "opened")

    def __init__(self, opened: ev.PauseOpened) -> None:
        self.opened = opened
        self.answered: ev.PauseAnswered | None = None
        self.closed: ev.PauseClosed | None = None

    @property
    def is_open(self) -> bool:
        return self.answered is None and self.closed is None

    @property
    def takes_answer(self) -> bool:
        """An answer that the store accepted came in time, even if the expiry was journalled before it was read."""
        return self.answered is None and (self.closed is None or self.closed.reason == "expired")


class ChildRecord:
    __slots__ = ("first_round", "is_cancelled", "is_woken", "needs_retry", "report", "started")

    def __init__(self, started: ev.ChildStarted) -> None:
        self.started = started
        self.first_round = started.round
        """The round of its start or latest retry. A failure that it reported in an earlier one is void."""
        self.report: ev.ExecutionStopped | None = None
        self.is_woken = False
        self.is_cancelled = False
        self.needs_retry = False

    def accepts(self, reported: ev.ChildReported) -> bool:
        """Whether a report is news. A pause is not, if the child has been told to go on since."""
        if self.is_cancelled or self.needs_retry or (self.report is not None and self.report.status.has_ended):
            return False
        if reported.stop.status.has_ended:
            return reported.stop.status not in _UNSUCCESSFUL or reported.round >= self.first_round
        return reported.round == self.started.round


class Records:
    """What an execution's events add up to."""

    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.terms = ev.Terms()
        self.prompt_version = self.model_version = ""
        self.round = 1
        self.stop: ev.ExecutionStopped | None = None
        """The latest stop, until the execution is continued."""
        self.is_cancel_requested = False
        self.steps: dict[str, ev.StepFinished | ev.StepFailed] = {}
        self.failed_attempts: dict[str, int] = {}
        self.parts: dict[str, ev.PartRecorded] = {}
        self.states: dict[str, ev.StateSaved] = {}
        self.checks: dict[str, ev.ArbiterChecked] = {}
        self.launches: dict[str, LaunchRecord] = {}
        self.reopened: set[str] = set()
        """The launches that a retry has reopened, and that have not been started again."""
        self.pauses: dict[str, PauseRecord] = {}
        self.children: dict[str, ChildRecord] = {}
        self.open_calls: dict[str, ev.CallStarted] = {}
        self.handled: set[str] = set()
        self.news: dict[str, float] = {}
        """The pauses, children and timed launches that have changed since their branch last looked, and when."""
        self.own_queue: ev.QueueEntered | None = None
        self.timed: dict[str, LaunchRecord] = {}
        """The undecided launches that have a deadline."""
        self._open_below: dict[str, dict[str, None]] = {}
        for event in events:
            self.apply(event)

    @property
    def has_ended(self) -> bool:
        return self.stop is not None and self.stop.status.has_ended

    @property
    def can_retry(self) -> bool:
        """A finish is final, even if a request to cancel came just before it."""
        if self.stop is not None and self.has_ended:
            return self.stop.status in _UNSUCCESSFUL
        return self.is_cancel_requested

    def open_below(self, path: str) -> list[str]:
        """The open pauses and unfinished children at or below `path`."""
        return list(self._open_below.get(path, ()))

    def apply(self, event: ev.Event) -> None:
        fold = _FOLDS.get(type(event))
        if fold is not None:
            fold(self, event)

    def _started(self, event: ev.ExecutionStarted) -> None:
        self.terms, self.prompt_version, self.model_version = event.terms, event.prompt_version, event.model_version

    def _continued(self, event: ev.ExecutionContinued) -> None:
        self.stop = None
        self.round = max(self.round, event.round)
        self.terms = event.terms or self.terms
        self.prompt_version = event.prompt_version or self.prompt_version
        self.model_version = event.model_version or self.model_version
        if event.is_retry:
            self._retry()

    def _stopped(self, event: ev.ExecutionStopped) -> None:
        self.stop = event

    def _cancel_requested(self, event: ev.CancelRequested) -> None:
        self.is_cancel_requested = True

    def _step_finished(self, event: ev.StepFinished) -> None:
        self.steps[event.path] = event

    def _step_failed(self, event: ev.StepFailed) -> None:
        self.steps[event.path] = event
        self.failed_attempts[event.path] = self.failed_attempts.get(event.path, 0) + 1

    def _part_recorded(self, event: ev.PartRecorded) -> None:
        self.parts[event.path] = event

    def _state_saved(self, event: ev.StateSaved) -> None:
        self.states[event.path] = event

    def _error_handled(self, event: ev.ErrorHandled) -> None:
        self.handled.add(event.path)

    def _arbiter_checked(self, event: ev.ArbiterChecked) -> None:
        self.checks[event.path] = event

    def _launch_started(self, event: ev.LaunchStarted) -> None:
        earlier = self.launches.get(event.path)
        launch = self.launches[event.path] = LaunchRecord(event)
        if earlier is not None:
            launch.history = earlier.history
            self.reopened.discard(event.path)
        if event.deadline is not None:
            self.timed[event.path] = launch
            if self.own_queue is not None:
                launch.enter_queue(self.own_queue.waiter, event.at)

    def _branch_event(self, event: ev.BranchEvent) -> None:
        self.launches[event.path].history.append(event)
        if type(event) is ev.BranchPaused:
            for path in event.waits:
                self.news.pop(path, None)

    def _join_decided(self, event: ev.JoinDecided) -> None:
        launch = self.launches[event.path]
        launch.decided, launch.decided_after = event, len(launch.history)
        self.timed.pop(event.path, None)

    def _queue_entered(self, event: ev.QueueEntered) -> None:
        if not event.path:
            self.own_queue = event
        for launch in self.timed_above(event.path).values():
            launch.enter_queue(event.waiter, event.at)

    def _queue_left(self, event: ev.QueueLeft) -> None:
        if not event.path:
            self.own_queue = None
            self.news.update(dict.fromkeys(self.timed, event.at))
        else:
            self.news.setdefault(event.path, event.at)  # A paused branch around it must work out its deadline again.
        for launch in self.timed_above(event.path).values():
            launch.leave_queue(event.waiter, event.at)

    def timed_above(self, path: str) -> dict[str, LaunchRecord]:
        """The launches whose deadline stands still while the child at `path`, or the execution itself, queues."""
        if not path:
            return self.timed
        return {prefix: self.timed[prefix] for prefix in prefixes(path) if prefix in self.timed}

    def _pause_opened(self, event: ev.PauseOpened) -> None:
        self.pauses[event.path] = PauseRecord(event)
        self._open(event.path)

    def _pause_answered(self, event: ev.PauseAnswered) -> None:
        pause = self.pauses[event.path]
        pause.answered, pause.closed = event, None
        self.news.setdefault(event.path, event.at)
        self._close(event.path)

    def _pause_closed(self, event: ev.PauseClosed) -> None:
        pause = self.pauses[event.path]
        pause.answered, pause.closed = None, event
        self._close(event.path)

    def _child_started(self, event: ev.ChildStarted) -> None:
        earlier = self.children.get(event.path)
        child = self.children[event.path] = ChildRecord(event)
        if earlier is not None and not event.is_retry:
            child.first_round = earlier.first_round
        self._open(event.path)

    def _child_reported(self, event: ev.ChildReported) -> None:
        self.children[event.path].report = event.stop
        self.news.setdefault(event.path, event.at)
        if event.stop.status.has_ended:
            self._close(event.path)

    def _child_woken(self, event: ev.ChildWoken) -> None:
        self.children[event.path].is_woken = True
        self.news.setdefault(event.path, event.at)

    def _child_cancelled(self, event: ev.ChildCancelled) -> None:
        self.children[event.path].is_cancelled = True
        self._close(event.path)

    def _call_started(self, event: ev.CallStarted) -> None:
        self.open_calls[event.key] = event

    def _call_ended(self, event: ev.CallEnded) -> None:
        self.open_calls.pop(event.key, None)

    def _open(self, path: str) -> None:
        for prefix in prefixes(path):
            self._open_below.setdefault(prefix, {})[path] = None

    def _close(self, path: str) -> None:
        for prefix in prefixes(path):
            self._open_below.get(prefix, {}).pop(path, None)

    def _retry(self) -> None:
        self.is_cancel_requested = False
        reached = {path for path, launch in self.launches.items() if launch.decided and launch.decided.is_reached}
        seals = self.handled | reached

        def unsealed(paths: Iterable[str]) -> list[str]:
            return [path for path in paths if seals.isdisjoint(prefixes(path))]

        for path in unsealed(self.failed_attempts):
            if type(self.steps[path]) is ev.StepFailed:
                del self.steps[path], self.failed_attempts[path]
        for path in unsealed(self.launches):
            self.launches[path].reopen()
            self.reopened.add(path)
        for path in unsealed(self.pauses):
            if self.pauses[path].closed is not None:
                del self.pauses[path]
        for path in unsealed(self.children):
            child = self.children[path]
            has_failed = child.report is not None and child.report.status in _UNSUCCESSFUL
            child.needs_retry = child.is_cancelled or has_failed
        self.timed.clear()


_UNSUCCESSFUL = (ExecutionStatus.FAILED, ExecutionStatus.CANCELLED)
_FOLDS: dict[type[ev.Event], Callable[[Records, Any], None]] = {
    ev.ExecutionStarted: Records._started,
    ev.ExecutionContinued: Records._continued,
    ev.ExecutionStopped: Records._stopped,
    ev.CancelRequested: Records._cancel_requested,
    ev.StepFinished: Records._step_finished,
    ev.StepFailed: Records._step_failed,
    ev.PartRecorded: Records._part_recorded,
    ev.StateSaved: Records._state_saved,
    ev.ErrorHandled: Records._error_handled,
    ev.ArbiterChecked: Records._arbiter_checked,
    ev.LaunchStarted: Records._launch_started,
    ev.BranchStarted: Records._branch_event,
    ev.BranchHedged: Records._branch_event,
    ev.BranchPaused: Records._branch_event,
    ev.BranchEnded: Records._branch_event,
    ev.JoinDecided: Records._join_decided,
    ev.QueueEntered: Records._queue_entered,
    ev.QueueLeft: Records._queue_left,
    ev.PauseOpened: Records._pause_opened,
    ev.PauseAnswered: Records._pause_answered,
    ev.PauseClosed: Records._pause_closed,
    ev.ChildStarted: Records._child_started,
    ev.ChildReported: Records._child_reported,
    ev.ChildWoken: Records._child_woken,
    ev.ChildCancelled: Records._child_cancelled,
    ev.CallStarted: Records._call_started,
    ev.CallEnded: Records._call_ended,
}
