"""Keeps keys and passwords out of anything that is stored, logged or shown."""

import os
import re

MASK = "[redacted]"
_MIN_SECRET_CHARS = 8
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_SECRET_TEXT = re.compile(
    r"(://?[^/\s:@]{0,256}:)[^\s/]{1,256}(?=@)"
    r"|(\bBearer )[\w.~+/=-]{8,}"
    r"|(\b(?:password|api_?key)=)[^\s&]+"
    r"|\bsk-[\w*-]{8,}"
)
_known: set[str] = set()


def keep_secret(secret: str) -> None:
    """Mask `secret` from now on. For keys that were given in code, which the environment does not show."""
    if len(secret) >= _MIN_SECRET_CHARS:
        _known.add(secret)


def redact(text: str) -> str:
    """Mask known keys, secret environment values, passwords in addresses, and text shaped like a key."""
    from_environment = (os.environ[name] for name in os.environ if _SECRET_NAME.search(name))
    for secret in (*_known, *from_environment):
        if len(secret) >= _MIN_SECRET_CHARS:
            text = text.replace(secret, MASK)
    return _SECRET_TEXT.sub(lambda found: (found[1] or found[2] or found[3] or "") + MASK, text)
