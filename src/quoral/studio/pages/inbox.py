"""The open pauses, and the form that answers one."""

from starlette.responses import Response

from quoral.app.answers import check_open, open_pauses
from quoral.core.error_records import message_of
from quoral.core.errors import InputError, NotFoundError, PauseClosedError
from quoral.core.tags import parse_tags
from quoral.results.pauses import make_pause
from quoral.stores.contract import StoredPause
from quoral.studio.form import Form
from quoral.studio.visit import PAGE_SIZE, Visit


async def pauses(visit: Visit) -> Response:
    root_id, after = visit.given("execution"), visit.given("after")
    tags = parse_tags(filter(None, [visit.given("tag")]))
    found = await open_pauses(visit.store, now=visit.now, root_id=root_id, tags=tags, after=after, limit=PAGE_SIZE + 1)
    last_id = found[PAGE_SIZE - 1].id if len(found) > PAGE_SIZE else None
    return visit.render("inbox.html", pauses=found[:PAGE_SIZE], last_id=last_id)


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
    state = await _state(visit, row)
    return visit.render("pause.html", status, row=row, pause=asked, state=state, form=form, problem=problem)


async def _state(visit: Visit, row: StoredPause) -> str:
    """A pause whose time is up stays open in the store until an owner applies the deadline."""
    try:
        await check_open(visit.store, row, visit.now)
    except PauseClosedError:
        return "expired" if row.state == "open" else row.state
    return row.state
