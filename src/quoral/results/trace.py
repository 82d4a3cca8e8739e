"""The trace: each step, arbiter check, decision and undo of one execution, in the order in which they began."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from quoral.core.error_records import ErrorRecord
from quoral.core.paths import StepPath, branches_above
from quoral.core.statuses import BranchVerdict, ExecutionStatus
from quoral.journal import events
from quoral.results.history import ArbiterAttempt, Attempt, LaunchEntry, UndoAttempt
from quoral.results.launches import Branch, Launch
from quoral.results.render.wording import format_seconds
from quoral.results.requests import SentRequest, requests_of
from quoral.results.spend import Spend
from quoral.results.times import Activity
from quoral.results.view import JournalView


class TraceEntry(Activity):
    """One attempt at a step or an undo, an arbiter's check, or a decision. What does not apply keeps its default."""

    kind: events.StepKind | Literal["arbiter", "decision", "undo"]
    name: str
    path: StepPath
    """For an undo, that of the step or tool call that it takes back, or of the child in which that ran."""
    status: ExecutionStatus = ExecutionStatus.FINISHED
    attempt: int = 1
    inputs: tuple[str, ...] = ()
    """The path of the step or launch that produced each input; `""` is the execution's input."""
    notes: Mapping[str, Any] = {}
    """From `ctx.meta(...)`."""
    parts: Sequence[events.PartRecorded] = ()
    """Prompts, model turns and tool results."""
    child_ids: Sequence[str] = ()
    branch: Branch | None = None
    """The innermost branch that it ran in."""
    launch: Launch | None = None
    """The launch that a decision ended."""
    verdict: BranchVerdict | None = None
    """Set, like `accepted_sequence` and `rejected_by`, on the entry that gave its branch's answer."""
    accepted_sequence: int | None = None
    rejected_by: tuple[str, ...] = ()
    is_accepted: bool | None = None
    """An arbiter's verdict, or whether a join was reached."""
    reason: str | None = None

    def __init__(self, view: JournalView, source: Attempt | ArbiterAttempt | UndoAttempt | events.JoinDecided) -> None:
        """Made by `Result.trace`, for `source` in the history of `view`."""
        self._view = view
        self._source = source
        self._span: tuple[float, float | None]
        if isinstance(source, Attempt):
            self._read_step(source)
        elif isinstance(source, ArbiterAttempt):
            self._read_check(source)
        elif isinstance(source, UndoAttempt):
            self._read_undo(source)
        else:
            self._read_decision(source)

    def _read_step(self, attempt: Attempt) -> None:
        started = attempt.started
        self.kind, self.name, self.path = started.kind, started.step, started.path
        self.attempt, self.inputs = started.attempt, started.inputs
        self.notes, self.parts, self.child_ids = attempt.notes, attempt.parts, attempt.child_ids
        if attempt.ended is None:
            self._leave_open(started.at, attempt.position)
        else:
            self._span = started.at, attempt.ended.at
            if isinstance(attempt.ended, events.StepFailed):
                self.status = ExecutionStatus.FAILED

    def _read_check(self, check: ArbiterAttempt) -> None:
        self.kind, self.name, self.path, self.parts = "arbiter", check.name or "", check.path, check.parts
        if (checked := check.checked) is None:
            self._leave_open(check.calls[0].started.at, check.position)
        else:
            self.is_accepted, self.reason = checked.is_accepted, checked.reason
            self._span = checked.started_at, checked.at

    def _read_undo(self, undo: UndoAttempt) -> None:
        started, ended = undo.started, undo.ended
        self.kind, self.name, self.path, self.attempt = "undo", started.step, started.path, started.attempt
        self._span = started.at, None if ended is None else ended.at
        if ended is None:
            self.status = self._view.status
        elif isinstance(ended, events.UndoFailed):
            self.status = ExecutionStatus.FAILED

    def _read_decision(self, decided: events.JoinDecided) -> None:
        self.kind, self.path, self._span = "decision", decided.path, (decided.at, decided.at)
        self.name = "joined" if self._view.history.launches[decided.path].started.join == "all" else "quorum decided"
        self.is_accepted, self.reason = decided.is_reached, decided.reason
        if not decided.is_reached:
            self.status = ExecutionStatus.FAILED

    def _leave_open(self, started_at: float, position: int) -> None:
        cut_off_at = self._view.history.cut_off_at(self.path, position)
        self._span = started_at, cut_off_at
        self.status = ExecutionStatus.CANCELLED if cut_off_at is not None else self._view.status_at(self.path)

    def _link(self, launches: Mapping[StepPath, Launch]) -> "TraceEntry":
        """Add its launch, its branch and that branch's verdict."""
        self.launch = launches[self.path] if self.kind == "decision" else None
        place = next(branches_above(launches, self.path), None)
        if place and place[1] < len(place[0].branches):  # After a retry, a `for_each` may have fewer items.
            self.branch = branch = place[0].branches[place[1]]
            if branch.verdict is not None and branch.answer_source is self._source:
                self.verdict, self.accepted_sequence = branch.verdict, branch.accepted_sequence
                self.rejected_by, self.reason = branch.rejected_by, branch.reason or self.reason
        return self

    @property
    def span(self) -> tuple[float, float | None]:
        return self._span

    @property
    def output(self) -> Any:
        """What a finished step gave, as plain JSON."""
        return self._source.output() if isinstance(self._source, Attempt) else None

    @property
    def requests(self) -> list[SentRequest]:
        """Each request that it made of a model, as it was sent."""
        source = self._source
        if isinstance(source, UndoAttempt | events.JoinDecided):
            return []
        return requests_of(source.requests, self._view.replay.contents)

    @property
    def error_record(self) -> ErrorRecord | None:
        ended = self._source.ended if isinstance(self._source, Attempt | UndoAttempt) else self._source
        return ended.error if isinstance(ended, events.StepFailed | events.UndoFailed | events.JoinDecided) else None

    @property
    def spend(self) -> Spend:
        """What its own calls and its children spent."""
        calls = () if isinstance(self._source, UndoAttempt | events.JoinDecided) else self._source.calls
        return Spend(calls, self._view.child_spends(self.child_ids))

    def __repr__(self) -> str:
        timing = "" if self.duration is None else f" in {format_seconds(self.duration.total_seconds())}"
        return f"<TraceEntry {self.name!r} {self.verdict or self.status}{timing}>"


def trace_of(view: JournalView, launches: Mapping[StepPath, Launch]) -> Iterator[TraceEntry]:
    for source in view.history.entries:
        if not isinstance(source, LaunchEntry) and (not isinstance(source, ArbiterAttempt) or source.name):
            yield TraceEntry(view, source)._link(launches)
