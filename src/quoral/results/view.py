"""What the views of one execution share: its two folds, and the indexes that keep each view linear."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from quoral.core.paths import prefixes
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event
from quoral.journal.replay import ReplayState
from quoral.results.history import Attempt, JournalHistory, LaunchOpening
from quoral.results.spend import Call, Spend

if TYPE_CHECKING:
    from quoral.results.result import Result


class JournalView:
    def __init__(
        self,
        outline: JournalHistory,
        journal: Sequence[Event],
        status: ExecutionStatus,
        children: Mapping[str, "Result[Any]"],
    ) -> None:
        self.outline = outline
        self.records = ReplayState(journal)
        self.status = status
        self.children = children

    def branch_around(self, path: str) -> tuple[str, int] | None:
        """The launch and the position of the innermost branch that holds `path`."""
        launches = self.outline.launches
        while path:
            path, _, segment = path.rpartition("/")
            if path in launches:
                return path, int(segment)
        return None

    def contents(self, branch_path: str) -> Sequence[Attempt | LaunchOpening]:
        """The steps and launches on a branch's own path, or with `""` on the execution's."""
        return self._contents.get(branch_path, ())

    def spend_in(self, path: str) -> Spend:
        """Of a launch or a branch, with all that is nested in it."""
        return Spend(self._calls_in.get(path, ()), self.child_spends(self._children_in.get(path, ())))

    def child_spends(self, child_ids: Iterable[str]) -> dict[str, Spend]:
        return {child_id: self.children[child_id].spend for child_id in child_ids if child_id in self.children}

    def status_at(self, path: str) -> ExecutionStatus:
        """Of a step that has neither ended nor been cut off."""
        return ExecutionStatus.PAUSED if path in self._paused else self.status

    @cached_property
    def _contents(self) -> dict[str, list[Attempt | LaunchOpening]]:
        contents: dict[str, list[Attempt | LaunchOpening]] = {}
        for entry in self.outline.entries:
            if isinstance(entry, Attempt | LaunchOpening):
                place = self.branch_around(entry.started.path)
                contents.setdefault("" if place is None else f"{place[0]}/{place[1]}", []).append(entry)
        return contents

    @cached_property
    def _calls_in(self) -> dict[str, list[Call]]:
        calls: dict[str, list[Call]] = {}
        for call in self.outline.calls.values():
            for place in self._places_around(call.path):
                calls.setdefault(place, []).append(call)
        return calls

    @cached_property
    def _children_in(self) -> dict[str, list[str]]:
        children: dict[str, list[str]] = {}
        for child_id, started in self.outline.children.items():
            for place in self._places_around(started.path):
                children.setdefault(place, []).append(child_id)
        return children

    @cached_property
    def _paused(self) -> set[str]:
        asked = [path for path, pause in self.records.pauses.items() if pause.is_open]
        asked += [
            path for path, child in self.records.children.items() if child.report and child.report.status == "paused"
        ]
        return {place for path in asked for place in prefixes(path)}

    def _places_around(self, path: str) -> Iterator[str]:
        while place := self.branch_around(path):
            path = place[0]
            yield f"{path}/{place[1]}"
            yield path
