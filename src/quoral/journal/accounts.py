"""The spend that outlives executions: each key's, by period, and each tag's, by day."""

from collections.abc import Iterable
from datetime import date

from quoral.core.budgets import booked_pools
from quoral.core.periods import day_of
from quoral.journal.events import CallEnded
from quoral.journal.index import NO_UNITS, Units


def spend_by_keyed_pool(calls: Iterable[CallEnded]) -> dict[str, Units]:
    totals: dict[str, Units] = {}
    for call in calls:
        for pool in () if call.booking is None else booked_pools(call.booking):
            totals[pool] = totals.get(pool, NO_UNITS) + Units.of_call(call)
    return totals


def spend_by_day(calls: Iterable[CallEnded]) -> dict[date, Units]:
    """A call under a keyed budget goes to the day that the budget booked it on, so that the two agree."""
    totals: dict[date, Units] = {}
    for call in calls:
        if (units := Units.of_call(call)).calls:
            day = day_of(call.at) if call.booking is None else call.booking.day
            totals[day] = totals.get(day, NO_UNITS) + units
    return totals
