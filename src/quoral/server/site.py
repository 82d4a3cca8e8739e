"""Puts the routes, the guard and the service together as one ASGI app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import cache, partial

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from quoral.app.app import DEFAULT_GRACE, App
from quoral.core.checks import check_count
from quoral.core.durations import check_duration
from quoral.server.bodies import refuse_unknown_query
from quoral.server.chat import chat_routes
from quoral.server.errors import HttpError, invalid
from quoral.server.executions import execution_routes
from quoral.server.guard import BearerGuard, choose_token
from quoral.server.openapi import document
from quoral.server.pauses import pause_routes
from quoral.server.service import Service
from quoral.web.limits import MAX_BODY_BYTES, MAX_REQUESTS


def create_app(
    app: App,
    *,
    token: str | None = None,
    max_requests: int = MAX_REQUESTS,
    max_body_bytes: int = MAX_BODY_BYTES,
    grace: timedelta = DEFAULT_GRACE,
) -> FastAPI:
    """Make the ASGI app that serves the workflows of `app`.

    Its lifespan opens `app`, unless that is open, and runs a worker, which continues what an earlier server left.

    Args:
        app: An `App` with `workflows`.
        token: The bearer token that every request needs. The default is `QUORAL_API_TOKEN`. Without that, a new one
            is printed on standard error.
        max_requests: How many requests may be in flight, and how many executions that requests began may run.
        max_body_bytes: The size of the largest request body.
        grace: How long running executions may go on when the lifespan ends. The next server continues the rest.

    Raises:
        ConfigurationError: The app has no workflows, or the token cannot be sent in a header.
        TypeError: A limit has the wrong type.
        ValueError: A limit is not positive.
    """
    check_count("max_requests", max_requests)
    check_count("max_body_bytes", max_body_bytes)
    check_duration("grace", grace or None)
    service = Service(app, max_executions=max_requests, grace=grace)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        async with service.running():
            yield

    site = FastAPI(
        title="Quoral",
        version="1",
        lifespan=lifespan,
        dependencies=[Depends(refuse_unknown_query)],
        docs_url=None,  # A browser cannot send the token for a page, and the page would load scripts from elsewhere.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
    )
    for routes in (chat_routes, execution_routes, pause_routes):
        site.include_router(routes(service))
    site.openapi = cache(partial(document, site, service.workflows))  # type: ignore[method-assign]
    site.add_middleware(
        BearerGuard,
        token=choose_token(token),
        max_requests=max_requests,
        max_body_bytes=max_body_bytes,
        store=app.store.address,
    )
    site.state.service = service
    return site


async def _refuse(request: Request, error: Exception) -> Response:
    """The framework's own refusals, in the shape of all others."""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        name = str(problem["loc"][-1])
        return invalid(f"{name}: {problem['msg']}", name).response()
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}; GET /openapi.json lists the routes"
    return HttpError(error.status_code, "unknown_route", message, headers=error.headers).response()
