import random
import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.json import decode, encode

from quoral import App, StoreError, Workflow, action, start
from quoral.journal import events as ev
from quoral.journal.repeats import MARK, restore
from quoral.stores.sql.repeats import encode_chunk


def message(number):
    return random.Random(number).randbytes(500).hex()


@action
def reply(messages: list[str]) -> list[str]:
    return [*messages, message(len(messages))]


def chat(rounds):
    def is_long(messages: list[str]) -> bool:
        return len(messages) >= rounds

    return Workflow("chat", start(list[str]).loop(reply, until=is_long, max_iterations=rounds).finish(list[str]))


async def test_a_growing_list_is_stored_once_and_reads_back_from_any_position(tmp_path):
    async with App(store=f"sqlite:///{tmp_path}/runs.db") as app:
        live = await app.execute(chat(200), [], id="run")
        assert await app.store.read("run") == list(live.events)
        for after in (1, 57, len(live.events) - 3):
            assert await app.store.read("run", after) == list(live.events[after:])

        fork = await app.fork(chat(200), "run", from_step="loop/200/reply")
        assert (await fork.result()).output == live.output

    with sqlite3.connect(tmp_path / "runs.db") as database:
        sizes = database.execute("SELECT sum(length(events)) FROM chunks GROUP BY execution").fetchall()
    assert [size < 3 * 200 * 1000 for (size,) in sizes] == [True, True]


async def test_a_repeat_without_its_base_is_reported_as_corrupt(tmp_path):
    async with App(store=f"sqlite:///{tmp_path}/runs.db") as app:
        await app.execute(chat(8), [], id="run")
        with sqlite3.connect(tmp_path / "runs.db") as database:
            database.execute("""UPDATE chunks SET events = replace(events, ',"output",', ',"absent",')""")

        with pytest.raises(StoreError, match="repeats a value that does not exist"):
            await app.get("run")


edits = st.lists(
    st.tuples(st.integers(0, 12), st.integers(0, 3), st.lists(st.integers(0, 30), max_size=4)), max_size=12
)


@settings(max_examples=60, derandomize=True)
@given(edits, st.sampled_from([message, lambda number: "é" * 400 + str(number % 3)]))
def test_values_survive_any_edits(changes, text_of):
    items, journal = list(range(8)), []
    for at, removed, added in changes:
        items[at : at + removed] = added
        journal.append(ev.StepFinished(0, "step", output=Raw(encode([*map(text_of, items)]))))

    stored = decode(encode_chunk(journal, 0, journal), type=list[ev.StoredEvent])
    restore(stored, 0, 0)

    assert stored == journal


def test_two_lists_that_grow_in_one_value_are_both_shared():
    values = [{"asked": [*map(message, range(n))], "said": [*map(message, range(-n, -20))]} for n in (50, 51)]
    journal = [ev.StepFinished(0, "step", output=Raw(encode(value))) for value in values]

    chunk = encode_chunk(journal, 0, journal)

    assert MARK in chunk
    assert len(chunk) < len(journal[0].output) + 4000
