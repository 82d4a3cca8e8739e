"""From a provider's error to a `Fault`.

Pydantic AI's categories decide. The server's words are read only where one status stands for several things, and
Pydantic AI does not tell them apart.
"""

import re
from ssl import SSLCertVerificationError

from pydantic_ai import exceptions as errors

from quoral.core.redaction import redact
from quoral.models.exchange import Fault, FaultKind
from quoral.models.providers.bodies import HeadersRefused, ResponseTooLarge

MAX_DETAIL_CHARS = 500
_LEAD_CHARS = 64
PROVIDER_ERRORS = (errors.ModelAPIError, errors.UnexpectedModelBehavior, errors.FallbackExceptionGroup)

_CATEGORIES: dict[type[errors.ModelAPIError], FaultKind] = {  # A subclass comes before its base.
    errors.ModelQuotaExceededError: "barred",
    errors.ModelAuthenticationError: "barred",
    errors.ModelNotFoundError: "barred",
    errors.ModelContextWindowExceededError: "overflow",
    errors.ModelRequestRejectedError: "rejected",
    errors.ModelRateLimitError: "throttled",
    errors.ModelUnavailableError: "unavailable",
}
_WORDINGS: dict[FaultKind, tuple[str, ...]] = {
    "overflow": (
        "request too large",  # OpenAI's 429 and Groq's 413, for more tokens than a whole minute allows
        "exceeds the available context size",  # llama.cpp
        "exceeds the context (length|window)",  # Ollama, OpenAI Responses
        "longer than the (maximum model|model's context) length",  # vLLM, SGLang
        "ContextWindowExceededError",  # LiteLLM
        "(prompt|input) is too long",  # Anthropic and Bedrock, behind a gateway
    ),
    "barred": (
        "(invalid|incorrect) api key|api key not valid",  # xAI and Gemini send a 400
        "invalid model name|not a valid model id|model identifier is invalid",  # LiteLLM, OpenRouter, Bedrock
        "^invalid model:|^model not exist|has been decommissioned",  # Mistral, DeepSeek, Groq
        "budget has been exceeded|credit balance is too low",  # LiteLLM, Anthropic behind a gateway
    ),
    "garbled": (
        "(error parsing|failed to parse) (tool call|input at pos)",  # Ollama, llama.cpp
        "model produced invalid (content|sequence)",  # OpenAI, Bedrock
    ),
    "rejected": (
        "no endpoints found that (support|can handle)",  # OpenRouter's 404 for an image or a parameter
        "(item|previous response) with id .* not found|no such file object",  # OpenAI's 404s for a reference
        "request blocked|violated guardrail",  # A 403 for this request's content
    ),
}
_PATTERNS = {kind: re.compile("|".join(wordings), re.IGNORECASE) for kind, wordings in _WORDINGS.items()}
_LIMIT_AND_REQUEST = re.compile(r"Limit:? (\d{1,15}),(?: Used:? \d+,)? Requested:? ~?(\d{1,15})")


def fault_of(error: Exception) -> Fault:
    if isinstance(error, errors.FallbackExceptionGroup):
        # A model that may yet answer counts for more than one that never will.
        faults = [fault_of(each) for each in reversed(error.exceptions)]
        return min(faults, key=lambda fault: (not fault.may_pass, fault.kind == "barred"))
    if (too_large := _cause(error, ResponseTooLarge)) is not None:
        return Fault("rejected", str(too_large), is_billed=True)
    if (refused := _cause(error, HeadersRefused)) is not None:  # Each further call would be billed and lost too.
        return Fault("barred", str(refused), is_billed=True)
    detail = _detail(error)
    if not isinstance(error, errors.ModelAPIError):
        return Fault("transient", f"the exchange failed with {type(error).__name__}: {detail}", is_billed=True)
    if isinstance(error, errors.ModelHTTPError):
        fault = Fault.of_status(error.status_code, detail, error.retry_after)
    elif isinstance(error, errors.ModelConnectionError):
        if error.phase in ("pool", "connect", "write"):
            detail = str(_cause(error, SSLCertVerificationError) or detail)
            return Fault("unavailable", f"the server cannot be reached ({detail.rstrip('.')})")
        return Fault("transient", f"the connection broke ({detail.rstrip('.')})", is_billed=True)
    else:
        fault = Fault("transient", detail, retry_after=error.retry_after, is_billed=_category(error) is None)
    if fault.kind != "overflow":
        fault.kind = _worded(detail) or _category(error) or fault.kind
    fault.is_billed |= fault.kind == "garbled"
    return fault


def _category(error: errors.ModelAPIError) -> FaultKind | None:
    return next((kind for category, kind in _CATEGORIES.items() if isinstance(error, category)), None)


def _worded(detail: str) -> FaultKind | None:
    if (tokens := _LIMIT_AND_REQUEST.search(detail)) and 0 < int(tokens[1]) < int(tokens[2]):
        return "overflow"
    for kind, pattern in _PATTERNS.items():
        # Further on, a message may quote the prompt, and one row's text must not stop a batch.
        if (found := pattern.search(detail)) and (kind != "barred" or found.start() < _LEAD_CHARS):
            return kind
    return None


def _cause(error: BaseException | None, kind: type[Exception]) -> BaseException | None:
    while error is not None and not isinstance(error, kind):
        error = error.__cause__
    return error


def _detail(error: Exception) -> str:
    """The provider's own words where it gave any, on one line."""
    said = error.body if isinstance(error, errors.ModelHTTPError) else None
    if isinstance(said, dict):
        said = said.get("error") or said.get("Error") or said
    if isinstance(said, dict):
        said = said.get("message") or said.get("Message")
    text = said if isinstance(said, str) else getattr(error, "message", str(error))
    return " ".join(redact(text).split())[:MAX_DETAIL_CHARS]
