"""What a search finds, and what a list shows, of an execution's input, output and error.

Text is split into words here and not by the databases, so that every store finds the same executions. Case and accents
are ignored. So are the zeros that end a fraction. A script that has no spaces, or joins particles to its words as
Korean does, is indexed by each character and each pair of characters.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import TypeGuard, cast

from msgspec import Raw, Struct
from msgspec.json import encode

from quoral.core.encoding.stored import plain_value
from quoral.core.error_records import ErrorRecord
from quoral.core.errors import UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event, ExecutionStarted, ExecutionStopped

MAX_WORDS = 10_000
"""The different words that are indexed of one value. With `MAX_WORD_BYTES`, they fit PostgreSQL's `tsvector`."""
MAX_WORD_BYTES = 32
MAX_QUERY_WORDS = 64
PREVIEW_CHARS = 200
_CAUSE_START_CHARS = 80
_SHORTEST_PREFIX = 3
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3"
_WORD = rf"([{_UNSPACED}]+)|(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+"
"""Compiled at its first use, because such wide ranges take milliseconds."""
_ASCII_WORD = re.compile(r"[a-z0-9]+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_PLAIN_LETTERS = str.maketrans(dict(zip("łøđðħŧ\u0131æœþ", [*"loddhti", "ae", "oe", "th"], strict=True)))
"""Unicode does not decompose these."""
_FRACTION = re.compile(r"(?<=\d\.)\d+\b|(?<=\d,)\d\d\b")
_ENCODED_FILE = re.compile(r"[A-Za-z0-9+/=_-]{1000,}")


class Preview(Struct, frozen=True, gc=False, omit_defaults=True):
    """One line of each. It is empty if there is none, or if the journal is corrupt."""

    input: str = ""
    output: str = ""
    cause: str = ""
    """The innermost error, without the steps and children that it passed through."""

    def outcome(self, finish: str | None, error: str | None) -> str:
        """The cause or the output, with what the execution's summary adds: its finish's name, or its own error."""
        return self.cause or error or ": ".join(filter(None, [finish, self.output]))


class Ends(Struct, frozen=True, gc=False):
    """What an execution was given, and what it has ended with."""

    input: Raw
    stop: ExecutionStopped | None

    @classmethod
    def of(cls, events: Sequence[Event], status: ExecutionStatus) -> "Ends":
        """`events` may lack the middle of the journal."""
        stops = (event for event in reversed(events) if type(event) is ExecutionStopped and event.status == status)
        has_stopped = status.has_ended or status is ExecutionStatus.INTERRUPTED
        return cls(cast(ExecutionStarted, events[0]).input, next(stops, None) if has_stopped else None)

    def values(self) -> tuple[object, object, str]:
        """The input and the output as plain JSON, and the innermost error."""
        stop = self.stop
        output = plain_value(stop.output) if stop and stop.status is ExecutionStatus.FINISHED else None
        return plain_value(self.input), output, _cause(stop.error) if stop and stop.error else ""


def preview_of(values: tuple[object, object, str]) -> Preview:
    """`values` are those of `Ends`."""
    input, output, cause = values
    if len(cause := " ".join(cause.split())) > PREVIEW_CHARS:  # A long message, such as a log, ends with its point.
        cause = f"{cause[:_CAUSE_START_CHARS]}…{cause[_CAUSE_START_CHARS + 1 - PREVIEW_CHARS :]}"
    return Preview(_line(input), _line(output), cause)


def words_of(values: Sequence[object]) -> set[str]:
    """The words in some plain JSON values."""
    found: set[str] = set()
    for value in values:
        own: set[str] = set()
        pieces = dict.fromkeys(" ".join(_texts(value)).split())  # A long text is mostly repeats, which go at once.
        text = " ".join(pieces)
        for word in _words(" ".join([text, *map(_trimmed, _FRACTION.finditer(text))])):
            own.add(word)
            if len(own) == MAX_WORDS:
                break
        found |= own
    return found


def query_words(text: str) -> list[str]:
    """The words that an execution must all have. One that ends in `*` need only begin a word.

    Raises:
        UsageError: There is no word, or there are too many.
    """
    words = list(islice(_words(_FRACTION.sub(_trimmed, text)), MAX_QUERY_WORDS + 1))
    if not words:
        raise UsageError(f"a search looks for letters and digits, and {text[:40]!r} has none")
    if len(words) > MAX_QUERY_WORDS:
        raise UsageError("this search is too long; give a few of its words")
    return [word if len(word) < _SHORTEST_PREFIX or word.isdigit() else f"{word}*" for word in dict.fromkeys(words)]


def has_words(words: set[str], query: Sequence[str]) -> bool:
    """Whether `words` match all of what `query_words` gave."""
    return all(
        any(word.startswith(wanted[:-1]) for word in words) if wanted.endswith("*") else wanted in words
        for wanted in query
    )


def _trimmed(fraction: re.Match[str]) -> str:
    return fraction[0].rstrip("0")


def _words(text: str) -> Iterator[str]:
    if text.isascii():
        yield from (found[0][:MAX_WORD_BYTES] for found in _ASCII_WORD.finditer(text.lower()))
        return
    folded = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()))
    for found in re.finditer(_WORD, folded.translate(_PLAIN_LETTERS)):
        if run := found[1]:
            yield from run
            yield from map("".join, pairwise(run))
        else:
            yield found[0].encode()[:MAX_WORD_BYTES].decode(errors="ignore")


def _texts(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += reversed([part for member in value.items() for part in member])
        elif isinstance(value, list):
            pending += reversed(value)
        elif value is not None and not _ENCODED_FILE.fullmatch(text := str(value)):
            yield text


def _line(value: object) -> str:
    if isinstance(value, dict) and value:
        text = "; ".join(f"{name}: {_start(member)}" for name, member in islice(value.items(), PREVIEW_CHARS))
    else:
        text = "" if value is None else _start(value)
    return text if len(text) <= PREVIEW_CHARS else f"{text[: PREVIEW_CHARS - 1]}…"


def is_plain_text(value: object) -> TypeGuard[str]:
    """Whether it is a text that, without its quotes, cannot be taken for `null`, `true` or `false`."""
    return isinstance(value, str) and value not in ("null", "true", "false")


def _start(value: object) -> str:
    text = value if is_plain_text(value) else encode(value).decode()
    return " ".join(text[: PREVIEW_CHARS * 8].split())


def _cause(error: ErrorRecord) -> str:
    """An innermost error that says nothing, such as a bare `CancelledError`, gives way to the one around it."""
    telling = next((link for link in reversed(list(error.chain())) if link.message), None)
    return f"{telling.name}: {telling.message}" if telling else list(error.chain())[-1].name
