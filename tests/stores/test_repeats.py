import random
import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.json import decode, encode

from quoral import App, Question, StoreError, Workflow, action, start, to
from quoral.app.exports import export_json
from quoral.core.encoding.codec import MAX_VALUE_BYTES
from quoral.journal import events as ev
from quoral.journal import repeats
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


async def test_a_results_events_hold_whole_values(address):
    async with App(store=address) as app:
        results = await app.execute(chat(12), [], id="run"), await app.get("run")

    for result in results:
        outputs = [decode(event.output) for event in result.events if type(event) is ev.StepFinished]
        assert [len(each) for each in outputs if isinstance(each, list)] == list(range(1, 13))
        assert decode(encode(result.events), type=list[ev.StoredEvent]) == result.events


def test_a_repeat_that_claims_to_be_larger_than_any_value_is_refused():
    base = Raw(encode("x" * 2**20))
    repeat = Raw(MARK + encode([0, "output", [[0, 2**20]] * (MAX_VALUE_BYTES // 2**20 + 1)]) + b"}")

    with pytest.raises(ValueError, match="has a repeat of 68,157,440 bytes"):
        restore([ev.StepFinished(0, "step", output=each) for each in (base, repeat)], 0, 0)


def test_what_is_too_large_for_a_repeat_is_stored_whole(monkeypatch):
    monkeypatch.setattr(repeats, "MAX_VALUE_BYTES", 5000)
    journal = [ev.StepFinished(0, "step", output=Raw(encode([*map(message, range(size))]))) for size in range(3, 8)]

    chunk = encode_chunk(journal, 0, journal)
    stored = decode(chunk, type=list[ev.StoredEvent])
    restore(stored, 0, 0)

    assert (stored, chunk.count(MARK)) == (journal, 1)


async def test_an_export_shows_a_changed_character_whole():
    @action
    def change(text: str) -> str:
        return text[:3000] + chr(ord(text[3000]) + 1) + text[3001:]

    flow = Workflow("text", start(str).loop(change, max_iterations=6).finish(str))
    async with App(store="memory") as app:
        await app.execute(flow, message(1) + message(2) + message(3) + "日" + message(4), id="run")
        events = decode(encode(await export_json(app.store, "run")))["journals"]["run"]

    shown = [event["output"]["new"] for event in events if isinstance(event.get("output"), dict)]
    assert shown[-1] == [chr(ord("日") + 6)]


def reviewed_chat(rounds):
    question = Question("review", input=list[str], output=bool)
    return Workflow("chat", start(list[str]).loop(to(reply).to(question), max_iterations=rounds).finish(list[str]))


async def answer_all(app, rounds):
    result = await app.execute(reviewed_chat(rounds), [], id="run")
    for number in range(rounds):
        (pause,) = await app.pauses()
        assert pause.input == [*map(message, range(number + 1))]
        result = await (await app.resume(pause.id, True)).result()
    return result


async def test_twice_the_questions_on_a_growing_list_take_twice_the_disk(tmp_path):
    sizes = []
    for rounds in 20, 40:
        async with App(store=f"sqlite:///{tmp_path}/{rounds}.db") as app:
            await answer_all(app, rounds)
        with sqlite3.connect(tmp_path / f"{rounds}.db") as database:
            query = "SELECT (SELECT sum(length(events)) FROM chunks) + (SELECT sum(length(input)) FROM pauses)"
            sizes += database.execute(query).fetchone()

    assert sizes[1] < 2.1 * sizes[0]


async def test_answered_questions_on_a_growing_list_keep_their_inputs(address):
    async with App(store=address) as app:
        result = await answer_all(app, 8)
        answered = await app.store.answered_pauses(limit=100)

        assert [decode(bytes(pause.input)) for pause in answered] == [result.output[:n] for n in range(8, 0, -1)]
        assert await app.store.pause(answered[1].id) == answered[1]


async def test_answered_questions_are_listed_though_their_journal_is_corrupt(tmp_path):
    async with App(store=f"sqlite:///{tmp_path}/runs.db") as app:
        await answer_all(app, 6)
    with sqlite3.connect(tmp_path / "runs.db") as database:
        database.execute("UPDATE chunks SET events = 'damaged' WHERE position > 0")

    async with App(store=f"sqlite:///{tmp_path}/runs.db") as app:
        answered = await app.store.answered_pauses(limit=100)

    assert [decode(bytes(answered[at].input)) for at in (0, 5)] == [None, [message(0)]]
