"""What an execution did. Making a `Result`, and reading its status and output, folds nothing."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, cast

from typing_extensions import TypeVar

from quoral.core.encoding.stored import plain_json, plain_value
from quoral.core.error_records import ErrorRecord, record_error
from quoral.core.errors import ExecutionCancelledError, NotFinishedError, QuoralError
from quoral.core.paths import natural_order
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event, ExecutionContinued, ExecutionStarted, ExecutionStopped
from quoral.journal.index import StoredPause, is_queued
from quoral.results.history import JournalHistory
from quoral.results.launches import Launch, launches_of
from quoral.results.pauses import Pause, PauseInput, make_pause
from quoral.results.spend import Spend
from quoral.results.times import Timed
from quoral.results.trace import TraceEntry, trace_of
from quoral.results.view import JournalView

OutputT = TypeVar("OutputT", default=Any, covariant=True)


class Types(Protocol):
    """Reads what a finished execution stored, with the types of its workflow."""

    def output(self, stop: ExecutionStopped) -> Any: ...
    def output_json(self, stop: ExecutionStopped) -> bytes: ...
    def state(self, stop: ExecutionStopped) -> Any: ...


class Result(Timed, Generic[OutputT]):
    """An execution as it stood when it was read. `journals` holds its events and its descendants'."""

    def __init__(
        self,
        id: str,
        journals: Mapping[str, Sequence[Event]],
        *,
        types: Types | None = None,
        status: ExecutionStatus | None = None,
        pause_input: PauseInput | None = None,
    ) -> None:
        self.id = id
        self._journals = journals
        self._types = types
        self._status = status
        self._pause_input = pause_input

    @property
    def events(self) -> Sequence[Event]:
        """Its own journal."""
        return self._journals[self.id]

    @property
    def workflow(self) -> str:
        return self._started.workflow

    @property
    def input(self) -> Any:
        """As plain JSON."""
        return plain_value(self._started.input)

    @property
    def status(self) -> ExecutionStatus:
        if self._status is not None:
            return self._status
        if stop := self._stop():
            return stop.status
        return ExecutionStatus.QUEUED if len(self.events) == 1 and is_queued(self._started) else ExecutionStatus.RUNNING

    @property
    def finish(self) -> str | None:
        """The name of the finish that it reached."""
        stop = self._stop()
        return None if stop is None else stop.finish

    @cached_property
    def output(self) -> OutputT:
        """Raises `NotFinishedError` unless the status is `finished`."""
        stop = self._finished()
        return cast(OutputT, plain_value(stop.output) if self._types is None else self._types.output(stop))

    @property
    def output_json(self) -> bytes:
        """The output as its type writes it, with aliases and computed fields; plain JSON without the code."""
        stop = self._finished()
        return plain_json(stop.output) if self._types is None else self._types.output_json(stop)

    @cached_property
    def state(self) -> Any:
        """The state at the finish: typed if the app has the workflow's code, else plain JSON. `None` if it has none.

        Raises `NotFinishedError` unless the status is `finished`.
        """
        stop = self._finished("final state")
        return plain_value(stop.state) if self._types is None else self._types.state(stop)

    @property
    def error_record(self) -> ErrorRecord | None:
        stop = self._stop()
        if stop is not None and stop.error is None and stop.status == ExecutionStatus.CANCELLED:
            return record_error(ExecutionCancelledError(f"execution {self.id} was cancelled"))
        return None if stop is None else stop.error

    @cached_property
    def error(self) -> Exception | None:
        """Why it failed, was cancelled or was interrupted."""
        error = None if self.error_record is None else self.error_record.restore()
        if isinstance(error, QuoralError):
            error.result = self
        return error

    @property
    def span(self) -> tuple[float, float | None]:
        stop = self._stop()
        return self._started.at, stop.at if stop and stop.status.has_ended else None

    @property
    def prompt_version(self) -> str:
        """A digest of the prompts that it last ran with."""
        return self.reading.records.prompt_version

    @property
    def model_version(self) -> str:
        """A digest of the models that it last ran with."""
        return self.reading.records.model_version

    @cached_property
    def children(self) -> list["Result[Any]"]:
        """The executions that it started itself, in the order in which it did. Their outputs are plain JSON."""
        return [self._child(child_id) for child_id in self._outline.children if child_id in self._journals]

    @property
    def tree(self) -> list["Result[Any]"]:
        """Itself, then its descendants level by level."""
        tree: list[Result[Any]] = [self]
        for result in tree:
            tree += result.children
        return tree

    @cached_property
    def pauses(self) -> list[Pause]:
        """The open pauses of the whole tree, in listed order."""
        found = [
            (natural_order(prefix + path), StoredPause.of(pause.opened, result.id, result._started))
            for prefix, result in self._open_tree()
            for path, pause in result.reading.records.pauses.items()
            if pause.is_open
        ]
        return [make_pause(row, self._pause_input) for _, row in sorted(found, key=lambda pair: pair[0])]

    @cached_property
    def spend(self) -> Spend:
        """Of the whole tree."""
        tree: list[Result[Any]] = [self]
        for result in tree:
            tree += (child for child in result.children if "spend" not in vars(child))
        for result in reversed(tree):  # Children first, so that a deep tree needs no deep recursion.
            calls = list(result._outline.calls.values())
            result.spend = Spend(calls, {child.id: child.spend for child in result.children})
        return self.spend

    @cached_property
    def launches(self) -> list[Launch]:
        """Its own, nested ones too, in the order in which they started."""
        return list(launches_of(self.reading).values())

    @cached_property
    def trace(self) -> list[TraceEntry]:
        return list(trace_of(self.reading, {launch.path: launch for launch in self.launches}))

    @cached_property
    def reading(self) -> JournalView:
        """What the views in this package share. Not for users."""
        return JournalView(self._outline, self.events, self.status, {child.id: child for child in self.children})

    def __repr__(self) -> str:
        return f"<Result {self.id} of {self.workflow}: {self.status}>"

    def __str__(self) -> str:
        from quoral.results.render.summary import summarise

        return summarise(self)

    def _repr_html_(self) -> str:
        from quoral.results.render.html import result_html

        return result_html(self)

    @cached_property
    def _outline(self) -> JournalHistory:
        return JournalHistory(self.id, self.events)

    @property
    def _started(self) -> ExecutionStarted:
        return cast(ExecutionStarted, self._journals[self.id][0])

    def _stop(self) -> ExecutionStopped | None:
        for event in reversed(self._journals[self.id]):
            if type(event) is ExecutionStopped:
                return event
            if type(event) is ExecutionContinued:
                break
        return None

    def _finished(self, wanted: str = "output") -> ExecutionStopped:
        stop = self._stop()
        if stop is None or stop.status != ExecutionStatus.FINISHED:
            raise NotFinishedError(f"execution {self.id} has no {wanted}, because {self._hindrance()}") from self.error
        return stop

    def _child(self, child_id: str) -> "Result[Any]":
        child: Result[Any] = Result(child_id, self._journals, pause_input=self._pause_input)
        has_died_with_parent = self._status == "interrupted" and not is_queued(child._started)
        if has_died_with_parent and child.status == "running":
            child._status = ExecutionStatus.INTERRUPTED
        return child

    def _open_tree(self) -> Iterator[tuple[str, "Result[Any]"]]:
        """This execution and the descendants that it still waits for, each with the path that leads to it."""
        tree: list[tuple[str, Result[Any]]] = [("", self)]
        for prefix, result in tree:
            if not result.status.has_ended:
                yield prefix, result
                for path, record in result.reading.records.children.items():
                    child = result.reading.children.get(record.started.child_id)
                    if child is not None and not record.is_cancelled:
                        tree.append((f"{prefix}{path}/", child))

    def _hindrance(self) -> str:
        if self.status == ExecutionStatus.FAILED:
            return f"it failed: {self.error}"
        if self.status == ExecutionStatus.PAUSED:
            return "it is paused; answer result.pauses with app.resume(pause.id, answer)"
        if self.status == ExecutionStatus.INTERRUPTED:
            return "it was interrupted; execute it again with the same id to continue"
        return "it was cancelled" if self.status == ExecutionStatus.CANCELLED else f"it is still {self.status}"
