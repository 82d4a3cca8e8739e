import asyncio
import csv
import io
import json
import re
from datetime import datetime

import httpx2
import pytest
from playwright.async_api import expect

from quoral import Agent, App, Workflow, start
from quoral.stores.sql import search
from quoral.studio import reports
from quoral.studio.pages import listing
from quoral.testing import Reply, ScriptedModel, VirtualClock
from tests.cli.commands import quoral  # noqa: F401
from tests.studio.pages import words
from tests.studio.reporting import figures_on
from tests.studio.samples import MARKUP, fragile, panel
from tests.support.writes import eventually

guesser = Agent("guesser", input=int, output=str)
parity = Workflow("parity", start(int).parallel(guesser.times(3)).join_vote(agree=3).finish(str))
ROWS = ["1", "2", "pear", "=plum", MARKUP, "9" * 5000]


async def run_batch(address, workflow, inputs, id, answer=None):
    model = ScriptedModel({guesser: lambda request: Reply(answer(request.input), input_tokens=100, output_tokens=5)})
    async with App(store=address, model=model, clock=VirtualClock(autojump=True)) as app:
        return [result async for result in app.map(workflow, inputs, id=id, max_concurrency=1)]


async def two_batches(address):
    await run_batch(address, parity, range(12), "old", lambda number: "odd" if number % 2 else "even")
    await run_batch(address, parity, range(12), "new", lambda number: "odd" if number % 2 or number == 4 else "even")


async def test_a_search_says_while_its_results_are_incomplete(client, run, monkeypatch):
    monkeypatch.setattr(search, "BATCH_BYTES", 1)
    monkeypatch.setattr(listing, "INDEXING_SECONDS", 0)
    for name in ("first", "second"):
        await run(fragile, "pear", id=name)
    page = words(await client.get("?search=pear"))
    assert ("second" in page, "first" in page, "still being indexed" in page) == (True, False, True)
    page = words(await client.get("?search=pear"))
    assert ("second" in page, "first" in page, "still being indexed" in page) == (True, True, False)


@pytest.mark.parametrize(
    ("place", "status", "reason"),
    [
        ("?search=%2B%2B", 400, "letters and digits"),
        ("?since=monday", 400, "since takes a date"),
        ("?since=2027-02-02&until=2027-02-01", 400, "the period is empty"),
        ("workflow?name=fragile&figure=luck", 400, "a figure is one of"),
        ("workflow?name=fragile&until=1999-01-01", 200, "No execution of this workflow is in that period"),
        ("batch?id=none", 404, "no batch has the id"),
        ("download?id=rows&format=pdf", 400, "a format is one of"),
        ("compare?a=rows&b=none", 404, "no batch has the id"),
        ("compare?a=rows&b=rows&field=size", 200, "no output has a field"),
        ("frontier?name=fragile", 200, "no vote in the store ran every branch"),
    ],
)
async def test_what_cannot_be_shown_is_explained(client, address, place, status, reason):
    await run_batch(address, fragile, ["1"], "rows")
    response = await figures_on(client, place)
    assert response.status_code == status
    assert reason in words(response)


async def test_a_download_has_every_row_whole_and_no_formula(client, address):
    results = await run_batch(address, fragile, ROWS, "rows")
    lines = [json.loads(line) for line in (await client.get("download?id=rows&format=jsonl")).text.splitlines()]
    assert [(row["id"], row["input"]) for row in lines] == [(result.id, result.input) for result in results]
    assert [row["output"] for row in lines[:3]] == [1, 2, None]
    cells = list(csv.DictReader(io.StringIO((await client.get("download?id=rows")).content.decode("utf-8-sig"))))
    assert (cells[3]["input"], cells[3]["status"]) == ("'=plum", "failed")
    assert cells[2]["error"].startswith("ValueError: invalid literal")


async def test_slow_figures_are_worked_out_once_while_their_page_answers(monkeypatch):
    monkeypatch.setattr(reports, "PATIENCE_SECONDS", 0)
    kept, gate, begun = reports.Reports(), asyncio.Event(), []

    async def work():
        begun.append(True)
        await gate.wait()
        return len(begun)

    first = await kept.get("key", work, 0.0)
    assert not (await kept.get("key", work, 1.0)).is_ready
    gate.set()
    await first.task
    assert (await kept.get("key", work, 2.0)).value == 1
    first.stale_at = -1
    assert await (await kept.get("key", work, 3.0)).task == 2


def test_the_command_finds_by_words_id_and_date(quoral):  # noqa: F811
    results = asyncio.run(run_batch(None, fragile, ["1", "ripe pear"], "rows"))
    today = f"{results[0].started_at.astimezone():%Y-%m-%d}"
    [row] = quoral("runs", "list", "--search", "PEAR", "--since", today, "--until", today, "--json").json
    assert (row["id"], row["preview"]["input"]) == (results[1].id, "ripe pear")
    assert "ripe pear  ValueError: invalid literal" in quoral("runs", "list", "--id-prefix", row["id"]).out
    assert quoral("runs", "list", "--until", "1999-01-01", "--json").json == []
    assert "since takes a date" in quoral("runs", "list", "--since", "soon").err


async def test_the_studio_opens_on_an_empty_folder_and_shows_its_first_run(quoral, tmp_path):  # noqa: F811
    home = quoral.spawn("studio", "--port", "0").stdout.readline().strip()
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as browser:
        assert "quoral init" in words(await browser.get(home))
        assert not (tmp_path / ".quoral").exists()
        await run_batch(None, fragile, ["ripe pear"], "rows")

        async def is_listed():
            return "ripe pear" in words(await browser.get(home))

        await eventually(is_listed)


@pytest.mark.browser
async def test_a_person_finds_a_run_and_the_runs_behind_a_figure(page, run):
    await page.goto("")
    await expect(page.get_by_text("quoral init")).to_be_visible()
    first = await run(panel, "Ada knows Fortran", id="cv-1", tags={"team": "core"})
    await run(panel, "Grace knows Cobol", id="cv-2")
    await run(fragile, MARKUP, id="other")
    rows = page.locator("tbody tr")
    await expect(rows).to_have_count(3)
    await expect(rows.first).to_contain_text("ValueError: invalid literal")
    for label, text, ids in [
        ("Search", "knows fort", ["cv-1"]),
        ("Id", "cv", ["cv-2", "cv-1"]),
        ("Tag", "team=core", ["cv-1"]),
        ("To", "1999-01-01", []),
        ("From", f"{datetime.fromtimestamp(first.span[0]):%Y-%m-%d}", ["other", "cv-2", "cv-1"]),
    ]:
        await page.goto("")
        await page.get_by_label(label, exact=True).fill(text)
        async with page.expect_navigation():
            await page.get_by_role("button", name="Filter").click()
        await expect(rows.locator("code")).to_have_text(ids)
    await page.get_by_role("link", name="panel").first.click()
    await rows.filter(has_text="risks").get_by_title("The rejections").click()
    await expect(rows.locator("code")).to_have_text(["cv-2", "cv-1"])
    await rows.first.get_by_role("link", name="risks").click()
    await expect(page.get_by_text("It cites nothing in the CV.").first).to_be_visible()


@pytest.mark.browser
async def test_a_person_sees_why_a_batch_failed_and_downloads_it(page, address):
    await run_batch(address, fragile, ROWS, "rows")
    await page.goto("batches")
    await page.get_by_role("link", name="rows", exact=True).click()
    await expect(page.locator(".facts")).to_contain_text("6 of 6 rows")
    causes = page.locator("[data-key=causes] tbody tr")
    await expect(causes).to_have_text(
        [re.compile(r"3\s*ValueError: invalid literal"), re.compile(r"1\s*ValueError: Ex")]
    )
    await causes.first.get_by_role("link").click()
    await expect(page.locator("#failures tbody tr")).to_contain_text([MARKUP, "=plum", "pear"])
    async with page.expect_download() as downloading:
        await page.get_by_role("link", name="Download CSV").click()
    download = await downloading.value
    assert (download.suggested_filename, "pear" in (await download.path()).read_text()) == ("rows.csv", True)


@pytest.mark.browser
async def test_a_person_compares_two_batches_and_tunes_their_vote(page, address, monkeypatch):
    monkeypatch.setattr(reports, "PATIENCE_SECONDS", 0)
    await two_batches(address)
    await page.goto("batches")
    await page.get_by_role("button", name="Compare").click()
    await expect(page.get_by_role("heading", name="1 row flipped")).to_be_visible()
    await expect(page.locator("table").last.locator("td")).to_have_text(["4", "even", "odd"])
    await page.get_by_role("link", name="new", exact=True).click()
    await page.get_by_role("link", name="Statistics").click()
    await expect(page.get_by_text("Over 12 executions")).to_be_visible()
    await page.get_by_role("link", name="Tune its vote").click()
    await expect(page.get_by_role("img", name="Cost against agreement")).to_be_visible()
    await expect(page.get_by_text(".join_vote(")).to_be_visible()


@pytest.mark.browser
async def test_no_figure_is_off_a_narrow_screen(page, address, run):
    await two_batches(address)
    await run(panel, "cv " * 90)
    overflow = (
        "[document.documentElement, ...document.querySelectorAll('.card')].some(e => e.scrollWidth > e.clientWidth)"
    )
    for place in ("", "batches", "batch?id=new", "compare?a=old&b=new", "workflow?name=panel", "frontier?name=parity"):
        await page.goto(place)
        await expect(page.locator("[data-key=working]")).to_have_count(0)
        for width in (400, 800):
            await page.set_viewport_size({"width": width, "height": 700})
            assert not await page.evaluate(overflow), (place, width)
