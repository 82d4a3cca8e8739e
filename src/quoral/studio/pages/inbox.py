"""The queue of open pauses, the answered ones, and the form that answers one and leads to the next."""

from collections.abc import Iterator
from typing import Any

from msgspec import json
from msgspec.structs import replace
from starlette.responses import Response

from quoral.app.answers import MemberAnswer
from quoral.core.encoding.stored import plain_value
from quoral.core.error_records import message_of
from quoral.core.errors import InputError, NotFoundError, PauseClosedError
from quoral.core.paths import split
from quoral.core.tags import parse_tags
from quoral.journal.events import PauseAnswered
from quoral.results.pauses import make_pause
from quoral.stores.contract import StoredPause
from quoral.stores.filters import PauseFilters
from quoral.studio.form import Form
from quoral.studio.values import is_same
from quoral.studio.visit import PAGE_SIZE, Visit

_FILTERS = ("workflow", "name", "tag", "batch", "execution")


async def pauses(visit: Visit) -> Response:
    shows_answered, after = visit.given("show") == "answered", visit.given("after")
    filters = _filters(visit) | PauseFilters(after=after)
    if shows_answered:
        found = await visit.store.answered_pauses(limit=PAGE_SIZE + 1, **filters)
    else:
        found = await visit.offers.open_pauses(now=visit.now, limit=PAGE_SIZE + 1, **filters)
    if after and not found:
        return visit.go_to("inbox", show=visit.given("show"), **_queue(visit))
    is_whole_queue = not shows_answered and not after and len(found) <= PAGE_SIZE
    return visit.render(
        "inbox.html",
        pauses=found[:PAGE_SIZE],
        last_id=found[PAGE_SIZE - 1].id if len(found) > PAGE_SIZE else None,
        shows_answered=shows_answered,
        waiting=len(found) if is_whole_queue else await _count(visit),
        queue=_queue(visit),
        previous=await _previous(visit),
        **(_asking(found[0], "open") if found and not shows_answered else {"row": None}),
    )


async def pause(visit: Visit) -> Response:
    row = await _row(visit)
    if visit.given("skip"):
        return await _go_on(visit, row)
    form, status, problem = Form(make_pause(row).schema, as_json=visit.given("json") is not None), 200, None
    if visit.request.method == "POST":
        async with visit.request.form(max_files=0) as sent:
            form.fill(sent.multi_items())
        try:
            if visit.given("switch"):
                form = form.switched()
            else:
                await _answer(visit, row, form)
                return await _go_on(visit, row, answered=row.id)
        except (InputError, PauseClosedError) as error:
            status, problem = 422 if isinstance(error, InputError) else 409, message_of(error)
            row = await _row(visit)
    state, why_closed = await _state(visit, row)
    return visit.render(
        "pause.html",
        status,
        problem=problem,
        summary=await visit.summary(row.execution_id),
        waiting=await _count(visit),
        queue=_queue(visit),
        previous=await _previous(visit),
        **_asking(await _with_answer(visit, row), state, form, why_closed),
    )


def _asking(row: StoredPause, state: str, form: Form | None = None, why_closed: str = "") -> dict[str, Any]:
    """What the question and its form are drawn from."""
    asked = make_pause(row)
    is_request = isinstance(asked.input, dict) and asked.input.keys() == {"agent", "tool", "arguments"}
    is_approval = is_request and split(row.path)[1] == "approval"
    return {
        "row": row,
        "pause": asked,
        "state": state,
        "why_closed": why_closed,
        "form": form or Form(asked.schema),
        "is_approval": is_approval,
        "arguments": list(_arguments(asked.input["arguments"])) if is_approval else [],
    }


def _arguments(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each value under its dotted name, so that a nested text shows its lines and not its escapes."""
    is_nested = isinstance(value, list) and any(isinstance(item, dict | list) or "\n" in str(item) for item in value)
    if is_nested or (isinstance(value, dict) and value):
        for key, item in enumerate(value) if is_nested else value.items():
            yield from _arguments(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value if isinstance(value, str) and value.strip() else json.encode(value).decode()


async def _answer(visit: Visit, row: StoredPause, form: Form) -> None:
    """Sending again the answer that was recorded, as a double click does, succeeds.

    So it is checked by the schema alone and stored as it was typed, even by an app that has the question's type.
    """
    answer = form.answer()
    try:
        await visit.app.answer(row.id, MemberAnswer(form.member, answer))
    except PauseClosedError:
        row = await _row(visit)
        if (
            row.answer is None
            or not is_same(answer, plain_value(row.answer))
            or form.member not in ("", row.answer_member)
        ):
            raise


async def _go_on(visit: Visit, row: StoredPause, answered: str | None = None) -> Response:
    """To the next pause of the queue, which after the newest is the oldest."""
    for after in (row.id, None):
        filters = _filters(visit) | PauseFilters(after=after)
        if found := await visit.offers.open_pauses(now=visit.now, limit=1, **filters):
            return visit.go_to("pause", id=found[0].id, answered=answered, **_queue(visit))
    return visit.go_to("inbox", answered=answered, **_queue(visit))


def _queue(visit: Visit) -> dict[str, str]:
    """The filters, as every link within the queue passes them on."""
    return {name: value for name in _FILTERS if (value := visit.given(name))}


def _filters(visit: Visit) -> PauseFilters:
    return PauseFilters(
        workflow=visit.given("workflow"),
        name=visit.given("name"),
        tags=parse_tags(filter(None, [visit.given("tag")])),
        map_id=visit.given("batch"),
        root_id=visit.given("execution"),
    )


async def _count(visit: Visit) -> int:
    return await visit.store.count_pauses(now=visit.now, **_filters(visit))


async def _row(visit: Visit) -> StoredPause:
    if (row := await visit.store.pause(visit.needed("id"))) is None:
        raise NotFoundError(f"no pause has the id {visit.needed('id')!r}")
    return row


async def _previous(visit: Visit) -> StoredPause | None:
    """The pause whose answer led here."""
    row = await visit.store.pause(pause_id) if (pause_id := visit.given("answered")) else None
    return row if row is not None and row.answer is not None else None


async def _with_answer(visit: Visit, row: StoredPause) -> StoredPause:
    """An answer that was given in format 1 is only in the journal."""
    if row.answer is None and row.state in ("answered", "invalid"):
        for event in await visit.store.read(row.execution_id):
            if isinstance(event, PauseAnswered) and event.id == row.id:
                return replace(row, answer=bytes(event.answer), answered_at=event.at)
    return row


async def _state(visit: Visit, row: StoredPause) -> tuple[str, str]:
    """With why it is closed. One whose time is up stays open in the store until an owner applies the deadline."""
    try:
        await visit.offers.check_open(row, visit.now)
    except PauseClosedError as error:
        return "expired" if row.state == "open" else row.state, message_of(error)
    return row.state, ""
