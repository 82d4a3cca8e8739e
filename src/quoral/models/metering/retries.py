"""Why an attempt at a request failed, whether to make another, and whose fault it is if none is left.

The last question decides what becomes of a batch. `ProviderUnreachableError` stops it, since the next row would fail
too. Any other `ModelError` fails one row.
"""

import math
from dataclasses import dataclass
from typing import Literal

from quoral.core.errors import ContextOverflowError, ModelError, ProviderAccessError, ProviderUnreachableError
from quoral.core.redaction import redact
from quoral.models.metering.rate_limiter import RateLimiter

MAX_BILLED_FAULTS = 3
"""Attempts that time out or are cut off cost money, so fewer of them are made."""
MAX_THROTTLES = 40
"""For one request, while others get through."""
THROTTLES_AT_THE_FRONT = 3
"""After so many, a request goes to the back of the queue, since it may be one that the provider will never take."""

FaultKind = Literal["throttled", "unavailable", "transient", "garbled", "rejected", "overflow", "barred"]
"""
| Kind        | Example                     | Tried again | In the end                                           |
| throttled   | 429                         | yes         | an outage, unless later requests were answered       |
| unavailable | 529, a refused connection   | yes         | an outage                                            |
| transient   | 500, a timeout              | yes         | an outage, unless later requests were answered       |
| garbled     | a malformed function call   | yes         | this request fails                                   |
| rejected    | 400                         | no          | this request fails                                   |
| overflow    | more than the context holds | no          | this request fails, and its conversation is given up |
| barred      | a bad key                   | no          | no request can work                                  |
"""
_KINDS: dict[int, FaultKind] = {
    **dict.fromkeys((401, 402, 403, 404), "barred"),
    **dict.fromkeys((408, 409, 424), "transient"),
    **dict.fromkeys((498, 502, 503, 529), "unavailable"),  # Groq's flex tier sends 498 when it is full.
    413: "overflow",
    429: "throttled",
}


class Fault(Exception):
    """An attempt failed."""

    def __init__(
        self, kind: FaultKind, message: str, *, retry_after: float | None = None, is_billed: bool = False
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.is_billed = is_billed

    @property
    def may_pass(self) -> bool:
        """Whether the same request may work if it is sent again."""
        return self.kind in ("throttled", "unavailable", "transient", "garbled")

    @classmethod
    def of_status(cls, status: int, detail: str, retry_after: float | None) -> "Fault":
        kind = _KINDS.get(status, "transient" if status >= 500 else "rejected")
        return cls(kind, f"HTTP {status}: {detail}" if detail else f"HTTP {status}", retry_after=retry_after)


@dataclass(slots=True)
class Retries:
    """The attempts at one request. `where` names the model in errors."""

    gate: RateLimiter
    where: str
    _throttles: int = 0
    _faults: int = 0
    _billed_faults: int = 0
    _round: int = 0
    _number: int = 0
    _suspect_since: float = math.inf
    """How many calls had been sent when this one began to fail. An answer to a later one shows the provider works."""

    async def enter(self) -> None:
        """Take a place in the queue, which `gate.leave` gives back. Raises `ModelError` if the queue gives up."""
        is_retry = bool(self._throttles or self._faults) and self._throttles < THROTTLES_AT_THE_FRONT
        if (refusal := await self.gate.enter(is_retry=is_retry)) is not None:
            raise self._failure(Fault("throttled", str(refusal)), is_alone=False)

    def note_sent(self) -> None:
        self._round, self._number = self.gate.round, self.gate.note_sent()

    def note_answer(self) -> None:
        self.gate.note_answer(self._number)

    def wait_after(self, fault: Fault) -> float:
        """Seconds to wait before the next attempt, besides the queue's pause. Raises `ModelError` if there is none."""
        if fault.kind == "throttled":
            self._throttles += 1
            if self._throttles == THROTTLES_AT_THE_FRONT:
                self._suspect_since = self.gate.sent
            if self.gate.note_throttle(fault, self._round) and self._throttles < MAX_THROTTLES:
                return 0
        elif fault.may_pass:
            if not self._faults:
                self._suspect_since = self.gate.sent
            self._faults += 1
            self._billed_faults += fault.is_billed
            if self._faults < self.gate.limits.attempts and self._billed_faults < MAX_BILLED_FAULTS:
                return self.gate.backoff(self._faults, fault)
        raise self._failure(fault, is_alone=self.gate.last_answered > self._suspect_since) from None

    def _failure(self, fault: Fault, *, is_alone: bool) -> ModelError:
        attempts = f"{self._faults} attempt{'s' * (self._faults != 1)}"
        error: type[ModelError]
        match fault.kind:
            case "rejected":
                error, found = ModelError, "gave no usable answer" if fault.is_billed else "rejected the request"
            case "overflow":
                error, found = ContextOverflowError, "rejected the request as too large"
            case "barred":
                error, found = ProviderAccessError, "cannot be used"
            case "throttled" if is_alone:
                error, found = ModelError, f"answered other requests, but put this one off {self._throttles} times"
            case "throttled":
                error, found = ProviderUnreachableError, "is still over its rate limit after repeated pauses"
            case "garbled":
                error, found = ModelError, f"gave no usable answer in {attempts}"
            case "transient" if is_alone:
                error, found = ModelError, f"answered other requests, but gave this one no answer in {attempts}"
            case _:
                error, found = ProviderUnreachableError, f"gave no answer in {attempts}"
        return error(redact(f"{self.where} {found}: {fault}"))
