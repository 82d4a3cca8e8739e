"""Events as listeners and observers receive them: each one says where it happened."""

from collections.abc import Callable
from typing import Generic

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from typing_extensions import TypeVar

from quoral.core.joins import JoinKind
from quoral.core.paths import StepPath, arbiter_around, branches_above, nearest
from quoral.journal import events
from quoral.journal.events import Event
from quoral.results.labels import BranchLabel, BranchLabels
from quoral.results.plain import plain_event

EventT = TypeVar("EventT", bound=Event, default=Event, covariant=True)
Presenter = Callable[[Event, str, str, str | None], Event]
"""Makes a stored event fit for a reader. It also gets the workflow's name, its flow's digest and the step's name."""


def plain_presenter(event: Event, workflow: str, flow: str, step: str | None) -> Event:
    return plain_event(event)


def _as_it_is(event: Event, workflow: str, flow: str, step: str | None) -> Event:
    return event


class StreamEvent(Struct, Generic[EventT], frozen=True):
    """One event of the journal, or a token, with its labels."""

    type: str
    """Such as `step_finished`, `branch_ended`, `join_decided` or `token`."""
    data: EventT
    execution_id: str
    workflow: str
    sequence: int | None
    """Its place in the journal of `execution_id`, from 1. A token has none."""
    cursor: int
    """Give it to `events(after=)` to go on from here."""
    step: str | None = None
    branch: BranchLabel | None = None
    """The innermost branch that it belongs to."""
    join: JoinKind | None = None
    """The kind of the launch, for the events of a launch and of its branches as a whole."""

    def to_json(self) -> str:
        """One line of JSON."""
        return msgspec.json.encode(self).decode()


class Labeller:
    """Reads one journal in order, and remembers the names that later events leave out."""

    def __init__(
        self, execution_id: str, branch: BranchLabel | None = None, present: Presenter = plain_presenter
    ) -> None:
        self._present = present
        self.execution_id = execution_id
        self.position = 0
        self._outer_branch = branch
        self._workflow = self._flow = ""
        self._steps: dict[StepPath, str] = {}
        self._labels: dict[StepPath, BranchLabels] = {}
        self._places: dict[StepPath, tuple[str | None, BranchLabel | None]] = {}
        """The step and branch of each path seen since a step or launch last started. A call's tokens share them."""
        self.open_calls: set[str] = set()

    def read(self, event: Event, cursor: int | None = None) -> StreamEvent:
        """Label the next event of the journal."""
        return self._read(event, cursor, self._present)

    def read_for_later(self, event: Event, cursor: int | None = None) -> Callable[[], StreamEvent]:
        """Like `read`, for an event that may wait in a queue: its values are put together when it is taken."""
        item, flow = self._read(event, cursor, _as_it_is), self._flow
        return lambda: replace(item, data=self._present(event, item.workflow, flow, item.step))

    def _read(self, event: Event, cursor: int | None, present: Presenter) -> StreamEvent:
        self.position += 1
        match event:
            case events.StepStarted():
                self._steps[event.path] = event.step
                self._places.clear()
            case events.CallStarted():
                self.open_calls.add(event.key)
            case events.CallEnded():
                self.open_calls.discard(event.key)
            case events.LaunchStarted():
                self._labels[event.path] = BranchLabels(event)
                self._places.clear()
            case events.ExecutionStarted():
                self._workflow, self._flow = event.workflow, event.flow
            case events.ExecutionContinued() if event.migration is not None:
                self._flow = event.migration.flow
        return self._label(event, self.position, self.position if cursor is None else cursor, present)

    def token(self, token: events.Token, cursor: int) -> StreamEvent:
        return self._label(token, None, cursor, self._present)

    def _label(self, event: Event, sequence: int | None, cursor: int, present: Presenter) -> StreamEvent:
        step, branch, join = None, self._outer_branch, None
        if isinstance(event, events.PathEvent):
            labels = self._labels.get(event.path)
            if labels is None:
                step, branch = self._place_of(event.path)
                if isinstance(event, events.ArbiterChecked):
                    step = event.arbiter
            else:
                join = labels.launch.join
                index = event.index if isinstance(event, events.BranchEvent) else None
                branch = self._branch_at(event.path) if index is None else labels.label(index)
        kind = str(event.__struct_config__.tag)
        data = present(event, self._workflow, self._flow, step)
        return StreamEvent(kind, data, self.execution_id, self._workflow, sequence, cursor, step, branch, join)

    def _place_of(self, path: StepPath) -> tuple[str | None, BranchLabel | None]:
        if (place := self._places.get(path)) is None:
            step = None if arbiter_around(path) else nearest(self._steps, path)
            place = self._places[path] = step, self._branch_at(path)
        return place

    def _branch_at(self, path: StepPath) -> BranchLabel | None:
        for labels, index in branches_above(self._labels, path):
            return labels.label(index)
        return self._outer_branch
