"""`quoral spend`: totals by tag and period. It needs no code, and counts executions that were pruned too."""

import asyncio
from collections.abc import Iterable
from datetime import date
from typing import Annotated, Any

import typer

from quoral.cli.options import JsonOption, PeriodChoice, StoreOption
from quoral.cli.output import print_json, print_table, say
from quoral.cli.stores import existing_store
from quoral.core.errors import UsageError
from quoral.core.periods import Period, first_day
from quoral.core.tags import check_tag_name, parse_tags
from quoral.journal.index import NO_UNITS, Units
from quoral.results.render.wording import format_cost
from quoral.stores.contract import TagSpend

Totals = dict[tuple[str, date | None], Units]
"""By the tag's value and the period's first day."""


def spend(
    tag: Annotated[
        str, typer.Option(metavar="NAME[=VALUE]", help="Total each value of this tag, or one.", show_default=False)
    ],
    per: Annotated[PeriodChoice | None, typer.Option(help="A row for each period, in UTC. Default: all time.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="The first day to count, as YYYY-MM-DD.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last day to count.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Total what model calls cost, by tag and period."""
    name, has_value, _ = tag.partition("=")
    check_tag_name(name)
    value = parse_tags([tag])[name] if has_value else None
    first, last = _day("--since", since, date.min), _day("--until", until, date.max)
    if first > last:
        raise UsageError(f"--since {first} is after --until {last}")

    async def read() -> list[TagSpend]:
        async with existing_store(store, or_empty=True) as opened:
            return await opened.tag_spend(name, value=value, since=first, until=last)

    totals = _totals(asyncio.run(read()), None if per is None else per.period)
    if as_json:
        print_json([_total_json(name, *key, spent) for key, spent in totals.items()])
    elif totals:
        headers = [name.upper(), *([per.upper()] if per else []), "CALLS", "TOKENS", "COST"]
        print_table(headers, [_cells(*key, spent) for key, spent in totals.items()])
    else:
        say(f"no spend under the tag {tag}")


def _day(option: str, text: str | None, default: date) -> date:
    try:
        return default if text is None else date.fromisoformat(text)
    except ValueError:
        raise UsageError(f"{option} takes a date such as 2026-01-31, not {text!r}") from None


def _totals(days: Iterable[TagSpend], per: Period | None) -> Totals:
    totals: Totals = {}
    for each in days:
        key = each.value, None if per is None else first_day(each.day, per)
        totals[key] = totals.get(key, NO_UNITS) + each.spent
    return totals


def _cells(value: str, start: date | None, spent: Units) -> list[str]:
    cost = format_cost(spent.amount.usd, is_estimated=spent.estimated > 0, has_unpriced=spent.unpriced > 0)
    return [value, *([str(start)] if start else []), f"{spent.calls:,}", f"{spent.tokens:,}", cost]


def _total_json(name: str, value: str, start: date | None, spent: Units) -> dict[str, Any]:
    return {
        "tag": name,
        "value": value,
        "period_start": start,
        "usd": None if spent.unpriced else spent.amount.usd,
        "known_usd": spent.amount.usd,
        "is_estimated": spent.estimated > 0,
        "calls": spent.calls,
        "unpriced_calls": spent.unpriced,
        "tokens": spent.tokens,
    }
