"""Whether to make another attempt at a request, and whose fault it is if none is left.

The last question decides what becomes of a batch. `ProviderUnreachableError` stops it, since the next row would fail
too. Any other `ModelError` fails one row. A status or a wording cannot tell the two apart, so the evidence is whether
the model answers other requests: later ones of the batch, or else a probe of a few tokens, which the meter sends.
"""

import math
from dataclasses import dataclass

from quoral.core.errors import ContextOverflowError, ModelError, ProviderAccessError, ProviderUnreachableError
from quoral.core.redaction import redact
from quoral.models.exchange import Fault
from quoral.models.metering.rate_limiter import RateLimiter

MAX_BILLED_FAULTS = 3
"""Attempts that time out or are cut off cost money, so fewer of them are made."""
MAX_THROTTLES = 40
"""For one request, while others get through."""
THROTTLES_AT_THE_FRONT = 3
"""After so many, a request goes to the back of the queue, since it may be one that the provider will never take."""


@dataclass(slots=True)
class Retries:
    """The attempts at one request. `where` names the model in errors."""

    limiter: RateLimiter
    where: str
    _is_probe_answered: bool = False
    _throttles: int = 0
    _faults: int = 0
    _billed_faults: int = 0
    _adaptations: int = 0
    _round: int = 0
    _number: int = 0
    _suspect_since: float = math.inf
    """How many calls had been sent when this one began to fail. An answer to a later one shows the provider works."""

    @property
    def goes_first(self) -> bool:
        return bool(self._throttles or self._faults) and self._throttles < THROTTLES_AT_THE_FRONT

    def note_sent(self) -> None:
        self._round, self._number = self.limiter.round, self.limiter.note_sent()

    def note_answer(self) -> None:
        self.limiter.note_answer(self._number)

    def note_adapted(self) -> None:
        self._adaptations += 1

    def note_probe_answered(self) -> None:
        self._is_probe_answered = True

    def wait_after(self, fault: Fault) -> float | None:
        """Seconds to wait before the next attempt, besides the queue's pause, or `None` if there is to be none."""
        if fault.kind == "throttled":
            self._throttles += 1
            if self._throttles == THROTTLES_AT_THE_FRONT:
                self._suspect_since = self.limiter.sent
            is_worth_trying = self.limiter.note_throttle(fault, self._round) and self._throttles < MAX_THROTTLES
            return 0 if is_worth_trying and not self._is_probe_answered else None
        if not fault.may_pass:
            return None
        if not self._faults and fault.kind == "transient":
            self._suspect_since = self.limiter.sent
        self._faults += 1
        self._billed_faults += fault.is_billed
        has_more = self._faults < self.limiter.limits.attempts and self._billed_faults < MAX_BILLED_FAULTS
        return self.limiter.backoff(self._faults, fault) if has_more else None

    def is_outage(self, fault: Fault) -> bool:
        """Whether, for all that is known, `fault` would fail any request."""
        if fault.kind in ("rejected", "overflow", "garbled") or self._is_probe_answered:
            return False
        return fault.kind in ("barred", "unavailable") or self.limiter.last_answered <= self._suspect_since

    def failure(self, fault: Fault, *, is_outage: bool) -> ModelError:
        attempts = f"{self._faults} attempt{'s' * (self._faults != 1)}"
        error: type[ModelError] = ProviderUnreachableError if is_outage else ModelError
        match fault.kind:
            case "barred" if is_outage:
                error, found = ProviderAccessError, "cannot be used"
            case "rejected" | "barred":
                found = "gave no usable answer" if fault.is_billed else "rejected the request"
            case "overflow":
                error, found = ContextOverflowError, "rejected the request as too large"
            case "throttled" if is_outage:
                found = "is still over its rate limit after repeated pauses"
            case "throttled":
                found = f"answered other requests, but put this one off {self._throttles} times"
            case "garbled":
                found = f"gave no usable answer in {attempts}"
            case _:
                found = f"gave no answer in {attempts}" + ("" if is_outage else ", though it answered other requests")
        times = f"{self._adaptations} time{'s' * (self._adaptations != 1)}"
        adapted = f" (sent again {times} with another output cap or no stream)" if self._adaptations else ""
        return error(redact(f"{self.where} {found}: {fault}{adapted}"))
