"""An execution, a launch and a branch in a few words."""

from collections import Counter
from collections.abc import Iterable

from quoral.core.error_records import describe_error
from quoral.core.paths import is_scorer, split_revision
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import UndoFinished
from quoral.results.launches import Branch, Launch
from quoral.results.render.wording import count_of, format_seconds, one_line
from quoral.results.trace import TraceEntry
from quoral.results.untyped import UntypedResult

_MOST_LINES = 8
_MOST_KEYS = 5
_REASONS = {
    "deadline": "at the deadline",
    "exhausted": "with no branch left",
    "unreachable": "once it was out of reach",
}


def summarise(result: UntypedResult) -> str:
    """The headline, each decision with its branches, and the output, error or pauses."""
    lines = [headline(result), *decision_lines(result)]
    if result.status == ExecutionStatus.FINISHED:
        lines.append(f"output: {one_line(result.output_json.decode(), 400)}")
    if result.error is not None:
        lines.append(f"error: {one_line(describe_error(result.error), 400)}")
    lines += undo_lines(result)
    lines += (f"waits for {one_line(pause.name)} ({one_line(pause.id)})" for pause in result.pauses[:_MOST_LINES])
    if len(result.pauses) > _MOST_LINES:
        lines.append(f"and {len(result.pauses) - _MOST_LINES:,} more")
    return "\n".join(lines)


def headline(result: UntypedResult) -> str:
    timing = "" if result.duration is None else f" in {format_seconds(result.duration.total_seconds())}"
    return one_line(f"{result.workflow} {result.id}: {result.status}{timing}; {result.spend}", 1000)


def decision_lines(result: UntypedResult) -> list[str]:
    outermost = [launch for launch in result.launches if not result.view.branch_around(launch.path)]
    lines = []
    for launch in outermost[:_MOST_LINES]:
        lines.append(f"{one_line(launch.path)}: {launch.state}; {launch_note(launch)}")
        if len(launch.branches) <= _MOST_LINES:
            lines += (f"  {_branch_line(branch)}" for branch in launch.branches)
    if len(outermost) > _MOST_LINES:
        lines.append(f"and {count_of(len(outermost) - _MOST_LINES, 'more launch', 'more launches')}")
    return lines


def undo_lines(result: UntypedResult) -> list[str]:
    ends = [undo.ended for member in result.walk() for undo in member.view.history.undos]
    undone, errors = sum(isinstance(end, UndoFinished) for end in ends), result.undo_errors
    lines = [f"undid {count_of(undone, 'step')}"] * bool(undone)
    lines += (f"not undone: {one_line(f'{error.path}: {error}', 400)}" for error in errors[:_MOST_LINES])
    if len(errors) > _MOST_LINES:
        lines.append(f"and {len(errors) - _MOST_LINES:,} more")
    return lines


def launch_note(launch: Launch) -> str:
    notes = [count_states(launch.branches) or "no branches"]
    if launch.join != "all" and launch.reason in _REASONS:
        notes.append(f"decided {_REASONS[launch.reason]}")
    if launch.deadline is not None:
        notes.append(f"deadline {format_seconds(launch.deadline.timestamp() - launch.span[0])}")
    if group := launch.group:
        priority = "" if group.priority is None else f" (priority {group.priority})"
        notes.append(f"won by {' + '.join(group.members)}{priority}")
    if launch.join == "best" and launch.is_quorum_reached:
        notes.append(f"won by {launch.answers[0].label} with {launch.answers[0].score:g}")
    if launch.join == "vote" and launch.is_decided and (tally := launch.ballots.rows):
        shown = [f"{row.label}: {row.weight:g}" for row in tally[:_MOST_KEYS]]
        notes.append(f"{'plurality' if launch.is_plurality else 'tally'} {', '.join(shown)}")
        notes[-1] += ", …" * (len(tally) > _MOST_KEYS)
    if launch.dropped_items:
        notes.append(f"{count_of(launch.dropped_items, 'item')} dropped by max_items")
    return one_line("; ".join(notes), 400)


def count_states(branches: Iterable[Branch]) -> str:
    counts = Counter(branch.outcome for branch in branches)
    return ", ".join(
        f"{counts[state]:,} {state}" for state in sorted(counts, key=lambda state: state not in ("counted", "won"))
    )


def branch_note(branch: Branch) -> str:
    notes = ["hedge"] * branch.is_hedge
    if (key := branch.vote_label) is not None:
        notes.append(f"voted {key}")
    if branch.score is not None:
        notes.append(f"score {branch.score:g}")
    if branch.revisions:
        notes.append(count_of(branch.revisions, "revision"))
    if branch.rejected_by:
        notes.append(rejection_note(branch.rejected_by, branch.reason, branch.is_veto))
    elif (error := branch.error_record) is not None:
        notes.append(error.message or error.name)
    return one_line("; ".join(notes))


def rejection_note(arbiters: Iterable[str], reason: str | None, is_veto: bool) -> str:
    return f"{'vetoed ' * is_veto}by {', '.join(arbiters)}{f': {reason}' if reason else ''}"


def step_note(entry: TraceEntry) -> str:
    notes = [f"attempt {entry.attempt}"] * (entry.attempt > 1)
    if revision := split_revision(entry.path)[1]:
        notes.insert(0, f"revision {revision}")
    if is_scorer(entry.path):
        notes.insert(0, "scorer")
    if (error := entry.error_record) is not None:
        notes.append(error.message or error.name)
    return one_line("; ".join(notes))


def _branch_line(branch: Branch) -> str:
    timing = branch.duration is not None and format_seconds(branch.duration.total_seconds())
    facts = [branch.outcome, timing, branch.spend.calls and branch.spend.cost, branch_note(branch)]
    return f"{one_line(str(branch.label))}: {', '.join(str(fact) for fact in facts if fact)}"
