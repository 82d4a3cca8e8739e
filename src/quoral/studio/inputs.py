"""A step's inputs. The journal keeps where each came from, and the value only at that place."""

from math import ceil
from typing import Any

from msgspec import Struct, json

from quoral.core.paths import ROOT, StepPath, branches_above, split
from quoral.results.history import LaunchEntry
from quoral.results.launches import Branch, Launch
from quoral.results.result import Result
from quoral.results.trace import TraceEntry
from quoral.stores.contract import StoredFlow

_MOST_ANSWERS = 50


class ShownInput(Struct, frozen=True):
    path: StepPath
    """The step or launch that gave it; empty for the execution's input."""
    value: Any
    note: str = ""


class Sources:
    """Looks up the values around the step at `path`."""

    def __init__(self, result: Result[Any], flow: StoredFlow | None, path: StepPath) -> None:
        self._result = result
        self._view = result.view
        self._places: dict[str, dict[str, Any]] = {} if flow is None else json.decode(flow.shape)
        holders = branches_above(result.launches_by_path, path)
        self.around = [(launch, launch.branches[index]) for launch, index in holders][::-1]
        """The branches that hold the step, the outermost first."""

    def input(self, source: StepPath) -> ShownInput:
        if launch := self._result.launches_by_path.get(source):
            return self._joined(launch)
        if not source:
            return ShownInput(source, *self._own_items(source, self._result.input))
        if (attempt := self._view.history.attempts.get(source)) is None:
            return ShownInput(source, None, "not recorded")
        if error := TraceEntry(self._view, attempt).error_record:
            return ShownInput(source, error.message, "its error")
        return ShownInput(source, *self._own_items(source, attempt.output()))

    def _joined(self, launch: Launch) -> ShownInput:
        if launch.error_record is not None:
            return ShownInput(launch.path, launch.error_record.message, "its error")
        if launch.join in ("vote", "best") and launch.answers:
            return ShownInput(launch.path, launch.answers[0].output, "the winning answer")
        answers, note = self._own_items(launch.path, launch.answers)
        if isinstance(answers, Branch):
            return ShownInput(launch.path, answers.output, note)
        if len(answers) > _MOST_ANSWERS:
            note = f"the first {_MOST_ANSWERS} of {len(answers):,} answers"
        return ShownInput(launch.path, [branch.output for branch in answers[:_MOST_ANSWERS]], note or "its answers")

    def _own_items(self, source: StepPath, value: Any) -> tuple[Any, str]:
        """Narrow a list to this step's share, for each `for_each` around the step that runs over it."""
        note = ""
        for launch, branch in self.around:
            if branch.item_index is not None and isinstance(value, list) and self._source_of(launch.path) == source:
                kept, sizes = len(value) - launch.dropped_items, self._batch_sizes(launch)
                fitting = [size for size in sizes if ceil(kept / (size or 1)) == len(launch.branches)]
                if fitting == [None]:
                    value, note = value[branch.index], f"item {branch.index} of its {len(value):,}"
                elif len(fitting) == 1 and (size := fitting[0]):
                    first, last = branch.index * size, min((branch.index + 1) * size, kept) - 1
                    value, note = value[first : last + 1], f"items {first} to {last} of its {len(value):,}"
        return value, note

    def _batch_sizes(self, launch: Launch) -> set[int | None]:
        """The `batch_size` of each launch with this name, from the stored flow: the journal does not have it."""
        return {facts.get("batch_size") for place, facts in self._places.items() if place.endswith(f"/{launch.name}")}

    def _source_of(self, launch_path: StepPath) -> StepPath:
        """The path of whatever gave the latest value before a launch."""
        branch = self._view.branch_around(launch_path)
        items = self._view.contents(branch)
        earlier = items[: items.index(self._view.history.launches[launch_path])]
        for item in reversed(earlier):
            if isinstance(item, LaunchEntry) or item.gave_value:
                return item.started.path
        return self._source_of(split(branch)[0]) if branch else ROOT
