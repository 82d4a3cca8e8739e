import asyncio

import pytest
from playwright.async_api import expect

from quoral import App, Context, Reject, Workflow, action, arbiter, seconds, start
from tests.studio.samples import MARKUP, Level, Offer, Remote, confirm, fragile, marked, offer

pytestmark = pytest.mark.browser


@action
async def guess(text: str, ctx: Context) -> int:
    await ctx.deps[ctx.step.copy_number].wait()
    return ctx.step.copy_number


@arbiter
async def not_first(answer: int) -> bool | Reject:
    return answer > 1 or Reject("too hasty")


race = Workflow(
    "race",
    start(str)
    .parallel(guess.times(4))
    .accepted_by(not_first)
    .join_quorum(min=2, max=2, deadline=seconds(600))
    .finish(list[int]),
)


def state_of(page, label):
    return page.locator(".q-row", has=page.get_by_role("link", name=label, exact=True)).locator(".q-state")


async def test_a_live_quorum_is_followed_without_losing_focus_scroll_or_folds(page, address):
    gates = {number: asyncio.Event() for number in range(1, 5)}
    async with App(store=address, deps=gates) as app:
        handle = await app.start(race, "go", id="live/1")
        await page.goto("./")
        await page.get_by_role("link", name="live/1").click()
        await expect(state_of(page, "guess #1")).to_have_text("running")
        await page.get_by_text("Cancel…").click()
        link = page.get_by_role("link", name="guess #3")
        await link.focus()
        await page.evaluate("scrollTo(0, 120); window.isSamePage = true")

        gates[1].set()
        await expect(state_of(page, "guess #1")).to_have_text("rejected")
        await expect(page.get_by_text("by not_first: too hasty")).to_be_visible()
        await expect(link).to_be_focused()
        await expect(page.get_by_role("button", name="Cancel the execution")).to_be_visible()
        assert await page.evaluate("scrollY") == 120

        launch = page.locator(".q-timeline summary")
        await launch.focus()
        await page.keyboard.press("Enter")
        gates[2].set()
        gates[3].set()
        await handle.result()
        await expect(page.locator("h1 .badge")).to_have_text("finished")
        await expect(launch).to_be_focused()
        await expect(link).to_be_hidden()
        await page.keyboard.press("Enter")
        await expect(page.locator(".q-branch .q-state")).to_have_text(["rejected", "counted", "counted", "cancelled"])
        await expect(launch.locator(".q-decision")).to_be_visible()
        assert await page.evaluate("window.isSamePage")


async def test_a_new_execution_appears_in_the_list_and_focus_stays(page, run):
    await run(confirm, "Go?", id="older")
    await page.goto("./")
    await page.get_by_role("link", name="older").focus()
    await run(confirm, "Go?", id="newer")
    await expect(page.locator("tbody code")).to_have_text(["newer", "older"])
    await expect(page.get_by_role("link", name="older")).to_be_focused()


async def test_a_pause_is_answered_by_keyboard_and_a_worker_carries_on(page, address):
    async with App(store=address, workflows=[offer]) as app:
        await app.execute(offer, "Hire?", id="hire")
        await page.goto("inbox")
        await page.get_by_role("link", name="Answer", exact=True).press("Enter")
        await page.get_by_label("Yes").press("Space")
        for key in ("Tab", "ArrowDown", "Tab", "x", "Tab", "ArrowDown", "Tab", "U", "T", "C"):
            await page.keyboard.press(key)
        await expect(page.get_by_label("City")).to_be_hidden()
        await page.get_by_label("Salary").press("Enter")
        await expect(page.get_by_text("Enter a whole number.")).to_be_visible()
        await expect(page.get_by_label("Time Zone")).to_have_value("UTC")
        await page.get_by_label("Salary").fill("90")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("a worker must be running")).to_be_visible()
        await page.get_by_role("link", name="its execution").click()

        stop = asyncio.Event()
        worker = asyncio.create_task(app.serve(stop=stop))
        await expect(page.locator("h1 .badge")).to_have_text("finished")
        await expect(page.get_by_text("a worker must be running")).to_be_hidden()
        stop.set()
        await worker
        expected = Offer(is_approved=True, level=Level.SENIOR, salary=90, place=Remote(time_zone="UTC"))
        assert (await app.get("hire")).output == expected


async def test_a_running_execution_is_cancelled_and_retried(page, address):
    async with App(store=address, deps={number: asyncio.Event() for number in range(1, 5)}) as app:
        await app.start(race, "go", id="stuck")
        await page.goto("execution?id=stuck")
        await page.get_by_text("Cancel…").click()
        await page.get_by_role("button", name="Cancel the execution").click()
        await expect(page.locator("h1 .badge")).to_have_text("cancelled")
        await page.get_by_role("button", name="Retry").click()
        await expect(page.get_by_text("The retry is requested.")).to_be_visible()


async def test_markup_stays_text_on_load_and_in_a_live_update(page, run):
    await page.goto("./")
    await run(marked, MARKUP, id=MARKUP)
    await expect(page.locator("tbody code")).to_have_text(MARKUP)
    for link in (MARKUP, "echo #1"):
        assert await page.locator("main :is(img, script)").count() == 0
        await page.get_by_role("link", name=link).click()
        await expect(page.locator("main .value pre").last).to_have_text(MARKUP)
    await expect(page.locator("#beside .message pre").last).to_have_text(MARKUP)
    assert await page.locator(":is(main, aside) :is(img, script)").count() == 0
    assert await page.evaluate("window.hacked") is None


async def test_a_retry_made_elsewhere_shows_without_a_reload(page, run, viewer):
    await run(fragile, "x")
    await page.goto("execution?id=run")
    await expect(page.get_by_role("button", name="Retry")).to_be_visible()
    await viewer.retry("run")
    await expect(page.get_by_text("a worker must be running")).to_be_visible()
