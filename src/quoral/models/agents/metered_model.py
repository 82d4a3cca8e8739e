"""A Pydantic AI model whose requests Quoral answers."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import ModelMessage, ModelResponse, ModelSettings, RunContext
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

Respond = Callable[[Model, list[ModelMessage], ModelSettings | None, ModelRequestParameters], Awaitable[ModelResponse]]


class MeteredModel(WrapperModel):
    def __init__(self, wrapped: Model, respond: Respond) -> None:
        super().__init__(wrapped)
        self._respond = respond

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        return await self._respond(self.wrapped, messages, model_settings, model_request_parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=model_request_parameters, replay_events=True)


def is_metered(model: Model) -> bool:
    return isinstance(model, MeteredModel) or (isinstance(model, WrapperModel) and is_metered(model.wrapped))
