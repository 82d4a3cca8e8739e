"""The one way to a model. Each attempt queues, reserves, keeps pace, is journalled, sent and settled."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from decimal import Decimal
from urllib.parse import urlsplit

from quoral.core.clock import Clock
from quoral.core.errors import ConfigurationError
from quoral.core.money import Usage
from quoral.core.providers import ProviderLimits
from quoral.core.runtime import StepRuntime
from quoral.flow.agents import ModelArbiter, ModelRouter
from quoral.flow.steps import Step
from quoral.models.exchange import Backend, ModelTurn, Progress, Request
from quoral.models.metering.allowance import Allowance, ModelHistory
from quoral.models.metering.caps import Bid
from quoral.models.metering.rate_limiter import DEFAULT_CONCURRENT_CALLS, RateLimiter
from quoral.models.metering.reservations import Reservations
from quoral.models.metering.retries import Fault, Retries
from quoral.models.metering.watchdog import Watchdog

_FREE = Usage(usd=Decimal(0))


class Meter:
    """What all the requests of one app share."""

    def __init__(self, clock: Clock, limits: Mapping[str, ProviderLimits]) -> None:
        self.clock = clock
        self.reservations = Reservations()
        self.busy = 0
        """How many things outside the event loop are being waited for."""
        self._limits = limits
        self._gates: dict[tuple[str, str | None], RateLimiter] = {}
        self._histories: dict[tuple[str, str | None], ModelHistory] = {}

    async def ask(
        self, backend: Backend, request: Request, runtime: StepRuntime, keep: Callable[[ModelTurn], None]
    ) -> ModelTurn:
        """The model's response. `keep` journals it, in the same commit as its cost."""
        return await _Call(self, backend, request, runtime, keep).run()

    @contextmanager
    def waiting_outside(self) -> Iterator[None]:
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1

    def gate(self, backend: Backend) -> RateLimiter:
        """The queue of the backend's server. Limits may name the server or, more widely, its provider."""
        key = backend.provider, backend.address
        if key not in self._gates:
            host = urlsplit(backend.address or "").netloc
            name = host if host in self._limits else backend.provider
            width = math.inf if backend.is_scripted else DEFAULT_CONCURRENT_CALLS
            self._gates[key] = RateLimiter(name, self._limits.get(name, ProviderLimits()), width, self.clock)
        return self._gates[key]

    def history(self, backend: Backend) -> ModelHistory:
        key = backend.model_id, backend.address
        if key not in self._histories:
            self._histories[key] = ModelHistory(backend)
        return self._histories[key]


class _Call:
    """One request, through all its attempts."""

    def __init__(
        self, meter: Meter, backend: Backend, request: Request, runtime: StepRuntime, keep: Callable[[ModelTurn], None]
    ) -> None:
        backend.check(request.brief.settings)
        if any(line.limit.usd is not None for line in runtime.budgets) and backend.price(0) is None:
            raise unpriced(backend)
        self._meter = meter
        self._backend = backend
        self._request = request
        self._runtime = runtime
        self._keep = keep
        self._gate = meter.gate(backend)
        self._retries = Retries(self._gate, _where(backend))
        self._allowance = Allowance(backend, request, runtime, meter.history(backend), self._gate.limits)

    async def run(self) -> ModelTurn:
        while True:
            await self._retries.enter()
            wait = 0.0
            try:
                bid = self._allowance.bid()
                if (turn := await self._attempt(bid)) is not None:
                    return turn
            except Fault as fault:
                if not self._allowance.adapts_to(fault, bid):
                    wait = self._retries.wait_after(fault)
            finally:
                self._gate.leave()
            if wait:
                await self._meter.clock.sleep(timedelta(seconds=wait))

    async def _attempt(self, bid: Bid) -> ModelTurn | None:
        """The response, or `None` if the budget's cap cut it short."""
        runtime, gate = self._runtime, self._gate
        key = runtime.new_key()
        lines = runtime.budgets + gate.lines
        async with self._meter.reservations.hold(key, bid, lines, runtime) if lines else nullcontext():
            booked = await self._begin(key, bid)
            turn, usage = await self._send_and_settle(key, bid)
        self._retries.note_answer()
        if (per_minute := gate.limits.tokens_per_minute) and not bid.counts_towards_rate:
            await runtime.pace(f"{gate.pool}:tokens", usage.input_tokens + usage.output_tokens - booked, per_minute)
        return turn

    async def _begin(self, key: str, bid: Bid) -> int:
        """Keep pace and journal the call. Gives the tokens that were booked on the provider's rate."""
        runtime, backend = self._runtime, self._backend
        booked = self._allowance.tokens_for_rate(bid)
        await self._keep_pace(booked)
        await backend.open()
        runtime.begin_call(
            key,
            account=_account(self._request.step),
            model=bid.model,
            estimate=self._allowance.cost_if_lost(bid),
            provider=backend.provider,
            address=backend.address or "",
        )
        try:
            await runtime.durable()
        except BaseException:
            runtime.end_call(key, "cancelled", _FREE)
            raise
        return booked

    async def _keep_pace(self, tokens: int) -> None:
        gate, wait = self._gate, 0.0
        if per_minute := gate.limits.requests_per_minute:
            wait = await self._runtime.pace(f"{gate.pool}:requests", 1, per_minute)
        if per_minute := gate.limits.tokens_per_minute:
            wait = max(wait, await self._runtime.pace(f"{gate.pool}:tokens", tokens, per_minute))
        if wait > 0:
            await self._meter.clock.sleep(timedelta(seconds=wait))
        await gate.wait_out_pause()

    async def _send_and_settle(self, key: str, bid: Bid) -> tuple[ModelTurn | None, Usage]:
        runtime, clock, allowance = self._runtime, self._meter.clock, self._allowance
        # A call that is cut off can only be charged by what arrived if it was streamed.
        may_be_cut_off = runtime.may_be_cancelled or self._request.step.timeout is not None or allowance.is_capped
        progress = Progress(lambda text: runtime.token(text, key), is_streamed=may_be_cut_off or runtime.has_listeners)
        started = clock.time()
        self._retries.note_sent()

        def estimate(*, is_finished: bool) -> Usage:
            return allowance.unreported(bid, progress, clock.time() - started, is_finished=is_finished)

        try:
            turn, usage = await self._send(bid, progress)
        except Fault as fault:
            fault.is_billed = fault.is_billed or bool(progress.output_bytes)
            runtime.end_call(key, "failed", estimate(is_finished=fault.kind == "garbled") if fault.is_billed else _FREE)
            raise
        except Exception:
            runtime.end_call(key, "failed", estimate(is_finished=False) if progress.output_bytes else _FREE)
            raise
        except BaseException:
            runtime.end_call(key, "cancelled", estimate(is_finished=False))
            allowance.note_cancelled(bid, progress)
            raise
        usage = usage or estimate(is_finished=True)
        runtime.end_call(key, "answered", usage)
        if not allowance.accepts(turn, usage, bid):
            return None, usage
        self._keep(turn)
        return turn, usage

    async def _send(self, bid: Bid, progress: Progress) -> tuple[ModelTurn, Usage | None]:
        if self._backend.is_scripted:
            return await self._backend.send(self._request, bid.cap, progress)
        with self._meter.waiting_outside():
            watchdog = Watchdog(self._gate.limits, progress, thinks=bid.thinks)
            async with watchdog.watch(self._retries.where, self._request.step.name):
                return await self._backend.send(self._request, bid.cap, progress)


def unpriced(backend: Backend) -> ConfigurationError:
    return ConfigurationError(
        f"{backend.model_id} has no known price, so a budget in dollars cannot be kept. Give one with "
        f'App(prices={{"{backend.model_id}": Price(input=..., output=...)}}), or budget in tokens or calls'
    )


def _where(backend: Backend) -> str:
    is_shown = backend.address is None or backend.address.rstrip("/") in backend.model_id
    return backend.model_id if is_shown else f"{backend.model_id} at {backend.address}"


def _account(step: Step) -> str:
    if isinstance(step, ModelArbiter):
        return f"arbiter:{step.name}"
    return f"router:{step.name}" if isinstance(step, ModelRouter) else step.name
