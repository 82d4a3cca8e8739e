"""A step's prompt, turns and repairs in the journal. A step that runs again reads them instead of calling the model.

The keys are `prompt`, `turn.G.N`, `repair.G.N` and `tool.G.N.I/result`, for call I of turn N. G is the
generation, which numbers the conversations of one step.
When the recorded turns themselves lead to failure, `abandoned.G` ends their generation, so that a
retry asks afresh. After a request that was too large, the prompt is made afresh too, as `prompt.G`.
"""

from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct, json

from quoral.core.errors import ConfigurationError, ContextOverflowError, ModelError
from quoral.core.runtime import Input, RequestRecord, StepRuntime
from quoral.flow.steps import Step
from quoral.models.exchange import Backend, Message, ModelTurn, Prompt, Request, RequestTemplate
from quoral.models.fingerprints import Fingerprints
from quoral.models.metering.meter import Meter, account_of

T = TypeVar("T")

SHOWN_CHARS = 4_000


class PromptRecord(Struct, frozen=True, omit_defaults=True):
    """The prompt as traces show it. Long text is shortened, since the record of the request holds all of it."""

    text: str
    instructions: str = ""
    files: tuple[str, ...] = ()
    history: int = 0
    """How many earlier exchanges were sent before it."""
    is_rewritten: bool = False
    """Whether a hook wrote `text`, which is then whole."""


class Note(Struct, frozen=True, omit_defaults=True):
    text: str
    is_too_large: bool = False
    """Whether it ends a generation whose request was too large."""


class _JournalledTurn(Struct):
    """The meter's `TurnLog`. A request is recorded again only if a later attempt sends it differently."""

    runtime: StepRuntime
    key: str
    record: RequestRecord
    backend: Backend
    request: Request
    sent: tuple[bytes, int | None] | None = None

    def sending(self, cap: int | None) -> None:
        if (sent := (self.backend.framing(self.request), cap)) != self.sent:
            self.sent = sent
            self.runtime.record_request(self.key, self.record, *sent)

    def answered(self, turn: ModelTurn) -> None:
        if self.sent is not None and self.request.fallback is not None:
            self.sending(self.sent[1])
        self.runtime.record(self.key, "turn", json.encode(turn))


class Transcript:
    """The records of one run of a step. `turns` counts the model's turns so far."""

    def __init__(self, runtime: StepRuntime, meter: Meter) -> None:
        self.runtime = runtime
        self.turns = 0
        self._meter = meter
        self._fingerprints = Fingerprints()
        self._generation = 1
        self._prompt_key = "prompt"
        while note := self._recorded(f"abandoned.{self._generation}", Note):
            self._generation += 1
            if note.is_too_large:
                self._prompt_key = f"prompt.{self._generation}"

    def at(self, runtime: StepRuntime) -> "Transcript":
        """The transcript of another run of the step, such as the one that this run revises."""
        return Transcript(runtime, self._meter)

    def recorded_turn(self) -> ModelTurn | None:
        """The turn after the latest, if it is on record."""
        return self._recorded(f"turn.{self._generation}.{self.turns + 1}", ModelTurn)

    def take_recorded_turn(self) -> ModelTurn | None:
        """Like `recorded_turn`, and the turn found becomes the latest."""
        if (turn := self.recorded_turn()) is not None:
            self.turns += 1
        return turn

    def recorded_prompt(self) -> PromptRecord | None:
        return self._recorded(self._prompt_key, PromptRecord)

    def record_prompt(self, prompt: Prompt, instructions: str, *, history: int = 0, is_rewritten: bool = False) -> None:
        """Journal the prompt, unless an earlier run of the step did."""
        if self.runtime.recorded(self._prompt_key) is None:
            text = prompt.text if is_rewritten else shorten(prompt.text)
            files = tuple(file.name or file.media_type for file in prompt.files)
            record = PromptRecord(text, shorten(instructions), files, history, is_rewritten)
            self.runtime.record(self._prompt_key, "prompt", json.encode(record))

    def request(
        self, step: Step, template: RequestTemplate, messages: Sequence[Message], inputs: Sequence[Input]
    ) -> Request:
        return Request(step, self.runtime, template, messages, inputs=tuple(given.value for given in inputs))

    async def next_turn(self, backend: Backend, request: Request) -> ModelTurn:
        """The recorded turn, or else a reused answer to `request`, or else the model's."""
        turn = self.recorded_turn() or await self._new_turn(backend, request)
        self.turns += 1
        return turn

    async def _new_turn(self, backend: Backend, request: Request) -> ModelTurn:
        runtime, key = self.runtime, f"turn.{self._generation}.{self.turns + 1}"
        record = self._fingerprints.of(backend, request)
        if runtime.is_reusing:
            if (reused := await runtime.reuse_turn(key, record, account_of(request.step))) is not None:
                return json.decode(reused, type=ModelTurn)
            try:
                backend = backend.connected()
            except ConfigurationError as error:  # Without reuse, this is found before anything runs.
                problem = ConfigurationError(f"{request.step.name} has no recorded answer to reuse, and {error}")
                raise runtime.interrupt(problem) from None
        try:
            return await self._meter.ask(
                backend, request, runtime, _JournalledTurn(runtime, key, record, backend, request)
            )
        except ContextOverflowError as error:
            self.abandon(str(error), is_too_large=True)
            raise

    def recorded_repair(self) -> str | None:
        """What was found wrong with the latest turn."""
        note = self._recorded(self._key("repair"), Note)
        return note.text if note else None

    def record_repair(self, problem: str) -> None:
        self.runtime.record(self._key("repair"), "note", json.encode(Note(problem)))

    def tool_part(self, position: int) -> StepRuntime:
        """The runtime of one tool call of the latest turn."""
        return self.runtime.part(f"{self._key('tool')}.{position + 1}")

    def abandon(self, reason: str, *, is_too_large: bool = False) -> ModelError:
        """End this generation, and give the error to raise."""
        self.runtime.record(f"abandoned.{self._generation}", "note", json.encode(Note(reason, is_too_large)))
        return ModelError(reason)

    def _recorded(self, key: str, kind: type[T]) -> T | None:
        data = self.runtime.recorded(key)
        return None if data is None else json.decode(data, type=kind)

    def _key(self, kind: str) -> str:
        return f"{kind}.{self._generation}.{self.turns}"


def shorten(text: str) -> str:
    omitted = len(text) - SHOWN_CHARS
    return f"{text[:SHOWN_CHARS]}… [{omitted:,} more characters]" if omitted > 0 else text
