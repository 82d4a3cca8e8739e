"""The arithmetic of budgets and rates, which is the same in every store."""

from decimal import Decimal
from math import floor

from msgspec import Struct

from quoral.core.money import Limit, PoolLimit, Refusal
from quoral.journal.index import PICOS_PER_USD, Units

Bounds = tuple[int | None, int | None, int | None]


class PoolUsage(Struct, frozen=True):
    """What counts against a limit on a pool."""

    spent: Units
    """What is spent, and what dead owners hold unless the limit lapses."""
    held: Units
    """What live owners hold."""
    has_live_holds: bool


def bounds_of(limit: Limit) -> Bounds:
    """A limit in picodollars, tokens and calls."""
    return None if limit.usd is None else floor(limit.usd * PICOS_PER_USD), limit.tokens, limit.calls


def refusal_for(pool_limit: PoolLimit, usage: PoolUsage, wanted: Units) -> Refusal | None:
    """Why `wanted` does not fit in `pool_limit`, or `None` if it does."""
    bounds, spent = bounds_of(pool_limit.limit), usage.spent
    total = spent + usage.held + wanted
    if all(bound is None or used <= bound for bound, used in zip(bounds, _counts(total), strict=True)):
        return None
    picos, tokens, calls = (
        None if bound is None else max(0, bound - used) for bound, used in zip(bounds, _counts(spent), strict=True)
    )
    usd = None if picos is None else Decimal(picos) / PICOS_PER_USD
    return Refusal(pool_limit, Limit(usd, tokens, calls), usage.has_live_holds)


def wait_for(amount: float, level: float, per_second: float) -> float:
    """The seconds until a booking may be used, given the bucket's level after it.

    An amount larger than the bucket goes once the bucket is full, and later bookings wait until it has refilled.
    """
    if amount <= 0:
        return 0.0
    return max(0.0, (min(amount, per_second) - (level + amount)) / per_second)


def _counts(units: Units) -> tuple[int, int, int]:
    return units.picos, units.tokens, units.calls
