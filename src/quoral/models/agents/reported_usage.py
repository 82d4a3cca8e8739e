"""Books the calls of nested agents that could not be given the meter, such as one that a tool builds.

Pydantic AI reports them in two ways. Each response is added to the `RunUsage` that its run was given, which is the
outer run's with `usage=ctx.usage`. And the first run that starts inside `capture_run_messages` shows its responses.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import ModelMessage, ModelResponse, RequestUsage, RunUsage, capture_run_messages

from quoral.core.errors import ConfigurationError, QuoralError
from quoral.core.runtime import StepRuntime

UNKNOWN_MODEL = "unknown"
_METERED = "quoral_metered"
"""Among the details of a usage that the meter has booked."""
_UNSHARED = (
    "{} runs a pydantic_ai.Agent that cannot be metered beforehand, such as one that a tool builds, so not all its "
    "calls can be counted. Pass usage=ctx.usage to its run"
)
_log = logging.getLogger("quoral")


class _Unmetered:
    """The unmetered responses of one tool call or output function."""

    def __init__(self, owner: object, messages: list[ModelMessage]) -> None:
        self.owner = owner
        self.model = UNKNOWN_MODEL
        self.unshared: list[RequestUsage] = []
        """Of the responses that were taken from the messages, and that nothing has added to the usage."""
        self._messages = messages
        self._began = datetime.now(UTC)
        self._taken: dict[int, ModelResponse] = {}
        self._noted: dict[int, RequestUsage | RunUsage] = {}
        self._shared: list[RequestUsage | RunUsage] = []
        self._taken_shared: list[RequestUsage | RunUsage] = []
        """A response is added to the usage before it shows among the messages."""

    def note_shared(self, usage: RequestUsage | RunUsage) -> None:
        """A run that an error stops adds its last response again."""
        if self._noted.get(id(usage)) is None:
            self._noted[id(usage)] = usage
            self._shared.append(usage)

    def take(self, *, is_last: bool) -> Iterator[tuple[str, RequestUsage | RunUsage]]:
        """The model and the usage of each response that has not been taken yet."""
        for message in self._messages:
            if isinstance(message, ModelResponse) and id(message) not in self._taken and self._is_new(message):
                self._taken[id(message)] = message
                self.model = ":".join(filter(None, (message.provider_name, message.model_name))) or UNKNOWN_MODEL
                if message.usage in self._taken_shared:
                    self._taken_shared.remove(message.usage)
                elif message.usage in self._shared:
                    self._shared.remove(message.usage)
                    yield self.model, message.usage
                else:
                    self.unshared.append(message.usage)
                    yield self.model, message.usage
        awaits_name = self.model == UNKNOWN_MODEL and not is_last
        while len(self._shared) > awaits_name:
            self._taken_shared.append(usage := self._shared.pop(0))
            if (rest := self._not_yet_taken(usage)) is not None:
                yield self.model, rest

    def _not_yet_taken(self, usage: RequestUsage | RunUsage) -> RequestUsage | RunUsage | None:
        """A tool may add the sum of a finished run by hand, and that includes the responses among the messages."""
        inputs = usage.input_tokens - sum(each.input_tokens for each in self.unshared)
        outputs = usage.output_tokens - sum(each.output_tokens for each in self.unshared)
        if not self.unshared or not isinstance(usage, RunUsage) or min(inputs, outputs) < 0:
            return usage
        self.unshared.clear()
        return RunUsage(input_tokens=inputs, output_tokens=outputs) if inputs or outputs else None

    def _is_new(self, response: ModelResponse) -> bool:
        """A run's messages begin with the history that it was given."""
        is_of_this_run = response.run_id == self._messages[-1].run_id and response.timestamp >= self._began
        return is_of_this_run and _METERED not in response.usage.details


_watch: ContextVar[_Unmetered | None] = ContextVar("quoral_usage_watch", default=None)


@contextmanager
def unwatched() -> Iterator[None]:
    """For a step's own run. If a tool began its execution, that tool's watch must not take it for a nested agent."""
    if _watch.get() is None:
        yield
    else:
        with capture_run_messages():
            yield


class ReportedUsage:
    """For one run of a user's agent, or one call of a toolset, which is to be given `shared`."""

    def __init__(self, runtime: StepRuntime) -> None:
        self.shared: RunUsage = _SharedUsage(self)
        self._runtime = runtime
        self._loop = asyncio.get_running_loop()
        self._own: list[tuple[int, int]] = []
        """The input and output tokens of the run's own responses that have yet to be added."""
        self._elsewhere: list[RequestUsage | RunUsage] = []
        """What else was added outside every watch."""
        self._bookings: set[asyncio.Task[None]] = set()
        self._error: QuoralError | None = None

    def note_own(self, response: ModelResponse) -> None:
        """The run itself is about to add `response`."""
        for usage in (response.usage, *(attempt.usage for attempt in response.failed_attempts or ())):
            if usage is not None:
                self._own.append((usage.input_tokens, usage.output_tokens))

    def note_added(self, usage: RequestUsage | RunUsage) -> None:
        """Raises the budget's error once it is overspent, which stops the agent that goes on spending."""
        if _METERED in usage.details:
            return
        if (watch := _watch.get()) is not None and watch.owner is self:  # A task inherits the watch of its starter.
            watch.note_shared(usage)
            self._loop.call_soon_threadsafe(self._book_soon, watch)
            self._check()
        elif (tokens := (usage.input_tokens, usage.output_tokens)) in self._own:
            self._own.remove(tokens)
        elif self._own:  # The pieces of a paused turn are added as one.
            self._own.clear()
        elif any(tokens):
            self._elsewhere.append(usage)

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Book what nested agents report inside the block. Raises the error of a budget that they overspend."""
        outer = _watch.get()
        with capture_run_messages() as messages:
            _watch.set(watch := _Unmetered(self, messages))
            try:
                yield
            finally:
                _watch.set(outer)
                await self._book(watch, is_last=True)
        if self._bookings:
            await asyncio.wait(self._bookings)
        self._check()
        if watch.unshared:
            problem = _UNSHARED.format(self._runtime.step.name)
            if self._runtime.has_budget:
                raise ConfigurationError(f"a budget cannot be kept: {problem}")
            _log.warning("%s", problem)

    async def book_the_rest(self) -> None:
        """Book what agents reported from other places, such as a history processor."""
        while self._elsewhere:
            await self._charge(UNKNOWN_MODEL, self._elsewhere.pop(0))
        self._check()

    def _book_soon(self, watch: _Unmetered) -> None:
        self._bookings.add(task := asyncio.create_task(self._book(watch, is_last=False)))
        task.add_done_callback(self._bookings.discard)

    async def _book(self, watch: _Unmetered, *, is_last: bool) -> None:
        """All at once, so that the error of one charge does not leave the others unbooked."""
        if charges := [self._charge(*found) for found in watch.take(is_last=is_last)]:
            await asyncio.shield(asyncio.gather(*charges, return_exceptions=True))

    async def _charge(self, model: str, usage: RequestUsage | RunUsage) -> None:
        try:
            await self._runtime.charge(
                model=model,
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                usd=usage.cost if model == UNKNOWN_MODEL else None,
            )
        except QuoralError as error:
            self._error = self._error or error

    def _check(self) -> None:
        if self._error is not None:
            raise self._error


class _SharedUsage(RunUsage):
    __slots__ = ("_reported",)

    def __init__(self, reported: ReportedUsage | None = None, **counts: Any) -> None:
        super().__init__(**counts)
        self._reported = reported

    def __copy__(self) -> RunUsage:
        """A copy is for sums, and reports nothing."""
        return RunUsage() + self

    def __deepcopy__(self, _: object) -> RunUsage:
        return RunUsage() + self

    def incr(self, incr_usage: RunUsage | RequestUsage) -> None:
        super().incr(incr_usage)
        if self._reported is not None:
            self._reported.note_added(incr_usage)


def mark_metered(response: ModelResponse) -> ModelResponse:
    for usage in (response.usage, *(attempt.usage for attempt in response.failed_attempts or ())):
        if usage is not None:
            usage.details[_METERED] = 1
    return response
