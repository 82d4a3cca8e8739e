"""The only path to a model.

Each attempt takes a slot in the provider's queue, reserves its cost, keeps to the rate limits, is journalled, is sent,
and records what it used. `Allowance` sizes the attempts, and `Retries` decides whether another follows a fault.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol
from urllib.parse import urlsplit

from quoral.core.clock import Clock
from quoral.core.errors import ConfigurationError
from quoral.core.money import NO_USAGE, Usage
from quoral.core.providers import ProviderLimits
from quoral.core.redaction import redact
from quoral.core.runtime import ModelCall, StepRuntime
from quoral.flow.agents import ModelArbiter, ModelRouter
from quoral.flow.steps import Step
from quoral.models.exchange import Backend, Fault, ModelTurn, Progress, Prompt, Request, RequestTemplate
from quoral.models.metering.allowance import Allowance
from quoral.models.metering.caps import SMALLEST_CAP, Reservation
from quoral.models.metering.history import ModelHistory
from quoral.models.metering.rate_limiter import DEFAULT_CONCURRENT_CALLS, RateLimiter
from quoral.models.metering.reservations import Pools
from quoral.models.metering.retries import Retries
from quoral.models.metering.watchdog import Watchdog

MAX_COSTLY_FAILURES = 3
"""So many requests in a row that are billed and fail are an outage, even if the model would answer a probe."""
_ACCOUNT_STATUSES = (401, 402)


class _PlainText:
    name = "text"
    schema: dict[str, Any] | None = None
    is_file = False

    def write(self, value: object) -> ModelTurn:
        return ModelTurn(str(value))


_PROBE = RequestTemplate("", _PlainText(), {"max_tokens": SMALLEST_CAP})


class TurnLog(Protocol):
    """Journals one turn."""

    def sending(self, cap: int | None) -> None:
        """An attempt is about to be sent, with this output cap."""

    def answered(self, turn: ModelTurn) -> None: ...


class Meter:
    """What all the requests of one app share."""

    def __init__(self, clock: Clock, limits: Mapping[str, ProviderLimits]) -> None:
        self.clock = clock
        self.pools = Pools()
        self._outside_waits = 0
        self._limits = limits
        self._limiters: dict[tuple[str, str | None], RateLimiter] = {}
        self._histories: dict[tuple[str, str | None], ModelHistory] = {}

    async def ask(self, backend: Backend, request: Request, runtime: StepRuntime, log: TurnLog) -> ModelTurn:
        """The model's response, which goes to `log` in the same commit as its cost."""
        metered: _MeteredRequest | None = None
        async with runtime.model_call(lambda: None if metered is None else metered.outage()) as call:
            metered = _MeteredRequest(self, backend, request, call)
            try:
                return await metered.run(log)
            finally:
                metered = None  # The cycle through `call` would keep the step's values until a collection.

    @property
    def is_busy(self) -> bool:
        """Whether anything outside the event loop is being waited for."""
        return self._outside_waits > 0

    @contextmanager
    def waiting_outside(self) -> Iterator[None]:
        self._outside_waits += 1
        try:
            yield
        finally:
            self._outside_waits -= 1

    def limiter(self, backend: Backend) -> RateLimiter:
        """The queue of the backend's server. Limits may name the server or, more widely, its provider."""
        key = backend.provider, backend.address
        if key not in self._limiters:
            host = urlsplit(backend.address or "").netloc
            name = host if host in self._limits else backend.provider
            width = math.inf if backend.is_scripted else DEFAULT_CONCURRENT_CALLS
            self._limiters[key] = RateLimiter(name, self._limits.get(name, ProviderLimits()), width, self.clock)
        return self._limiters[key]

    def history(self, backend: Backend) -> ModelHistory:
        key = backend.model_id, backend.address
        if key not in self._histories:
            self._histories[key] = ModelHistory(backend)
        return self._histories[key]


class _MeteredRequest:
    """One request, through all its attempts."""

    def __init__(self, meter: Meter, backend: Backend, request: Request, call: ModelCall) -> None:
        self._conditions = conditions = call.conditions
        if any(each.limit.usd is not None for each in conditions.budgets) and backend.price(0) is None:
            raise unpriced(backend)
        self._meter = meter
        self._backend = backend
        self._request = request
        self._call = call
        self._fault: Fault | None = None
        self._progress: Progress | None = None
        """Of the attempt that is in flight."""
        self._limiter = meter.limiter(backend)
        self._history = meter.history(backend)
        self._retries = Retries(self._limiter, _where(backend))
        self._allowance = Allowance(backend, request, conditions, self._history, self._limiter.limits)

    def outage(self) -> str | None:
        """The provider's fault that this request is waiting out, with nothing heard since."""
        if self._progress is None:
            fault = self._fault or self._limiter.throttle
        else:
            fault = None if self._progress.output_bytes else self._fault
        return redact(f"{self._retries.where}: {fault}") if fault else None

    async def run(self, log: TurnLog) -> ModelTurn:
        while True:
            try:
                async with self._limiter.slot(is_retry=self._retries.goes_first):
                    outcome = await self._answer_or_wait(log)
            except Fault as fault:  # The queue has given up.
                raise self._retries.failure(fault, is_outage=True) from None
            if isinstance(outcome, ModelTurn):
                self._history.note_answer()
                return outcome
            if outcome:
                await self._meter.clock.sleep(timedelta(seconds=outcome))

    async def _answer_or_wait(self, log: TurnLog) -> ModelTurn | float:
        """The response, or the seconds to wait before the next attempt. Raises `ModelError` if there is none."""
        allowance, retries = self._allowance, self._retries
        planned = allowance.reservation()
        try:
            return await self._attempt(planned, log) or 0
        except Fault as fault:
            if allowance.adapts_to(fault, planned.cap):
                retries.note_adapted()
                return 0
            self._fault = fault if fault.may_pass and fault.kind != "garbled" else None
            if (wait := retries.wait_after(fault)) is not None:
                return wait
            if fault.may_pass and allowance.adapts_to(fault, planned.cap, is_last_resort=True):
                retries.note_adapted()
                return 0
            if retries.is_outage(fault) and await self._answers_probe(fault):
                retries.note_probe_answered()
                if fault.may_pass:
                    return 0  # The outage may have ended just now.
            if is_outage := retries.is_outage(fault):
                self._limiter.note_outage(fault)
            raise retries.failure(fault, is_outage=is_outage) from None

    async def _answers_probe(self, fault: Fault) -> bool:
        """Whether the model answers a trivial request. It is asked only where `fault` would stop a batch."""
        if fault.is_billed:
            self._history.note_costly_failure()
        is_plain_outage = fault.status in _ACCOUNT_STATUSES or self._history.costly_failures >= MAX_COSTLY_FAILURES
        if self._conditions.is_in_batch and not (is_plain_outage or self._backend.is_scripted):
            request = Request(self._request.step, self._request.context, _PROBE, [Prompt("Say OK.")])
            probe = _MeteredRequest(self._meter, self._backend, request, self._call)
            with suppress(Fault):
                await probe._attempt(probe._allowance.reservation(), None)
                return True
        return False

    async def _attempt(self, planned: Reservation, log: TurnLog | None) -> ModelTurn | None:
        """The response, or `None` if the budget's cap cut it short. Without `log`, nothing is learned from it."""
        backend, limiter, call = self._backend, self._limiter, self._call
        async with self._meter.pools.hold(call, planned, call.current_budgets() + limiter.slot_limits, limiter):
            booked = self._allowance.tokens_for_rate(planned)
            await self._keep_pace(booked)
            await backend.open()
            if log is not None:
                log.sending(planned.cap)
            await call.begin(
                account=account_of(self._request.step),
                model=backend.model_id,
                estimate=self._allowance.usage_if_lost(planned),
                provider=backend.provider,
                address=backend.address or "",
            )
            turn, usage = await self._send_and_record(planned, is_shown=log is not None)
        if log is None:
            return None
        if is_accepted := self._allowance.accepts(turn, usage, planned.cap):
            log.answered(turn)
        self._fault = None
        self._retries.note_answer()
        if (per_minute := limiter.limits.tokens_per_minute) and not planned.counts_towards_rate:
            await call.pace(f"{limiter.pool}:tokens", usage.input_tokens + usage.output_tokens - booked, per_minute)
        return turn if is_accepted else None

    async def _keep_pace(self, tokens: int) -> None:
        limiter, call, wait = self._limiter, self._call, 0.0
        if per_minute := limiter.limits.requests_per_minute:
            wait = await call.pace(f"{limiter.pool}:requests", 1, per_minute)
        if per_minute := limiter.limits.tokens_per_minute:
            wait = max(wait, await call.pace(f"{limiter.pool}:tokens", tokens, per_minute))
        if wait > 0:
            await self._meter.clock.sleep(timedelta(seconds=wait))
        await limiter.wait_out_pause()

    async def _send_and_record(self, planned: Reservation, *, is_shown: bool) -> tuple[ModelTurn, Usage]:
        call, clock, allowance = self._call, self._meter.clock, self._allowance
        is_streamed = allowance.streams(has_listeners=call.has_listeners)
        progress = self._progress = Progress(call.token if is_shown else lambda _: None, is_streamed=is_streamed)
        started = clock.time()
        self._retries.note_sent()

        def estimate(*, is_finished: bool) -> Usage:
            return allowance.unreported(planned, progress, clock.time() - started, is_finished=is_finished)

        try:
            turn, usage = await self._send(planned.cap, progress)
            allowance.check_input_was_read(usage)
        except Fault as fault:
            if progress.output_bytes:
                fault.note_output()
            billed = fault.usage or estimate(is_finished=fault.kind == "garbled") if fault.is_billed else NO_USAGE
            call.end("failed", billed)
            raise
        except Exception:
            call.end("failed", estimate(is_finished=False) if progress.output_bytes else NO_USAGE)
            raise
        except BaseException:
            call.end("cancelled", estimate(is_finished=False))
            allowance.note_cancelled(planned, progress)
            raise
        finally:
            self._progress = None
        if usage is None:
            usage = estimate(is_finished=True)
        elif progress.is_streamed:
            allowance.note_thinking(usage, progress, clock.time() - started)
        call.end("answered", usage)
        return turn, usage

    async def _send(self, cap: int | None, progress: Progress) -> tuple[ModelTurn, Usage | None]:
        if self._backend.is_scripted:
            return await self._backend.send(self._request, cap, progress)
        with self._meter.waiting_outside():
            watchdog = Watchdog(self._limiter.limits, progress, thinks=self._allowance.traits.thinks)
            async with watchdog.watch(self._retries.where, self._request.step.name):
                return await self._backend.send(self._request, cap, progress)


def unpriced(backend: Backend) -> ConfigurationError:
    return ConfigurationError(
        f"{backend.model_id} has no known price, so a budget in dollars cannot be kept. Give one with "
        f'App(prices={{"{backend.model_id}": Price(input=..., output=...)}}), or budget in tokens or calls'
    )


def _where(backend: Backend) -> str:
    is_shown = backend.address is None or backend.address.rstrip("/") in backend.model_id
    return backend.model_id if is_shown else f"{backend.model_id} at {backend.address}"


def account_of(step: Step) -> str:
    """What the calls of `step` go by in spend."""
    if isinstance(step, ModelArbiter):
        return f"arbiter:{step.name}"
    return f"router:{step.name}" if isinstance(step, ModelRouter) else step.name
