"""Cheaper Chat Completions streams, for when a call streams only so that it can be cancelled.

Pydantic AI spends several times the SDK's CPU on each chunk. With nobody listening, runs of plain text chunks
are joined before it sees them.
"""

from collections.abc import AsyncIterator
from copy import copy

from openai.types.chat import ChatCompletionChunk
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIStreamedResponse

from quoral.models.exchange import STREAM_IS_HEARD

MAX_JOINED_CHUNKS = 16
"""The estimate for a cancelled call may miss this many."""


class _JoiningStream(OpenAIStreamedResponse):
    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        run: list[ChatCompletionChunk] = []
        is_heard = STREAM_IS_HEARD.get()
        async for chunk in super().validate_chunks():
            is_text = not is_heard() and _is_only_text(chunk)
            if run and (not is_text or len(run) == MAX_JOINED_CHUNKS):
                yield _join(run)
                run = []
            if is_text:
                run.append(chunk)
            else:
                yield chunk
        if run:
            yield _join(run)


class _JoiningChatModel(OpenAIChatModel):
    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        return _JoiningStream


def joining(model: OpenAIChatModel) -> OpenAIChatModel:
    """A copy of `model`, on the same connections, whose streams join their text chunks."""
    twin = copy(model)
    twin.__class__ = _JoiningChatModel
    return twin


def _is_only_text(chunk: ChatCompletionChunk) -> bool:
    if chunk.usage or not chunk.choices:
        return False
    choice = chunk.choices[0]
    delta = choice.delta
    if choice.finish_reason or choice.logprobs or not delta or not isinstance(delta.content, str):
        return False
    return not (delta.tool_calls or delta.refusal or any((delta.model_extra or {}).values()))


def _join(run: list[ChatCompletionChunk]) -> ChatCompletionChunk:
    run[0].choices[0].delta.content = "".join(chunk.choices[0].delta.content or "" for chunk in run)
    return run[0]
