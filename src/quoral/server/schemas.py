"""The bodies and parameters of the routes for executions and pauses, as the OpenAPI document names them."""

from decimal import Decimal
from typing import Annotated, Any

from fastapi import Query
from msgspec import Raw, Struct

from quoral.core.history import ChatMessage
from quoral.core.statuses import ExecutionStatus
from quoral.results.pauses import Pause
from quoral.server.bodies import BudgetBody, TagValue
from quoral.server.presenting import ListedExecution

PageSize = Annotated[int, Query(ge=1, le=1000)]
TagFilter = Annotated[list[str] | None, Query(description="NAME=VALUE. With several, all must match.")]


class StartBody(Struct, forbid_unknown_fields=True):
    """An `id` that exists joins that execution. With `wait`, the response comes once it has ended or paused."""

    input: Raw
    id: str | None = None
    wait: bool = False
    retry: bool = False
    tags: dict[str, TagValue] | None = None
    thread: str | None = None
    budget: BudgetBody | None = None
    history: list[ChatMessage] | None = None


class AnswerBody(Struct, forbid_unknown_fields=True):
    """The `answer` must meet the pause's `schema`."""

    answer: Any


class SpendBody(Struct):
    usd: Decimal | None
    is_estimated: bool
    calls: int
    reused_calls: int
    tokens: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class FailureBody(Struct):
    type: str
    message: str


class ExecutionBody(Struct):
    """The `output` is null unless the status is `finished`."""

    id: str
    workflow: str
    status: ExecutionStatus
    finish: str | None
    output: Any
    error: FailureBody | None
    tags: dict[str, str]
    pauses: list[Pause]
    spend: SpendBody


class ExecutionPage(Struct):
    data: list[ListedExecution]
    next: str | None


class PausePage(Struct):
    data: list[Pause]
    next: str | None
