import asyncio
import csv
import io
import re
from contextlib import aclosing, suppress
from pathlib import Path

import pytest

from quoral import App, QuoralError, Workflow, action, minutes, start
from quoral.stores.contract import BatchInputs
from quoral.studio.causes import patterns_of
from quoral.studio.window import Window
from quoral.testing import VirtualClock
from tests.cli.commands import quoral  # noqa: F401
from tests.studio.pages import follow, links, words
from tests.studio.reporting import figures_on
from tests.studio.samples import confirm, fragile
from tests.studio.test_finding import parity, run_batch


@action
async def refuse(text: str) -> str:
    raise RuntimeError(text)


async def sheet(client, id):
    response = await client.get("download", params={"id": id})
    return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))


@pytest.mark.parametrize(
    ("given", "text", "has_bar"), [(list, "9 of 100 rows", True), (iter, "the total is not known", False)]
)
async def test_progress_is_a_share_of_all_inputs_or_no_share(client, viewer, given, text, has_bar):
    async with aclosing(viewer.map(fragile, given(["1"] * 100), id="rows", max_concurrency=1)) as results:
        for _ in range(9):
            await anext(results)
        page = await client.get("batch?id=rows")
    assert (text in words(page), 'class="progress"' in page.text, "flex:91" in page.text) == (True, has_bar, has_bar)


async def test_an_invalid_row_is_counted_listed_found_and_downloaded_until_it_is_corrected(client, address):
    await run_batch(address, fragile, ["1", ["quince"]], "rows")
    page = words(await client.get("batch?id=rows"))
    assert all(text in page for text in ("2 of 2 rows", "1 invalid", "quince"))
    assert "rows:1" in words(await client.get("?search=quince"))
    assert [row["status"] for row in await sheet(client, "rows")] == ["finished", "invalid"]
    await run_batch(address, fragile, ["1", "2"], "rows")
    assert "1 invalid" not in words(await client.get("batch?id=rows"))


async def test_a_batch_whose_rows_are_all_invalid_is_listed_shown_found_and_downloaded(client, address):
    await run_batch(address, fragile, ["1"], "good")
    await run_batch(address, fragile, [["quince"], ["pear"]], "bad")
    listing = await client.get("batches")
    assert sorted(re.findall('<tr data-key="(.*?)"', listing.text)) == ["bad", "good"]
    page = words(await client.get("batch?id=bad"))
    assert all(text in page for text in ("2 of 2 rows", "2 invalid", "quince"))
    assert "Started" not in page
    assert "bad:0" in words(await client.get("?search=quince"))
    assert [row["status"] for row in await sheet(client, "bad")] == ["invalid", "invalid"]
    assert (await client.get("batch?id=other")).status_code == 404


def test_the_command_records_its_files_size_and_invalid_rows_on_every_run(quoral):  # noqa: F811
    Path("in.jsonl").write_text('{"text": "a"}\n{"text": ["quince"]}\n{broken\n')
    for _ in range(2):
        quoral("run", "flows.py:echo", "--each", "in.jsonl", "--id", "rows", "--output", "out.jsonl")
        inputs = asyncio.run(stored_inputs("rows"))
        assert (inputs.size, inputs.invalid_count, "quince" in inputs.invalid[0].input) == (3, 2, True)


async def stored_inputs(map_id) -> BatchInputs:
    async with App() as app:
        return await app.store.batch_inputs(map_id)


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ('{"error": "rate limit exceeded"}', '{"error": "invalid api key"}', False),
        ("{'error': 'busy'}", "{'error': 'gone'}", False),
        ("upstream answered 429", "upstream answered 401", False),
        ("no key 'price'", "no key 'name'", False),
        ('{"error": "busy", "id": "req_17a"}', '{"error": "busy", "id": "req_93f"}', True),
        ("order 1234 is 'pear'", "order 404 is 'plum'", True),
    ],
)
def test_causes_differ_by_what_went_wrong_and_not_by_the_row(one, other, is_same):
    first, second = patterns_of([(f"Error: {one}", "1234 pear"), (f"Error: {other}", "404 plum")])
    assert (first == second) is is_same


def test_statuses_stay_apart_when_the_inputs_hold_them():
    rows = [("429", "room 429"), ("401", "room 401"), ("429", "hall")]
    first, second, third = patterns_of([(f"Error: upstream answered {status}", input) for status, input in rows])
    assert first == third != second


async def test_one_button_retries_a_cause_and_the_page_asks_for_a_worker(client, address, viewer):
    await run_batch(address, Workflow("no", start(str).to(refuse).finish(str)), ["a\0b", "a\0b", "other"], "rows")
    page = await client.get("batch?id=rows")
    page = await follow(client, page, next(text for text in links(page) if text.startswith("RuntimeError: a")))
    page = await client.post(re.search(r'action="(retry-cause[^"]*)"', page.text)[1].replace("&amp;", "&"))
    assert ("2 rows waiting for a worker" in words(page), words(page).count("retry pending")) == (True, 2)
    assert (await viewer.store.summary("rows:2")).is_at_rest


async def test_a_batch_tells_answered_rows_from_those_that_wait(client, address, viewer):
    results = await run_batch(address, confirm, ["a", "b", "c"], "rows")
    await viewer.answer(results[0].pauses[0].id, True)
    page = await client.get("batch?id=rows")
    assert "1 row waiting for a worker" in words(page)
    assert links(page)["Inbox, 2 waiting"] == "inbox?batch=rows"


@action
async def echo(value: dict) -> dict:
    return value


@action
async def reverse(value: dict) -> dict:
    return {**value, "text": value["text"] + "!", "verdict": "reject"}


async def test_a_sheet_has_a_column_for_each_field_and_the_tally(client, address):
    await run_batch(address, Workflow("echo", start(dict).to(echo).finish(dict)), [{"id": 1}, {"city": "Oslo"}], "rows")
    rows = await sheet(client, "rows")
    assert [(row["id"], row["input_id"], row["city"], row["output_city"]) for row in rows] == [
        ("rows:0", "1", "", ""),
        ("rows:1", "", "Oslo", "Oslo"),
    ]
    await run_batch(address, parity, [1], "votes", lambda _: "odd")
    assert (await sheet(client, "votes"))[0]["tally"] == '{"odd":3}'


async def test_a_flipped_row_shows_where_its_answers_differ(client, address):
    for id, step in (("a", echo), ("b", reverse)):
        flow = Workflow("judge", start(dict).to(step).finish(dict))
        await run_batch(address, flow, [{"text": "long " * 90 + "end", "verdict": "approve"}], id)
    page = words(await figures_on(client, "compare?a=a&b=b"))
    assert all(text in page for text in ("verdict: approve", "verdict: reject", "end!"))


async def test_time_leaves_out_the_wait_for_a_person_and_a_worker(client, address):
    clock = VirtualClock()
    async with App(store=address, clock=clock) as app:
        [result] = [result async for result in app.map(confirm, ["a"], id="rows")]
    async with App(store=address, clock=clock) as app:
        await clock.advance(minutes(1))
        await app.answer(result.pauses[0].id, True)
        await clock.advance(minutes(1))
        [result] = [result async for result in app.map(confirm, ["a"], id="rows")]
        window = Window(app.store, confirm.name)
        await window.read(is_bounded=False)
    assert (result.duration, window.figures.seconds) == (minutes(2), [0])
    assert float((await sheet(client, "rows"))[0]["seconds"]) == 0


async def test_a_search_that_cannot_run_keeps_its_form(client):
    page = await client.get("", params={"search": "❤"})
    assert ('role="search"' in page.text, "letters and digits" in words(page)) == (True, True)


async def test_a_failure_with_steps_left_to_undo_can_be_cancelled(client, address, viewer):
    released = []

    async def release(text: str) -> None:
        released.append(text)

    @action(undo=release)
    async def hold(text: str) -> str:
        return text

    flow = Workflow("booking", start(str).to(hold).to(refuse).finish(str))
    async with App(store=address) as app:
        with suppress(QuoralError):
            await app.execute(flow, "seat", id="run")
    assert ("Undo what is left" in words(await client.get("execution?id=run")), released) == (True, [])
    await client.post("cancel?id=run")
    assert (await viewer.get("run")).status == "undoing"
    async with App(store=address) as app:
        with suppress(QuoralError):
            await app.execute(flow, "seat", id="run")
    assert ("Cancel…" in words(await client.get("execution?id=run")), released) == (False, ["seat"])
