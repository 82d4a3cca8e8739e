"""Chat Completions with less CPU for each call. What goes over the wire is unchanged.

Pydantic AI spends several times the SDK's CPU on each chunk of a stream, so while nobody listens, plain chunks are
joined before it sees them. The SDK walks every request by its type hints to rename fields, at a cost that grows
with the conversation, although Pydantic AI's requests need no renaming.

Both are done on clients that Quoral builds, through the SDK's public `post` and `AsyncStream`.
"""

from collections.abc import AsyncIterator
from typing import Any, cast

from openai import AsyncOpenAI, AsyncStream, NotGiven, Omit, RequestOptions
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from quoral.models.exchange import STREAM_IS_HEARD

MAX_JOINED_CHUNKS = 16
"""The estimate for a cancelled call may miss this many."""
_OPTIONS = {"extra_headers": "headers", "extra_query": "params", "extra_body": "extra_json", "timeout": "timeout"}


class _JoiningStream(AsyncStream[ChatCompletionChunk]):
    async def __aiter__(self) -> AsyncIterator[ChatCompletionChunk]:
        is_heard = STREAM_IS_HEARD.get(lambda: True)
        held, count = None, 0
        try:
            async for chunk in super().__aiter__():
                is_plain = not is_heard() and _is_plain(chunk)
                if held is not None:
                    if is_plain and count < MAX_JOINED_CHUNKS and _continues(held, chunk):
                        _absorb(held, chunk)
                        count += 1
                        continue
                    yield held
                held, count = (chunk if is_plain and chunk.choices else None), 1
                if held is None:
                    yield chunk
        except Exception:
            if held is not None:  # It is billed, however the stream ends.
                yield held
            raise
        if held is not None:
            yield held


def post_as_given(client: AsyncOpenAI) -> None:
    """Make a client of Quoral's own send each chat request as it is handed over."""

    async def create(**fields: Any) -> Any:
        body = {name: value for name, value in fields.items() if not isinstance(value, Omit | NotGiven)}
        given = {option: body.pop(field) for field, option in _OPTIONS.items() if field in body}
        return await client.post(
            "/chat/completions",
            body=body,
            options=cast(RequestOptions, {**given, "security": {"bearer_auth": True}}),
            cast_to=ChatCompletion,
            stream=bool(body.get("stream")),
            stream_cls=_JoiningStream,
        )

    vars(client.chat.completions)["create"] = create


def _is_plain(chunk: ChatCompletionChunk) -> bool:
    """Whether it holds nothing but text, the reason for stopping, or usage."""
    if chunk.moderation or (chunk.usage is not None and chunk.model_extra):
        return False
    if not chunk.choices:
        return chunk.usage is not None
    choice = chunk.choices[0]
    delta = choice.delta
    if not delta or choice.logprobs or choice.model_extra or not isinstance(delta.content, str | None):
        return False
    if delta.content and delta.content.isspace():  # Before some models' answers, such a chunk is dropped.
        return False
    return not (delta.tool_calls or delta.refusal or any((delta.model_extra or {}).values()))


def _continues(held: ChatCompletionChunk, chunk: ChatCompletionChunk) -> bool:
    """The model and the tier set the price, so a change in either must be seen."""
    return held.usage is None and (chunk.model, chunk.service_tier) == (held.model, held.service_tier)


def _absorb(held: ChatCompletionChunk, chunk: ChatCompletionChunk) -> None:
    if chunk.usage is not None:
        held.usage = chunk.usage
    if chunk.choices:
        kept, added = held.choices[0], chunk.choices[0]
        if added.delta.content:
            kept.delta.content = (kept.delta.content or "") + added.delta.content
        if added.finish_reason:
            kept.finish_reason = added.finish_reason
