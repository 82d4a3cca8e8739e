"""Keyed budgets: which pool a key spends from on a given day, and what to say when it is used up.

A key has a pool for all time and one for each day, week and month. A call is added to all four, so that what a key has
spent does not depend on the `per` of the budget that it was spent under.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import TypeVar

from msgspec.structs import replace

from quoral.core.errors import BudgetExceededError
from quoral.core.money import KEYED_POOL_PREFIX, Amount, Booking, Limit, PoolLimit
from quoral.core.periods import PERIODS, Period, day_of, first_day, period_end

Bound = TypeVar("Bound", int, Decimal)


def limits_at(budgets: tuple[PoolLimit, ...], now: float) -> tuple[PoolLimit, ...]:
    """`budgets` with each keyed one on the pool of its current period. Two on one pool become the tighter of both."""
    if all(budget.key is None for budget in budgets):
        return budgets
    day, limits = day_of(now), dict[str, PoolLimit]()
    for budget in budgets:
        current = budget if budget.key is None else replace(budget, pool=_pool(budget.key, budget.per, day), day=day)
        if (other := limits.get(current.pool)) is not None:
            current = replace(current, limit=_tighter(current.limit, other.limit))
        limits[current.pool] = current
    return tuple(limits.values())


def booking_of(limits: Sequence[PoolLimit]) -> Booking | None:
    """Where a call is booked that was made under `limits`, which come from `limits_at`."""
    days = {limit.key: limit.day for limit in limits if limit.key is not None and limit.day is not None}
    return Booking(tuple(days), max(days.values())) if days else None


def booked_pools(booking: Booking) -> list[str]:
    return [_pool(key, per, booking.day) for key in booking.keys for per in (None, *PERIODS)]


def budget_exceeded(problem: str, limit: PoolLimit) -> BudgetExceededError:
    """The error for `problem`, which is whole sentences. It says how to go on, and when `limit` renews."""
    if limit.key is None:
        return BudgetExceededError(f"{problem} Retry with a larger budget to continue", pool=limit.pool)
    problem, pool = f"{problem} The budget of {limit.key!r}", KEYED_POOL_PREFIX + limit.key
    if limit.per is None or limit.day is None:
        return BudgetExceededError(f"{problem} does not renew. Retry with a larger one to continue", pool=pool)
    end = period_end(limit.day, limit.per)
    message = f"{problem} renews at {end:%Y-%m-%d %H:%M} UTC. Retry then, or with a larger one"
    return BudgetExceededError(message, pool=pool, renews_at=end.timestamp())


def overspent(limit: Limit, spent: Amount) -> str | None:
    """In words, the first unit in which `spent` is over `limit`."""
    return next((words for used, bound, words in _units(limit, spent) if used > bound), None)


def used_up(limit: Limit, spent: Amount) -> str | None:
    """In words, the first unit in which nothing of use is left.

    Dollars and tokens seldom come out even, so a rest counts as nothing if it is under both an average call and a
    hundredth of the limit.
    """
    for used, bound, words in _units(limit, spent):
        if used >= bound or bound - used < min(used / max(spent.calls, 1), bound / 100):
            return words
    return None


def _units(limit: Limit, spent: Amount) -> Iterator[tuple[Decimal, Decimal, str]]:
    units = (
        (spent.calls, limit.calls, "{:,} of {:,} calls"),
        (spent.tokens, limit.tokens, "{:,} of {:,} tokens"),
        (spent.usd, limit.usd, "${:f} of ${:f}"),
    )
    for used, bound, wording in units:
        if bound is not None:
            yield Decimal(used), Decimal(bound), wording.format(used, bound)


def _pool(key: str, per: Period | None, day: date) -> str:
    return KEYED_POOL_PREFIX + (key if per is None else f"{key}\t{per}\t{first_day(day, per)}")


def _tighter(one: Limit, other: Limit) -> Limit:
    return Limit(_least(one.usd, other.usd), _least(one.tokens, other.tokens), _least(one.calls, other.calls))


def _least(*bounds: Bound | None) -> Bound | None:
    return min((bound for bound in bounds if bound is not None), default=None)
