"""Keeps other websites and other users of this machine out of the studio.

The token is the first segment of every path, and pages link to each other relatively. A cookie would do
less: browsers send it to every port of a host, and so to any other server on this machine.
"""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quoral.web.access import is_token

# Any port, because a forwarded one differs from ours. A rebinding attack needs a name of its own.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, site: ASGIApp, token: str) -> None:
        self._site = site
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(scope)
        await (self._site if refusal is None else PlainTextResponse(refusal, 403))(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):
            return "The studio answers only at 127.0.0.1 and localhost."
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return "The studio takes no requests from other sites."
        if not is_token(scope["path"][1:].partition("/")[0], self._token):
            return "Open the whole address that `quoral studio` printed. Its token is new at each start."
        return None
