"""What a step has said and heard, as records that it finds again when it runs from its start.

The keys are `prompt`, `turn.G.N`, `repair.G.N` and `tool.G.N.I/result`, for call I of turn N. G is the
generation. When the recorded turns themselves lead to failure, `abandoned.G` ends their generation, so that a
retry asks afresh. After a request that was too large, the prompt is made afresh too, as `prompt.G`.
"""

from msgspec import Struct, json

from quoral.core.errors import ContextOverflowError, ModelError
from quoral.core.runtime import StepRuntime
from quoral.models.exchange import Backend, ModelTurn, Prompt, Request, ToolResult
from quoral.models.metering.meter import Meter

SHOWN_CHARS = 4_000
MAX_BROKEN_TURNS = 3
"""Responses to one request that end abnormally. Each is billed."""


class PromptRecord(Struct, frozen=True, omit_defaults=True):
    """For people. Long text is shortened, since the flow and the step's inputs hold all of it."""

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


_read_prompt = json.Decoder(PromptRecord).decode
_read_turn = json.Decoder(ModelTurn).decode
_read_result = json.Decoder(ToolResult).decode
_read_note = json.Decoder(Note).decode


class Transcript:
    def __init__(self, runtime: StepRuntime, meter: Meter) -> None:
        self.runtime = runtime
        self.turns = 0
        self._meter = meter
        self._generation = 1
        self._prompt_key = "prompt"
        while (note := runtime.recorded(f"abandoned.{self._generation}")) is not None:
            self._generation += 1
            if _read_note(note).is_too_large:
                self._prompt_key = f"prompt.{self._generation}"

    def recorded_prompt(self) -> PromptRecord | None:
        data = self.runtime.recorded(self._prompt_key)
        return None if data is None else _read_prompt(data)

    def record_prompt(self, prompt: Prompt, instructions: str, *, history: int = 0, is_rewritten: bool = False) -> None:
        """Journal the prompt, unless an earlier run of the step did."""
        if self.runtime.recorded(self._prompt_key) is None:
            text = prompt.text if is_rewritten else shorten(prompt.text)
            files = tuple(file.name or file.media_type for file in prompt.files)
            record = PromptRecord(text, shorten(instructions), files, history, is_rewritten)
            self.runtime.record(self._prompt_key, "prompt", json.encode(record))

    async def next_turn(self, backend: Backend, request: Request) -> ModelTurn:
        """The recorded turn, or else the model's response to `request`."""
        key = f"turn.{self._generation}.{self.turns + 1}"
        data = self.runtime.recorded(key)
        turn = await self._ask(backend, request, key) if data is None else _read_turn(data)
        self.turns += 1
        return turn

    def recorded_repair(self) -> str | None:
        """What was found wrong with the latest turn."""
        data = self.runtime.recorded(self._key("repair"))
        return None if data is None else _read_note(data).text

    def record_repair(self, problem: str) -> None:
        self.runtime.record(self._key("repair"), "note", json.encode(Note(problem)))

    def tool_part(self, position: int) -> StepRuntime:
        """The runtime of one tool call of the latest turn."""
        return self.runtime.part(f"{self._key('tool')}.{position + 1}")

    def abandon(self, reason: str, *, is_too_large: bool = False) -> ModelError:
        """End this generation, and give the error to raise."""
        self.runtime.record(f"abandoned.{self._generation}", "note", json.encode(Note(reason, is_too_large)))
        return ModelError(reason)

    async def _ask(self, backend: Backend, request: Request, key: str) -> ModelTurn:
        def keep(turn: ModelTurn) -> None:
            if turn.stop != "broken":
                self.runtime.record(key, "turn", json.encode(turn))

        for _ in range(MAX_BROKEN_TURNS):
            try:
                turn = await self._meter.ask(backend, request, self.runtime, keep)
            except ContextOverflowError as error:
                self.abandon(str(error), is_too_large=True)
                raise
            if turn.stop != "broken":
                return turn
        # The provider does answer, so the fault is this request's, and no reason to stop others.
        raise ModelError(
            f"{backend.model_id} broke off its answer {MAX_BROKEN_TURNS} times, last with the reason {turn.text[:80]!r}"
        )

    def _key(self, kind: str) -> str:
        return f"{kind}.{self._generation}.{self.turns}"


def recorded_result(part: StepRuntime) -> ToolResult | None:
    data = part.recorded("result")
    return None if data is None else _read_result(data)


def record_result(part: StepRuntime, result: ToolResult) -> None:
    part.record("result", "tool", json.encode(result))


def shorten(text: str) -> str:
    omitted = len(text) - SHOWN_CHARS
    return f"{text[:SHOWN_CHARS]}… [{omitted:,} more characters]" if omitted > 0 else text
