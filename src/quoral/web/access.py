"""The tokens that keep strangers out."""

import secrets


def new_token() -> str:
    return secrets.token_urlsafe(24)


def is_token(given: str, token: str) -> bool:
    """Compare in a time that does not tell how much of `given` is right."""
    return secrets.compare_digest(given.encode(), token.encode())
