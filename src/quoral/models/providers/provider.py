"""A Pydantic AI model as a backend: one attempt at one request, streamed or not."""

import asyncio
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, cast

from httpx2 import AsyncClient
from pydantic_ai import (
    ModelMessage,
    ModelResponse,
    ModelSettings,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
)
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.decision import DecisionModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP

from quoral.core.errors import ConfigurationError
from quoral.core.money import Usage
from quoral.core.providers import Price
from quoral.core.redaction import redact
from quoral.models.exchange import Backend, ModelTurn, Progress, Request, RequestTemplate
from quoral.models.metering import billing
from quoral.models.metering.retries import Fault
from quoral.models.providers.faults import PROVIDER_ERRORS, fault_of
from quoral.models.providers.preparation import Preparer
from quoral.models.providers.prices import PriceList, dearest_of, own_price
from quoral.models.providers.replies import StreamedCalls, read_reply

TEMPLATE_TOKENS = 128
"""For a chat template's preamble."""
SCHEMA_PROMPT_TOKENS = 768
"""For the system prompt that a provider adds to explain tools or JSON output."""
DECISION_TOKENS = 1_024
"""Reserved for the output of a decision model, which writes no text."""
_THINKING_SETTINGS = ("thinking", "thinking_config", "_reasoning", "reasoning_effort")
_NO_THINKING = (False, "none", {"type": "disabled"})
_DEADLINES = frozenset({"request_timeout", "first_event_timeout"})
"""Pydantic AI enforces these around a model's request, not inside it."""


class ProviderBackend(Backend):
    def __init__(self, model: Model, name: str, prices: Mapping[str, Price], clients: Sequence[AsyncClient]) -> None:
        self._clients = clients
        """Those that were built for this model, which its provider does not close."""
        self.model = model
        self.model_id = name
        self._candidates = candidates = candidates_of(model)
        first = candidates[0]
        self.provider = first.system
        self.address = first.base_url and redact(first.base_url)
        self._thinks_by_default = any(map(_thinks, candidates))
        windows = [each.context_window or 0 for each in candidates]
        self.context_window = max(windows) if all(windows) else None
        self._own_settings = {key: value for each in candidates for key, value in (each.settings or {}).items()}
        self.max_tokens = cast(int | None, self._own_settings.get("max_tokens"))
        self._tariffs = [
            PriceList(each, own_price(prices, name, each.model_id, each.model_name)) for each in candidates
        ]
        self.can_stream = all(map(_can_stream, candidates))
        self.has_fallbacks = len(candidates) > 1
        self.stops_on_close = all(_stops_on_close(each) for each in candidates)
        self.counts_cap = any(billing.counts_cap(each.system, each.base_url) for each in candidates)
        self.output_limit = min(filter(None, map(_output_limit, candidates)), default=None)
        self._no_retries = {"max_retries": 0} if any(map(_retries, candidates)) else {}
        self._preparer = Preparer(model, candidates)
        self._is_open = False
        self._opening = asyncio.Lock()

    def price(self, input_tokens: int, *, is_premium: bool = False) -> Price | None:
        prices = [tariff.price(input_tokens, is_premium=is_premium) for tariff in self._tariffs]
        return prices[0] if len(prices) == 1 else dearest_of(prices)

    def thinks(self, settings: Mapping[str, Any]) -> bool:
        given = {**self._own_settings, **settings}
        asked = [value for name, value in given.items() if name.endswith(_THINKING_SETTINGS)]
        return any(value not in _NO_THINKING for value in asked) if asked else self._thinks_by_default

    def thinking_budget(self, settings: Mapping[str, Any]) -> int:
        given = {**self._own_settings, **settings}
        if (stated := billing.thinking_budget(given)) or not any(map(_has_thinking_budget, self._candidates)):
            return stated
        return ANTHROPIC_THINKING_BUDGET_MAP.get(given.get("thinking", False), 0)

    def is_open_ended(self, settings: Mapping[str, Any]) -> bool:
        names = " ".join(each.model_name for each in self._candidates)
        return billing.adds_input(names, {**self._own_settings, **settings}, self.extra_body(settings))

    def check(self, settings: Mapping[str, Any]) -> None:
        for name, value in {**self._own_settings, **settings, **self.extra_body(settings)}.items():
            if value and name.endswith("background"):
                raise ConfigurationError(
                    f"{self.model_id} has the setting {name!r}, but a response that runs in the background goes on, "
                    "and is billed, after its call is cancelled or lost. Remove it; for a slow model, raise "
                    "ProviderLimits(timeout=...)"
                )

    def is_premium(self, settings: Mapping[str, Any]) -> bool:
        names = (*settings, *self._own_settings)
        return any(word in name for name in names for word in ("tier", "speed", "cache", "geo", "extra_body"))

    def extra_body(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        body = settings.get("extra_body", self._own_settings.get("extra_body"))
        return body if isinstance(body, Mapping) else {}

    def added_tokens(self, brief: RequestTemplate) -> int:
        # The schema may be sent twice: as the format, and in the instructions.
        return TEMPLATE_TOKENS + (SCHEMA_PROMPT_TOKENS + brief.schema_bytes if brief.tools or brief.schema_bytes else 0)

    async def open(self) -> None:
        if not self._is_open:
            async with self._opening:
                if not self._is_open:
                    await self.model.__aenter__()
                    self._is_open = True

    async def close(self) -> None:
        if self._is_open:
            self._is_open = False
            await self.model.__aexit__(None, None, None)
        for client in self._clients:
            await client.aclose()

    async def send(self, request: Request, cap: int | None, progress: Progress) -> tuple[ModelTurn, Usage | None]:
        settings = cast(ModelSettings, {**request.brief.settings, **self._no_retries})
        if cap is not None and self.cap_field:
            settings.pop("max_tokens", None)
            settings["extra_body"] = {**self.extra_body(settings), self.cap_field: cap}
        elif cap is not None:
            settings["max_tokens"] = cap
        try:
            response = await self._respond(request, settings, progress)
        except PROVIDER_ERRORS as error:
            raise fault_of(error) from None
        except UserError as error:  # Such as a kind of file that this model cannot read.
            raise Fault("rejected", error.message) from None
        except (TypeError, AttributeError, LookupError) as error:
            if self.address is None:
                raise
            # The SDKs do not validate responses, so JSON of the wrong shape fails wherever it is first used.
            raise fault_of(error) from None
        turn = read_reply(response, request)
        used = response.usage
        if (reasoning := used.details.get("reasoning_tokens", 0)) > used.output_tokens > 0:
            used.output_tokens += reasoning  # A part cannot exceed the whole, so this server counts them apart.
        if used.unmeasured_requests or not (used.input_tokens or used.output_tokens):
            if not progress.output_bytes:
                progress.add(turn.text + "".join(call.arguments for call in turn.calls), is_answer=False)
            return turn, None
        return turn, Usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, self._cost(response))

    async def _respond(self, request: Request, settings: ModelSettings, progress: Progress) -> ModelResponse:
        return await self._preparer.send(request, partial(self._request, settings=settings, progress=progress))

    async def _request(
        self,
        messages: list[ModelMessage],
        parameters: ModelRequestParameters,
        *,
        settings: ModelSettings,
        progress: Progress,
    ) -> ModelResponse:
        given = {*self._own_settings, *settings}
        has_deadline = not _DEADLINES.isdisjoint(given)
        progress.is_streamed = self.can_stream and (progress.is_streamed or "first_event_timeout" in given)
        if progress.is_streamed:
            return await self._stream(messages, settings, parameters, progress, has_deadline=has_deadline)
        if has_deadline:
            return await model_request(
                self.model, messages, model_settings=settings, model_request_parameters=parameters, instrument=False
            )
        return await self.model.request(messages, settings, parameters)

    async def _stream(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        progress: Progress,
        *,
        has_deadline: bool,
    ) -> ModelResponse:
        answer_tools = {tool.name for tool in parameters.output_tools}
        answer_parts: set[int] = set()
        calls = StreamedCalls()
        if has_deadline:
            opening = model_request_stream(
                self.model, messages, model_settings=settings, model_request_parameters=parameters, instrument=False
            )
        else:
            opening = self.model.request_stream(messages, settings, parameters)
        async with opening as stream:
            try:
                async for event in stream:
                    progress.note_event()
                    calls.see(event)
                    if isinstance(event, PartStartEvent):
                        part = event.part
                        if isinstance(part, TextPart) or getattr(part, "tool_name", None) in answer_tools:
                            answer_parts.add(event.index)
                        piece = getattr(part, "content", None) or getattr(part, "args", None)
                    elif isinstance(event, PartDeltaEvent):
                        piece = getattr(event.delta, "content_delta", None) or getattr(event.delta, "args_delta", None)
                    else:
                        continue
                    if isinstance(piece, str):
                        progress.add(piece, is_answer=event.index in answer_parts)
            finally:
                progress.input_tokens = stream.usage.input_tokens
            response = calls.separate(stream.get())
        if self.address and _ended_early(response):
            raise Fault("transient", "the stream ended before the answer did", is_billed=True)
        return response

    def _cost(self, response: ModelResponse) -> Decimal | None:
        """By the tariff of the candidate that answered. A response may add a date to the model's name."""
        names = [each.model_name for each in self._candidates]
        answered = max((name for name in names if (response.model_name or "").startswith(name)), key=len, default=None)
        return self._tariffs[names.index(answered) if answered else 0].cost(response)


def candidates_of(model: Model) -> list[Model]:
    """The models that may serve a request to `model`, below any wrappers and fallbacks."""
    if isinstance(model, WrapperModel):
        return candidates_of(model.wrapped)
    if isinstance(model, FallbackModel):
        return [candidate for each in model.models for candidate in candidates_of(each)]
    return [model]


def _thinks(model: Model) -> bool:
    return bool(model.profile.get("thinking_always_enabled") or model.profile.get("thinking_enabled_by_default"))


def _output_limit(model: Model) -> int | None:
    if isinstance(model, DecisionModel):
        return DECISION_TOKENS
    return cast(int | None, model.profile.get("anthropic_max_output_tokens"))


def _has_thinking_budget(model: Model) -> bool:
    """Whether the `thinking` setting becomes a number of tokens."""
    return "claude" in model.model_name and not model.profile.get("anthropic_supports_adaptive_thinking")


def _stops_on_close(model: Model) -> bool:
    is_in_process = model.provider is None and model.base_url is None
    return is_in_process or billing.stops_on_close(model.system, model.base_url)


def _can_stream(model: Model) -> bool:
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream


def _retries(model: Model) -> bool:
    """Whether its SDK would retry by itself, unseen by the meter."""
    if model.provider is None or "max_retries" in model.unsupported_settings:
        return False
    return getattr(model.provider.client, "max_retries", None) != 0


def _ended_early(response: ModelResponse) -> bool:
    """A stream that a proxy closes neatly looks whole, except that the provider never said why it stopped."""
    if response.state == "suspended" or "finish_reason" in (response.provider_details or {}):
        return False
    return response.finish_reason is None or (
        response.finish_reason == "stop" and response.usage.unmeasured_requests > 0
    )
