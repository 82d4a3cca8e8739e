"""Reads what clients send."""

import hashlib
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from starlette.requests import Request

from quoral.core.money import Budget
from quoral.core.periods import Period
from quoral.server.errors import invalid

T = TypeVar("T")


class BudgetBody(Struct, forbid_unknown_fields=True):
    """In place of the workflow's and the server's budget. With `key`, all executions that name it share it."""

    usd: Decimal | None = None
    tokens: int | None = None
    calls: int | None = None
    key: str | None = None
    per: Period | None = None


def budget_from(body: BudgetBody | None) -> Budget | None:
    if body is None:
        return None
    try:
        return Budget(usd=body.usd, tokens=body.tokens, calls=body.calls, key=body.key, per=body.per)
    except ValueError as error:
        raise invalid(str(error), "budget") from None


async def read_body(request: Request, kind: type[T]) -> T:
    data = await request.body()
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _misfit(error) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(f"the body is not usable JSON: {error}") from None


def converted(data: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise _misfit(error) from None


def idempotent_id(request: Request, prefix: str = "") -> str | None:
    """The id of the execution that the request's `Idempotency-Key` stands for, if it has one."""
    key = request.headers.get("idempotency-key")
    return prefix + hashlib.sha256(key.encode()).hexdigest()[:32] if key else None


def _misfit(error: msgspec.ValidationError) -> Exception:
    _, has_place, place = str(error).rpartition(" - at `$.")
    return invalid(str(error)[:500], place.removesuffix("`") if has_place else None)
