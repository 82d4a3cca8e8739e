"""What an app has learned of one model from its answers."""

from collections import defaultdict
from weakref import WeakKeyDictionary

from quoral.flow.steps import Step
from quoral.models.exchange import Backend, Request, ToolResult
from quoral.models.metering.caps import AnswerSizes
from quoral.models.metering.output_limits import OutputLimits

USUAL_THINKING_RATE = 200
FAST_THINKING_RATE = 500
"""Tokens a second, for a model that has not been seen to think yet."""


class ThinkingRate:
    """How fast a model writes tokens that its stream does not show."""

    def __init__(self) -> None:
        self._tokens = 0
        self._seconds = self._fastest = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        if seconds > 0:
            self._tokens += tokens
            self._seconds += seconds
            self._fastest = max(self._fastest, tokens / seconds)

    def likely(self, seconds: float) -> int:
        """The tokens that it thinks in this time."""
        return int(seconds * (self._tokens / self._seconds if self._seconds else USUAL_THINKING_RATE))

    def most(self, seconds: float) -> int:
        return int(seconds * max(2 * self._fastest or FAST_THINKING_RATE, USUAL_THINKING_RATE))


class ModelHistory:
    def __init__(self, backend: Backend) -> None:
        self.limits = OutputLimits(backend.output_limit, backend.context_window, counts_cap=backend.counts_cap)
        self.thinking = ThinkingRate()
        self.input_factor = 1.0
        """What the estimate of an input is multiplied by, once a prompt has taken nearly as much or more."""
        self.streams: bool | None = None
        """Whether the server takes a streamed request, once that is known."""
        self.costly_failures = 0
        """The requests since the last answer that failed after billed attempts."""
        self._answers: WeakKeyDictionary[Step, defaultdict[bool, AnswerSizes]] = WeakKeyDictionary()

    def answers_to(self, request: Request) -> AnswerSizes:
        """A short call of a tool says nothing of the answer that follows its result, so the two are kept apart."""
        follows_tool = any(isinstance(message, ToolResult) for message in request.messages[-1:])
        return self._answers.setdefault(request.step, defaultdict(AnswerSizes))[follows_tool]

    def note_answer(self) -> None:
        self.costly_failures = 0

    def note_costly_failure(self) -> None:
        self.costly_failures += 1

    def note_streaming(self, *, is_accepted: bool) -> None:
        self.streams = is_accepted

    def note_input(self, billed: int, estimated: int) -> None:
        self.input_factor = max(self.input_factor, 1.1 * billed / estimated)
