"""A Pydantic AI model as a backend: one attempt at one request, streamed or not."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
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
    TextPartDelta,
)
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.decision import DecisionModel
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP

from quoral.core.errors import ConfigurationError
from quoral.core.money import Usage
from quoral.core.providers import Price
from quoral.core.redaction import redact
from quoral.models.exchange import Backend, Fault, ModelTurn, Progress, Request, RequestTemplate, RequestTraits
from quoral.models.metering import billing
from quoral.models.providers.candidates import IS_CAP_CHOSEN, candidates_of, is_openai, metered
from quoral.models.providers.deltas import DeltaJoiner, joining_deltas
from quoral.models.providers.faults import PROVIDER_ERRORS, fault_of
from quoral.models.providers.passed_over import whole_usage, with_passed_over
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
_PREMIUM_SETTINGS = ("tier", "speed", "cache", "geo", "extra_body")
_NO_THINKING = (False, "none", {"type": "disabled"})
_DEADLINES = frozenset({"request_timeout", "first_event_timeout"})
"""Pydantic AI enforces these around a model's request, not inside it."""


class ProviderBackend(Backend):
    def __init__(self, model: Model, name: str, prices: Mapping[str, Price], clients: Sequence[AsyncClient]) -> None:
        self._clients = clients
        """Those that were built for this model, which its provider does not close."""
        self._given = model
        """Kept, because backends are found by its id."""
        self.model = metered(model)
        self.model_id = name
        self._candidates = candidates = candidates_of(self.model)
        first = candidates[0]
        self.provider = first.system
        self.address = first.base_url and redact(first.base_url)
        self._thinks_by_default = any(map(_thinks, candidates))
        self.context_window = _largest([each.context_window for each in candidates])
        self._names = " ".join(each.model_name for each in candidates)
        self._own_settings = {key: value for each in candidates for key, value in (each.settings or {}).items()}
        self._price_lists = [
            PriceList(each, own_price(prices, name, each.model_id, each.model_name)) for each in candidates
        ]
        self.can_stream = all(map(_can_stream, candidates))
        self.has_fallbacks, self.candidate_count = len(candidates) > 1, len(candidates)
        self.stops_on_close = all(_stops_on_close(each) for each in candidates)
        self.counts_cap = any(billing.counts_cap(each.system, each.base_url) for each in candidates)
        self.output_limit = _largest([_output_limit(each) for each in candidates])
        self.longest_output = _largest([_longest_output(each) for each in candidates])
        self._no_retries = {"max_retries": 0} if any(map(_retries, candidates)) else {}
        self._preparer = Preparer(self.model, candidates)
        self._is_open = False
        self._opening = asyncio.Lock()

    def price(self, input_tokens: int, *, is_premium: bool = False) -> Price | None:
        prices = [each.price(input_tokens, is_premium=is_premium) for each in self._price_lists]
        return prices[0] if len(prices) == 1 else dearest_of(prices)

    def traits(self, request: Request) -> RequestTraits:
        settings, body = self._merged(request.template.settings)
        for name, value in {**settings, **body}.items():
            if value and name.endswith("background"):
                raise ConfigurationError(
                    f"{self.model_id} has the setting {name!r}, but a response that runs in the background goes on, "
                    "and is billed, after its call is cancelled or lost. Remove it; for a slow model, raise "
                    "ProviderLimits(timeout=...)"
                )
        thinking = [value not in _NO_THINKING for name, value in settings.items() if name.endswith(_THINKING_SETTINGS)]
        thinking_budget = billing.thinking_budget(settings)
        if not thinking_budget and "thinking" in settings and any(map(_has_thinking_budget, self._candidates)):
            thinking_budget = ANTHROPIC_THINKING_BUDGET_MAP.get(settings["thinking"], 0)
        native_tools = request.native[1].native_tools if request.native else ()
        uses = billing.tool_uses(settings, body, native_tools) or billing.own_tool_uses(self._names)
        has_endless_tools = uses > 0 and any(is_openai(each, "OpenAIResponsesModel") for each in self._candidates)
        return RequestTraits(
            max_tokens=settings.get("max_tokens"),
            thinks=any(thinking) if thinking else self._thinks_by_default,
            thinking_budget=thinking_budget,
            is_open_ended=billing.adds_input(self._names, settings, body),
            tool_uses=uses,
            is_premium=any(word in name for name in settings for word in _PREMIUM_SETTINGS),
            budget_problem=billing.budget_problem(body, has_endless_tools=has_endless_tools),
        )

    def _merged(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """The model's own settings under `given`, and the fields that they put into the request as they are."""
        settings = {**self._own_settings, **given}
        body = settings.get("extra_body")
        return settings, body if isinstance(body, Mapping) else {}

    def framing(self, request: Request) -> bytes:
        return self._preparer.framing(request)

    def added_tokens(self, template: RequestTemplate) -> int:
        # The schema may be sent twice: as the format, and in the instructions.
        is_explained = template.tools or template.schema_bytes
        return TEMPLATE_TOKENS + (SCHEMA_PROMPT_TOKENS + template.schema_bytes if is_explained else 0)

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
        settings = cast(ModelSettings, {**request.template.settings, **self._no_retries})
        merged, body = self._merged(settings)
        IS_CAP_CHOSEN.set(cap is not None and not merged.get("max_tokens"))
        if cap is not None and self.cap_field:
            settings.pop("max_tokens", None)
            settings["extra_body"] = {**body, self.cap_field: cap}
        elif cap is not None:
            settings["max_tokens"] = cap
        try:
            response = await self._respond(request, settings, progress)
        except PROVIDER_ERRORS as error:
            raise with_passed_over(fault_of(error), error, self._usage) from None
        except UserError as error:  # Such as a kind of file that this model cannot read.
            raise Fault("rejected", error.message) from None
        except (TypeError, AttributeError, LookupError) as error:
            if self.address is None:
                raise
            # The SDKs do not validate responses, so JSON of the wrong shape fails wherever it is first used.
            raise fault_of(error) from None
        usage = whole_usage(response, self._usage)
        try:
            turn = read_reply(response, request)
        except Fault as fault:
            if usage is not None:
                fault.note_usage(usage)
            raise
        if usage is None and not progress.output_bytes:
            progress.add(turn.text + "".join(call.arguments for call in turn.calls), is_answer=False)
        return turn, usage

    def _usage(self, response: ModelResponse) -> Usage | None:
        used = response.usage
        if (reasoning := used.details.get("reasoning_tokens", 0)) > used.output_tokens > 0:
            used.output_tokens += reasoning  # A part cannot exceed the whole, so this server counts them apart.
        if used.unmeasured_requests or not (used.input_tokens or used.output_tokens):
            return None
        return Usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, self._cost(response))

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
        # Pydantic AI's direct calls cost more than the model's own methods, and only they enforce its deadlines.
        direct: dict[str, Any] = {
            "model_settings": settings,
            "model_request_parameters": parameters,
            "instrument": False,
        }
        if progress.is_streamed:
            opening = (
                model_request_stream(self.model, messages, **direct)
                if has_deadline
                else self.model.request_stream(messages, settings, parameters)
            )
            with joining_deltas(partial(_hear_early, progress)) as joiner:
                response = await self._read_stream(opening, parameters, progress, joiner)
        elif has_deadline:
            response = await model_request(self.model, messages, **direct)
        else:
            response = await self.model.request(messages, settings, parameters)
        # Anthropic's model streams a long request without being asked to.
        if self.address and (progress.is_streamed or response.provider_name == "anthropic") and _ended_early(response):
            raise Fault("transient", "the stream ended before the answer did", is_billed=True)
        return response

    async def _read_stream(
        self,
        opening: AbstractAsyncContextManager[StreamedResponse],
        parameters: ModelRequestParameters,
        progress: Progress,
        joiner: DeltaJoiner,
    ) -> ModelResponse:
        answer_tools = {tool.name for tool in parameters.output_tools}
        answer_parts: set[int] = set()
        calls = StreamedCalls()
        async with opening as stream:
            try:
                async for event in stream:
                    progress.note_event()
                    calls.see(event)
                    if isinstance(event, PartStartEvent):
                        part = event.part
                        is_text = isinstance(part, TextPart)
                        if is_text or getattr(part, "tool_name", None) in answer_tools:
                            answer_parts.add(event.index)
                        piece = getattr(part, "content", None) or getattr(part, "args", None)
                    elif isinstance(event, PartDeltaEvent):
                        is_text = isinstance(event.delta, TextPartDelta)
                        piece = getattr(event.delta, "content_delta", None) or getattr(event.delta, "args_delta", None)
                    else:
                        continue
                    if isinstance(piece, str):
                        for token in joiner.pieces_of(piece, is_answer_text=is_text):
                            progress.add(token, is_answer=event.index in answer_parts)
            finally:
                progress.input_tokens = stream.usage.input_tokens
            return calls.separate(stream.get())

    def _cost(self, response: ModelResponse) -> Decimal | None:
        """By the prices of the candidate that answered. A response may add a date to the model's name."""
        names = [each.model_name for each in self._candidates]
        answered = max((name for name in names if (response.model_name or "").startswith(name)), key=len, default=None)
        return self._price_lists[names.index(answered) if answered else 0].cost(response)


def _hear_early(progress: Progress, text: str) -> None:
    progress.note_event()
    with suppress(Fault):  # This runs inside the SDK. The next event that Pydantic AI reads raises it again.
        progress.add(text)


def _largest(sizes: Sequence[int | None]) -> int | None:
    """`None` if any is unknown."""
    return max(filter(None, sizes)) if all(sizes) else None


def _longest_output(model: Model) -> int | None:
    """Ollama goes on writing past the context window."""
    return None if model.system == "ollama" else _output_limit(model) or model.context_window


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
    functions = sys.modules.get("pydantic_ai.models.function")  # Only a program that uses it pays for its import.
    if functions and isinstance(model, functions.FunctionModel):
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
