"""The one way to a model. Each attempt queues, reserves, keeps pace, is journalled, sent and settled."""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal
from urllib.parse import urlsplit

from quoral.core.clock import Clock
from quoral.core.errors import (
    BudgetExceededError,
    ConfigurationError,
    ModelError,
    ProviderAccessError,
    ProviderUnreachableError,
)
from quoral.core.money import Usage
from quoral.core.providers import ProviderLimits
from quoral.core.redaction import redact
from quoral.core.runtime import StepRuntime
from quoral.flow.agents import ModelArbiter, ModelRouter
from quoral.flow.steps import Step
from quoral.models.exchange import Backend, Fault, Progress, Request, Turn
from quoral.models.gate import DEFAULT_CONCURRENT_CALLS, Gate
from quoral.models.reservations import Bid, Reservations
from quoral.models.sizing import Size

MAX_BILLED_FAULTS = 3
"""Attempts that time out or are cut off cost money, so fewer of them are made."""
MAX_THROTTLES = 40
"""For one request, while others get through."""
_FREE = Usage(usd=Decimal(0))
_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "n", "best_of")
"""What a provider would obey in place of the output cap, or multiply it by."""
_OWN_CAP = 'Allow more with settings={"max_tokens": ...}'


class Meter:
    """What all the requests of one app share."""

    def __init__(self, clock: Clock, limits: Mapping[str, ProviderLimits]) -> None:
        self.clock = clock
        self.reservations = Reservations()
        self.busy = 0
        """How many things outside the event loop are being waited for."""
        self._limits = limits
        self._gates: dict[tuple[str, str | None], Gate] = {}

    async def ask(self, backend: Backend, request: Request, runtime: StepRuntime, keep: Callable[[Turn], None]) -> Turn:
        """The model's response. `keep` journals it, in the same commit as its cost."""
        return await _Call(self, backend, request, runtime, keep).run()

    @contextmanager
    def waiting_outside(self) -> Iterator[None]:
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1

    def gate(self, backend: Backend) -> Gate:
        """The queue of the backend's server. Limits may name the server or, more widely, its provider."""
        key = backend.provider, backend.address
        if key not in self._gates:
            host = urlsplit(backend.address or "").netloc
            name = host if host in self._limits else backend.provider
            width = math.inf if backend.is_scripted else DEFAULT_CONCURRENT_CALLS
            self._gates[key] = Gate(name, self._limits.get(name, ProviderLimits()), width, self.clock)
        return self._gates[key]


class _Call:
    """One request, through all its attempts."""

    def __init__(
        self, meter: Meter, backend: Backend, request: Request, runtime: StepRuntime, keep: Callable[[Turn], None]
    ) -> None:
        self._meter = meter
        self._backend = backend
        self._request = request
        self._runtime = runtime
        self._keep = keep
        self._gate = meter.gate(backend)
        self._size = Size(request, backend)
        self._own_cap: int | None = request.brief.settings.get("max_tokens") or backend.max_tokens
        self._budgets = runtime.budgets
        self._is_capped = any(line.limit.usd is not None or line.limit.tokens is not None for line in self._budgets)
        self._cut_at: int | None = None
        """The default cap, once it has cut an answer short."""
        self._round = 0
        self._throttles = self._faults = self._billed_faults = 0

    async def run(self) -> Turn:
        if self._is_capped:
            _check_cap_holds(self._backend.extra_body(self._request.brief.settings))
        while True:
            bid = self._bid()
            refusal = await self._gate.enter(is_retry=bool(self._throttles or self._faults))
            if refusal is not None:
                raise self._failure(refusal)
            wait = 0.0
            try:
                turn = await self._attempt(bid)
                if not self._is_cut_by_budget(turn, bid):
                    return turn
                self._allow_second_try(bid)
            except Fault as fault:
                wait = self._wait_after(fault)
            finally:
                self._gate.leave()
            if wait:
                await self._meter.clock.sleep(timedelta(seconds=wait))

    def _bid(self) -> Bid:
        backend, size = self._backend, self._size
        price = backend.price(size.most, is_premium=size.is_premium)
        if price is None and any(line.limit.usd is not None for line in self._budgets):
            raise unpriced(backend)
        bid = Bid(backend.model_id, size.most, price, self._own_cap)
        if self._is_capped and size.is_unbounded:
            bid.remark = " A document, recording, link or built-in tool reserves the model's whole context window."
        if self._is_capped and self._own_cap is None:
            bid.choose_cap(self._budgets, thinks=size.thinks, cut_at=self._cut_at)
        return bid

    async def _attempt(self, bid: Bid) -> Turn:
        runtime, gate = self._runtime, self._gate
        key = runtime.new_key()
        lines = self._budgets + gate.lines
        try:
            if lines:
                await self._meter.reservations.hold(key, bid, lines, runtime)
            expected = self._size.expected(bid.cap)
            await self._keep_pace(expected)
            await self._backend.open()
            self._begin(key, bid, expected)
        except BaseException:
            if lines:
                runtime.release(key)
            raise
        try:
            await runtime.durable()
        except BaseException:
            runtime.end_call(key, "cancelled", _FREE)
            raise
        turn, usage = await self._send_and_settle(key, bid)
        gate.note_answer()
        if per_minute := gate.limits.tokens_per_minute:
            await runtime.pace(f"{gate.pool}:tokens", _tokens(usage) - _tokens(expected), per_minute)
        return turn

    def _begin(self, key: str, bid: Bid, expected: Usage) -> None:
        """After a crash nobody knows what the call cost, so under a budget it then costs all that it reserved."""
        if self._is_capped:
            usd = bid.amount.usd if bid.price else None
            expected = Usage(bid.input_tokens, bid.cap or 0, usd=usd, is_estimated=True)
        self._runtime.begin_call(
            key,
            account=_account(self._request.step),
            model=bid.model,
            estimate=expected,
            provider=self._backend.provider,
            address=self._backend.address or "",
        )

    async def _keep_pace(self, expected: Usage) -> None:
        gate, wait = self._gate, 0.0
        if per_minute := gate.limits.requests_per_minute:
            wait = await self._runtime.pace(f"{gate.pool}:requests", 1, per_minute)
        if per_minute := gate.limits.tokens_per_minute:
            wait = max(wait, await self._runtime.pace(f"{gate.pool}:tokens", _tokens(expected), per_minute))
        if wait > 0:
            await self._meter.clock.sleep(timedelta(seconds=wait))
        await gate.wait_out_pause()

    async def _send_and_settle(self, key: str, bid: Bid) -> tuple[Turn, Usage]:
        runtime, clock = self._runtime, self._meter.clock
        is_streamed = runtime.has_listeners or runtime.may_be_cancelled or self._request.step.timeout is not None
        progress = Progress(
            lambda text: runtime.token(text, key), is_streamed=is_streamed, is_heard=lambda: runtime.has_listeners
        )
        started = clock.time()
        self._round = self._gate.round

        def estimate() -> Usage:
            return self._size.unreported(progress, clock.time() - started, bid.cap, is_budgeted=self._is_capped)

        try:
            turn, usage = await self._send(bid.cap, progress)
        except Exception as error:
            is_billed = progress.output_bytes or (isinstance(error, Fault) and error.is_billed)
            runtime.end_call(key, "failed", estimate() if is_billed else _FREE)
            raise
        except BaseException:
            runtime.end_call(key, "cancelled", estimate())
            raise
        usage = usage or estimate()
        runtime.end_call(key, "answered", usage)
        if not self._is_cut_by_budget(turn, bid):
            self._keep(turn)
        return turn, usage

    async def _send(self, cap: int | None, progress: Progress) -> tuple[Turn, Usage | None]:
        if self._backend.is_scripted:
            return await self._backend.send(self._request, cap, progress)
        # The network keeps real time, whatever the app's clock does.
        seconds = self._gate.limits.timeout.total_seconds()
        try:
            with self._meter.waiting_outside():
                async with asyncio.timeout(seconds):
                    return await self._backend.send(self._request, cap, progress)
        except TimeoutError:
            raise Fault("transient", f"no complete response within {seconds:g} s", is_billed=True) from None

    def _is_cut_by_budget(self, turn: Turn, bid: Bid) -> bool:
        return turn.stop == "length" and bid.cap != self._own_cap

    def _allow_second_try(self, bid: Bid) -> None:
        if bid.is_shrunk or self._cut_at is not None:
            remedy = "Retry with a larger budget" if bid.is_shrunk else _OWN_CAP
            raise BudgetExceededError(
                f"the answer of {bid.model} was cut short at {bid.cap:,} tokens, the budget's output cap. {remedy}"
            )
        self._cut_at = bid.cap

    def _wait_after(self, fault: Fault) -> float:
        """Seconds to wait before the next attempt, besides the queue's own pause. Raises if there is none."""
        if fault.kind == "throttled":
            self._throttles += 1
            if self._gate.note_throttle(fault, self._round) and self._throttles < MAX_THROTTLES:
                return 0
        elif fault.kind == "transient":
            self._faults += 1
            self._billed_faults += fault.is_billed
            if self._faults < self._gate.limits.attempts and self._billed_faults < MAX_BILLED_FAULTS:
                return self._gate.backoff(self._faults, fault)
        raise self._failure(fault) from None

    def _failure(self, fault: Fault) -> ModelError | BudgetExceededError:
        backend = self._backend
        is_shown = backend.address is None or backend.address.rstrip("/") in backend.model_id
        where = backend.model_id if is_shown else f"{backend.model_id} at {backend.address}"
        if fault.kind == "rejected" and self._cut_at is not None:
            cut = f"the answer of {where} was cut short at {self._cut_at:,} tokens, the budget's output cap"
            return BudgetExceededError(redact(f"{cut}, and a larger cap was rejected ({fault}). {_OWN_CAP}"))
        if fault.kind == "rejected":
            return ModelError(redact(f"{where} rejected the request: {fault}"))
        found = {
            "barred": "cannot be used",
            "throttled": "is still over its rate limit after repeated pauses",
            "transient": f"gave no answer in {self._faults} attempt{'s' * (self._faults != 1)}",
        }
        kind = ProviderAccessError if fault.kind == "barred" else ProviderUnreachableError
        return kind(redact(f"{where} {found[fault.kind]}: {fault}"))


def unpriced(backend: Backend) -> ConfigurationError:
    return ConfigurationError(
        f"{backend.model_id} has no known price, so a budget in dollars cannot be kept. Give one with "
        f'App(prices={{"{backend.model_id}": Price(input=..., output=...)}}), or budget in tokens or calls'
    )


def _check_cap_holds(extra_body: Mapping[str, object]) -> None:
    for field in _CAP_FIELDS:
        if extra_body.get(field, 1) != 1:
            raise ConfigurationError(
                f"extra_body sets {field!r}, which would let a call pass its budget. "
                'Remove it; the output cap is settings={"max_tokens": ...}'
            )


def _account(step: Step) -> str:
    if isinstance(step, ModelArbiter):
        return f"arbiter:{step.name}"
    return f"router:{step.name}" if isinstance(step, ModelRouter) else step.name


def _tokens(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens
