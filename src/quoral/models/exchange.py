"""What passes between a step and a model, in a form that needs no model library.

`ModelTurn` and `ToolResult` are also what the journal holds, so a change to them changes the stored format.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Raw, Struct, json

from quoral.core.context import Context
from quoral.core.encoding.codec import MAX_VALUE_BYTES
from quoral.core.files import File
from quoral.core.money import Usage
from quoral.core.providers import Price
from quoral.flow.steps import Step
from quoral.models.metering.retries import Fault

NOTHING = Raw(b"null")


class Prompt(Struct, frozen=True):
    """A user message."""

    text: str
    files: tuple[File, ...] = ()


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
    stop: Literal["done", "length", "refused", "paused", "broken"] = "done"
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
    brief: RequestTemplate
    messages: Sequence[Message]
    inputs: tuple[Any, ...] = ()
    """The values that the prompt was made from."""
    question: str | None = None
    """Set when the answer is a yes or a no to this, which is all that a decision model needs."""
    native: Any = None
    """From a user's Pydantic AI agent: the messages and parameters to send as they are."""
    is_open_ended: bool = False
    """Whether the provider adds input that cannot be seen here, such as a linked file or search results."""

    @property
    def template(self) -> RequestTemplate:
        return self.brief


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
    is_scripted = False
    context_window: int | None = None
    max_tokens: int | None = None
    """An output cap that the model's own settings carry."""
    output_limit: int | None = None
    """The largest cap that the model accepts, if that is known before it is asked."""
    has_fallbacks = False
    can_stream = True
    stops_on_close = True
    """Whether closing a stream ends its bill."""
    counts_cap = False
    """Whether the output cap counts towards the provider's tokens per minute."""
    cap_field: str | None = None
    """The name to send the cap under, once the server has refused the usual one."""

    @abstractmethod
    def price(self, input_tokens: int, *, is_premium: bool = False) -> Price | None:
        """The price of a request of this size. A premium one may use a dearer service tier or kind of token."""

    @abstractmethod
    def added_tokens(self, brief: RequestTemplate) -> int:
        """The most input tokens that are billed beyond the text of the request."""

    @abstractmethod
    async def send(self, request: Request, cap: int | None, progress: Progress) -> tuple[ModelTurn, Usage | None]:
        """Make one attempt, or raise `Fault`. The usage is `None` if the provider reported none."""

    def thinks(self, settings: Mapping[str, Any]) -> bool:
        """Whether it may spend output tokens that a stream does not show."""
        return False

    def thinking_budget(self, settings: Mapping[str, Any]) -> int:
        """The output tokens that are set aside for thinking, which the cap must exceed."""
        return 0

    def is_open_ended(self, settings: Mapping[str, Any]) -> bool:
        """Whether the provider may add input of its own, such as the results of a built-in tool."""
        return False

    def check(self, settings: Mapping[str, Any]) -> None:  # noqa: B027
        """Raise `ConfigurationError` for a setting that cannot be honoured."""

    def is_premium(self, settings: Mapping[str, Any]) -> bool:
        """Whether these settings may choose a dearer service than the standard one."""
        return False

    def extra_body(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """The fields that go into the request as they are, over any that Quoral sets."""
        return {}

    async def open(self) -> None:  # noqa: B027
        """Get ready to send on this event loop. Called before every attempt."""

    async def close(self) -> None:  # noqa: B027
        """Let go of connections."""


def well_formed(text: str) -> str:
    """`text` without lone surrogates, which JSON from a provider can carry and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
