"""What a journal offers for reuse: its models' turns, its people's answers and its children."""

from collections.abc import Sequence

from msgspec import Struct

from quoral.core.encoding.ropes import Shared
from quoral.core.paths import StepPath, below, split
from quoral.journal import events as ev
from quoral.journal.requests import RequestKey, content_digest, request_key

AnswerId = tuple[RequestKey, str, str, StepPath]


class RecordedTurn(Struct, frozen=True):
    request: ev.RequestMade
    turn: ev.PartRecorded
    position: int
    """Where the turn is in the journal."""

    @property
    def path(self) -> StepPath:
        return self.turn.path


def answer_id(request: ev.RequestMade, path: StepPath) -> AnswerId:
    """Names the answer to `request` at `path`, whichever journal holds it or a copy of it."""
    return request_key(request), request.model, request.model_options, path


class RecordedAnswers:
    def __init__(self, events: Sequence[ev.Event]) -> None:
        self.turns: dict[RequestKey, dict[StepPath, RecordedTurn]] = {}
        """By request, then by the step that made it. A step that asked the same again has only its last answer."""
        self.questions: dict[str, dict[StepPath, ev.StepFinished]] = {}
        """By `question_digest`, then by path. The approval of a tool is no step, so it is never here."""
        self.children: dict[StepPath, ev.ChildStarted] = {}
        self.other_children: dict[StepPath, list[str]] = {}
        """The ids of the children that `add` found where there already was one."""
        self.started = events[0] if events and isinstance(events[0], ev.ExecutionStarted) else None
        self.sources = sources_of(events)
        self.contents: dict[str, Shared] = {}
        self._copied_from: dict[StepPath, StepPath] = {}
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
            elif type(event) is ev.RecordReused:
                self._copied_from[event.path] = event.source
            elif type(event) is ev.ChildStarted:
                self.children[event.path] = event
            elif type(event) is ev.ExecutionStopped:
                self.cancelled_after = event.at - events[0].at if event.status == "cancelled" else None

    def add(self, others: Sequence["RecordedAnswers"]) -> None:
        """Take in what the other journals have and this one lacks. An answer and its copies count as one."""
        known = {id for answers in self.turns.values() for answer in answers.values() for id in self._ids(answer)}
        for number, other in enumerate(others):
            found = [(key, *each) for key, answers in other.turns.items() for each in answers.items()]
            for key, step, answer in found:
                if known.isdisjoint(other._ids(answer)):
                    answers = self.turns.setdefault(key, {})
                    answers[below(step, f"#{number}") if step in answers else step] = answer
            known.update(id for *_, answer in found for id in other._ids(answer))
            self.contents = other.contents | self.contents
            self.questions = other.questions | self.questions
            for path, child in other.children.items():
                if self.children.setdefault(path, child) is not child:
                    self.other_children.setdefault(path, []).append(child.child_id)

    def _ids(self, answer: RecordedTurn) -> set[AnswerId]:
        paths = answer.path, self._copied_from.get(answer.path, answer.path)
        return {answer_id(answer.request, path) for path in paths}


def sources_of(events: Sequence[ev.Event]) -> list[str]:
    """The executions that a journal has been told to reuse."""
    terms = (each.terms for each in events if isinstance(each, ev.ExecutionStarted | ev.ExecutionContinued))
    return list(dict.fromkeys(id for each in terms if each for id in (each.reuse, *each.also_reuse) if id))


def question_digest(name: str, shown: bytes) -> str:
    return content_digest(f"{name}\n".encode() + shown)
