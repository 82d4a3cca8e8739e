"""The replies of the OpenAI-compatible routes."""

from typing import Literal

from msgspec import Struct


class ModelBody(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "quoral"


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelBody]


class ReplyMessage(Struct, kw_only=True):
    role: Literal["assistant"] = "assistant"
    content: str
    refusal: None = None


class ReplyChoice(Struct, kw_only=True):
    index: int = 0
    message: ReplyMessage
    logprobs: None = None
    finish_reason: Literal["stop"] = "stop"


class PromptDetails(Struct):
    cached_tokens: int


class ReplyUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class ChatCompletion(Struct, kw_only=True):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[ReplyChoice]
    usage: ReplyUsage
