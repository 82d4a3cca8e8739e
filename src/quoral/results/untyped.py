"""All that the journals of an execution and its descendants say without the workflow's types.

The renderers take this class, and `Result` adds typed values and display to it. The status and the output are read from
the ends of the journal. Everything else is worked out on first use.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self, cast

from quoral.core.encoding.stored import plain_json, plain_value
from quoral.core.error_records import ErrorRecord, record_error
from quoral.core.errors import ExecutionCancelledError, NotFinishedError, QuoralError, StepFailedError
from quoral.core.paths import ROOT, StepPath, below, natural_order
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import (
    Event,
    ExecutionContinued,
    ExecutionStarted,
    ExecutionStopped,
    ForkOrigin,
    UndoAllRequested,
    UndoFailed,
)
from quoral.journal.index import StoredPause, is_queued
from quoral.journal.repeats import whole
from quoral.results.history import JournalHistory
from quoral.results.launches import Launch
from quoral.results.pauses import Pause, PauseInput, make_pause
from quoral.results.spend import Spend
from quoral.results.times import Activity
from quoral.results.view import JournalView


class UntypedResult(Activity):
    def __init__(
        self,
        id: str,
        journals: Mapping[str, Sequence[Event]],
        *,
        status: ExecutionStatus | None = None,
        pause_input: PauseInput | None = None,
    ) -> None:
        self.id = id
        self._journals = journals
        self._status = status
        self._pause_input = pause_input

    @cached_property
    def events(self) -> Sequence[Event]:
        """Its own journal, with each value whole."""
        return list(map(whole, self.shared_events))

    @property
    def shared_events(self) -> Sequence[Event]:
        """Its own journal, in which a value that repeats an earlier one is a rope. Not for users."""
        return self._journals[self.id]

    @property
    def workflow(self) -> str:
        return self._started.workflow

    @property
    def tags(self) -> dict[str, str]:
        """Those that the root of its tree was started with."""
        return dict(self._started.tags)

    @property
    def thread(self) -> str | None:
        return self._started.thread

    @property
    def origin(self) -> ForkOrigin | None:
        """Where it came from, if it is a fork."""
        return self._started.origin

    @property
    def input(self) -> Any:
        """The input, as plain JSON."""
        return plain_value(self._started.input)

    @property
    def status(self) -> ExecutionStatus:
        if self._status is not None:
            return self._status
        if stop := self._stop():
            return stop.status
        if self._is_undoing():
            return ExecutionStatus.UNDOING
        return (
            ExecutionStatus.QUEUED
            if len(self.shared_events) == 1 and is_queued(self._started)
            else ExecutionStatus.RUNNING
        )

    @property
    def finish(self) -> str | None:
        """The name of the finish that it reached."""
        stop = self._stop()
        return None if stop is None else stop.finish

    @property
    def output_json(self) -> bytes:
        """The output as plain JSON. Raises `NotFinishedError` unless the status is `finished`."""
        return plain_json(self._finished().output)

    @property
    def error_record(self) -> ErrorRecord | None:
        stop = self._stop()
        if stop is not None and stop.error is None and stop.status == ExecutionStatus.CANCELLED:
            return record_error(ExecutionCancelledError(f"execution {self.id} was cancelled"))
        return None if stop is None else stop.error

    @cached_property
    def error(self) -> Exception | None:
        """Why it failed, was cancelled or was interrupted."""
        error = super().error
        if isinstance(error, QuoralError):
            error.result = self
        return error

    @cached_property
    def undo_errors(self) -> list[StepFailedError]:
        """The last error of each undo in the whole tree that kept failing. Its effect may still be there."""
        latest: dict[str, object] = {}
        for result in self.walk():  # A parent comes first, and has the last word on an undo that it took over.
            for key, end in {undo.started.key: undo.ended for undo in result._history.undos}.items():
                latest.setdefault(key, end)
        failures = (end for end in latest.values() if isinstance(end, UndoFailed) and end.retry_at is None)
        return [cast(StepFailedError, failure.error.restore()) for failure in failures]

    @property
    def span(self) -> tuple[float, float | None]:
        stop = self._stop()
        return self._started.at, stop.at if stop and stop.status.has_ended else None

    @property
    def prompt_version(self) -> str:
        """A digest of the prompts that it last ran with."""
        return self.view.replay.prompt_version

    @property
    def model_version(self) -> str:
        """A digest of the models that it last ran with."""
        return self.view.replay.model_version

    @cached_property
    def children_by_id(self) -> dict[str, Self]:
        """Its direct children by id, in the order in which it started them."""
        return {child_id: self._child(child_id) for child_id in self._history.children if child_id in self._journals}

    def walk(self) -> list[Self]:
        """List this execution, then its descendants level by level."""
        tree = [self]
        for result in tree:
            tree += result.children_by_id.values()
        return tree

    @cached_property
    def pauses(self) -> list[Pause]:
        """The open pauses of the whole tree, in listed order."""
        found = [
            (natural_order(below(prefix, path)), StoredPause.of(pause.opened, result.id, result._started))
            for prefix, result in self._open_tree()
            for path, pause in result.view.replay.pauses.items()
            if pause.is_open
        ]
        return [make_pause(row, self._pause_input) for _, row in sorted(found, key=lambda pair: pair[0])]

    @cached_property
    def spend(self) -> Spend:
        """What the whole tree spent."""
        tree = [self]
        for result in tree:
            tree += (child for child in result.children_by_id.values() if "spend" not in vars(child))
        for result in reversed(tree):  # Children first, so that a deep tree needs no deep recursion.
            calls = list(result._history.calls.values())
            result.spend = Spend(calls, _spends_of(result.children_by_id, result.children_by_id))
        return self.spend

    @cached_property
    def launches_by_path(self) -> dict[StepPath, Launch]:
        """Its own launches, nested ones too, in the order in which they started."""
        launches: dict[StepPath, Launch] = {}
        for path, entry in self._history.launches.items():
            launches[path] = Launch(self.view, entry, launches)
        return launches

    @cached_property
    def launches(self) -> list[Launch]:
        """Its own launches, nested ones too, in the order in which they started."""
        return list(self.launches_by_path.values())

    @cached_property
    def view(self) -> JournalView:
        """What the timeline and the studio read. Not for users."""
        return JournalView(self._history, self.shared_events, self.status, partial(_spends_of, self.children_by_id))

    @cached_property
    def _history(self) -> JournalHistory:
        return JournalHistory(self.id, self.shared_events)

    @property
    def _started(self) -> ExecutionStarted:
        return cast(ExecutionStarted, self._journals[self.id][0])

    @property
    def batch_id(self) -> str | None:
        """The id of the batch that it is a row of, if any."""
        return self._started.map_id

    def _is_undoing(self) -> bool:
        turning_points = (
            event for event in reversed(self.shared_events) if type(event) in (UndoAllRequested, ExecutionContinued)
        )
        return type(next(turning_points, None)) is UndoAllRequested

    def _stop(self) -> ExecutionStopped | None:
        for event in reversed(self._journals[self.id]):
            if type(event) is ExecutionStopped:
                return event
            if type(event) is ExecutionContinued or type(event) is UndoAllRequested:
                break
        return None

    def _finished(self, wanted: str = "output") -> ExecutionStopped:
        stop = self._stop()
        if stop is None or stop.status != ExecutionStatus.FINISHED:
            raise NotFinishedError(
                f"execution {self.id} has no {wanted}, because {self._why_unfinished()}"
            ) from self.error
        return stop

    def _child(self, child_id: str) -> Self:
        child = type(self)(child_id, self._journals, pause_input=self._pause_input)
        has_died_with_parent = self._status == "interrupted" and not is_queued(child._started)
        if has_died_with_parent and child.status == "running":
            child._status = ExecutionStatus.INTERRUPTED
        return child

    def _open_tree(self) -> Iterator[tuple[StepPath, Self]]:
        """This execution and the descendants that it still waits for, each with the path that leads to it."""
        tree = [(ROOT, self)]
        for prefix, result in tree:
            if not result.status.has_ended:
                yield prefix, result
                for path, record in result.view.replay.children.items():
                    child = result.children_by_id.get(record.started.child_id)
                    if child is not None and not record.is_cancelled:
                        tree.append((below(prefix, path), child))

    def _why_unfinished(self) -> str:
        if self.status == ExecutionStatus.FAILED:
            return f"it failed: {self.error}"
        if self.status == ExecutionStatus.PAUSED:
            return "it is paused; answer result.pauses with app.resume(pause.id, answer)"
        if self.status == ExecutionStatus.UNDOING:
            return "it was cancelled or has failed, and its undos have yet to run"
        if self.status == ExecutionStatus.INTERRUPTED:
            return "it was interrupted; execute it again with the same id to continue"
        return "it was cancelled" if self.status == ExecutionStatus.CANCELLED else f"it is still {self.status}"


def _spends_of(children: Mapping[str, UntypedResult], child_ids: Iterable[str]) -> dict[str, Spend]:
    return {child_id: children[child_id].spend for child_id in child_ids if child_id in children}
