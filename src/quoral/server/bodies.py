"""Reads what clients send."""

import hashlib
from decimal import Decimal
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request

from quoral.core.errors import UsageError
from quoral.core.money import Budget
from quoral.core.periods import Period
from quoral.core.tags import checked_tags
from quoral.server.errors import invalid

T = TypeVar("T")
TagValue = Annotated[Any, Meta(extra_json_schema={"type": "string"})]
"""Checked by `tags_from`, whose error can name the tag."""


class BudgetBody(Struct, forbid_unknown_fields=True):
    """In place of the workflow's and the server's budget of its kind. All executions that name a `key` share it."""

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


def tags_from(**given: dict[str, Any] | None) -> dict[str, str]:
    """The tags of several parameters together. Raises `HttpError`, which names the parameter."""
    merged: dict[str, str] = {}
    for param, tags in given.items():
        for name, value in (tags or {}).items():
            if merged.setdefault(name, value) != value:
                raise invalid(f"{param} gives the tag {name[:80]!r} a second value", param)
        try:
            checked_tags(merged)
        except (TypeError, UsageError) as error:
            raise invalid(f"{param}: {error}"[:500], param) from None
    return merged


async def refuse_unknown_query(request: Request) -> None:
    """A filter that was misspelt, or given twice, would otherwise list what the client meant to leave out."""
    known = {field.alias for field in request.scope["route"].dependant.query_params}
    for name in request.query_params:
        if name not in known:
            takes = ", ".join(sorted(known)) or "none"
            raise invalid(f"{name[:80]!r} is no query parameter of this route, which takes {takes}", name[:80])
        values = request.query_params.getlist(name)
        if not all(values) or (name != "tag" and len(values) > 1):
            raise invalid(f"{name} takes one value, which is not empty", name)


async def read_body(request: Request, kind: type[T]) -> T:
    data = await request.body()
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _invalid_body(error) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(f"the body is not usable JSON: {error}") from None


def converted(data: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise _invalid_body(error) from None


def idempotent_id(request: Request, prefix: str = "") -> str | None:
    """The id of the execution that the request's `Idempotency-Key` stands for, if it has one."""
    key = request.headers.get("idempotency-key")
    return prefix + hashlib.sha256(key.encode()).hexdigest()[:32] if key else None


def _invalid_body(error: msgspec.ValidationError) -> Exception:
    _, has_place, place = str(error).rpartition(" - at `$.")
    return invalid(str(error)[:500], place.removesuffix("`") if has_place else None)
