"""Amounts, durations and values as people read them, the same in every view."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from os.path import commonprefix

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_SPELLED_OUT = {code: f"\\u{code:04x}" for code in _CONTROLS if chr(code) not in "\n\t"}


def format_cost(usd: Decimal, *, is_estimated: bool = False, has_unpriced: bool = False) -> str:
    """Dollars to at least two significant digits, with `~` for an estimate."""
    if has_unpriced and not usd:
        return "cost unknown"
    places = 2 if usd >= 1 or not usd else max(4, 1 - usd.adjusted())
    return f"{'~' * is_estimated}${usd:,.{places}f}{' + unknown' * has_unpriced}"


def count_of(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_seconds(seconds: float) -> str:
    if seconds < 0.0095:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def plain(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that reorder what is shown. Line breaks stay."""
    return text.translate(_SPELLED_OUT)


def one_line(text: str, limit: int = 200) -> str:
    """The start of `text`, safe to put in a row of a table."""
    line = " ".join(text[: limit * 4].split())
    return plain(line if len(line) <= limit and len(text) <= limit * 4 else f"{line[: limit - 1]}…")


def distinct_labels(texts: Sequence[str], limit: int) -> list[str]:
    """A short line for each text, no two alike. Texts that begin the same show the place where they part."""
    shared = dict.fromkeys(texts, 0)
    for pair in pairwise(sorted(shared)):
        length = len(commonprefix(pair))  # noqa: RUF071  These are not paths.
        shared.update({text: max(shared[text], length) for text in pair})
    labels = [_line_through(text, shared[text], limit) for text in texts]
    if max(Counter(labels).values(), default=1) == 1:
        return labels
    return [f"{label} (key {number})" for number, label in enumerate(labels, 1)]


def _line_through(text: str, position: int, limit: int) -> str:
    if len(text) <= limit or position < limit - limit // 4:
        return one_line(text, limit)
    head = limit // 3
    return f"{one_line(text, head).removesuffix('…')}…{one_line(text[position - limit // 4 :], limit - head)}"
