"""Errors as JSON, and back again without importing or calling anything that a record names."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from msgspec import Struct

from quoral.core.errors import QuoralError, RecordedError
from quoral.core.redaction import is_secret_name, redact
from quoral.core.tracebacks import user_traceback

MAX_CAUSES = 8
MAX_MESSAGE_CHARS = 10_000

Detail = str | int | float | bool | None


class ErrorRecord(Struct, frozen=True, omit_defaults=True):
    """An error's class and bases (its own class first), message, scalar attributes, cause and traceback."""

    classes: tuple[str, ...]
    message: str
    details: dict[str, Detail] = {}
    cause: "ErrorRecord | None" = None
    traceback: str = ""
    """The user's own frames as Python prints them, without variables. Empty if there were none."""

    @property
    def name(self) -> str:
        return self.classes[0].rpartition(":")[2].rpartition(".")[2]

    def chain(self) -> Iterator["ErrorRecord"]:
        link: ErrorRecord | None = self
        while link is not None:
            yield link
            link = link.cause

    def find(self, kind: type[BaseException]) -> "ErrorRecord | None":
        """The first of this error and its causes that is a `kind`."""
        wanted = _class_name(kind)
        return next((link for link in self.chain() if wanted in link.classes), None)

    def format_traceback(self) -> str:
        """Each error of the chain that has frames, the first cause first, as Python prints them. It may be empty."""
        links = [link for link in self.chain() if link.traceback]
        return "\n\nThat caused:\n\n".join(
            f"Traceback (most recent call last):\n{link.traceback}\n{link.name}: {link.message}".removesuffix(": ")
            for link in reversed(links)
        )

    def restore(self) -> Exception:
        """Rebuild the error as the nearest class that is already loaded. No constructor runs."""
        loaded = {_class_name(kind): kind for kind in _subclasses(Exception)}
        return self._restore(loaded)

    def _restore(self, loaded: dict[str, type[Exception]]) -> Exception:
        kind = next((loaded[name] for name in self.classes if name in loaded), RecordedError)
        base: type[Exception] = next(base for base in kind.__mro__ if vars(builtins).get(base.__name__) is base)
        try:
            error = base.__new__(kind)
        except TypeError:  # Extension types and exception groups cannot exist without their constructor.
            error = RecordedError()
        is_exact = _class_name(type(error)) == self.classes[0]
        error.args = (self.message if is_exact else f"{self.name}: {self.message}",)
        vars(error).update(self.details)
        vars(error)["_quoral_record"] = self
        if self.traceback and not isinstance(error, QuoralError):
            vars(error)["__notes__"] = [f"It was raised at:\n{self.traceback}"]
        if self.cause is not None:
            BaseException.__setattr__(error, "__cause__", self.cause._restore(loaded))
        return error


def record_error(error: BaseException, *, causes: int = MAX_CAUSES) -> ErrorRecord:
    """Describe `error` for the journal, with secrets removed."""
    known = vars(error).get("_quoral_record")
    if isinstance(known, ErrorRecord):
        return known
    cause = error.__cause__
    return ErrorRecord(
        tuple(_class_name(kind) for kind in type(error).__mro__[:-1]),
        message_of(error),
        {
            name: _clean(value) if isinstance(value, str) else value
            for name, value in vars(error).items()
            if _is_detail(name, value)
        },
        record_error(cause, causes=causes - 1) if cause is not None and causes else None,
        _clean(frames) if (frames := user_traceback(error)) else "",
    )


def message_of(error: BaseException) -> str:
    """The error's text, safe to store and to show."""
    known = vars(error).get("_quoral_record")
    if isinstance(known, ErrorRecord):
        return known.message
    with suppress(Exception):
        return _clean(str(error))
    return ""


def describe_error(error: BaseException) -> str:
    """One line for a message that quotes `error`."""
    text = message_of(error)
    if isinstance(error, QuoralError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _is_detail(name: str, value: object) -> bool:
    has_secret_word = any(word in name.lower() for word in ("key", "secret", "password", "token"))
    if name.startswith("_") or has_secret_word or is_secret_name(name):
        return False
    return value is None or type(value) in (str, float, bool) or (type(value) is int and abs(value) < 2**63)


def _clean(text: str) -> str:
    return redact(text)[:MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()


def _class_name(kind: type) -> str:
    # One file is `__main__` in one process and a named module in the next, so it goes by its file's name.
    module = kind.__module__
    if module == "__main__":
        module = PurePath(getattr(sys.modules[module], "__file__", module)).stem
    return f"{module}:{kind.__qualname__}"


def _subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    for kind in type.__subclasses__(base):
        yield kind
        yield from _subclasses(kind)
