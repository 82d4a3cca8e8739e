"""Groups failures that differ only in their particulars: ids, amounts, and values quoted from the row's own input."""

import re
from collections.abc import Collection, Iterable, Sequence
from hashlib import sha256
from http import HTTPStatus

from msgspec import Struct

from quoral.stores.contract import Summary
from quoral.stores.texts import Preview

_QUOTED = re.compile(r"""(?<!\w)'([^']*)(?:'|…$)|"([^"]*)(?:"|…$)""")
_NUMBERED = re.compile(r"\b(?=\w*\d)\w+(?:\.\w+)*")
_BODY = re.compile(r"""\{\s*["']""")
_STATUSES = {str(status.value) for status in HTTPStatus if status >= HTTPStatus.BAD_REQUEST}
_CODE_NAMES = ("status ", "HTTP ", "code: ", "code ", "Errno ")
_COMPARED_CHARS = 20


class Cause(Struct):
    """Failures of one kind, the latest first."""

    key: str
    """Names it in an address."""
    rows: list[tuple[Summary, Preview]]

    @property
    def text(self) -> str:
        """The latest one's."""
        row, preview = self.rows[0]
        return preview.outcome(None, row.error)

    @property
    def retriable(self) -> list[str]:
        """The ids of those that have no retry pending."""
        return [row.id for row, _ in self.rows if row.is_at_rest]


def by_cause(rows: Iterable[Summary], previews: dict[str, Preview]) -> list[Cause]:
    """The commonest first."""
    causes: dict[str, Cause] = {}
    shown = [(row, previews.get(row.id, Preview())) for row in rows]
    patterns = patterns_of([(preview.outcome(None, row.error), preview.input) for row, preview in shown])
    for (row, preview), pattern in zip(shown, patterns, strict=True):
        key = sha256(pattern.encode(errors="backslashreplace")).hexdigest()[:16]
        causes.setdefault(key, Cause(key, [])).rows.append((row, preview))
    return sorted(causes.values(), key=lambda cause: -len(cause.rows))


def patterns_of(failures: Sequence[tuple[str, str]]) -> list[str]:
    """Each error without its particulars. It comes with the preview of its row's input, which may be cut.

    A number such as 404 is an HTTP status, unless the input holds it and another row has an ordinary number there.
    """
    with_statuses = [_pattern_of(error, input, own_numbers=()) for error, input in failures]
    known, patterns = set(with_statuses), []
    for (error, input), pattern in zip(failures, with_statuses, strict=True):
        own = _STATUSES.intersection(_NUMBERED.findall(input))
        without = _pattern_of(error, input, own_numbers=own) if own else pattern
        patterns.append(without if without in known else pattern)
    return patterns


def _pattern_of(error: str, input: str, *, own_numbers: Collection[str]) -> str:
    name, colon, message = error.partition(":")
    body = _BODY.search(message)

    def quoted(found: re.Match[str]) -> str:
        start = (found[1] or found[2] or "").partition("\\")[0][:_COMPARED_CHARS]
        if body is not None and found.start() > body.start():  # A service's reply names its cause in quotes.
            return found[0]
        return "…" if start.strip() in input or input.endswith("…") else found[0]

    def numbered(found: re.Match[str]) -> str:
        is_status = found[0] in _STATUSES and found[0] not in own_numbers
        return found[0] if is_status or found.string.endswith(_CODE_NAMES, 0, found.start()) else "…"

    return name + colon + _NUMBERED.sub(numbered, _QUOTED.sub(quoted, message))
