"""JSON from an option, a file or standard input."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from quoral.core.errors import InputError, UsageError
from quoral.tables.cells import DecimalMark
from quoral.tables.files import TEXT_ENCODING, file_errors

DecimalOption = Annotated[
    DecimalMark | None, typer.Option(help="With --each: the decimal mark, where the file's numbers do not show it.")
]


def given_text(inline: str | None, file: Path | None) -> str | None:
    """`None` when nothing was given. A file named `-` is standard input, which is also read when it is redirected."""
    if inline is not None and file is not None:
        raise UsageError("give the JSON either on the command line or in a file, not both")
    if inline is not None:
        return _decode(inline.encode(errors="surrogateescape"), "the input")
    if file is not None and str(file) != "-":
        with file_errors(file, "read"):
            return _decode(file.read_bytes(), str(file))
    if sys.stdin is None or (file is None and sys.stdin.isatty()):
        return None
    return _decode(sys.stdin.buffer.read(), "standard input").strip() or None


def _decode(data: bytes, source: str) -> str:
    try:
        return data.decode(TEXT_ENCODING)
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text (see byte {error.start + 1}); save it as UTF-8") from None
