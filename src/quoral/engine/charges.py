"""`Context.charge`: books a call that a step made by itself, as the meter books its own."""

import asyncio
from decimal import Decimal
from functools import partial

from quoral.core.budgets import booking_of, budget_exceeded, limits_at, overspent
from quoral.core.errors import ConfigurationError, StoreError
from quoral.core.money import PoolLimit, Usage, checked_usage
from quoral.core.paths import StepPath
from quoral.core.redaction import redact
from quoral.engine.environment import Environment
from quoral.engine.late_charges import book_late
from quoral.journal.events import CallStarted
from quoral.stores.contract import Store


class _KeptSpending(asyncio.CancelledError):
    """A step charged again after its budget's error. `except Exception` does not catch this."""


async def charge(
    env: Environment,
    account: str,
    path: StepPath,
    model: str,
    input_tokens: int,
    output_tokens: int,
    usd: Decimal | float | str | None,
) -> None:
    """A plain function calls it from its thread, with `asyncio.run`, so it may have to change event loops."""
    usage = checked_usage(model, input_tokens, output_tokens, usd)
    booking, loop = _book(env, account, path, model, usage), env.services.writes.loop
    if asyncio.get_running_loop() is loop or _has_outlived_app(env):
        try:
            await booking
        except _KeptSpending:
            if asyncio.get_running_loop() is loop:
                env.calls.stoppable.stop(path)  # This may be a subtask, whose end `gather` hides from the step.
            raise asyncio.CancelledError from None
    else:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(booking, loop))


def _has_outlived_app(env: Environment) -> bool:
    """Then the app's event loop may end at any time. But a store in memory is for one thread while that loop runs."""
    services = env.services
    is_in_use = services.store.tokens is None and services.writes.loop.is_running()
    return services.is_closed and env.journal.is_closed and not is_in_use


async def _book(env: Environment, account: str, path: StepPath, model: str, usage: Usage) -> None:
    """The call has been made, so it is booked before anything is raised."""
    if usage.usd is None and (price := env.services.models.price_by_name(model, usage.input_tokens)) is not None:
        usage = Usage(usage.input_tokens, usage.output_tokens, usd=price.cost(usage.input_tokens, usage.output_tokens))
    now, key, model = env.clock.time(), env.calls.new_key(), redact(model)
    limits = limits_at(env.replay.terms.budgets, now)
    call = CallStarted(now, path, key=key, account=account, model=model, estimate=usage, booking=booking_of(limits))
    if env.journal.is_closed:
        error = await book_late(env, call, partial(_budget_error, call, limits))
    else:
        env.journal.add(call)
        env.calls.end(key, "answered", usage)
        await env.journal.flush()
        try:
            error = await _budget_error(call, limits, env.services.store)
        except StoreError as failure:
            raise env.journal.abort(failure) from None
    if error is not None:
        was_caught = env.calls.budget_error(path) is not None
        env.calls.note_budget_error(path, error)
        raise _KeptSpending if was_caught else error


async def _budget_error(call: CallStarted, limits: tuple[PoolLimit, ...], store: Store) -> Exception | None:
    model, account, usage = call.model, call.account, call.estimate
    for limit in limits:
        if usage.usd is None and limit.limit.usd is not None:
            return ConfigurationError(
                f"{model} has no known price, so a budget in dollars cannot be kept. Give its cost with "
                f'charge(usd=...), or its price with App(prices={{"{model}": Price(input=..., output=...)}})'
            )
        if excess := overspent(limit.limit, await store.spent(limit.pool)):
            return budget_exceeded(f"the call to {model} that {account} charged is over the budget: {excess}.", limit)
    return None
