"""The layout of an execution in time, for the terminal, the notebook, exports and the studio.

Times are seconds from the execution's start. Labels and details are single lines of plain text, not escaped.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from heapq import nsmallest
from typing import Literal, cast

from msgspec import Struct

from quoral.core.encoding.stored import plain_json
from quoral.core.paths import ROOT, StepPath, nearest
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import ExecutionStarted
from quoral.results.history import Attempt, LaunchEntry, UndoAttempt
from quoral.results.launches import NEVER_STARTED, Branch, Launch
from quoral.results.render.summary import branch_note, count_states, launch_note, step_note
from quoral.results.render.verdicts import verdict_on
from quoral.results.render.wording import count_of, one_line
from quoral.results.spend import Spend
from quoral.results.trace import TraceEntry
from quoral.results.untyped import UntypedResult

RowKind = Literal["step", "launch", "branch", "child", "undo", "omitted"]
_Drawn = TraceEntry | Launch | Branch | UntypedResult

_MAX_DEPTH = 40
_MAX_STRETCH = 2
"""The axis grows at most this many times to reach a deadline. A farther one would squeeze the bars into a corner."""
_NOTABLE = "failed paused running counted won voted dissented abstained outscored unused skipped rejected"
_PRIORITY = {state: rank for rank, state in enumerate(_NOTABLE.split())}
"""The branches that get a row when there are too many: these states first, in this order."""
_SAMPLES = 3
"""Each of those states first gets this many rows, so that a thousand answers cannot hide one failure."""


class Mark(Struct, frozen=True):
    kind: Literal["decision", "deadline", "hedge"]
    at: float
    is_beyond: bool = False
    """A deadline past the end of the axis."""


class TimelineRow(Struct, kw_only=True):
    kind: RowKind
    label: str
    state: str = ""
    """An outcome or a status. A launch that went on is `reached` or `joined`."""
    execution_id: str = ""
    path: StepPath = ROOT
    """A branch that is a single step has that step's path."""
    child_id: str | None = None
    """Set on a step or branch that ran one child."""
    start: float | None = None
    """`None` if it never started."""
    end: float | None = None
    """The end of the timeline, while it is open."""
    detail: str = ""
    spend: Spend | None = None
    marks: Sequence[Mark] = ()
    rows: list["TimelineRow"] = []

    @property
    def seconds(self) -> float | None:
        return None if self.start is None or self.end is None else self.end - self.start

    @property
    def cost(self) -> str:
        if self.spend is None:
            return ""
        return self.spend.cost if self.spend.calls else "reused" if self.spend.reused_calls else ""


class Timeline(Struct, frozen=True):
    seconds: float
    rows: list[TimelineRow]

    def share(self, at: float) -> float:
        """How far along the axis `at` lies, from 0 to 1."""
        return min(1.0, max(0.0, at / self.seconds)) if self.seconds > 0 else 0.0

    def flatten(self) -> Iterator[tuple[int, TimelineRow]]:
        """The rows from top to bottom, each with its depth. An only child shares the row of the step that ran it."""
        pending = [(0, row) for row in reversed(self.rows)]
        while pending:
            depth, row = pending.pop()
            yield depth, row
            rows = row.rows[0].rows if len(row.rows) == 1 and row.rows[0].kind == "child" else row.rows
            pending += ((depth + 1, below) for below in reversed(rows))


def lay_out(
    result: UntypedResult, *, now: float | None = None, max_branches: int = 50, max_rows: int = 500
) -> Timeline:
    """Give `now` to let the bars of a running execution reach the present. Rows past a limit are summed up."""
    builder = _TimelineBuilder(result, now, max_branches, max_rows)
    return builder.unfold(builder.sequence(result, ROOT, ()))


def lay_out_branches(
    result: UntypedResult,
    launch: Launch,
    branches: Sequence[Branch],
    *,
    unstarted: Sequence[Branch] = (),
    now: float | None = None,
) -> Timeline:
    """A page of a wide launch, on the axis of the whole execution: a row for each branch, and one for `unstarted`."""
    builder = _TimelineBuilder(result, now, 50, 500)
    row = builder.launch(result, launch, branches)
    row.rows += _unstarted_rows(result, launch, unstarted)
    return builder.unfold([row])


def split_unstarted(branches: Sequence[Branch]) -> tuple[Sequence[Branch], Sequence[Branch]]:
    """Those that get a row each, and those that share one because they have not started."""
    started: list[Branch] = []
    unstarted: list[Branch] = []
    for branch in branches:
        (unstarted if branch.outcome in (NEVER_STARTED, "pending") else started).append(branch)
    return (branches, ()) if len(unstarted) < 2 else (started, unstarted)


class _TimelineBuilder:
    """Fills the tree level by level, so that the limit on rows takes away detail and never the outline."""

    def __init__(self, result: UntypedResult, now: float | None, max_branches: int, max_rows: int) -> None:
        self.origin = result.span[0]
        self.end = max(self.origin, _end_of(result, now))
        deadlines = (launch.deadline.timestamp() - self.origin for launch in result.launches if launch.deadline)
        elapsed = self.end - self.origin
        self.seconds = max([elapsed, *(at for at in deadlines if at <= elapsed * _MAX_STRETCH)])
        self.max_branches = max_branches
        self.rows_left = max_rows
        self.next_level: list[tuple[TimelineRow, Callable[[], list[TimelineRow]]]] = []

    def unfold(self, rows: list[TimelineRow]) -> Timeline:
        for _ in range(_MAX_DEPTH):
            level, self.next_level = self.next_level, []
            for row, unfold in level:
                if self.rows_left > 0:
                    row.rows = unfold()
                elif not row.detail:
                    row.detail = "not unfolded"
        return Timeline(self.seconds, rows)

    def sequence(self, result: UntypedResult, path: StepPath, marks: Sequence[Mark]) -> list[TimelineRow]:
        items: Sequence[Attempt | LaunchEntry | UndoAttempt] = result.view.contents(path)
        if path == ROOT:
            items = [*items, *result.view.history.undos]
        room = self._room(len(items), self.rows_left // 2 + 3)
        first, last = items[: room // 2], items[len(items) - (room - room // 2) :]
        rows = [self._item(result, item, marks) for item in (*first, *last)]
        if room < len(items):
            rows.insert(len(first), _omitted(count_of(len(items) - room, "more step"), result.id, path))
        return rows

    def _room(self, wanted: int, most: int) -> int:
        room = wanted if wanted <= most + 1 else max(most, 1)
        self.rows_left -= room
        return room

    def _item(
        self, result: UntypedResult, item: Attempt | LaunchEntry | UndoAttempt, marks: Sequence[Mark]
    ) -> TimelineRow:
        if isinstance(item, LaunchEntry):
            return self.launch(result, result.launches_by_path[item.started.path])
        entry = TraceEntry(result.view, item)
        if isinstance(item, UndoAttempt):
            row = self._row("undo", f"undo {entry.name}", entry.status, result.id, entry)
            row.detail = one_line("; ".join(filter(None, [f"of {item.effect.step} at {entry.path}", step_note(entry)])))
            if step := nearest(result.view.history.attempts, entry.path):  # A tool call has no page of its own.
                row.path = step.started.path
            return row
        row = self._row("step", entry.name, entry.status, result.id, entry)
        row.detail, row.marks = step_note(entry), marks
        if (verdict := verdict_on(result, item)) is not None:
            row.state = verdict.outcome
            if verdict.branch is None:  # Otherwise the branch's row gives the reason.
                row.detail = "; ".join(filter(None, [row.detail, verdict.note]))
        self._unfold_children(row, result, item)
        return row

    def launch(self, result: UntypedResult, launch: Launch, only: Sequence[Branch] | None = None) -> TimelineRow:
        row = self._row("launch", launch.name, launch.state, result.id, launch)
        row.detail = launch_note(launch)
        marks = []
        if launch.decided_at is not None and launch.join != "all":
            marks.append(Mark("decision", launch.decided_at.timestamp() - self.origin))
        if launch.deadline is not None:
            at = launch.deadline.timestamp() - self.origin
            marks.append(Mark("deadline", at, is_beyond=at > self.seconds + 1e-6))
        row.marks, shared = marks, [mark for mark in marks if not mark.is_beyond]
        if only is None:
            self.next_level.append((row, lambda: self._branches(result, launch, shared)))
        else:
            row.rows = [self._branch(result, branch, shared) for branch in only]
        return row

    def _branches(self, result: UntypedResult, launch: Launch, marks: Sequence[Mark]) -> list[TimelineRow]:
        branches, unstarted = split_unstarted(launch.branches)
        room = self._room(len(branches), min(self.max_branches, self.rows_left))
        indexes = {branch.index for branch in _most_notable(branches, room)}
        rows = [self._branch(result, launch.branches[index], marks) for index in sorted(indexes)]
        if rest := [branch for branch in branches if branch.index not in indexes]:
            label = count_of(len(rest), "more branch", "more branches")
            rows.append(_omitted(label, result.id, launch.path, count_states(rest)))
        return rows + _unstarted_rows(result, launch, unstarted)

    def _branch(self, result: UntypedResult, branch: Branch, marks: Sequence[Mark]) -> TimelineRow:
        row = self._row("branch", str(branch.label), branch.outcome, result.id, branch)
        row.detail, row.marks = branch_note(branch), marks
        if branch.hedged_at is not None:
            row.marks = [*marks, Mark("hedge", branch.hedged_at.timestamp() - self.origin)]
        match result.view.contents(branch.path):
            case [Attempt() as only]:
                row.path = only.started.path
                self._unfold_children(row, result, only)
            case [_, *_]:
                self.next_level.append((row, lambda: self.sequence(result, branch.path, marks)))
        return row

    def _unfold_children(self, row: TimelineRow, result: UntypedResult, attempt: Attempt) -> None:
        children = [result.children_by_id.get(child_id) for child_id in attempt.child_ids]
        if known := [child for child in children if child is not None]:
            if len(known) == 1:
                row.child_id = known[0].id
            self.next_level.append((row, lambda: self._children(row, known)))

    def _children(self, step: TimelineRow, children: list[UntypedResult]) -> list[TimelineRow]:
        room = self._room(len(children), min(self.max_branches, self.rows_left))
        rows = [self._child(child) for child in children[:room]]
        if room < len(children):
            label = count_of(len(children) - room, "more child", "more children")
            rows.append(_omitted(label, step.execution_id, step.path))
        return rows

    def _child(self, child: UntypedResult) -> TimelineRow:
        row = self._row("child", child.workflow, child.status, child.id, child)
        row.detail = f"child {child.id}; input {input_preview(child)}"
        self.next_level.append((row, lambda: self.sequence(child, ROOT, ())))
        return row

    def _row(self, kind: RowKind, label: str, state: str, execution_id: str, item: _Drawn) -> TimelineRow:
        row = TimelineRow(kind=kind, label=one_line(label), state=str(state), execution_id=execution_id)
        row.path, row.spend = ROOT if isinstance(item, UntypedResult) else item.path, item.spend
        start, end = item.span
        if start is not None:
            row.start, row.end = start - self.origin, max(start, self.end if end is None else end) - self.origin
        return row


def input_preview(result: UntypedResult) -> str:
    return one_line(plain_json(cast(ExecutionStarted, result.shared_events[0]).input).decode(), 120)


def _unstarted_rows(result: UntypedResult, launch: Launch, branches: Sequence[Branch]) -> list[TimelineRow]:
    if not branches:
        return []
    row = _omitted(count_of(len(branches), "branch", "branches"), result.id, launch.path)
    row.state = branches[0].outcome
    return [row]


def _end_of(result: UntypedResult, now: float | None) -> float:
    if (end := result.span[1]) is not None:
        return end
    last = max(member.shared_events[-1].at for member in result.walk())
    is_going = result.status in (ExecutionStatus.RUNNING, ExecutionStatus.WAITING, ExecutionStatus.UNDOING)
    return max(last, now) if now is not None and is_going else last


def _most_notable(branches: Sequence[Branch], count: int) -> list[Branch]:
    seen: Counter[str] = Counter()

    def rank(branch: Branch) -> tuple[bool, int]:
        state = branch.outcome
        seen[state] += 1
        return state not in _PRIORITY or seen[state] > _SAMPLES, _PRIORITY.get(state, len(_PRIORITY))

    return nsmallest(count, branches, key=rank)


def _omitted(label: str, execution_id: str, path: StepPath, detail: str = "") -> TimelineRow:
    """A row for what was left out of the launch, branch or step at `path`."""
    return TimelineRow(kind="omitted", label=label, execution_id=execution_id, path=path, detail=detail)
