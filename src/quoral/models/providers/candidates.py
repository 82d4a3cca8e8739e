"""The models that may serve a request, below any wrappers and fallbacks, and what metering changes in them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from copy import copy
from typing import Any, TypeVar

from pydantic_ai import ModelMessage, ModelResponse, ModelSettings
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from quoral.models.metering.output_limits import CapSearch, OutputLimits
from quoral.models.providers.faults import fault_of

T = TypeVar("T")
IS_CAP_CHOSEN = ContextVar("quoral_is_cap_chosen", default=False)
"""Whether the cap of the request being sent is a budget's, and not the user's own."""
_COUNT_REASONING = "openai_chat_completion_tokens_omit_reasoning"
"""Some Chat Completions servers bill reasoning tokens that they report only in the total."""


def candidates_of(model: Model) -> list[Model]:
    if isinstance(model, WrapperModel):
        return candidates_of(model.wrapped)
    if isinstance(model, FallbackModel):
        return [candidate for each in model.models for candidate in candidates_of(each)]
    return [model]


def is_openai(model: Model, class_name: str) -> bool:
    """Checked by name, because importing OpenAI's SDK is slow."""
    return any(kind.__name__ == class_name for kind in type(model).__mro__)


def metered(model: Model) -> Model:
    """`model`, or a copy that counts all output and does not fall back because of a budget's cap."""
    if isinstance(model, FallbackModel):
        return _copy_with(model, "models", [_CapFitter(metered(each)) for each in model.models])
    if isinstance(model, WrapperModel) and (inner := metered(model.wrapped)) is not model.wrapped:
        return _copy_with(model, "wrapped", inner)
    if is_openai(model, "OpenAIChatModel") and not model.profile.get(_COUNT_REASONING):
        return _copy_with(model, "profile", {**model.profile, _COUNT_REASONING: True})
    return model


def _copy_with(model: Model, attribute: str, value: object) -> Model:
    model = copy(model)
    vars(model)[attribute] = value
    return model


class _CapFitter(WrapperModel):
    """A member of a `FallbackModel`, whose refusals the meter never sees. It lowers a budget's cap by itself."""

    def __init__(self, wrapped: Model) -> None:
        super().__init__(wrapped)
        self._limits = OutputLimits(None, None)

    async def request(self, messages: list[ModelMessage], settings: ModelSettings | None, *rest: Any) -> ModelResponse:
        return await self._fit(settings, lambda fitted: self.wrapped.request(messages, fitted, *rest))

    @asynccontextmanager
    async def request_stream(
        self, messages: list[ModelMessage], settings: ModelSettings | None, *rest: Any
    ) -> AsyncIterator[StreamedResponse]:
        async with AsyncExitStack() as stack:
            yield await self._fit(
                settings, lambda fitted: stack.enter_async_context(self.wrapped.request_stream(messages, fitted, *rest))
            )

    async def _fit(self, settings: ModelSettings | None, send: Callable[[ModelSettings | None], Awaitable[T]]) -> T:
        if not (IS_CAP_CHOSEN.get() and settings and (wanted := settings.get("max_tokens"))):
            return await send(settings)
        search = CapSearch(self._limits)
        while True:
            cap = min(wanted, search.ceiling or self._limits.ceiling(0) or wanted)
            try:
                response = await send({**settings, "max_tokens": cap})
            except ModelHTTPError as error:
                if not search.lowers(fault_of(error), cap):
                    raise
            else:
                search.note_answer()
                return response
