"""Standard output is for results and standard error for people. Control characters in stored text are escaped."""

import shlex
import shutil
import sys
from datetime import datetime
from typing import TYPE_CHECKING, TextIO

import msgspec

from quoral.results.render.wording import plain

if TYPE_CHECKING:
    from rich.console import Console

FAILED = 1
MISUSED = 2
PAUSED = 3


def json_text(value: object, *, indent: int = 0) -> str:
    """`value` as JSON that is safe to print."""
    return plain(msgspec.json.format(msgspec.json.encode(value), indent=indent).decode())


def print_json(value: object, *, file: TextIO | None = None) -> None:
    """Indented for a terminal, and on one line for a program."""
    file = file or sys.stdout
    print(json_text(value, indent=2 if file.isatty() else 0), file=file, flush=True)


def say(text: str) -> None:
    """Print a message on standard error."""
    print(plain(text), file=sys.stderr, flush=True)


def command_line(*words: str, store: str | None = None) -> str:
    """A command for the user to copy. `store` must hold no password."""
    return shlex.join(["quoral", *words, *(("--store", store) if store else ())])


def local_time(moment: datetime) -> str:
    """`moment` in the local time zone, to the second."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def console(*, stderr: bool = False) -> "Console":
    """A console that reads no markup. It does not wrap what goes to a file or a pipe."""
    from rich.console import Console

    file = sys.stderr if stderr else sys.stdout
    return Console(file=file, markup=False, emoji=False, highlight=False, width=None if file.isatty() else 160)


def print_table(headers: list[str], rows: list[list[str]]) -> None:
    """Aligned columns. A terminal cuts the end of a long line, but never the first column, which may be copied."""
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    room = max(shutil.get_terminal_size().columns, widths[0] + 3) if sys.stdout.isatty() else sys.maxsize
    for row in (headers, *rows):
        line = plain("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
        print(line if len(line) <= room else f"{line[: room - 1]}…")
