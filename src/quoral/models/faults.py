"""Which of a provider's errors are worth another attempt, and which may have cost money."""

from pydantic_ai import exceptions as errors

from quoral.core.redaction import redact
from quoral.models.exchange import Fault

MAX_DETAIL_CHARS = 500
PROVIDER_ERRORS = (errors.ModelAPIError, errors.UnexpectedModelBehavior, errors.FallbackExceptionGroup)


def fault_of(error: Exception) -> Fault:
    if isinstance(error, errors.FallbackExceptionGroup):
        return fault_of(error.exceptions[-1])
    if not isinstance(error, errors.ModelAPIError):
        return Fault("transient", f"the exchange failed with {type(error).__name__}: {_detail(error)}", is_billed=True)
    fault = _classify(error)
    if isinstance(error, errors.ModelQuotaExceededError | errors.ModelAuthenticationError | errors.ModelNotFoundError):
        fault.kind = "barred"
    return fault


def _classify(error: errors.ModelAPIError) -> Fault:
    detail = _detail(error)
    if isinstance(error, errors.ModelHTTPError) and not error.in_stream:
        return Fault.of_status(error.status_code, detail, error.retry_after)
    if isinstance(error, errors.ModelConnectionError):
        is_sent = error.phase not in ("pool", "connect", "write")
        found = "the connection broke" if is_sent else "the server cannot be reached"
        return Fault("transient", f"{found} ({detail.rstrip('.')})", is_billed=is_sent)
    if isinstance(error, errors.ModelRequestRejectedError):
        return Fault("rejected", detail)
    if isinstance(error, errors.ModelRateLimitError):
        return Fault("throttled", detail, retry_after=error.retry_after)
    return Fault("transient", detail, retry_after=error.retry_after, is_billed=True)


def _detail(error: Exception) -> str:
    """The provider's own words where it gave any, on one line."""
    said = getattr(error, "body", None) if isinstance(error, errors.ModelHTTPError) else None
    if isinstance(said, dict):
        said = said.get("error", said)
    if isinstance(said, dict):
        said = said.get("message")
    text = said if isinstance(said, str) else getattr(error, "message", str(error))
    return " ".join(redact(text).split())[:MAX_DETAIL_CHARS]
