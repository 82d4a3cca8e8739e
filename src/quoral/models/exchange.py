"""What passes between a step and a model, in a form that needs no model library.

`ModelTurn` and `ToolResult` are also what the journal holds, so a change to them changes the stored format.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Raw, Struct, json

from quoral.core.context import Context
from quoral.core.encoding.codec import MAX_VALUE_BYTES
from quoral.core.files import File
from quoral.core.money import Usage
from quoral.core.providers import Price
from quoral.flow.steps import Step

NOTHING = Raw(b"null")

FaultKind = Literal["throttled", "unavailable", "transient", "garbled", "rejected", "overflow", "barred"]
"""
| Kind        | Example                     | Tried again | In the end                                           |
| throttled   | 429                         | yes         | an outage, unless the model answers other requests   |
| unavailable | 529, a refused connection   | yes         | the same                                             |
| transient   | 500, a timeout              | yes         | the same                                             |
| barred      | a bad key, a 403            | no          | the same                                             |
| garbled     | a malformed function call   | yes         | this request fails                                   |
| rejected    | 400                         | no          | this request fails                                   |
| overflow    | more than the context holds | no          | this request fails, and its conversation is given up |
"""
_KINDS: dict[int, FaultKind] = {
    **dict.fromkeys((401, 402, 403, 404), "barred"),
    **dict.fromkeys((408, 409, 424), "transient"),
    **dict.fromkeys((498, 502, 503, 529), "unavailable"),  # Groq's flex tier sends 498 when it is full.
    413: "overflow",
    429: "throttled",
}


class Fault(Exception):
    """An attempt failed."""

    status: int | None = None

    def __init__(
        self,
        kind: FaultKind,
        message: str,
        *,
        retry_after: float | None = None,
        is_billed: bool = False,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.is_billed = is_billed
        self.usage = usage
        """What the provider says that the attempt used."""

    def note_usage(self, usage: Usage) -> None:
        self.is_billed, self.usage = True, usage

    def note_output(self) -> None:
        """Some of the answer arrived first, so the attempt is billed."""
        self.is_billed = True

    @property
    def may_pass(self) -> bool:
        """Whether the same request may work if it is sent again."""
        return self.kind in ("throttled", "unavailable", "transient", "garbled")

    @classmethod
    def of_status(cls, status: int, detail: str, retry_after: float | None) -> "Fault":
        kind = _KINDS.get(status, "transient" if status >= 500 else "rejected")
        fault = cls(kind, f"HTTP {status}: {detail}" if detail else f"HTTP {status}", retry_after=retry_after)
        fault.status = status
        return fault


class Prompt(Struct, frozen=True):
    """A user message, or a system message from the history that a caller gave."""

    text: str
    files: tuple[File, ...] = ()
    is_system: bool = False


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """As the model wrote them, so perhaps not JSON."""


class ModelTurn(Struct, frozen=True, omit_defaults=True):
    """One response of a model."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    files: tuple[File, ...] = ()
    stop: Literal["done", "length", "refused", "paused"] = "done"
    native: Raw = NOTHING
    """Pydantic AI's own form, kept when the provider needs more than the above to go on, such as signed thinking."""


class ToolResult(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    content: str
    files: tuple[File, ...] = ()
    is_error: bool = False
    native: Raw = NOTHING
    """For a tool of a user's Pydantic AI agent: what it returned, when that was more than `content`."""


Message = Prompt | ModelTurn | ToolResult


class SentHistory(Struct, frozen=True):
    """The messages that a request begins with, and all that is worked out from them. Later requests build on it."""

    before: "SentHistory | None"
    """The same without its latest exchange."""
    shared: list[Message]
    """Begins with its messages. A longer history may have added its own."""
    length: int
    exchanges: int
    calls: int
    text_bytes: int
    digest: str
    """That of its last message."""
    records: tuple[tuple[str, bytes], ...]
    """The digest and record of each message of its latest exchange."""

    @property
    def messages(self) -> list[Message]:
        return self.shared[: self.length]

    def latest_records(self) -> Iterator[tuple[str, bytes]]:
        """Those of all its messages, the last first."""
        history: SentHistory | None = self
        while history is not None:
            yield from reversed(history.records)
            history = history.before


NO_HISTORY = SentHistory(None, [], 0, 0, 0, 0, "", ())


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    schema: dict[str, Any]


class AnswerForm(Protocol):
    """How a model is to write its answer."""

    name: str
    schema: dict[str, Any] | None
    """`None` for plain text, or a file."""
    is_file: bool

    def write(self, value: object) -> ModelTurn:
        """The turn of a model that answers `value`. Raises `ValueError` if it does not fit."""


class RequestTemplate:
    """The part of a request that is the same for every call of a step, so that work on it is done once."""

    def __init__(
        self, instructions: str, form: AnswerForm, settings: Mapping[str, Any], tools: Sequence[ToolSpec] = ()
    ) -> None:
        self.instructions = instructions
        self.form = form
        self.settings = settings
        self.tools = tools
        schema = json.encode(form.schema) if form.schema else b""
        self.schema_bytes = len(schema)
        self.definitions = schema + (json.encode(tools) if tools else b"")
        """The schema and the tools, as JSON."""


class Request(Struct):
    step: Step
    context: Context
    template: RequestTemplate
    messages: Sequence[Message]
    inputs: tuple[Any, ...] = ()
    """The values that the prompt was made from."""
    history: SentHistory = NO_HISTORY
    """What `messages` begins with."""
    question: str | None = None
    """Set when the answer is a yes or a no to this, which is all that a decision model needs."""
    native: Any = None
    """From a user's Pydantic AI agent: the messages and parameters to send as they are."""
    is_open_ended: bool = False
    """Whether the provider adds input that cannot be seen here, such as a linked file or search results."""
    fallback: Any = None
    """The parameters that it was sent with, if the server refused its first output mode."""


class RequestTraits(Struct, frozen=True, kw_only=True):
    """What a request's settings, with the model's own, mean for its cost."""

    max_tokens: int | None = None
    """The user's own output cap."""
    thinks: bool = False
    """Whether the model may spend output tokens that a stream does not show."""
    thinking_budget: int = 0
    """The output tokens that are set aside for thinking, which the cap must exceed."""
    is_open_ended: bool = False
    """Whether the provider may add input of its own, such as search results."""
    tool_uses: int = 0
    """How often the provider may run its built-in tools."""
    is_premium: bool = False
    """Whether a dearer service than the standard one may be chosen."""
    budget_problem: str | None = None
    """Why no bound on the cost would hold."""


class Progress:
    """What has arrived of a response, which is all there is to go by if it is cut off."""

    __slots__ = ("has_answer", "heard_at", "input_tokens", "is_streamed", "on_text", "output_bytes")

    def __init__(self, on_text: Callable[[str], None], *, is_streamed: bool) -> None:
        self.on_text = on_text
        self.is_streamed = is_streamed
        self.input_tokens = 0
        self.output_bytes = 0
        self.has_answer = False
        self.heard_at = 0.0
        """When the last event arrived, on the event loop's clock."""

    def note_event(self) -> None:
        self.heard_at = asyncio.get_running_loop().time()

    def add(self, text: str, *, is_answer: bool = True) -> None:
        """Count a piece of output. Raises `Fault` once there is more than can be stored."""
        text = well_formed(text)
        self.output_bytes += len(text.encode())
        if self.output_bytes > MAX_VALUE_BYTES:
            raise Fault("rejected", f"its response is over the limit of {MAX_VALUE_BYTES:,} bytes", is_billed=True)
        if is_answer and text:
            self.has_answer = True
            self.on_text(text)


class Backend(ABC):
    """One model that requests can be sent to."""

    model_id: str
    provider: str
    """The key of its `ProviderLimits`."""
    address: str | None = None
    options = b""
    """As JSON, what tells it from other models of its name: its servers and its own settings."""
    stands_for_any_model = False
    """Whether the recorded answers of every model can be reused for it."""
    is_scripted = False
    context_window: int | None = None
    output_limit: int | None = None
    """The largest cap that the model accepts, if that is known before it is asked."""
    longest_output: int | None = None
    """The most that the model writes when it is sent no cap, if that is certain."""
    has_fallbacks = False
    candidate_count = 1
    """How many models may each bill an answer to one request."""
    can_stream = True
    stops_on_close = True
    """Whether closing a stream ends its bill."""
    counts_cap = False
    """Whether the output cap counts towards the provider's tokens per minute."""
    cap_field: str | None = None
    """The name to send the cap under, once the server has refused the usual one."""

    @abstractmethod
    def price(self, input_tokens: int, *, is_premium: bool = False) -> Price | None:
        """The price at `input_tokens`. With `is_premium`, that of the dearest service tier and kind of token."""

    @abstractmethod
    def added_tokens(self, template: RequestTemplate) -> int:
        """The most input tokens that are billed beyond the text of a request made from `template`."""

    @abstractmethod
    async def send(self, request: Request, cap: int | None, progress: Progress) -> tuple[ModelTurn, Usage | None]:
        """Make one attempt at `request`, with at most `cap` output tokens, noting what arrives in `progress`.

        The usage is `None` if the provider reported none. Raises `Fault` if the attempt fails.
        """

    def traits(self, request: Request) -> RequestTraits:
        """What bears on the cost of `request`. Raises `ConfigurationError` for a setting that cannot be honoured."""
        return RequestTraits(max_tokens=request.template.settings.get("max_tokens"))

    def rename_cap(self, field: str) -> None:
        """Send the cap under another name from now on.

        Args:
            field: That name.
        """
        self.cap_field = field

    def connected(self) -> "Backend":
        """The backend to send to. Raises `ConfigurationError` if the model cannot be set up."""
        return self

    def framing(self, request: Request) -> bytes:
        """How it asks for the answer to `request`: a `FramingRecord` as JSON, or nothing."""
        return b""

    async def open(self) -> None:  # noqa: B027
        """Get ready to send on this event loop. Called before every attempt."""

    async def close(self) -> None:  # noqa: B027
        """Let go of connections."""


def well_formed(text: str) -> str:
    """`text` without lone surrogates, which JSON from a provider can carry and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
