"""Everything that an execution tried, from one pass over its journal.

`ReplayState` keeps only what still stands. The history also keeps each attempt that a retry has since redone, with the
calls, notes and children that belong to it. An attempt that is cancelled has no event of its own, so the history notes
each *cut-off*: a decision, a branch's end or a stop, which ends all that is open below its path.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from quoral.core.encoding.stored import plain_value
from quoral.core.paths import ROOT, StepPath, arbiter_around, below, is_scorer, nearest, prefixes
from quoral.journal import events
from quoral.journal.events import Event
from quoral.results.spend import Call


class Attempt(Struct, eq=False, gc=False):
    """One attempt at a step. It goes on across a pause or a crash."""

    started: events.StepStarted
    position: int
    ended: events.StepFinished | events.StepFailed | None = None
    notes: dict[str, Any] = {}
    parts: list[events.PartRecorded] = []
    requests: list[events.RequestMade] = []
    calls: list[Call] = []
    child_ids: list[str] = []

    @property
    def gave_value(self) -> bool:
        is_choice = self.started.kind in ("router", "until") or is_scorer(self.started.path)
        return isinstance(self.ended, events.StepFinished) and not is_choice and self.ended.output != events.NOTHING

    def output(self) -> Any:
        return plain_value(self.ended.output) if isinstance(self.ended, events.StepFinished) else None


class LaunchEntry(Struct, eq=False):
    """A launch's first start."""

    started: events.LaunchStarted
    position: int
    """Where its latest start is in the journal."""
    dropped: int = 0


class ArbiterAttempt(Struct, eq=False):
    """One arbiter's check of one answer."""

    path: StepPath
    position: int
    checked: events.ArbiterChecked | None = None
    parts: list[events.PartRecorded] = []
    requests: list[events.RequestMade] = []
    calls: list[Call] = []

    @property
    def name(self) -> str | None:
        """`None` until the arbiter has called a model or decided."""
        if self.checked is not None:
            return self.checked.arbiter
        return self.calls[0].account.removeprefix("arbiter:") if self.calls else None


class UndoAttempt(Struct, eq=False):
    """One attempt at an undo. It goes on across a crash."""

    started: events.UndoStarted
    position: int
    effect: events.EffectStarted
    ended: events.UndoFinished | events.UndoFailed | None = None


class JournalHistory:
    def __init__(self, execution_id: str, journal: Sequence[Event]) -> None:
        self.execution_id = execution_id
        self.entries: list[Attempt | LaunchEntry | ArbiterAttempt | UndoAttempt | events.JoinDecided] = []
        self.attempts: dict[StepPath, Attempt] = {}
        """The latest at each path."""
        self.calls: dict[str, Call] = {}
        self.children: dict[str, events.ChildStarted] = {}
        """By the child's id."""
        self.launches: dict[StepPath, LaunchEntry] = {}
        self.undos: list[UndoAttempt] = []
        self._effects: dict[str, events.EffectStarted] = {}
        self._open_undos: dict[str, UndoAttempt] = {}
        self.retried_at = 0
        """The position of the latest retry."""
        self._checks: dict[StepPath, ArbiterAttempt] = {}
        self._cut_offs: dict[StepPath, list[tuple[int, float]]] = {}
        for position, event in enumerate(journal):
            if handler := _HANDLERS.get(type(event)):
                handler(self, event, position)

    def cut_off_at(self, path: StepPath, position: int) -> float | None:
        """When a decision or an end above `path` stopped whatever had been open there since `position`."""
        found = []
        for place in prefixes(path):
            cuts = self._cut_offs.get(place, ())
            if (later := bisect_right(cuts, position, key=lambda cut: cut[0])) < len(cuts):
                found.append(cuts[later])
        return min(found)[1] if found else None

    def _owner(self, path: StepPath, position: int) -> Attempt | ArbiterAttempt | None:
        if (arbiter := arbiter_around(path)) is None:
            return nearest(self.attempts, path)
        check = self._checks.get(arbiter)
        if check is None or check.position < self.retried_at:
            check = self._checks[arbiter] = ArbiterAttempt(arbiter, position)
            self.entries.append(check)
        return check

    def _step_started(self, event: events.StepStarted, position: int) -> None:
        last = self.attempts.get(event.path)
        if last is None or last.ended is not None or self.cut_off_at(event.path, last.position) is not None:
            attempt = self.attempts[event.path] = Attempt(event, position)
            self.entries.append(attempt)

    def _step_ended(self, event: events.StepFinished | events.StepFailed, position: int) -> None:
        if attempt := self.attempts.get(event.path):
            attempt.ended = event

    def _step_noted(self, event: events.StepNoted, position: int) -> None:
        if isinstance(owner := self._owner(event.path, position), Attempt):
            owner.notes.update(event.notes)

    def _part_recorded(self, event: events.PartRecorded, position: int) -> None:
        if owner := self._owner(event.path, position):
            owner.parts.append(event)

    def _request_made(self, event: events.RequestMade, position: int) -> None:
        if owner := self._owner(event.path, position):
            owner.requests.append(event)

    def _arbiter_checked(self, event: events.ArbiterChecked, position: int) -> None:
        if isinstance(check := self._owner(event.path, position), ArbiterAttempt):
            check.checked = event
            self._checks.pop(event.path, None)

    def _call_started(self, event: events.CallStarted, position: int) -> None:
        call = self.calls[event.key] = Call(self.execution_id, event)
        if owner := self._owner(event.path, position):
            owner.calls.append(call)

    def _call_ended(self, event: events.CallEnded, position: int) -> None:
        if call := self.calls.get(event.key):
            call.ended = event

    def _child_started(self, event: events.ChildStarted, position: int) -> None:
        if event.child_id not in self.children and isinstance(owner := self._owner(event.path, position), Attempt):
            owner.child_ids.append(event.child_id)
        self.children[event.child_id] = event

    def _withdrawn(self, event: events.PauseClosed | events.ChildCancelled, position: int) -> None:
        is_withdrawn = isinstance(event, events.ChildCancelled) or event.reason == "withdrawn"
        if is_withdrawn and (attempt := nearest(self.attempts, event.path)):
            self._cut_offs.setdefault(attempt.started.path, []).append((position, event.at))

    def _launch_started(self, event: events.LaunchStarted, position: int) -> None:
        if event.path not in self.launches:
            self.launches[event.path] = LaunchEntry(event, position)
            self.entries.append(self.launches[event.path])
        self.launches[event.path].position = position

    def _items_truncated(self, event: events.LaunchItemsTruncated, position: int) -> None:
        self.launches[event.path].dropped = event.dropped

    def _join_decided(self, event: events.JoinDecided, position: int) -> None:
        self.entries.append(event)
        if not self.launches[event.path].started.losers_finish:
            self._cut_offs.setdefault(event.path, []).append((position, event.at))

    def _branch_ended(self, event: events.BranchEnded, position: int) -> None:
        if event.status != "finished":
            self._cut_offs.setdefault(below(event.path, event.index), []).append((position, event.at))

    def _effect_started(self, event: events.EffectStarted, position: int) -> None:
        self._effects[event.key] = event

    def _undo_started(self, event: events.UndoStarted, position: int) -> None:
        if event.key not in self._open_undos:
            undo = self._open_undos[event.key] = UndoAttempt(event, position, self._effects[event.key])
            self.undos.append(undo)
            self.entries.append(undo)

    def _undo_ended(self, event: events.UndoFinished | events.UndoFailed, position: int) -> None:
        self._open_undos.pop(event.key).ended = event

    def _undoing_all(self, event: events.UndoAllRequested, position: int) -> None:
        self._cut_offs.setdefault(ROOT, []).append((position, event.at))

    def _steps_reset(self, event: events.StepsReset, position: int) -> None:
        """Its launches have no record any more. The attempts in them stay."""
        if gone := {path for path in event.paths if self.launches.pop(path, None)}:
            self.entries = [entry for entry in self.entries if _launch_path(entry) not in gone]

    def _continued(self, event: events.ExecutionContinued, position: int) -> None:
        if event.is_retry:
            self.retried_at = position

    def _stopped(self, event: events.ExecutionStopped, position: int) -> None:
        if event.status.has_ended:
            self._cut_offs.setdefault(ROOT, []).append((position, event.at))


def _launch_path(entry: object) -> StepPath | None:
    if isinstance(entry, LaunchEntry):
        return entry.started.path
    return entry.path if isinstance(entry, events.JoinDecided) else None


_HANDLERS: dict[type[Event], Any] = {
    events.StepStarted: JournalHistory._step_started,
    events.StepFinished: JournalHistory._step_ended,
    events.StepFailed: JournalHistory._step_ended,
    events.StepNoted: JournalHistory._step_noted,
    events.PartRecorded: JournalHistory._part_recorded,
    events.RequestMade: JournalHistory._request_made,
    events.ArbiterChecked: JournalHistory._arbiter_checked,
    events.CallStarted: JournalHistory._call_started,
    events.CallEnded: JournalHistory._call_ended,
    events.ChildStarted: JournalHistory._child_started,
    events.ChildCancelled: JournalHistory._withdrawn,
    events.PauseClosed: JournalHistory._withdrawn,
    events.LaunchItemsTruncated: JournalHistory._items_truncated,
    events.LaunchStarted: JournalHistory._launch_started,
    events.JoinDecided: JournalHistory._join_decided,
    events.BranchEnded: JournalHistory._branch_ended,
    events.EffectStarted: JournalHistory._effect_started,
    events.UndoStarted: JournalHistory._undo_started,
    events.UndoFinished: JournalHistory._undo_ended,
    events.UndoFailed: JournalHistory._undo_ended,
    events.UndoAllRequested: JournalHistory._undoing_all,
    events.StepsReset: JournalHistory._steps_reset,
    events.ExecutionContinued: JournalHistory._continued,
    events.ExecutionStopped: JournalHistory._stopped,
}
