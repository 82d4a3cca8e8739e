"""The HTTP client that the providers' SDKs are given."""

from urllib.request import getproxies

import httpx2

from quoral.models.providers.bodies import limit_body

_TIMEOUT = httpx2.Timeout(None, connect=5)
"""The meter bounds each attempt as a whole."""


def new_client(*, uses_tls: bool = True) -> httpx2.AsyncClient:
    """A client for an `http://` address needs no certificates, which are slow to load."""
    return httpx2.AsyncClient(
        timeout=_TIMEOUT,
        limits=httpx2.Limits(max_keepalive_connections=100),
        transport=_transport(uses_tls=uses_tls),
        event_hooks={"response": [limit_body]},
    )


def _transport(*, uses_tls: bool) -> httpx2.AsyncBaseTransport | None:
    """`None` behind a proxy: HTTPX2 applies the environment's proxies only to transports that it builds itself."""
    if getproxies().keys() & {"http", "https", "all"}:
        return None
    from quoral.models.providers.transport import AiohttpTransport  # aiohttp is slow to import.

    return AiohttpTransport(uses_tls=uses_tls)
