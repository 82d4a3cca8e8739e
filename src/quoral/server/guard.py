"""What every request passes first: the token, the limits, and the last resort for errors."""

import os
import re
import sys

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quoral.core.errors import ConfigurationError
from quoral.core.redaction import keep_secret
from quoral.server.errors import HttpError, busy, http_error
from quoral.web.access import is_token, new_token

TOKEN_VARIABLE = "QUORAL_API_TOKEN"
SPARE_REQUESTS = 32
"""A full server still takes this many cancellations and answers, since they are what ends other requests."""
_SENDABLE = re.compile(r"[!-~]+")


def choose_token(given: str | None) -> str:
    """`given`, else the variable's value, else a new token, which is printed. Raises `ConfigurationError`."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None if given is None else given
    if token is None:
        token = new_token()
        print(f"clients need this bearer token, which is new at each start: {TOKEN_VARIABLE}={token}", file=sys.stderr)
    elif not _SENDABLE.fullmatch(token):
        raise ConfigurationError("the bearer token must be one or more ASCII characters, with no spaces")
    keep_secret(token)
    return token


class BearerGuard:
    def __init__(self, site: ASGIApp, *, token: str, max_requests: int, max_body_bytes: int, store: str) -> None:
        self._site = site
        self._token = token
        self._max_requests = max_requests
        self._max_body_bytes = max_body_bytes
        self._store = store
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._site(scope, receive, send)
        elif refusal := self._refusal(scope):
            await refusal.response()(scope, receive, send)
        else:
            self._in_flight += 1
            try:
                await self._serve(scope, receive, send)
            finally:
                self._in_flight -= 1

    def _refusal(self, scope: Scope) -> HttpError | None:
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not is_token(given.strip(), self._token):
            message = "send the server's token as `Authorization: Bearer TOKEN`; it is an OpenAI client's API key"
            return HttpError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})
        length = headers.get("content-length", "")
        if length.isdecimal() and float(length) > self._max_body_bytes:
            return self._too_large()
        frees_room = scope["method"] == "POST" and scope["path"].endswith(("/cancel", "/answer"))
        limit = self._max_requests + (SPARE_REQUESTS if frees_room else 0)
        return busy("requests") if self._in_flight >= limit else None

    def _too_large(self) -> HttpError:
        return HttpError(413, "too_large", f"the body is over the limit of {self._max_body_bytes:,} bytes")

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, has_answered = 0, False

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_body_bytes:
                raise self._too_large()
            return message

        async def send_and_note(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        try:
            await self._site(scope, receive_within_limit, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = http_error(error, self._store)
            if not has_answered:
                await failure.response()(scope, receive, send)
