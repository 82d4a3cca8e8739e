"""Every error as a client sees it: in OpenAI's shape, and with no traceback or address of a store."""

import logging
import math
import time
import traceback
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, json
from starlette.responses import Response

from quoral.core import errors
from quoral.core.error_records import describe_error, message_of
from quoral.core.redaction import redact

log = logging.getLogger("quoral")

_STATUSES: tuple[tuple[type[errors.QuoralError], int], ...] = (
    (errors.NotFoundError, 404),
    (errors.ExecutionConflictError, 409),
    (errors.FlowChangedError, 409),
    (errors.PauseClosedError, 409),
    (errors.ExecutionCancelledError, 409),
    (errors.ConfigurationError, 500),
    (errors.UsageError, 400),
    (errors.BudgetExceededError, 429),
    (errors.ContextOverflowError, 400),
    (errors.ModelError, 502),
    (errors.QuorumNotReachedError, 502),
    (errors.StepTimeoutError, 504),
)
"""The first that fits counts. Any other error is a 500."""
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(Struct):
    error: ErrorDetail


class HttpError(Exception):
    """A refusal or failure, ready to be sent."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        may_retry: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body = ErrorBody(ErrorDetail(message, kind, param, code))
        # OpenAI's SDKs otherwise repeat any 409, 429 or 5xx, and each repeat would pay for a new execution.
        self.headers = {"x-should-retry": "true" if may_retry else "false", **(headers or {})}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.encode(body), status, headers, "application/json")


def invalid(message: str, param: str | None = None, code: str = "invalid_request") -> HttpError:
    return HttpError(400, code, message, param=param)


def busy(what: str) -> HttpError:
    message = f"the server has as many {what} in flight as it takes; try again shortly"
    return HttpError(429, "busy", message, may_retry=True, headers={"retry-after": "1"})


def http_error(error: BaseException, store_address: str) -> HttpError:
    """What a client is told of `error`. What it is not told is logged."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, errors.StoreError):
        log.error("a request failed: %s", describe_error(error))
        return HttpError(503, error.code, "the store failed; the server's log says why")
    if not isinstance(error, errors.QuoralError):
        log.error("a request failed: %s", redact("".join(traceback.format_exception(error))))
        return HttpError(500, "internal", "the server failed; its log says why")
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    headers = {}
    if renews_at := getattr(error, "renews_at", None):
        headers["retry-after"] = str(max(1, math.ceil(renews_at - time.time())))
    message = message_of(error)
    if isinstance(error, errors.NotFoundError):
        message = message.removesuffix(f" in {store_address}")
    return HttpError(status, error.code, message, headers=headers)
