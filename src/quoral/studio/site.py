"""The studio's routes. Ids travel in the query, where `/` and `..` mean nothing."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from quoral.app.app import App
from quoral.core.error_records import message_of
from quoral.core.errors import NotFoundError, QuoralError, UsageError
from quoral.results.render.html import STYLE
from quoral.studio.guard import Guard
from quoral.studio.pages import batches, download, execution, frontier, inbox, listing, step, workflows
from quoral.studio.recent import RecentResults
from quoral.studio.reports import Reports
from quoral.studio.visit import Visit
from quoral.web.cancelling import Cancellations


def make_site(app: App, token: str) -> ASGIApp:
    """The studio for an open `app`, below `/token/`."""
    routes = [
        Route("/", Visit.endpoint(listing.executions)),
        Route("/execution", Visit.endpoint(execution.overview)),
        Route("/launch", Visit.endpoint(execution.branches)),
        Route("/steps", Visit.endpoint(step.steps)),
        Route("/step", Visit.endpoint(step.step)),
        Route("/cancel", Visit.endpoint(execution.cancel), methods=["POST"]),
        Route("/retry", Visit.endpoint(execution.retry), methods=["POST"]),
        Route("/inbox", Visit.endpoint(inbox.pauses)),
        Route("/pause", Visit.endpoint(inbox.pause), methods=["GET", "POST"]),
        Route("/workflows", Visit.endpoint(workflows.names)),
        Route("/workflow", Visit.endpoint(workflows.statistics)),
        Route("/frontier", Visit.endpoint(frontier.frontier)),
        Route("/batches", Visit.endpoint(batches.latest)),
        Route("/batch", Visit.endpoint(batches.batch)),
        Route("/download", Visit.endpoint(download.download)),
        Route("/retry-cause", Visit.endpoint(batches.retry_cause), methods=["POST"]),
        Route("/compare", Visit.endpoint(batches.comparison)),
        Route("/timeline.css", lambda _: Response(STYLE, media_type="text/css")),
        Mount("/static", StaticFiles(packages=[("quoral.studio", "static")])),
    ]
    site = Starlette(
        routes=[Mount(f"/{token}", routes=routes)], exception_handlers={QuoralError: _problem, HTTPException: _problem}
    )
    site.state.app = app
    site.state.cancellations = Cancellations(app)
    site.state.recent = RecentResults(app.store)
    site.state.reports = Reports()
    return Guard(site, token)


async def _problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status = 404 if isinstance(error, NotFoundError) else 400 if isinstance(error, UsageError) else 503
        message = message_of(error)
    return Visit(request).render("problem.html", status, message=message, is_missing=status == 404)
