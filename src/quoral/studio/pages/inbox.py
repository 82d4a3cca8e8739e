"""The open pauses, and the form that answers one."""

from typing import Any

from starlette.responses import Response

from quoral.app.answers import open_pauses
from quoral.core.error_records import message_of
from quoral.core.errors import InputError, NotFoundError, PauseClosedError
from quoral.journal.pauses import make_pause
from quoral.studio.form import Form
from quoral.studio.visit import PAGE_SIZE, Visit


async def pauses(visit: Visit) -> Response:
    page: dict[str, Any] = {"now": visit.now, "root_id": visit.given("execution"), "after": visit.given("after")}
    # Late pauses are dropped from a page, so only the store's own list tells where the next one begins.
    stored = await visit.store.pauses(**page, limit=PAGE_SIZE + 1)
    return visit.render(
        "inbox.html",
        pauses=await open_pauses(visit.store, **page, limit=PAGE_SIZE),
        last_id=stored[PAGE_SIZE - 1].id if len(stored) > PAGE_SIZE else None,
    )


async def pause(visit: Visit) -> Response:
    row = await visit.store.pause(visit.needed("id"))
    if row is None:
        raise NotFoundError(f"no pause has the id {visit.needed('id')!r}")
    asked, status, problem = make_pause(row), 200, None
    form = Form(asked.schema, as_json=visit.given("json") is not None)
    if visit.request.method == "POST":
        async with visit.request.form(max_files=0) as sent:
            form.fill(sent.multi_items())
        try:
            await visit.app.answer(row.id, form.answer())
            return visit.go_to("execution", id=row.root_id, done="answer")
        except (InputError, PauseClosedError) as error:
            status, problem = 422 if isinstance(error, InputError) else 409, message_of(error)
    is_late = row.closes_at is not None and visit.now >= row.closes_at
    state = "expired" if row.state == "open" and is_late else row.state
    return visit.render("pause.html", status, row=row, pause=asked, state=state, form=form, problem=problem)
