"""What the lists of `quoral runs` and of the studio share: dates as people give them, and true costs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import cast

from msgspec.structs import replace

from quoral.core.errors import UsageError
from quoral.core.money import Amount, Usage
from quoral.journal.events import CallEnded, CallStarted, Event, ExecutionStarted
from quoral.journal.index import NO_UNITS, Units, map_pool
from quoral.stores.contract import BatchSummary, CorruptError, Store, Summary


def parse_period(since: str | None, until: str | None) -> tuple[float | None, float | None]:
    """Two dates or times, local unless they have an offset, as seconds since the epoch. A date includes all its day.

    Raises:
        UsageError: One is no date, or the period ends before it begins.
    """
    first = None if since is None else _seconds("since", since, days_later=0)
    last = None if until is None else _seconds("until", until, days_later=1)
    if first is not None and last is not None and last <= first:
        raise UsageError(f"the period is empty: since {since} is not before until {until}")
    return first, last


async def with_open_calls(store: Store, summaries: Sequence[Summary]) -> list[Summary]:
    """The rows with the cost that their results give.

    A store books a call when it ends. A result also counts those in flight, or lost with their process.
    """
    owned = await store.list_owned(root_ids={summary.root_id for summary in summaries})
    open_calls, rows = await _open_calls(store, owned), []
    for row in summaries:
        if units := open_calls.get(row.id):
            spend, has_unpriced = (Units.of(row.spend) + units).amount, row.has_unpriced_calls or units.unpriced > 0
            row = replace(row, spend=spend, is_spend_estimated=True, has_unpriced_calls=has_unpriced)
        rows.append(row)
    return rows


async def batches_with_open_calls(store: Store, batches: Sequence[BatchSummary]) -> list[BatchSummary]:
    """As `with_open_calls`."""
    open_calls = await _open_calls(store, await store.list_owned(map_ids=[batch.id for batch in batches]))
    return [replace(batch, spent=batch.spent + open_calls.get(map_pool(batch.id), NO_UNITS)) for batch in batches]


async def _open_calls(store: Store, execution_ids: Sequence[str]) -> dict[str, Units]:
    """The estimates of the calls that have not ended in these executions, by each pool that they will be booked to."""
    totals: defaultdict[str, Units] = defaultdict(Units)
    for execution_id, events in (await readable_journals(store, execution_ids)).items():
        if (units := _open_units(events)).calls:
            started = cast(ExecutionStarted, events[0])
            pools = [execution_id, *(link.execution_id for link in started.ancestors)]
            for pool in pools if started.map_id is None else [*pools, map_pool(started.map_id)]:
                totals[pool] += units
    return totals


async def readable_journals(store: Store, execution_ids: Iterable[str]) -> dict[str, list[Event]]:
    """The journal of each id that exists and is not corrupt."""
    wanted = set(execution_ids)
    while wanted:
        try:
            return await store.read_many(wanted)
        except CorruptError as error:
            wanted.remove(error.execution_id)
    return {}


def _open_units(events: Sequence[Event]) -> Units:
    ended = {event.key for event in events if type(event) is CallEnded}
    total = NO_UNITS
    for event in events:
        if type(event) is CallStarted and event.key not in ended:
            total += _estimated(event.estimate)
    return total


def _estimated(usage: Usage) -> Units:
    amount = Amount(usage.usd or Decimal(0), usage.input_tokens + usage.output_tokens, calls=1)
    return replace(Units.of(amount), estimated=1, unpriced=int(usage.usd is None))


def _seconds(name: str, text: str, *, days_later: int) -> float:
    with suppress(ValueError, OverflowError, OSError):
        try:
            return datetime.combine(date.fromisoformat(text) + timedelta(days=days_later), time()).timestamp()
        except ValueError:
            return datetime.fromisoformat(text).timestamp()
    raise UsageError(f"{name} takes a date such as 2027-01-31, or a time such as 2027-01-31T14:30, not {text!r}")
