from msgspec import Raw
from msgspec.structs import replace

from quoral.journal.events import PauseAnswered
from quoral.stores.contract import Message
from tests.support.writes import Pen, child, question, step


def answered(pause_id, at):
    return PauseAnswered(at, "ask", id=pause_id, answer=Raw(b'"%b"' % pause_id.encode()))


async def test_open_pauses_are_counted_as_they_are_listed(store):
    await Pen.create(store, "a", question("p"), replace(question("q"), name="other"), question("r", closes_at=5.0))
    await Pen.create(store, "b", question("s"), question("t"), answered("t", 2.0))
    for filters, count in [
        ({}, 3),
        ({"name": "other"}, 1),
        ({"root_id": "b"}, 1),
        ({"workflow": "none"}, 0),
        ({"after": "p"}, 2),
        ({"tags": {"no": "one"}}, 0),
    ]:
        assert await store.count_pauses(now=6.0, **filters) == len(await store.pauses(now=6.0, **filters)) == count


async def test_answers_are_listed_latest_first_whether_posted_or_journalled(store):
    await Pen.create(store, "a", *map(question, "pqrs"), answered("q", 2.0), answered("r", 2.0))
    await store.post([Message("a", "answer", answered("p", 3.0))])
    rows = await store.answered_pauses(limit=5)
    assert [(row.answer, row.answered_at) for row in rows] == [(b'"p"', 3.0), (b'"r"', 2.0), (b'"q"', 2.0)]
    assert await store.answered_pauses(limit=1, after="r", root_id="a") == rows[2:]
    assert await store.answered_pauses(limit=5, tags={"no": "one"}) == []


async def test_a_journal_is_read_on_only_from_an_event_that_it_has(store):
    await Pen.create(store, "a", step("first"), step("second"), children=[child("b", "a")])
    _, first, second = await store.read("a")
    assert (await store.read_since("a", 2, first), await store.read_since("a", 3, second)) == ([second], [])
    for execution_id, length in [("a", 3), ("a", 4), ("b", 2), ("unknown", 2)]:
        assert await store.read_since(execution_id, length, first) is None
