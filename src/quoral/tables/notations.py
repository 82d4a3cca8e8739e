"""Numbers and dates as spreadsheets write them.

Some are ambiguous: `1,234` by its decimal mark, and `01/02/2024` by the order of day and month. So each function
gives every valid value, under the name of its convention.
"""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal

_MOST_DIGITS = 300


def _number_pattern(mark: str, groups: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?P<group>[{groups}' ’])(?:\d\d(?P=group))*\d{{3}}(?:(?P=group)\d{{3}})*"  # noqa: RUF001
    parts = rf"(?P<sign>[-+]?)(?P<whole>{whole})(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d{{1,2}})?"
    return re.compile(parts, re.ASCII)


_NUMBERS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}
_DATE = re.compile(r"(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4})(?:[T ](\d{1,2})(:\d\d\S*)(?: ([AP])M)?)?", re.ASCII)


def parse_number(cell: str) -> Mapping[str, Decimal]:
    """The number with a decimal `point`, and with a decimal `comma`."""
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-") if _has_no_exponents(cell) else ""
    candidates = {}
    for mark, pattern in _NUMBERS.items():
        found = pattern.fullmatch(text) if len(text) <= _MOST_DIGITS else None
        if found and (found["whole"] or found["fraction"]):
            whole = found["whole"].replace(found["group"] or " ", "")
            candidates[mark] = Decimal(f"{found['sign']}{whole}.{found['fraction'] or ''}{found['exponent'] or ''}")
    return candidates


def parse_date(cell: str) -> Mapping[str, str]:
    """The date, and its time if it has one, in ISO 8601: with the `day` first, and with the `month` first."""
    found = _DATE.fullmatch(cell)
    if found is None:
        return {}
    first, mark, second, third, hour, rest, half = found.groups()
    if len(first) == 4:
        orders = dict.fromkeys(("day", "month"), (first, second, third))
    elif len(third) == 4:
        day_first = third, second, first
        orders = {"day": day_first, "month": day_first if mark == "." else (third, first, second)}
    else:
        return {}
    time = "" if hour is None else f"T{int(hour) % 12 + 12 * (half == 'P') if half else int(hour):02}{rest}"
    candidates = {}
    for order, (year, month, day) in orders.items():
        with suppress(ValueError):
            candidates[order] = date(int(year), int(month), int(day)).isoformat() + time
    return candidates


def _has_no_exponents(cell: str) -> bool:
    """Normalizing would make 10² into 102."""
    return cell.isascii() or all(unicodedata.category(character) != "No" for character in cell)
