"""A model that answers from a script, through the same metering as a real one."""

import asyncio
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from inspect import isawaitable
from itertools import chain
from typing import Any

from msgspec.structs import replace
from pydantic_core import to_json

from quoral.core.context import StepInfo
from quoral.core.durations import check_duration
from quoral.core.errors import StepFailedError
from quoral.core.files import File
from quoral.core.money import Usage
from quoral.core.providers import Price
from quoral.flow.steps import Step, name_or_self
from quoral.models.exchange import (
    Backend,
    Fault,
    Message,
    ModelTurn,
    Progress,
    Prompt,
    Request,
    RequestTemplate,
    SentHistory,
    ToolCall,
    ToolResult,
)
from quoral.models.metering.sizing import BYTES_PER_TOKEN, Size
from quoral.models.service import MODEL_VARIABLE

NOMINAL_PRICE = Price(input=1, output=4)
_ABSENT: Any = object()


class ScriptError(AssertionError):
    """A call was not scripted, a reply does not fit its step, or a reply was never used."""


class CallTool:
    """A reply that calls a tool.

    Args:
        tool: The tool's name.
        **arguments: What the model passes to it.
    """

    def __init__(self, tool: str, /, **arguments: object) -> None:
        self.tool = tool
        self.arguments = arguments


@dataclass(frozen=True)
class Reply:
    """A reply with its details.

    Args:
        value: An answer, a `CallTool` or an exception to raise.
        text: What the model writes in place of `value`, unchecked: for malformed answers.
        calls: Several tool calls in one turn.
        status: Fail as a provider would with this HTTP status. 429 and 5xx are retried.
        retry_after: The wait that such a failure asks for.
        delay: How long the reply takes, on the app's clock.
        input_tokens: The usage to report. By default, an estimate.
        output_tokens: The usage to report. By default, an estimate.
        cached_tokens: How many of the input tokens were cached.

    Raises:
        TypeError: A duration is not a `timedelta`.
        ValueError: A duration is negative.
    """

    value: Any = _ABSENT
    _: KW_ONLY
    text: str = ""
    calls: Sequence[CallTool] = ()
    status: int | None = None
    retry_after: timedelta | None = None
    delay: timedelta | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0

    def __post_init__(self) -> None:
        check_duration("Reply(delay=)", self.delay or None)
        check_duration("Reply(retry_after=)", self.retry_after or None)


@dataclass(frozen=True, kw_only=True)
class ScriptedRequest:
    """One request that the script received."""

    name: str
    """Of the agent, arbiter or router."""
    step: StepInfo
    inputs: tuple[Any, ...]
    """The step's input values. An arbiter's begin with the answer."""
    instructions: str
    tools: tuple[str, ...]
    schema: dict[str, Any] | None
    max_tokens: int | None
    _history: SentHistory = field(repr=False, compare=False)
    """Shared with the other requests of its conversation."""
    _own: tuple[Message, ...]

    @property
    def messages(self) -> tuple[Message, ...]:
        """History, the prompt, and this step's turns, tool results and requests for repair."""
        return (*self._history.messages, *self._own)

    @property
    def input(self) -> Any:
        """The first of `inputs`."""
        return self.inputs[0]

    @property
    def prompt(self) -> str:
        """The latest user message."""
        return next(message.text for message in reversed(self._own) if isinstance(message, Prompt))

    @property
    def files(self) -> list[File]:
        """The files in all the messages."""
        return [file for message in self.messages for file in message.files]

    @property
    def tool_results(self) -> list[str]:
        """What the tools have returned so far."""
        return [message.content for message in self.messages if isinstance(message, ToolResult)]


class ScriptedModel(Backend):
    """A model for `App(model=)` that answers from a script. It also replaces the models that steps name.

    Args:
        script: Maps a step, or its name, to a reply: an answer, a `CallTool`, an exception, a `Reply`, or a function
            from the `ScriptedRequest` to one of those. A list gives one reply for each call, in order; anything else
            answers every call.
        default: The reply for steps that `script` leaves out.
        delay: How long each reply takes, on the app's clock.
        price: What its tokens cost. `None` makes it a model with no known price.

    Raises:
        TypeError: `delay` is not a `timedelta`.
        ValueError: `delay` is negative.
    """

    provider = model_id = "scripted"
    is_scripted = True

    def __init__(
        self,
        script: Mapping[Any, Any] | None = None,
        *,
        default: Any = _ABSENT,
        delay: timedelta | None = None,
        price: Price | None = NOMINAL_PRICE,
    ) -> None:
        check_duration("ScriptedModel(delay=)", delay or None)
        self.requests: list[ScriptedRequest] = []
        self._script = {step: deque(r) if isinstance(r, list) else r for step, r in (script or {}).items()}
        self._default = deque(default) if isinstance(default, list) else default
        self._delay = delay
        self._price = price
        self._used: set[Step | str] = set()
        self._problems: list[str] = []
        replies = chain(*(r if isinstance(r, deque) else [r] for r in (*self._script.values(), self._default)))
        self._most_input = max((each.input_tokens or 0 for each in replies if isinstance(each, Reply)), default=0)

    def unless_configured(self) -> "ScriptedModel | str":
        """The model that `QUORAL_MODEL` names, or else this script, after saying so on standard error."""
        if configured := os.environ.get(MODEL_VARIABLE, "").strip():
            return configured
        print(f"No model is configured, so the answers are scripted. Set {MODEL_VARIABLE} to use one.", file=sys.stderr)
        return self

    def requests_of(self, step: object) -> list[ScriptedRequest]:
        """The requests of one step, in order.

        Args:
            step: The step, or its name.
        """
        return [request for request in self.requests if request.name == name_or_self(step)]

    def verify(self, *, allow_unused: bool = False) -> None:
        """Check that the script was followed, even if a quorum absorbed the failure.

        Args:
            allow_unused: Accept replies that were never asked for.

        Raises:
            ScriptError: A call was not scripted, or a reply did not fit or went unused.
        """
        problems = self._problems + ([] if allow_unused else list(self._unused()))
        if problems:
            raise ScriptError("\n".join(dict.fromkeys(problems)))

    def price(self, input_tokens: int, *, is_premium: bool = False) -> Price | None:
        """The script's one price.

        Args:
            input_tokens: Ignored.
            is_premium: Ignored.
        """
        return self._price

    def added_tokens(self, template: RequestTemplate) -> int:
        """The largest `input_tokens` in the script, so that a budget reserves enough.

        Args:
            template: Ignored.
        """
        return self._most_input

    async def send(self, request: Request, cap: int | None, progress: Progress) -> tuple[ModelTurn, Usage | None]:
        """Answer one request from the script. The app calls this.

        Args:
            request: The request.
            cap: The most output tokens. A longer reply is cut.
            progress: Receives the streamed text.

        Raises:
            ScriptError: There is no reply, or it does not fit the step.
        """
        reply = await self._reply_to(request, cap)
        progress.input_tokens = reply.input_tokens or 0
        if delay := self._delay if reply.delay is None else reply.delay:
            await request.context.clock.sleep(delay)
        if reply.status is not None:
            retry_after = None if reply.retry_after is None else reply.retry_after.total_seconds()
            raise Fault.of_status(reply.status, reply.text, retry_after)
        if isinstance(reply.value, BaseException):
            # The engine writes the step's path on its own errors, so each call needs one of its own.
            raise copy(reply.value) if isinstance(reply.value, StepFailedError) else reply.value
        turn = self._turn(reply, request)
        written = len(turn.text) + sum(len(call.arguments) for call in turn.calls)
        output = written // BYTES_PER_TOKEN + 1 if reply.output_tokens is None else reply.output_tokens
        if cap is not None and output > cap:
            turn, output = replace(turn, text=turn.text[: len(turn.text) * cap // output], stop="length"), cap
        if progress.is_streamed:
            for piece in re.findall(r"\S*\s*", turn.text):
                progress.add(piece)
        read = Size(request, self).likely if reply.input_tokens is None else reply.input_tokens
        usd = self._price.cost(read, output, cached=reply.cached_tokens) if self._price else None
        return turn, Usage(read, output, reply.cached_tokens, usd)

    async def _reply_to(self, request: Request, cap: int | None) -> Reply:
        seen = ScriptedRequest(
            name=request.step.name,
            step=request.context.step,
            inputs=request.inputs,
            instructions=request.template.instructions,
            tools=tuple(tool.name for tool in request.template.tools),
            schema=request.template.form.schema,
            max_tokens=cap,
            _history=request.history,
            _own=tuple(request.messages[request.history.length :]),
        )
        self.requests.append(seen)
        reply = self._take(request.step)
        if callable(reply):
            try:
                reply = reply(seen)
                reply = await reply if isawaitable(reply) else reply
            except AssertionError as error:
                raise self._problem(f"the reply function of {seen.name} failed an assertion: {error}") from error
        return reply if isinstance(reply, Reply) else Reply(reply)

    def _take(self, step: Step) -> Any:
        key = step if step in self._script else step.name
        reply = self._script.get(key, self._default)
        if reply is _ABSENT:
            raise self._problem(f"{step.name} called the model, but the script has no reply for it")
        self._used.add(key)
        if not isinstance(reply, deque):
            return reply
        if not reply:
            raise self._problem(f"{step.name} called the model more often than its list of replies allows")
        return reply.popleft()

    def _turn(self, reply: Reply, request: Request) -> ModelTurn:
        calls = [reply.value] if isinstance(reply.value, CallTool) else reply.calls
        if calls or reply.value is _ABSENT:
            prefix = f"call_{len(request.messages)}"
            made = (ToolCall(f"{prefix}_{n}", one.tool, to_json(one.arguments).decode()) for n, one in enumerate(calls))
            return ModelTurn(reply.text, tuple(made))
        try:
            return request.template.form.write(reply.value)
        except ValueError as error:
            raise self._problem(
                f"a reply for {request.step.name} does not fit: {error}. "
                "Write an answer that is a list as Reply([...]), and a malformed one as Reply(text=...)"
            ) from None

    def _problem(self, message: str) -> ScriptError:
        self._problems.append(message)
        return ScriptError(message)

    def _unused(self) -> Iterator[str]:
        for key, reply in self._script.items():
            if isinstance(reply, deque) and reply:
                yield f"{len(reply)} of the replies for {name_or_self(key)} went unused"
            elif not isinstance(reply, deque) and key not in self._used:
                yield f"{name_or_self(key)} never called the model"


class YieldingModel(ScriptedModel):
    """Lets the branches that started together all make their calls before any is answered, as a provider would.

    An instant answer can decide a quorum before its last branch has called. A strict script would then blame that
    branch's reply as unused, or overlook that it has none.
    """

    async def _reply_to(self, request: Request, cap: int | None) -> Reply:
        reply = await super()._reply_to(request, cap)
        await asyncio.sleep(0)
        return reply
