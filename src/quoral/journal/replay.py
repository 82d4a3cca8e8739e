"""The fold of a journal into what stands at each path. The engine replays from it, and views read it.

Only a retry, with the reset that follows it, removes anything. It forgets each failure that is not *sealed*. A failure
is sealed when later work was built on it: a side path handled it, or a join above it was reached without it.
"""

from collections.abc import Callable, Collection, Iterable
from math import inf
from typing import Any

from msgspec.structs import replace

from quoral.core.encoding.ropes import Shared
from quoral.core.paths import ROOT, StepPath, branches_above, prefixes
from quoral.core.statuses import BranchStatus, ExecutionStatus
from quoral.journal import events as ev
from quoral.journal.effects import Effects


class LaunchRecord:
    """A launch's events in order."""

    __slots__ = ("decided", "decided_after", "history", "queued_for", "started")

    def __init__(self, started: ev.LaunchStarted) -> None:
        self.started = started
        self.history: list[ev.BranchEvent] = []
        self.decided: ev.JoinDecided | None = None
        self.decided_after: int | None = None
        """How many of `history` came before the decision."""
        self.queued_for = 0.0
        """The most by which the queue has moved a branch's deadline."""

    def deadline_of(self, index: int | None) -> float:
        """Infinite if there is none, and while it stands still."""
        return inf

    def closes_at(self, index: int | None) -> float:
        """The deadline for the questions of a branch."""
        return inf

    def reopen(self, without: Collection[int] = ()) -> None:
        """Keep only the branches that were judged before the decision. The deadline is set afresh on restart."""
        kept = {
            event.index
            for event in self.history[: self.decided_after]
            if type(event) is ev.BranchEnded and event.status is BranchStatus.FINISHED and event.verdict != "surplus"
        }.difference(without)
        self.history = [event for event in self.history if event.index in kept and type(event) is not ev.BranchHedged]
        self.decided = self.decided_after = None


class TimedLaunchRecord(LaunchRecord):
    """The record of a launch that has a deadline, with that of each branch.

    A branch's deadline stands still while the branch waits in the tree's queue, and from a person's answer until an
    owner takes the branch up again. That second kind of time is for its steps, not for people, so it lapses when the
    branch pauses again. The index `None` stands for the branches that have not started.
    """

    __slots__ = (
        "_deadline",
        "_moved",
        "_owner_delay",
        "_paused",
        "_stopped_at",
        "_waiters",
        "_waiting_since",
        "queued",
    )

    def __init__(self, started: ev.LaunchStarted, deadline: float) -> None:
        super().__init__(started)
        self.queued: set[int | None] = set()
        """The branches whose deadline stands still because of the tree's queue."""
        self._deadline = deadline
        self._moved: dict[int | None, float] = {}
        self._owner_delay: dict[int | None, float] = {}
        self._stopped_at: dict[int | None, float] = {}
        self._paused: set[int] = set()
        self._waiters: set[str] = set()
        self._waiting_since = 0.0

    def deadline_of(self, index: int | None) -> float:
        return self.closes_at(index) + self._owner_delay.get(index, 0.0)

    def closes_at(self, index: int | None) -> float:
        return inf if index in self._stopped_at else self._deadline + self._moved.get(index, 0.0)

    def move_deadline(self, event: ev.BranchEvent) -> None:
        if type(event) is ev.BranchPaused:
            self._paused.add(event.index)
            self._owner_delay.pop(event.index, None)
        elif type(event) is ev.BranchStarted and event.index in self._paused:
            self._paused.remove(event.index)
            self._owner_delay[event.index] = max(event.at - self._stopped_at.pop(event.index, event.at), 0.0)
        elif type(event) is ev.BranchStarted and (moved := self._moved_by(None, event.at)):
            self._moved[event.index] = moved

    def enter_queue(self, index: int | None, at: float) -> None:
        self.queued.add(index)
        self._stop(index, at)

    def leave_queue(self, index: int | None, at: float) -> None:
        self.queued.discard(index)
        self._moved[index] = self._moved_by(index, at)
        self._stopped_at.pop(index, None)
        self.queued_for = max(self.queued_for, self._moved[index])

    def take_answer(self, index: int, at: float) -> None:
        if index in self._paused:
            self._stop(index, at)

    def take_format_1_queueing(self, event: ev.QueueEntered | ev.QueueLeft) -> None:
        """In format 1, any wait in the queue moved the deadline of every branch."""
        if type(event) is ev.QueueEntered:
            self._waiting_since = self._waiting_since if self._waiters else event.at
            self._waiters.add(event.waiter)
        elif event.waiter in self._waiters:
            self._waiters.remove(event.waiter)
            if not self._waiters and self._waiting_since < self._deadline:
                self._deadline += event.at - self._waiting_since
                self.queued_for += event.at - self._waiting_since

    def _stop(self, index: int | None, at: float) -> None:
        if at < self.deadline_of(index):
            self._stopped_at.setdefault(index, max(at, self.started.at))

    def _moved_by(self, index: int | None, at: float) -> float:
        return self._moved.get(index, 0.0) + max(at - self._stopped_at.get(index, at), 0.0)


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
        """An answer that the store accepted came in time, even if the pause was closed before it was read."""
        return self.answered is None and (self.closed is None or self.closed.reason != "invalid")


class ChildRecord:
    __slots__ = (
        "first_round",
        "has_final_answer",
        "is_cancelled",
        "is_in_queue",
        "is_woken",
        "needs_retry",
        "report",
        "started",
    )

    def __init__(self, started: ev.ChildStarted) -> None:
        self.started = started
        self.first_round = started.round
        """The round of its start or latest retry. A failure that it reported in an earlier one is void."""
        self.report: ev.ExecutionStopped | None = None
        self.is_woken = False
        self.has_final_answer = False
        """Whether this round began with the answer that is its output, so that it has only to finish."""
        self.is_cancelled = False
        self.needs_retry = False
        self.is_in_queue = False

    @property
    def has_ended(self) -> bool:
        return self.report is not None and self.report.status.has_ended

    @property
    def is_paused(self) -> bool:
        return self.report is not None and self.report.status is ExecutionStatus.PAUSED

    @property
    def is_active(self) -> bool:
        """Whether it works, or wants to."""
        return not self.is_cancelled and (self.report is None or self.report.status is ExecutionStatus.WAITING)

    def accepts(self, reported: ev.ChildReported) -> bool:
        """Whether a report applies. A pause does not, if the child has been told to go on since."""
        if self.is_cancelled or self.needs_retry or self.has_ended:
            return False
        if reported.stop.status.has_ended:
            return reported.stop.status not in _UNSUCCESSFUL or reported.round >= self.first_round
        return reported.round == self.started.round


class ReplayState:
    """What an execution's events add up to."""

    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.terms = _NO_TERMS
        self.prompt_version = self.model_version = ""
        self.settings_versions: dict[str, str] = {}
        self.flow = self.variant_name = ""
        self.input = ev.NOTHING
        self.start = self.variant = 0
        """With the digest of the flow that it runs under now, its input's place in that flow."""
        self.contents: dict[str, Shared] = {}
        """The parts of its requests, by digest."""
        self.round = 1
        self.stop: ev.ExecutionStopped | None = None
        """The latest stop, until the execution is continued."""
        self.is_cancel_requested = False
        self.steps: dict[StepPath, ev.StepFinished | ev.StepFailed] = {}
        self.failed_attempts: dict[StepPath, int] = {}
        self.parts: dict[StepPath, ev.PartRecorded] = {}
        self.states: dict[StepPath, ev.StateSaved] = {}
        self.checks: dict[StepPath, ev.ArbiterChecked] = {}
        self.launches: dict[StepPath, LaunchRecord] = {}
        self.reopened: set[StepPath] = set()
        """The launches that a retry has reopened, and that have not been started again."""
        self.pauses: dict[StepPath, PauseRecord] = {}
        self.children: dict[StepPath, ChildRecord] = {}
        self.open_calls: dict[str, ev.CallStarted] = {}
        self.handled: set[StepPath] = set()
        self.own_queue: ev.QueueEntered | None = None
        self.timed: dict[StepPath, TimedLaunchRecord] = {}
        """The undecided launches that have a deadline."""
        self.effects = Effects()
        self._open_below: dict[StepPath, dict[StepPath, None]] = {}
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
        ending = self.effects.ending
        return self.is_cancel_requested if ending is None else ending.status in _UNSUCCESSFUL

    @property
    def has_leftovers(self) -> bool:
        """Whether it has ended with effects that it has no use for: those of a failure, or whose undo failed."""
        return self.has_ended and bool(self.effects.failed or (self.can_retry and self.effects.open))

    def open_below(self, path: StepPath) -> list[StepPath]:
        """The open pauses and unfinished children at or below `path`."""
        return list(self._open_below[path]) if path in self._open_below else []

    def open_pause_ids(self, path: StepPath) -> tuple[str, ...]:
        """The id of the open pause at `path`, or those that the child at `path` last reported."""
        if path in self.pauses:
            return (self.pauses[path].opened.id,) * self.pauses[path].is_open
        report = self.children[path].report
        return () if report is None else report.pause_ids

    def apply(self, event: ev.Event) -> None:
        if type(event) in _FOLDS:
            _FOLDS[type(event)](self, event)

    def _started(self, event: ev.ExecutionStarted) -> None:
        self.input = event.input
        self.terms, self.prompt_version, self.model_version = event.terms, event.prompt_version, event.model_version
        self.settings_versions = event.settings_versions
        self.flow, self.start, self.variant, self.variant_name = (
            event.flow,
            event.start,
            event.variant,
            event.variant_name,
        )

    def _continued(self, event: ev.ExecutionContinued) -> None:
        self.stop = None
        self.round = max(self.round, event.round)
        self.terms = event.terms or self.terms
        self.prompt_version = event.prompt_version or self.prompt_version
        self.model_version = event.model_version or self.model_version
        self.settings_versions = event.settings_versions or self.settings_versions
        if event.migration is not None:
            self._migrate(event.migration)
        if event.is_retry:
            self._retry()

    def _migrate(self, migration: ev.Migration) -> None:
        self.flow, self.start = migration.flow, migration.start
        for path, (variant, name) in migration.variants.items():
            if not path:
                self.variant, self.variant_name = variant, name
            elif type(step := self.steps.get(path)) is ev.StepFinished:
                self.steps[path] = replace(step, variant=variant, variant_name=name)
            elif (pause := self.pauses.get(path)) is not None and pause.answered is not None:
                pause.answered = replace(pause.answered, variant=variant, variant_name=name)
        self.input = migration.values.get(ROOT, self.input)
        for path, value in migration.values.items():
            if type(step := self.steps.get(path)) is ev.StepFinished:
                self.steps[path] = replace(step, output=value)
        for path in migration.keys.keys() & self.launches.keys():
            launch, keys = self.launches[path], migration.keys[path]
            launch.history = [
                replace(event, key=keys.get(event.index, event.key)) if type(event) is ev.BranchEnded else event
                for event in launch.history
            ]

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
        if event.deadline is None:
            launch = LaunchRecord(event)
        else:
            launch = self.timed[event.path] = TimedLaunchRecord(event, event.deadline)
        self.launches[event.path] = launch
        if earlier is not None:
            launch.history = earlier.history
            self.reopened.discard(event.path)

    def _branch_event(self, event: ev.BranchEvent) -> None:
        launch = self.launches[event.path]
        launch.history.append(event)
        if type(launch) is TimedLaunchRecord:
            launch.move_deadline(event)

    def _join_decided(self, event: ev.JoinDecided) -> None:
        launch = self.launches[event.path]
        launch.decided, launch.decided_after = event, len(launch.history)
        self.timed.pop(event.path, None)

    def _queue_changed(self, event: ev.QueueEntered | ev.QueueLeft) -> None:
        if not event.path:
            self.own_queue = event if type(event) is ev.QueueEntered else None
        else:
            self.children[event.path].is_in_queue = type(event) is ev.QueueEntered
        for launch in (
            [each for each, _ in branches_above(self.timed, event.path)] if event.path else self.timed.values()
        ):
            if launch.started.fewest is None:
                launch.take_format_1_queueing(event)

    def _deadline_stopped(self, event: ev.DeadlineStopped) -> None:
        if type(launch := self.launches[event.path]) is TimedLaunchRecord:
            launch.enter_queue(event.index, event.at)

    def _deadline_resumed(self, event: ev.DeadlineResumed) -> None:
        if type(launch := self.launches[event.path]) is TimedLaunchRecord:
            launch.leave_queue(event.index, event.at)

    def _pause_opened(self, event: ev.PauseOpened) -> None:
        self.pauses[event.path] = PauseRecord(event)
        self._open(event.path)

    def _pause_answered(self, event: ev.PauseAnswered) -> None:
        pause = self.pauses[event.path]
        pause.answered, pause.closed = event, None
        self._take_answer(event)
        self._close(event.path)

    def _pause_closed(self, event: ev.PauseClosed) -> None:
        if (pause := self.pauses.get(event.path)) is not None:
            pause.answered, pause.closed = None, event
            self._close(event.path)

    def _child_started(self, event: ev.ChildStarted) -> None:
        earlier = self.children.get(event.path)
        child = self.children[event.path] = ChildRecord(event)
        if earlier is not None and not event.is_retry:
            child.first_round, child.is_in_queue = earlier.first_round, earlier.is_in_queue
            child.has_final_answer = earlier.is_woken and bool(earlier.report and earlier.report.final_pause)
        self._open(event.path)

    def _child_reported(self, event: ev.ChildReported) -> None:
        self.children[event.path].report = event.stop
        if event.stop.status.has_ended:
            self._close(event.path)

    def _child_woken(self, event: ev.ChildWoken) -> None:
        self.children[event.path].is_woken = True
        if self.children[event.path].is_paused:
            self._take_answer(event)

    def _take_answer(self, event: ev.PathEvent) -> None:
        for launch, index in branches_above(self.timed, event.path):
            launch.take_answer(index, event.at)

    def _child_cancelled(self, event: ev.ChildCancelled) -> None:
        self.children[event.path].is_cancelled = True
        self._close(event.path)

    def _request_made(self, event: ev.RequestMade) -> None:
        self.contents.update(event.contents)

    def _call_started(self, event: ev.CallStarted) -> None:
        self.open_calls[event.key] = event

    def _call_ended(self, event: ev.CallEnded) -> None:
        self.open_calls.pop(event.key, None)

    def _effect_changed(self, event: ev.Event) -> None:
        self.effects.apply(event)

    def _undo_all_requested(self, event: ev.UndoAllRequested) -> None:
        self.effects.apply(event)
        if self.has_ended:
            self.stop = None

    def _steps_reset(self, event: ev.StepsReset) -> None:
        self.effects.apply(event)
        for path in event.paths:
            for records in (self.steps, self.failed_attempts, self.parts, self.states, self.checks, self.launches):
                records.pop(path, None)
            for others in (self.pauses, self.children, self.timed, self.effects.kept):
                others.pop(path, None)
            self.reopened.discard(path)
            self.handled.discard(path)
            self._close(path)
        again: dict[StepPath, set[int]] = {}
        for path, index in event.branches:
            again.setdefault(path, set()).add(index)
        for path, indexes in again.items():
            self._reopen(path, indexes)
            self.handled.discard(path)

    def _reopen(self, path: StepPath, without: Collection[int] = ()) -> None:
        self.launches[path].reopen(without)
        self.reopened.add(path)
        self.effects.kept.pop(path, None)

    def _open(self, path: StepPath) -> None:
        for prefix in prefixes(path):
            self._open_below.setdefault(prefix, {})[path] = None

    def _close(self, path: StepPath) -> None:
        for prefix in prefixes(path):
            self._open_below.get(prefix, {}).pop(path, None)

    def _retry(self) -> None:
        self.is_cancel_requested = False
        self.effects.retry()
        reached = {path for path, launch in self.launches.items() if launch.decided and launch.decided.is_reached}
        seals = self.handled | reached

        def unsealed(paths: Iterable[StepPath]) -> list[StepPath]:
            return [path for path in paths if seals.isdisjoint(prefixes(path))]

        for path in unsealed(self.failed_attempts):
            if type(self.steps[path]) is ev.StepFailed:
                del self.steps[path], self.failed_attempts[path]
        for path in unsealed(self.launches):
            self._reopen(path)
        for path in unsealed(self.pauses):
            if self.pauses[path].closed is not None:
                del self.pauses[path]
        for path in unsealed(self.children):
            child = self.children[path]
            has_failed = child.report is not None and child.report.status in _UNSUCCESSFUL
            child.needs_retry = child.is_cancelled or has_failed
        self.timed.clear()


_NO_TERMS = ev.Terms()
_UNSUCCESSFUL = (ExecutionStatus.FAILED, ExecutionStatus.CANCELLED)
_FOLDS: dict[type[ev.Event], Callable[[ReplayState, Any], None]] = {
    ev.ExecutionStarted: ReplayState._started,
    ev.ExecutionContinued: ReplayState._continued,
    ev.ExecutionStopped: ReplayState._stopped,
    ev.CancelRequested: ReplayState._cancel_requested,
    ev.StepFinished: ReplayState._step_finished,
    ev.StepFailed: ReplayState._step_failed,
    ev.PartRecorded: ReplayState._part_recorded,
    ev.StateSaved: ReplayState._state_saved,
    ev.ErrorHandled: ReplayState._error_handled,
    ev.ArbiterChecked: ReplayState._arbiter_checked,
    ev.LaunchStarted: ReplayState._launch_started,
    ev.BranchStarted: ReplayState._branch_event,
    ev.BranchHedged: ReplayState._branch_event,
    ev.BranchPaused: ReplayState._branch_event,
    ev.BranchEnded: ReplayState._branch_event,
    ev.JoinDecided: ReplayState._join_decided,
    ev.QueueEntered: ReplayState._queue_changed,
    ev.QueueLeft: ReplayState._queue_changed,
    ev.DeadlineStopped: ReplayState._deadline_stopped,
    ev.DeadlineResumed: ReplayState._deadline_resumed,
    ev.PauseOpened: ReplayState._pause_opened,
    ev.PauseAnswered: ReplayState._pause_answered,
    ev.PauseClosed: ReplayState._pause_closed,
    ev.ChildStarted: ReplayState._child_started,
    ev.ChildReported: ReplayState._child_reported,
    ev.ChildWoken: ReplayState._child_woken,
    ev.ChildCancelled: ReplayState._child_cancelled,
    ev.RequestMade: ReplayState._request_made,
    ev.CallStarted: ReplayState._call_started,
    ev.CallEnded: ReplayState._call_ended,
    ev.EffectStarted: ReplayState._effect_changed,
    ev.EffectFinished: ReplayState._effect_changed,
    ev.EffectDropped: ReplayState._effect_changed,
    ev.BranchesDiscarded: ReplayState._effect_changed,
    ev.UndoRequested: ReplayState._effect_changed,
    ev.UndoAllRequested: ReplayState._undo_all_requested,
    ev.UndoFinished: ReplayState._effect_changed,
    ev.UndoFailed: ReplayState._effect_changed,
    ev.StepsReset: ReplayState._steps_reset,
}
