"""Answers an execution wholly from a recorded one. No model or tool is ever called."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from difflib import unified_diff
from typing import NoReturn

from msgspec import json
from msgspec.structs import replace

from quoral.core.encoding.codec import Codec
from quoral.core.encoding.ropes import Shared
from quoral.core.encoding.stored import plain_json
from quoral.core.errors import BudgetExceededError
from quoral.core.paths import StepPath, below, prefixes, split
from quoral.core.runtime import Input
from quoral.engine.reuse import Reuse
from quoral.engine.services import Services
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev
from quoral.journal.answers import RecordedAnswers, RecordedTurn
from quoral.journal.replay import ReplayState
from quoral.journal.requests import SetupRecord, request_key
from quoral.models.exchange import ModelTurn
from quoral.results.history import JournalHistory
from quoral.results.requests import SentRequest

PATIENCE = timedelta(days=3650)
"""The virtual time for which work that was cut off waits to be cut off again. It is longer than any deadline."""
_MOST_LINES = 60


class ReplayError(AssertionError):
    """The workflow asked for something that the record does not hold."""


class Recording:
    """One recorded journal, indexed for playback."""

    def __init__(self, execution_id: str, events: Sequence[ev.Event]) -> None:
        # What a user's own agent sends depends on its model, and there is none here.
        self.events = [replace(each, native="") if type(each) is ev.RequestMade else each for each in events]
        self.replay = ReplayState(events)
        self.history = JournalHistory(execution_id, events)
        self.requests = {each.path: each for each in self.events if type(each) is ev.RequestMade}
        self.starts = {each.path: each for each in events if type(each) is ev.StepStarted}
        self.by_step: dict[StepPath, list[ev.RequestMade]] = {}
        """The requests of each step, oldest first."""
        for request in self.requests.values():
            self.by_step.setdefault(split(request.path)[0], []).append(request)
        self.inside: dict[StepPath, list[StepPath]] = {}
        """The parts, pauses and children below each path."""
        for path in (*self.replay.parts, *self.replay.pauses, *self.replay.children):
            for prefix in prefixes(path):
                self.inside.setdefault(prefix, []).append(path)
        self._waits: dict[StepPath, list[float]] = {}
        """Each time that a pause was opened or a child paused."""
        for event in events:
            if type(event) is ev.PauseOpened or (type(event) is ev.ChildReported and event.stop.status == "paused"):
                self._waits.setdefault(event.path, []).append(event.at)

    def duration(self, step: StepPath) -> timedelta:
        """How long a step worked: since its last pause for a tool, or else since its last attempt began."""
        started, end = self.starts.get(step), self.replay.steps.get(step)
        if started is None or end is None or started.kind in ("question", "workflow"):
            return timedelta(0)
        if (attempt := self.history.attempts.get(step)) is not None and self.tool_wait(step) is None:
            started = attempt.started  # An agent also starts again, with no pause, when a workflow tool ends.
        return timedelta(seconds=end.at - started.at)

    def tool_wait(self, step: StepPath) -> tuple[float, float] | None:
        """If a step that ended had paused for a tool: the seconds from its start until it paused, and went on."""
        last, attempt = self.starts.get(step), self.history.attempts.get(step)
        if last is None or attempt is None or last is attempt.started or last.kind in ("question", "workflow"):
            return None
        began = attempt.started.at
        times = [at for path in self.inside.get(step, ()) for at in self._waits.get(path, ()) if began <= at <= last.at]
        return (min(times) - began, last.at - began) if times else None

    def was_cut_off(self, step: StepPath) -> bool:
        """Whether the step had begun when a join, a deadline or a cancellation stopped it."""
        attempt = self.history.attempts.get(step)
        is_open = attempt is not None and attempt.ended is None
        return attempt is not None and is_open and self.history.cut_off_at(step, attempt.position) is not None


class Playback(Reuse):
    def __init__(
        self,
        services: Services,
        journal: JournalWriter,
        source_id: str,
        recording: Recording,
        fail: Callable[[ReplayError], None],
    ) -> None:
        """`fail` ends the whole replay, which no join or side path can prevent."""
        super().__init__(services, journal, source_id)
        self._source = RecordedAnswers(recording.events)
        self._recording = recording
        self._fail = fail

    async def find_turn(
        self, request: ev.RequestMade, step: StepPath, *, is_racing: bool, deadline: float | None
    ) -> RecordedTurn | None:
        source, recording = await self.source(), self._recording
        request = replace(request, model="", native="")
        sent = recording.by_step.get(step, [])
        is_unanswered = bool(sent) and sent[-1].path not in recording.replay.parts
        if is_unanswered and request_key(sent[-1]) == request_key(request):
            await self._end_as_recorded(step, f"its request at {step} was never answered")
        found = source.turns.get(request_key(request), {}).get(step)
        has_stopped = step in recording.starts and type(recording.replay.steps.get(step)) is not ev.StepFinished
        if (found is None or found.path in self._used) and not has_stopped:  # A loser must leave others their answers.
            found = self._own_turn(source, request) or self._leftover(source, request)
        if found is None:
            nearest = next((each for each in sent if each.path not in self._used), None)
            if nearest is not None:
                self._refuse(f"{step} sends another request than it did:\n{self._difference(nearest, request)}")
            await self._end_as_recorded(step, f"{step} sends a new request:\n{self._difference(None, request)}")
        if tool := self._unfinished_tool(found):
            await self._end_as_recorded(split(found.path)[0], f"the tool {tool} of {step} gave no result")
        return found

    def take(self, path: StepPath, source: StepPath, *, question: str = "", child_id: str = "") -> None:
        """With a turn come the results and approvals of the tools that it calls, so that none of them runs."""
        super().take(path, source, question=question, child_id=child_id)
        if source not in self._recording.requests:
            return
        replay, now = self._recording.replay, self._services.clock.time()
        for position, (_, old) in enumerate(self._calls_of(source), 1):
            for inner in self._recording.inside.get(old, ()):
                new = StepPath(_tool_path(path, position) + inner.removeprefix(old))
                if (part := replay.parts.get(inner)) is not None:
                    self._journal.add(replace(part, at=now, path=new))
                elif (pause := replay.pauses.get(inner)) is not None and pause.answered is not None:
                    id = f"{pause.opened.id}-replay"
                    self._journal.add(replace(pause.opened, at=now, path=new, id=id, expires_at=None, closes_at=None))
                    self._journal.add(replace(pause.answered, at=now, path=new, id=id))

    async def answer(self, path: StepPath, name: str, shown: bytes, codec: Codec) -> Input | None:
        """`None` opens the pause. One that the record has opens too, since that can make room for another branch."""
        pause = self._recording.replay.pauses.get(path)
        if pause is not None and bytes(pause.opened.input) == shown:
            self._used.add(path)
            return None
        if (found := await super().answer(path, name, shown, codec)) is None and pause is not None:
            before, now = (_json_lines(plain_json(each)) for each in (pause.opened.input, shown))
            self._refuse(f"{path} asks another question than it did:\n{_diff(before, now)}")
        return found

    async def _end_as_recorded(self, step: StepPath, problem: str) -> NoReturn:
        """Fail as the step did, or else wait to be cut off, as a loser was."""
        if type(end := self._recording.replay.steps.get(step)) is ev.StepFailed:
            error = end.error.restore()
            if getattr(error, "path", "") == step and error.__cause__ is not None:
                raise error.__cause__
            if isinstance(error, BudgetExceededError):  # Whose budget it is decides how much it ends.
                pairs = zip(self._recording.replay.terms.budgets, self._journal.replay.terms.budgets, strict=False)
                error.pool = next((new.pool for old, new in pairs if old.pool == error.pool), error.pool)
            error.args = (end.error.message,)
            vars(error).update(path="")
            raise error
        await self._services.clock.sleep(PATIENCE)
        self._refuse(problem)

    def _refuse(self, problem: str) -> NoReturn:
        self._fail(error := ReplayError(f"the record lacks what the workflow needs: {problem}"))
        raise self._journal.abort(error)

    def _calls_of(self, turn: StepPath) -> Iterator[tuple[str, StepPath]]:
        """The name and the path of each tool call of a recorded turn."""
        calls = json.decode(bytes(self._recording.replay.parts[turn].data), type=ModelTurn).calls
        return ((call.name, _tool_path(turn, position)) for position, call in enumerate(calls, 1))

    def _unfinished_tool(self, turn: RecordedTurn) -> str | None:
        """A tool that raised or was cut off. A workflow, or a call whose approval got no answer, can be followed."""
        recording, step = self._recording, split(turn.path)[0]
        replay = recording.replay
        if recording.by_step[step][-1].path != turn.path or type(replay.steps.get(step)) is ev.StepFinished:
            return None
        setup = json.decode(bytes(replay.contents[turn.request.setup]), type=SetupRecord)
        tools = {each["name"] for each in setup.tools}
        for name, path in self._calls_of(turn.path):
            approval = replay.pauses.get(below(path, "approval"))
            goes_on = path in replay.children or (approval is not None and approval.answered is None)
            if name in tools and not goes_on and below(path, "result") not in replay.parts:
                return name
        return None

    def _difference(self, recorded: ev.RequestMade | None, wanted: ev.RequestMade) -> str:
        contents = self._recording.replay.contents | wanted.contents  # The record lacks a thread's history.
        return _diff([] if recorded is None else _request_lines(recorded, contents), _request_lines(wanted, contents))


def _tool_path(turn: StepPath, position: int) -> StepPath:
    """Where `Transcript.tool_part` puts a call of this turn."""
    step, key = split(turn)
    return below(step, f"tool{key.removeprefix('turn')}.{position}")


def _request_lines(request: ev.RequestMade, contents: Mapping[str, Shared]) -> list[str]:
    sent = SentRequest(replace(request, framing=""), contents)
    lines = [f"instructions: {line}" for line in sent.instructions.splitlines()]
    for name, value in (("settings", sent.settings), ("tools", sent.tools), ("schema", sent.schema)):
        lines += (f"{name}: {line}" for line in (_json_lines(json.encode(value)) if value else ()))
    for message in sent.messages:
        parts = [*message.text.splitlines(), *map(repr, message.files), *map(repr, message.calls)]
        lines += (f"{message.role}: {part}" for part in parts)
    return lines


def _json_lines(data: bytes) -> list[str]:
    return json.format(data, indent=1).decode().splitlines()


def _diff(before: list[str], now: list[str]) -> str:
    lines = [line for line in unified_diff(before, now, "recorded", "now", n=1, lineterm="") if line[:2] != "@@"]
    more = [f"… and {len(lines) - _MOST_LINES:,} more lines"] * (len(lines) > _MOST_LINES)
    return "\n".join([*lines[:_MOST_LINES], *more]) or "(they differ in white space, or in data of the provider's own)"
