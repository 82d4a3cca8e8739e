"""The arithmetic of budgets and rates, which is the same in every store."""

from decimal import Decimal
from math import floor

from msgspec import Struct

from quoral.core.money import Limit, PoolLimit, Refusal
from quoral.journal.index import PICOS_PER_USD, Units

Bounds = tuple[int | None, int | None, int | None]


class Standing(Struct, frozen=True):
    """A pool as one line sees it."""

    gone: Units
    """What is spent, and what dead owners hold unless the line lapses."""
    held: Units
    """What live owners hold."""
    has_live_holds: bool


def bounds_of(limit: Limit) -> Bounds:
    """A limit in picodollars, tokens and calls."""
    return None if limit.usd is None else floor(limit.usd * PICOS_PER_USD), limit.tokens, limit.calls


def refusal_for(line: PoolLimit, standing: Standing, wanted: Units) -> Refusal | None:
    """Why `wanted` does not fit on `line`, or `None` if it does."""
    bounds, gone = bounds_of(line.limit), standing.gone
    total = gone + standing.held + wanted
    if all(bound is None or used <= bound for bound, used in zip(bounds, _three(total), strict=True)):
        return None
    picos, tokens, calls = (
        None if bound is None else max(0, bound - used) for bound, used in zip(bounds, _three(gone), strict=True)
    )
    usd = None if picos is None else Decimal(picos) / PICOS_PER_USD
    return Refusal(line, Limit(usd, tokens, calls), standing.has_live_holds)


def wait_for(amount: float, level: float, per_second: float) -> float:
    """The seconds until a booking may be used, given the bucket's level after it.

    An amount larger than the bucket goes once the bucket is full, and those behind it wait off the debt.
    """
    if amount <= 0:
        return 0.0
    return max(0.0, (min(amount, per_second) - (level + amount)) / per_second)


def _three(units: Units) -> tuple[int, int, int]:
    return units.picos, units.tokens, units.calls
