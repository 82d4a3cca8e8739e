"""What the views of one execution share: its history, its replay state, and indexes that keep each view linear."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

from quoral.core.paths import ROOT, StepPath, below, branches_above, prefixes, split
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event
from quoral.journal.replay import ReplayState
from quoral.results.history import ArbiterAttempt, Attempt, JournalHistory, LaunchEntry
from quoral.results.spend import Call, Spend

T = TypeVar("T")


class JournalView:
    def __init__(
        self,
        history: JournalHistory,
        journal: Sequence[Event],
        status: ExecutionStatus,
        child_spends: Callable[[Iterable[str]], dict[str, Spend]],
    ) -> None:
        self.history = history
        self._journal, self._length = journal, len(journal)
        self.status = status
        self.child_spends = child_spends
        """Gives the spend of each of these children that has a journal."""

    @cached_property
    def replay(self) -> ReplayState:
        """Folded on first use, since most children of a wide tree are read only for their history."""
        return ReplayState(self._journal[: self._length])

    def branch_around(self, path: StepPath) -> StepPath:
        """The innermost branch that holds `path`, or else `ROOT`."""
        for launch, index in branches_above(self.history.launches, path):
            return below(launch.started.path, index)
        return ROOT

    def contents(self, branch_path: StepPath) -> Sequence[Attempt | LaunchEntry]:
        """The steps and launches on a branch's own path, or with `ROOT` on the execution's."""
        return self._contents.get(branch_path, ())

    def checks_of(self, attempt: Attempt) -> Sequence[ArbiterAttempt]:
        """The arbiters' checks of the answer that `attempt` gave."""
        return self._checks.get(attempt, ())

    def spend_in(self, path: StepPath) -> Spend:
        """The spend of a launch or a branch, with all that is nested in it."""
        return Spend(self._calls_in.get(path, ()), self.child_spends(self._children_in.get(path, ())))

    def status_at(self, path: StepPath) -> ExecutionStatus:
        """The status of a step that has neither ended nor been cut off."""
        return ExecutionStatus.PAUSED if path in self._paused else self.status

    @cached_property
    def _contents(self) -> dict[StepPath, list[Attempt | LaunchEntry]]:
        contents: dict[StepPath, list[Attempt | LaunchEntry]] = {}
        for entry in self.history.entries:
            if isinstance(entry, Attempt | LaunchEntry):
                contents.setdefault(self.branch_around(entry.started.path), []).append(entry)
        return contents

    @cached_property
    def _checks(self) -> dict[Attempt, list[ArbiterAttempt]]:
        checks: dict[Attempt, list[ArbiterAttempt]] = {}
        if not any(type(entry) is ArbiterAttempt for entry in self.history.entries):
            return checks
        answers: dict[StepPath, Attempt | LaunchEntry] = {}
        for entry in self.history.entries:
            if isinstance(entry, LaunchEntry) or (isinstance(entry, Attempt) and entry.gave_value):
                answers[self.branch_around(entry.started.path)] = entry
            elif isinstance(entry, ArbiterAttempt) and isinstance(judged := answers.get(split(entry.path)[0]), Attempt):
                checks.setdefault(judged, []).append(entry)
        return checks

    @cached_property
    def _calls_in(self) -> dict[StepPath, list[Call]]:
        return self._index((call.path, call) for call in self.history.calls.values())

    @cached_property
    def _children_in(self) -> dict[StepPath, list[str]]:
        return self._index((started.path, child_id) for child_id, started in self.history.children.items())

    @cached_property
    def _paused(self) -> set[StepPath]:
        asked = [path for path, pause in self.replay.pauses.items() if pause.is_open]
        asked += [
            path for path, child in self.replay.children.items() if child.report and child.report.status == "paused"
        ]
        return {place for path in asked for place in prefixes(path)}

    def _index(self, items: Iterable[tuple[StepPath, T]]) -> dict[StepPath, list[T]]:
        """List each item under every launch and branch that holds it."""
        found: dict[StepPath, list[T]] = {}
        for path, item in items:
            for launch, index in branches_above(self.history.launches, path):
                found.setdefault(launch.started.path, []).append(item)
                found.setdefault(below(launch.started.path, index), []).append(item)
        return found
