"""One request to a page: its query, the store, and the way to answer."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from quoral.app.app import App, open_host
from quoral.app.inputs import check_id
from quoral.app.offers import Offers
from quoral.core.errors import NotFoundError, UsageError
from quoral.results.result import Result
from quoral.stores.contract import Store, Summary
from quoral.studio.recent import RecentResults
from quoral.studio.rendering import TEMPLATES, link
from quoral.web.cancelling import Cancellations

T = TypeVar("T")
PAGE_SIZE = 50


class Page(Struct, Generic[T], frozen=True):
    """A slice of a list that is in memory."""

    items: Sequence[T]
    number: int
    last: int
    total: int


class Visit:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.app: App = request.app.state.app
        self.cancellations: Cancellations = request.app.state.cancellations
        self.store: Store = self.app.store
        host = open_host(self.app)
        self.offers = Offers(self.store) if host is None else host.offers
        self.now = self.app.clock.time()

    @classmethod
    def endpoint(cls, page: Callable[["Visit"], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return await page(cls(request))

        return answer

    def given(self, name: str) -> str | None:
        value = self.request.query_params.get(name) or None
        if value is not None and "\0" in value:
            raise UsageError(f"{name} holds a NUL character")
        return value

    def needed(self, name: str) -> str:
        if (value := self.given(name)) is None:
            raise UsageError(f"this address lacks its {name}")
        return value

    def number(self, name: str, *, default: int, most: int) -> int:
        """A count from 1, held within `most`."""
        text = self.given(name) or str(default)
        if not (text.isdecimal() and len(text) < 12):
            raise UsageError(f"{name} takes a whole number")
        return max(1, min(int(text), most))

    def page_of(self, items: Sequence[T]) -> Page[T]:
        last = max(1, -(-len(items) // PAGE_SIZE))
        number = self.number("page", default=1, most=last)
        return Page(items[(number - 1) * PAGE_SIZE : number * PAGE_SIZE], number, last, len(items))

    async def summary(self, execution_id: str) -> Summary:
        check_id(execution_id)
        if (summary := await self.store.summary(execution_id)) is None:
            raise NotFoundError(f"no execution has the id {execution_id!r}")
        return summary

    async def result(self, summary: Summary | None = None) -> Result[Any]:
        """Of `summary`, or else of the execution that the query names."""
        recent: RecentResults = self.request.app.state.recent
        return await recent.read(summary or await self.summary(self.needed("id")))

    def again(self, **changes: object) -> str:
        """This page's address, with some of its query changed."""
        return link("", **{**self.request.query_params, **changes}) or "?"

    def render(self, template: str, status_code: int = 200, /, **context: Any) -> Response:
        to_top = "../" * (self.request.scope["path"].count("/") - 2)
        return HTMLResponse(TEMPLATES.get_template(template).render(visit=self, to_top=to_top, **context), status_code)

    @staticmethod
    def go_to(page: str, /, **query: object) -> Response:
        return RedirectResponse(link(page, **query), 303)
