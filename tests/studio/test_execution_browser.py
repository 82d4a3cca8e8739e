"""What a person does on the page of an execution, in a browser."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from quoral import Agent, App, Context, Reject, StoreError, Workflow, action, arbiter, start
from quoral.testing import ScriptedModel
from tests.studio.samples import Score, confirm, family, fragile, look_up, panel, split
from tests.support.model_server import ModelServer, Say

pytestmark = pytest.mark.browser

PREAMBLE = "After weighing all of the evidence in the file with great care, my verdict is that the claim is "
VERDICTS = [f"{PREAMBLE}true", f"{PREAMBLE}false", "pass", "rude", f"{PREAMBLE}true", f"{PREAMBLE}true"]
OFF_SCREEN = """() => [...document.querySelectorAll("td, dd, .q-number, .q-state, .tally b, button")]
    .filter((cell) => {
        const box = cell.getBoundingClientRect();
        const card = (cell.closest(".card") ?? document.body).getBoundingClientRect();
        const isCut = box.left < 0 || box.right > Math.min(innerWidth, card.right) || cell.scrollWidth > box.width + 1;
        return cell.checkVisibility() && isCut;
    }).map((cell) => cell.textContent).concat(document.documentElement.scrollWidth > innerWidth ? ["the page"] : [])"""


@action
async def juror(claim: str, ctx: Context) -> str:
    return VERDICTS[ctx.step.copy_number - 1]


@arbiter
async def polite(answer: str) -> bool | Reject:
    return answer != "rude" or Reject("mind your words")


def ballot(answer: str) -> str | None:
    return None if answer == "pass" else answer


jurors = start(str).parallel(juror.times(12)).accepted_by(polite)
jury = Workflow("jury", jurors.join_vote(agree=3, key=ballot, launch="as_needed").finish(str))


def length(answer: str) -> int:
    return len(answer)


async def release(text: str) -> None:
    pass


@action(undo=release)
async def hold(text: str) -> str:
    return text


writer = Agent("writer", input=str, output=str)
contest = start(str).parallel(writer.times(2), hold).accepted_by(polite).join_best(score=length)
best = Workflow("best", contest.finish(str), version="v2")
revised = Workflow("revised", start(str).parallel(writer).accepted_by(polite, revisions=2).join().finish(str))
nested = Workflow("nested", start(str).to(split).for_each(fragile).join().finish(list[int]))
outer = Workflow("outer", start(str).to(nested).finish(list[int]))


async def messages_shown(page, id, path):
    """The role and text of each message of the step's last request."""
    await page.goto(f"step?id={id}&path={path}")
    messages = await page.locator("[data-key=conversation] .request .message").all()
    return [
        ((await each.locator("h3").inner_text()).split("\n")[0].strip(), await each.locator("pre").text_content())
        for each in messages
    ]


def messages_received(request):
    """Their texts. The client spaces a tool call's arguments in its own way."""
    found = []
    for message in request.body["messages"]:
        found += [message["content"]] * bool(message.get("content"))
        found += [json.dumps(json.loads(call["function"]["arguments"])) for call in message.get("tool_calls", ())]
    return found


@pytest.mark.parametrize("tools", [[], [look_up]])
@pytest.mark.parametrize(("thread", "max_history"), [(None, None), ("chat", None), ("chat", 2)])
async def test_the_prompt_shown_is_the_request_that_the_server_received(page, address, thread, max_history, tools):
    options = {"input": str, "history": True, "max_history": max_history}
    rate = Agent("rate", output=Score, instructions="Rate it.", tools=tools, **options)
    flow = Workflow("rating", start(str).to(Agent("draft", **options)).to(rate).finish(Score))
    good, calls = Say('{"score": 1, "reason": "fine"}'), [Say(calls=[("look_up", {"employer": "Acme"})])] * len(tools)
    async with ModelServer() as server, App(store=address, model=f"local@{server.url}") as app:
        server.replies = [Say("first draft"), good, Say("long " * 1000 + "draft"), *calls, Say("no"), good]
        await app.execute(flow, "One", thread=thread)
        await app.execute(flow, "Two", id="run", thread=thread)
    shown = await messages_shown(page, "run", "rate")
    assert "\n\n".join(text for _, text in shown) == "\n\n".join(messages_received(server.requests[-1]))
    assert {"Instructions", "Prompt", "Model", "Repair"} <= {role for role, _ in shown}
    await expect(page.locator("[data-key=conversation] > .message pre")).to_have_text([good.text])


async def test_a_revision_in_a_thread_shows_the_request_that_the_server_received(page, address):
    chat = Agent("chat", input=str, history=True)
    flow = Workflow("chatting", start(str).parallel(chat).accepted_by(polite, revisions=1).join().finish(str))
    async with ModelServer() as server, App(store=address, model=f"local@{server.url}") as app:
        server.replies = [Say("hello"), Say("rude"), Say("sorry")]
        await app.execute(flow, "One", thread="chat")
        await app.execute(flow, "Two", id="run", thread="chat")
    shown = await messages_shown(page, "run", "parallel/0/chat%23revision-1")
    assert [text for _, text in shown] == messages_received(server.requests[-1])
    await page.goto("execution?id=run")
    await expect(page.locator(".facts").get_by_role("link", name="chat")).to_have_attribute("href", "./?thread=chat")


async def test_a_vote_shows_its_tally_first_and_each_side_in_its_own_colour(page, run):
    await run(jury, "The claim")
    await page.goto("execution?id=run")
    await expect(page.locator(".tally summary")).to_have_text([re.compile("is true$"), re.compile("is false$")])
    await expect(page.locator(".tally b").first).to_be_in_viewport()
    states = page.locator(":is(.q-branch, .q-omitted) .q-state")
    await expect(states).to_have_text(["won", "dissented", "abstained", "rejected", "won", "won", "never started"])
    colours = await states.evaluate_all("cells => cells.map((cell) => getComputedStyle(cell).color)")
    assert len(set(colours[:4])) == 4
    await page.get_by_role("link", name="6 branches").click()
    await expect(page.locator(".q-branch .q-state")).to_have_text(["never started"] * 6)
    await page.goto("steps?id=run")
    await expect(page.locator("tr", has_text="by polite: mind your words").locator(".badge")).to_have_text("rejected")


async def test_a_step_opens_beside_the_timeline_and_survives_a_reload(page, run):
    await run(panel, "cv")
    await page.goto("execution?id=run")
    beside, link = page.locator("#beside"), page.locator("#timeline").get_by_role("link", name="risks")
    await link.press("Enter")
    await expect(beside.locator("h1")).to_contain_text("risks")
    timeline, box = await page.locator("#timeline").bounding_box(), await beside.bounding_box()
    assert timeline["x"] + timeline["width"] <= box["x"]
    await page.reload()
    await expect(beside).to_contain_text("It cites nothing in the CV.")
    await page.keyboard.press("Escape")
    await expect(beside).to_be_hidden()
    await expect(link).to_be_focused()
    await page.get_by_role("link", name="average").click()
    await page.get_by_role("link", name="Open as a page").click()
    await expect(page.locator("main h1")).to_contain_text("average")


async def test_an_error_leads_to_its_step_and_traceback_and_back_to_parent_and_root(page, run):
    middle = (await run(outer, "1,oops")).children[0]
    await page.goto("execution?id=run")
    await expect(page.locator(".q-child .q-detail").last).to_contain_text('input "oops"')
    await page.locator("[data-key=error]").get_by_role("link", name="parse").click()
    await expect(page.locator("#beside")).to_contain_text("return int(text)")
    await page.get_by_role("link", name="Open as a page").click()
    await expect(page.locator("main h1")).to_contain_text("parse")
    for address in (page.url, page.url.replace("/step?", "/steps?"), page.url.replace("/step?", "/execution?")):
        await page.goto(address)
        await expect(page.get_by_role("link", name=f"Parent {middle.id}")).to_be_visible()
        await page.get_by_role("link", name="Root run").click()
        await expect(page.locator("main h1")).to_contain_text("outer run")


async def test_scores_undos_versions_reuse_forks_and_revisions_have_a_place(page, address):
    async with App(store=address, model=ScriptedModel({writer: ["fair", "the longest", "rude", "kind"]})) as app:
        await app.execute(best, "go", id="run")
        await app.execute(best, "go", id="again", reuse="run")
        await (await app.fork(best, "run", from_step="hold", new_id="fork")).result()
        await app.execute(revised, "go", id="revised")
    await page.goto("execution?id=run")
    await expect(page.locator(".tally b")).to_have_text(["11", "4", "2"])
    await expect(page.locator(".tally .badge")).to_have_text(["won", "outscored", "outscored"])
    await expect(page.locator("[data-key=versions]")).to_contain_text("Version v2")
    await page.locator("[data-key=undos] a").click()
    await expect(page.locator("#beside [data-key=undos]")).to_contain_text("undone")
    await page.goto("execution?id=again")
    await expect(page.locator(".facts")).to_contain_text("Reused calls2")
    await page.locator(".q-step a").first.click()
    await page.locator("#beside [data-key=reused] a").click()
    await expect(page.locator("#beside .facts")).to_contain_text("Model calls1")
    await page.goto("execution?id=fork")
    await expect(page.locator("[data-key=origin]")).to_contain_text("A fork of run from hold")
    await page.goto("execution?id=revised")
    await expect(page.locator(".q-step .q-state")).to_have_text(["rejected", "finished"])
    await page.locator(".q-step a").last.click()
    await page.get_by_role("link", name="First answer").click()
    await expect(page.locator("#beside [data-key=checks]")).to_contain_text("mind your words")


@pytest.mark.parametrize("width", [400, 800])
async def test_no_figure_is_off_screen(page, run, width):
    await run(panel, "cv", id="panel-" + "0123456789" * 6)
    await run(jury, "The claim", id="jury")
    await run(family, "one,two", id="family")
    await page.set_viewport_size({"width": width, "height": 800})
    id = "panel-" + "0123456789" * 6
    for address in (
        *(f"{kind}?id={each}" for kind in ("execution", "steps") for each in (id, "jury", "family")),
        "launch?id=jury&path=parallel",
        f"step?id={id}&path=parallel/0/skills",
    ):
        await page.goto(address)
        assert await page.evaluate(OFF_SCREEN) == [], address
    await page.goto(f"execution?id={id}")
    await page.get_by_role("link", name="skills").click()
    await expect(page.locator("#beside h1")).to_be_visible()
    assert await page.evaluate(OFF_SCREEN) == []


async def test_a_page_that_cannot_update_names_the_cause_and_recovers(page, run, monkeypatch):
    async def refuse(*_):
        raise StoreError("the disk is full")

    await run(confirm, "Go?")
    await page.goto("execution?id=run")
    await page.clock.install()
    notice = page.locator("#offline")

    async def expect_notice(text):
        async with asyncio.timeout(30):
            while await notice.text_content() != text:
                await page.clock.fast_forward(3000)

    with monkeypatch.context() as patch:
        patch.setattr("quoral.studio.recent.read_result", refuse)
        await expect_notice("Not updating: the disk is full")
    await expect_notice("")
    await page.route("**/execution?*", lambda route: route.abort())
    await expect_notice("Not updating: the studio cannot be reached; it may have stopped")
