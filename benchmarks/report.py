"""Puts a benchmark's figures into the page that holds them."""

import os
import platform
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def figure(value: float, unit: str = "") -> str:
    """About three significant digits, and never an exponent."""
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{digits}f} {unit}".strip()


def duration(seconds: float) -> str:
    return figure(seconds, "s") if seconds >= 1 else figure(seconds * 1e3, "ms")


def spread(samples: Sequence[float], show: Callable[[float], str] = duration) -> str:
    """The median, with the range."""
    return f"{show(statistics.median(samples))} ({show(min(samples))} to {show(max(samples))})"


def machine() -> str:
    cpu = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    processor = model[1] if model else platform.machine()
    return f"{os.cpu_count()} cores ({processor}), {platform.system()}, Python {platform.python_version()}"


def publish(section: str, text: str, page: str = "benchmarks.md") -> None:
    """Replace what stands between the two `<!-- section -->` marks of a page."""
    path, mark = DOCS / page, f"<!-- {section} -->"
    before, _, after = path.read_text().split(mark)
    path.write_text(f"{before}{mark}\n{text}\n{mark}{after}")
