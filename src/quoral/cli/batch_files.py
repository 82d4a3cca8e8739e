"""The two files of `quoral run --each`.

A row is known by its content, not by its line, so inserting, moving or re-saving lines never pairs a result with
another input and never pays twice. The store has every result; the output file is a copy that a rerun repairs.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from msgspec import Struct

from quoral.cli.inputs import TEXT_ENCODING, file_errors
from quoral.cli.output import json_text
from quoral.core.errors import InputError, UsageError


class Line(Struct, frozen=True):
    number: int
    text: str
    key: str | None
    """`None` for a line that is not JSON, which `problem` explains."""
    problem: str = ""


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank. Equal lines are separate rows, numbered in order."""
    seen: Counter[str] = Counter()
    with file_errors(path, "read"), path.open(encoding=TEXT_ENCODING, errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            if "\0" in text and number == 1:
                raise InputError(f"{path} is not UTF-8 text; save it as UTF-8, with one JSON value a line")
            # Joining files leaves the mark of each in the middle.
            text = text.lstrip("\ufeff").strip()
            if number == 1 and text in ("[", "{"):
                raise InputError(f"{path} is one JSON value spread over many lines; write one whole value a line")
            if text:
                yield _line(number, text, seen)


def _line(number: int, text: str, seen: Counter[str]) -> Line:
    try:
        content = json.dumps(json.loads(text.encode()), sort_keys=True, allow_nan=False)
    except UnicodeError:
        return Line(number, text, None, "not UTF-8 text; save the file as UTF-8")
    except json.JSONDecodeError as error:
        return Line(number, text, None, f"not JSON: {error.msg.lower()} at column {error.colno}")
    except ValueError:
        return Line(number, text, None, "a number is NaN, infinite or too long")
    except RecursionError:
        return Line(number, text, None, "the JSON is nested too deeply")
    digest = hashlib.blake2b(content.encode(), digest_size=10).hexdigest()
    seen[digest] += 1
    return Line(number, text, digest if seen[digest] == 1 else f"{digest}-{seen[digest]}")


@contextmanager
def appending(path: Path) -> Iterator[TextIO]:
    """The output file, for this run alone: two runs would each write every row."""
    with file_errors(path, "write"):
        file = path.open("a", encoding="utf-8")
    try:
        if path.is_file() and _is_taken(path, file):
            raise UsageError(f"another run is writing {path}; wait for it, or choose another --output")
        yield file
    finally:
        with suppress(OSError):  # Each row is flushed, so this could only repeat that row's error.
            file.close()


def _is_taken(path: Path, file: TextIO) -> bool:
    """Lock `file` until it is closed. Another run may hold the lock, or have just put its own file at `path`."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return not os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except OSError as error:
        return isinstance(error, BlockingIOError)  # Some network file systems have no locks.


def keep_finished(path: Path, batch_id: str, lines: Mapping[str, int]) -> tuple[set[str], int]:
    """Leave in the output file only the finished rows whose input is still there, with their present line numbers.

    Gives their keys, and how many finished rows were dropped. A file that holds anything else is refused, untouched.
    """
    kept: set[str] = set()
    dropped = 0
    if not path.is_file() or not path.stat().st_size:
        return kept, dropped
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    with file_errors(path, "rewrite"):
        try:
            with draft.open("w", encoding="utf-8") as file:
                for key, row in _rows(path, batch_id):
                    if row["status"] == "finished" and key not in lines:
                        dropped += 1
                    elif row["status"] == "finished" and key not in kept:
                        kept.add(key)
                        print(json_text({**row, "line": lines[key]}), file=file)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return kept, dropped


def _rows(path: Path, batch_id: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with path.open(encoding=TEXT_ENCODING, errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            try:
                row = json.loads(text.encode())
            except (ValueError, RecursionError):
                is_cut_short = not text.endswith("\n") and '{"line":'.startswith(text[:8])
                if is_cut_short or not text.strip():
                    continue
                row = None
            if not isinstance(row, dict) or not {"line", "id", "status"} <= row.keys():
                raise UsageError(f"line {number} of {path} is not a result of this command; choose another --output")
            owner, _, key = str(row["id"]).rpartition(":")
            if owner != batch_id:
                raise UsageError(
                    f"{path} holds the results of the batch {owner!r}, not {batch_id!r}; "
                    f"continue that one with --id {owner}, or choose another --output"
                )
            yield key, row
