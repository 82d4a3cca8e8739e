"""File access for tables: files are opened as UTF-8, written by one run at a time, and replaced whole or not at all."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from quoral.core.errors import InputError, UsageError

TEXT_ENCODING = "utf-8-sig"
"""UTF-8, with or without the mark that Windows editors put first."""
BOM = "\ufeff"

_SIGNATURES = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel 97 workbook or another Office file",
    b"\x1f\x8b": "compressed with gzip",
    b"%PDF-": "a PDF",
    b"PAR1\x15": "a Parquet file",
    b"SQLite format 3\0": "a SQLite database",
}


@contextmanager
def file_errors(path: Path, verb: str) -> Iterator[None]:
    """Turn an `OSError` into a `UsageError` that names the file."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {verb} {path}: {error.strerror or error}") from None


def check_is_text(path: Path) -> None:
    """Raises `InputError`, naming the kind, for a binary file or one in UTF-16."""
    with file_errors(path, "read"), path.open("rb") as file:
        start = file.readline(4096)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise InputError(f'{path} is {kind}, not text; save the table as "CSV UTF-8"')
    if b"\0" in start or start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")


def lines_of(path: Path) -> Iterator[str]:
    """The lines, with any kind of line end as `\\n`. Check each with `is_utf8`."""
    with file_errors(path, "read"), path.open(encoding=TEXT_ENCODING, errors="surrogateescape") as file:
        for line in file:
            yield line.lstrip(BOM)  # Joining files leaves the mark of each in the middle.


def is_utf8(line: str) -> bool:
    """Whether a line from `lines_of` was UTF-8 in its file."""
    try:
        line.encode()
    except UnicodeError:
        return False
    return True


def version_of(path: Path) -> tuple[int, int] | None:
    """What changes when a file is written. A missing file and an empty one give `None`."""
    status = path.stat() if path.is_file() else None
    return (status.st_size, status.st_mtime_ns) if status and status.st_size else None


class OutputFile:
    """A file that this process alone writes, until `close`. A new one is readable by its owner only.

    Raises `UsageError` if it cannot be opened, or if another process has it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = self._open()
        with suppress(OSError):
            target = path.resolve()
            for ending in ("draft", "[0-9]*.tmp"):  # What a killed writer left.
                for draft in target.parent.glob(f".{glob.escape(target.name)}.{ending}"):
                    draft.unlink()

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """Gives a file for the new content, which takes the place of the old if the block ends well.

        That file has no name, so a kill leaves nothing of it. A named draft exists only while the finished content
        is copied, and the next writer removes one that a kill left then.
        """
        with file_errors(self.path, "write"), tempfile.TemporaryFile() as content:
            yield content
            content.seek(0)
            if self.path.is_file() and version_of(self.path) is not None:
                self._swap_in(content)
            else:
                shutil.copyfileobj(content, self.file)
                self.file.flush()

    def close(self) -> None:
        """Release the file. Writers flush as they go, so an error here has already been raised to them."""
        with suppress(OSError):
            self.file.close()

    def _swap_in(self, content: IO[bytes]) -> None:
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.draft")
        try:
            with open(draft, "xb", opener=open_privately) as file:
                shutil.copyfileobj(content, file)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(target, draft)
            if os.name == "nt":  # Windows cannot replace an open file.
                self.close()
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        self.close()
        self.file = self._open()

    def _open(self) -> BinaryIO:
        with file_errors(self.path, "write"):
            is_stream = self.path.exists() and not self.path.is_file()
            file = open(self.path, "ab" if is_stream else "a+b", opener=open_privately)  # noqa: SIM115
        if not is_stream and not self._lock(file):
            file.close()
            raise UsageError(f"another run is writing {self.path}; wait for it, or choose another --output")
        return file

    def _lock(self, file: IO[bytes]) -> bool:
        """False if another run holds the lock, or has just replaced the file."""
        from filelock import lock_descriptor

        try:
            is_locked = lock_descriptor(file.fileno(), blocking=False)
            return is_locked and os.path.samestat(self.path.stat(), os.fstat(file.fileno()))
        except OSError:
            return True  # Some network file systems have no locks.


def open_privately(path: str, flags: int) -> int:
    """An `opener` for `open` that makes a new file readable by its owner only."""
    return os.open(path, flags, 0o600)
