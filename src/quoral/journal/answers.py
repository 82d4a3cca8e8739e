"""What a journal offers for reuse: its models' turns, its people's answers and its children."""

from collections.abc import Sequence

from msgspec import Raw, Struct

from quoral.core.paths import StepPath, split
from quoral.journal import events as ev
from quoral.journal.requests import RequestKey, content_digest, request_key


class RecordedTurn(Struct, frozen=True):
    request: ev.RequestMade
    turn: ev.PartRecorded
    position: int
    """Where the turn is in the journal."""

    @property
    def path(self) -> StepPath:
        return self.turn.path


class RecordedAnswers:
    def __init__(self, events: Sequence[ev.Event]) -> None:
        self.turns: dict[RequestKey, dict[StepPath, RecordedTurn]] = {}
        """By request, then by the step that made it. A step that asked the same again has only its last answer."""
        self.questions: dict[str, dict[StepPath, ev.StepFinished]] = {}
        """By `question_digest`, then by path. The approval of a tool is no step, so it is never here."""
        self.children: dict[StepPath, ev.ChildStarted] = {}
        self.contents: dict[str, Raw] = {}
        self.cancelled_after: float | None = None
        """How many seconds the execution had run, if it was cancelled."""
        requests: dict[StepPath, ev.RequestMade] = {}
        asked: dict[StepPath, str] = {}
        for position, event in enumerate(events):
            if type(event) is ev.RequestMade:
                requests[event.path] = event
                self.contents.update(event.contents)
            elif type(event) is ev.PartRecorded and (request := requests.get(event.path)) is not None:
                answers = self.turns.setdefault(request_key(request), {})
                answers[split(event.path)[0]] = RecordedTurn(request, event, position)
            elif type(event) is ev.StepFinished and event.path in asked:
                self.questions.setdefault(asked[event.path], {})[event.path] = event
            elif type(event) is ev.PauseOpened:
                asked[event.path] = question_digest(event.name, bytes(event.input))
            elif type(event) is ev.RecordReused and event.question:
                asked[event.path] = event.question
            elif type(event) is ev.ChildStarted:
                self.children[event.path] = event
            elif type(event) is ev.ExecutionStopped:
                self.cancelled_after = event.at - events[0].at if event.status == "cancelled" else None


def question_digest(name: str, shown: bytes) -> str:
    return content_digest(f"{name}\n".encode() + shown)
