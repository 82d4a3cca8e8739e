"""The trace: each step, arbiter check and decision of one execution, in the order in which they began."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from quoral.core.error_records import ErrorRecord
from quoral.core.statuses import BranchVerdict, ExecutionStatus
from quoral.journal import events
from quoral.results.history import ArbiterAttempt, Attempt
from quoral.results.launches import Branch, Launch
from quoral.results.render.wording import format_seconds
from quoral.results.spend import Spend
from quoral.results.times import Timed
from quoral.results.view import JournalView


class TraceEntry(Timed):
    """One attempt at a step, one arbiter's check, or a join's decision. What does not apply keeps its default."""

    kind: events.StepKind | Literal["arbiter", "decision"]
    name: str
    path: str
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
    """With the next two: its branch's, on the entry that gave the branch's answer."""
    accepted_sequence: int | None = None
    rejected_by: tuple[str, ...] = ()
    is_accepted: bool | None = None
    """An arbiter's word, or whether a join was reached."""
    reason: str | None = None

    def __init__(self, reading: JournalView, source: Attempt | ArbiterAttempt | events.JoinDecided) -> None:
        self._reading = reading
        self._source = source
        self._span: tuple[float, float | None]

    @property
    def span(self) -> tuple[float, float | None]:
        return self._span

    @property
    def output(self) -> Any:
        """What a finished step gave, as plain JSON."""
        return self._source.output() if isinstance(self._source, Attempt) else None

    @property
    def error_record(self) -> ErrorRecord | None:
        ended = self._source.ended if isinstance(self._source, Attempt) else self._source
        return ended.error if isinstance(ended, events.StepFailed | events.JoinDecided) else None

    @property
    def error(self) -> Exception | None:
        return None if self.error_record is None else self.error_record.restore()

    @property
    def spend(self) -> Spend:
        """Its own calls, and its children's."""
        calls = () if isinstance(self._source, events.JoinDecided) else self._source.calls
        return Spend(calls, self._reading.child_spends(self.child_ids))

    def __repr__(self) -> str:
        timing = "" if self.duration is None else f" in {format_seconds(self.duration.total_seconds())}"
        return f"<TraceEntry {self.name!r} {self.verdict or self.status}{timing}>"


def trace_of(reading: JournalView, launches: Mapping[str, Launch]) -> Iterator[TraceEntry]:
    for source in reading.outline.entries:
        if isinstance(source, Attempt):
            entry = step_entry(reading, source)
        elif isinstance(source, ArbiterAttempt) and (source.checked or source.calls):
            entry = _check_entry(reading, source)
        elif isinstance(source, events.JoinDecided):
            entry = _decision_entry(reading, source, launches[source.path])
        else:
            continue
        if place := reading.branch_around(entry.path):
            entry.branch = branch = launches[place[0]].branches[place[1]]
            if branch.verdict is not None and branch.answer_source is source:
                entry.verdict, entry.accepted_sequence = branch.verdict, branch.accepted_sequence
                entry.rejected_by, entry.reason = branch.rejected_by, branch.reason or entry.reason
        yield entry


def step_entry(reading: JournalView, attempt: Attempt) -> TraceEntry:
    entry, started = TraceEntry(reading, attempt), attempt.started
    entry.kind, entry.name, entry.path = started.kind, started.step, started.path
    entry.attempt, entry.inputs = started.attempt, started.inputs
    entry.notes, entry.parts, entry.child_ids = attempt.notes, attempt.parts, attempt.child_ids
    if attempt.ended is None:
        _leave_open(entry, reading, started.at, attempt.position)
    else:
        entry._span = started.at, attempt.ended.at
        if isinstance(attempt.ended, events.StepFailed):
            entry.status = ExecutionStatus.FAILED
    return entry


def _check_entry(reading: JournalView, check: ArbiterAttempt) -> TraceEntry:
    entry = TraceEntry(reading, check)
    entry.kind, entry.path, entry.parts = "arbiter", check.path, check.parts
    if (checked := check.checked) is None:
        entry.name = check.calls[0].account.removeprefix("arbiter:")
        _leave_open(entry, reading, check.calls[0].started.at, check.position)
    else:
        entry.name, entry.is_accepted, entry.reason = checked.arbiter, checked.is_accepted, checked.reason
        entry._span = checked.started_at, checked.at
    return entry


def _decision_entry(reading: JournalView, decided: events.JoinDecided, launch: Launch) -> TraceEntry:
    entry = TraceEntry(reading, decided)
    entry.kind, entry.path = "decision", decided.path
    entry.name = "joined" if launch.join == "all" else "quorum decided"
    entry.is_accepted, entry.reason, entry._span = decided.is_reached, decided.reason, (decided.at, decided.at)
    entry.launch = launch
    if not decided.is_reached:
        entry.status = ExecutionStatus.FAILED
    return entry


def _leave_open(entry: TraceEntry, reading: JournalView, started_at: float, position: int) -> None:
    cut_off_at = reading.outline.cut_off_at(entry.path, position)
    entry._span = started_at, cut_off_at
    entry.status = ExecutionStatus.CANCELLED if cut_off_at is not None else reading.status_at(entry.path)
