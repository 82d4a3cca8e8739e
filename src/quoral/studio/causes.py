"""Groups failures that differ only in their particulars: ids, amounts, and values quoted from the row's own input."""

import re
from collections.abc import Iterable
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
    for row in rows:
        preview = previews.get(row.id, Preview())
        pattern = pattern_of(preview.outcome(None, row.error), preview.input)
        key = sha256(pattern.encode(errors="backslashreplace")).hexdigest()[:16]
        causes.setdefault(key, Cause(key, [])).rows.append((row, preview))
    return sorted(causes.values(), key=lambda cause: -len(cause.rows))


def pattern_of(error: str, input: str) -> str:
    """`error` without its particulars. `input` is the preview of the row's input, which may be cut."""
    name, colon, message = error.partition(":")
    body = _BODY.search(message)

    def quoted(found: re.Match[str]) -> str:
        start = (found[1] or found[2] or "").partition("\\")[0][:_COMPARED_CHARS]
        if body is not None and found.start() > body.start():  # A service's reply names its cause in quotes.
            return found[0]
        return "…" if start.strip() in input or input.endswith("…") else found[0]

    def numbered(found: re.Match[str]) -> str:
        is_status = found[0] in _STATUSES and found[0] not in _NUMBERED.findall(input)
        return found[0] if is_status or found.string.endswith(_CODE_NAMES, 0, found.start()) else "…"

    return name + colon + _NUMBERED.sub(numbered, _QUOTED.sub(quoted, message))
