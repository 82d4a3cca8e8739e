"""`Result`: what an execution did, with the types of its workflow and a display for terminals and notebooks."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, cast

from typing_extensions import TypeVar

from quoral.core.encoding.stored import plain_value
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event, ExecutionStopped
from quoral.results.pauses import PauseInput
from quoral.results.trace import TraceEntry, trace_of
from quoral.results.untyped import UntypedResult

OutputT = TypeVar("OutputT", default=Any, covariant=True)


class OutputDecoder(Protocol):
    """Reads what a finished execution stored, with the types of its workflow."""

    def output(self, stop: ExecutionStopped) -> Any: ...
    def output_json(self, stop: ExecutionStopped) -> bytes: ...
    def state(self, stop: ExecutionStopped) -> Any: ...


class Result(UntypedResult, Generic[OutputT]):
    """An execution as it stood when it was read. `App.execute`, `App.get`, `App.map` and `Handle.result` give one.

    Args:
        id: The execution's id.
        journals: The events of the execution and of its descendants, by id.
        types: Decodes the output and the state. Without it they are plain JSON.
        status: The status, if the store knows better than the journal, as after a crash.
        pause_input: Decodes the input of a pause. Without it that is plain JSON.
    """

    def __init__(
        self,
        id: str,
        journals: Mapping[str, Sequence[Event]],
        *,
        types: OutputDecoder | None = None,
        status: ExecutionStatus | None = None,
        pause_input: PauseInput | None = None,
    ) -> None:
        super().__init__(id, journals, status=status, pause_input=pause_input)
        self._decoder = types

    @cached_property
    def output(self) -> OutputT:
        """The output. Raises `NotFinishedError` unless the status is `finished`."""
        stop = self._finished()
        return cast(OutputT, plain_value(stop.output) if self._decoder is None else self._decoder.output(stop))

    @property
    def output_json(self) -> bytes:
        """The output as its type writes it, with aliases and computed fields; plain JSON without the code."""
        return super().output_json if self._decoder is None else self._decoder.output_json(self._finished())

    @cached_property
    def state(self) -> Any:
        """The state at the finish: typed if the app has the workflow's code, else plain JSON. `None` if it has none.

        Raises `NotFinishedError` unless the status is `finished`.
        """
        stop = self._finished("final state")
        return plain_value(stop.state) if self._decoder is None else self._decoder.state(stop)

    @cached_property
    def children(self) -> list["Result[Any]"]:
        """The executions that it started itself, in the order in which it did. Their outputs are plain JSON."""
        return list(self.children_by_id.values())

    @property
    def tree(self) -> list["Result[Any]"]:
        """Itself, then its descendants level by level."""
        return list(self.walk())

    @cached_property
    def trace(self) -> list[TraceEntry]:
        """Each attempt at a step or an undo, each arbiter's check and each decision, in the order that they began."""
        return list(trace_of(self.view, self.launches_by_path))

    def __repr__(self) -> str:
        return f"<Result {self.id} of {self.workflow}: {self.status}>"

    def __str__(self) -> str:
        from quoral.results.render.summary import summarise

        return summarise(self)

    def _repr_html_(self) -> str:
        from quoral.results.render.html import result_html

        return result_html(self)
