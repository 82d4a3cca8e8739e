"""Checks on options that several public calls share."""

import re

MAX_NAME_CHARS = 200
MAX_IDENTIFIER_CHARS = 256
_FORBIDDEN_IN_IDENTIFIER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_FORBIDDEN_IN_NAME = re.compile(r"[/#\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def check_count(option: str, value: object, *, least: int = 1) -> None:
    """Refuse anything but `None` or a whole number from `least` up."""
    if value is None:
        return
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{option} takes a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{option} must be at least {least}, not {value}")


def check_name(what: str, name: object) -> None:
    """Refuse a name that could not be one segment of a step path."""
    if not isinstance(name, str):
        raise TypeError(f"{what} takes a name as its first argument, not {name!r}")
    if not 0 < len(name) <= MAX_NAME_CHARS or _FORBIDDEN_IN_NAME.search(name):
        raise ValueError(
            f"{what} needs a name of 1 to {MAX_NAME_CHARS} characters without '/', '#' or control characters, "
            f"not {name[:MAX_NAME_CHARS]!r}"
        )


def check_identifier(what: str, text: object, refusal: type[Exception] = ValueError) -> None:
    """Refuse text that a store could not look up, such as an id, a key or a tag's value."""
    if not isinstance(text, str):
        raise TypeError(f"{what} is a string, not {text!r}")
    if not 0 < len(text) <= MAX_IDENTIFIER_CHARS or _FORBIDDEN_IN_IDENTIFIER.search(text):
        raise refusal(f"{what} has 1 to {MAX_IDENTIFIER_CHARS} characters and no control characters: {text[:80]!r}")
