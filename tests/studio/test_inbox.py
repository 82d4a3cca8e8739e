import asyncio
import sqlite3
from contextlib import closing
from datetime import time, timedelta

import pytest

from quoral import Agent, App, Question, Workflow, minutes, start, tool
from quoral.testing import CallTool, ScriptedModel
from tests.studio.forms import send
from tests.studio.pages import follow, links, words
from tests.studio.samples import confirm, numbers, offer

many = Workflow(
    "many", start(int).to(numbers).for_each(Question("ask", input=str, output=bool)).join().finish(list[bool])
)


def write_file(path: str, edits: list[dict[str, str]]) -> str:
    """Overwrite a file for good."""
    return "written"


async def test_a_double_click_is_told_that_its_answer_is_recorded(client, run):
    pause = (await run(confirm, "Go?")).pauses[0]
    pages = [
        *await asyncio.gather(*(send(client, pause, {"": "Yes"}) for _ in "12")),
        await send(client, pause, {"": "Yes"}),
    ]
    assert [(page.status_code, "Your answer is recorded" in page.text) for page in pages] == [(200, True)] * 3


async def test_an_emptied_second_page_shows_what_still_waits(client, run, viewer):
    await run(many, 51)
    second = await follow(client, await client.get("inbox"), "Newer")
    await viewer.answer((await viewer.pauses())[-1].id, True)
    page = words(await client.get(second.url))
    assert ("50 waiting" in page, "Nothing waits" in page) == (True, False)


@pytest.mark.parametrize("query", [{"workflow": "confirm"}, {"name": "go_ahead"}, {"tag": "team=a"}])
async def test_a_filter_holds_for_the_count_the_next_question_and_the_answered(client, run, viewer, query):
    first = (await run(confirm, "First?", id="first", tags={"team": "a"})).pauses[0]
    await run(offer, "Hire?", id="other")
    await viewer.answer((await run(many, 1, id="done")).pauses[0].id, True)
    last = (await run(confirm, "Last?", id="last", tags={"team": "a"})).pauses[0]
    assert "2 waiting" in words(await client.get("inbox", params=query))
    assert (await send(client, last, {"": "No"}, **query)).url.params["id"] == first.id
    await viewer.clock.advance(minutes(1))
    assert "No open pause matches" in words(await send(client, first, {"": "Yes"}, **query))
    page = words(await client.get("inbox", params={"show": "answered", **query}))
    assert page.index("First? confirm first Yes") < page.index("Last? confirm last No")
    assert "word-0" not in page


async def test_an_answered_pause_shows_its_answer_and_time(client, run, viewer):
    pause = (await run(confirm, "Go?")).pauses[0]
    await viewer.clock.advance(minutes(7))
    await viewer.answer(pause.id, False)
    await run(confirm, "Go?")
    time = f"{(pause.opened_at + minutes(7)).astimezone():%Y-%m-%d %H:%M:%S}"
    listed = await follow(client, await client.get("inbox"), "Answered")
    assert f"No {time}" in words(listed)
    assert f"The answer {time} No" in words(await follow(client, listed, "Open"))


async def test_an_approval_says_what_yes_does_and_shows_the_lines_of_its_arguments(client, address):
    editor = Agent("editor", input=str, tools=[tool(write_file, needs_approval=True)])
    model = ScriptedModel({editor: CallTool("write_file", path="a.py", edits=[{"new": "one\n  two"}])})
    async with App(store=address, model=model) as app:
        await app.execute(Workflow("editing", start(str).to(editor).finish(str)), "Fix it")
    page = await client.get("inbox")
    assert "editor asks to run write_file Overwrite a file for good." in words(page)
    assert "Yes runs write_file with these arguments" in words(page)
    assert "<dt>edits.0.new</dt><dd><pre>one\n  two</pre>" in page.text


async def test_an_answer_that_only_the_journal_has_is_shown_on_its_page(client, run, viewer, tmp_path):
    await viewer.answer((await run(confirm, "Go?")).pauses[0].id, False)
    await run(confirm, "Go?")
    with closing(sqlite3.connect(tmp_path / "quoral.db")) as database, database:
        database.execute("UPDATE pauses SET answer = NULL")  # As the migration from format 1 leaves it.
    page = words(await follow(client, await client.get("inbox?show=answered"), "Open"))
    assert page.partition("The answer")[2].split()[2] == "No"


async def test_a_skipped_question_stays_open_and_comes_round_again(client, run):
    first, second = (await run(many, 2)).pauses
    page = await follow(client, await client.get("inbox"), "Skip")
    assert [page.url.params["id"], (await follow(client, page, "Skip")).url.params["id"]] == [second.id, first.id]


async def test_a_childs_pause_links_to_its_parent(client, run):
    result = await run(Workflow("parent", start(str).parallel(confirm).join().finish(list[bool])), "Go?")
    page = await client.get("pause", params={"id": result.pauses[0].id})
    assert links(page)["Parent and root run"] == "execution?id=run"


async def test_a_grandchilds_pause_links_to_its_parent_and_root(client, run, viewer):
    middle = Workflow("middle", start(str).parallel(confirm).join().finish(list[bool]))
    [pause] = (await run(Workflow("top", start(str).to(middle).finish(list[bool])), "Go?")).pauses
    parent = (await viewer.store.summary(pause.execution_id)).parent_id
    found = links(await client.get("pause", params={"id": pause.id}))
    assert (found["Root run"], found[f"Parent {parent}"]) == ("execution?id=run", f"execution?id={parent}")


async def test_the_answered_tab_counts_answers_and_tells_null_from_its_text(client, run, viewer):
    flow = Workflow("centres", start(str).to(Question("which", input=str, output=dict)).finish(dict))
    pauses = [(await run(flow, "?", id=id)).pauses[0] for id in "abc"]
    for pause, centre in zip(pauses, (None, "null"), strict=False):
        await viewer.answer(pause.id, {"centre": centre})
    page = words(await client.get("inbox?show=answered"))
    assert all(text in page for text in ("2 answered", "centre: null", 'centre: "null"'))
    assert "1 waiting" not in page


@pytest.mark.parametrize(("kind", "typed"), [(time, "09:30"), (timedelta, "PT90M"), (set[str], "b\na")])
async def test_an_answer_sent_twice_is_recorded_by_an_app_that_has_the_code(client, viewer, kind, typed):
    flow = Workflow("ask", start(str).to(Question("when", input=str, output=kind)).finish(kind))
    [pause] = (await viewer.execute(flow, "?")).pauses
    assert [(await send(client, pause, {"": typed})).status_code for _ in range(2)] == [200, 200]


async def test_a_comma_in_a_number_is_explained(client, run):
    flow = Workflow("ask", start(str).to(Question("amount", input=str, output=float)).finish(float))
    assert "Leave out commas" in words(await send(client, (await run(flow, "?")).pauses[0], {"": "1,250"}))
