import asyncio
import os
import secrets
from decimal import Decimal
from typing import Literal

import pytest
from playwright.async_api import expect
from pydantic import BaseModel, Field

from quoral import App, Question, Workflow, start
from quoral.studio.server import Studio
from quoral.web.listening import listen
from tests.studio.samples import Offer, confirm, numbers, payment
from tests.support.servers import Postgres, Temporal, shared


class Refund(BaseModel):
    amount: Decimal = Decimal("1.10")
    reason: str
    copies_to: list[str] = Field(default_factory=lambda: ["audit"])


hiring = Workflow("hiring", start(str).to(Question("make_offer", input=str, output=Offer)).finish(Offer))
refund = Workflow("refund", start(str).to(Question("how_much", input=str, output=Refund)).finish(Refund))
many = Workflow(
    "many", start(int).to(numbers).for_each(Question("ask", input=str, output=bool)).join().finish(list[bool])
)


@pytest.mark.browser
async def test_a_double_click_answers_one_question_only(page, run, viewer):
    for id_ in "ab":
        await run(refund, "How much?", id=id_)
    await page.goto("inbox")
    await page.get_by_label("Reason").fill("late")
    await page.get_by_role("button", name="Send the answer").dblclick()
    await expect(page.get_by_text("Your answer is recorded.")).to_be_visible()
    await expect(page.get_by_text("Not recorded")).to_be_hidden()
    assert len(await viewer.pauses()) == 1


@pytest.mark.browser
async def test_what_is_typed_survives_json_and_a_restart_and_enter_sends_it(page, run, address):
    await run(refund, "How much?")
    async with App(store=address) as app:
        port, tab = 0, await page.context.browser.new_page()
        for is_first in (True, False):
            listener = listen(port)
            port, studio = listener.getsockname()[1], Studio(app, listener)
            serving = asyncio.create_task(studio.serve())
            await tab.goto(f"{studio.address}inbox")
            if is_first:
                await expect(tab.get_by_text("default: 1.10")).to_be_visible()
                await tab.get_by_label("Amount").fill("12345678901234567890.10")
                await tab.get_by_label("Reason").fill("late")
                await tab.keyboard.press("Shift+Enter")
                await tab.keyboard.type("again")
                await tab.get_by_role("button", name="Write JSON").click()
                await tab.get_by_role("button", name="Use the form").click()
                await expect(tab.get_by_label("Reason")).to_have_value("late\nagain")
                await tab.wait_for_load_state()
            else:
                await tab.get_by_label("Reason").press("Enter")
                await expect(tab.get_by_text("Nothing waits for an answer")).to_be_visible()
                await tab.wait_for_function("() => localStorage.length === 0")
            studio.stop()
            await serving
    expected = Refund(amount=Decimal("12345678901234567890.10"), reason="late\nagain")
    assert (await run(refund, "How much?")).output == expected


@pytest.mark.browser
@pytest.mark.parametrize("width", [400, 800])
async def test_nothing_covers_the_form_or_leaves_the_screen(page, run, viewer, width):
    await viewer.answer((await run(many, 1, id="done")).pauses[0].id, True)
    pauses = [(await run(flow, "long\n" * 80 + "x" * 200, id=flow.name)).pauses[0] for flow in (hiring, payment)]
    await page.set_viewport_size({"width": width, "height": 600})
    for address in ("inbox", "inbox?show=answered", *(f"pause?id={pause.id}" for pause in pauses)):
        await page.goto(address)
        assert await page.evaluate("""() => [...document.querySelectorAll("main :is(input, textarea, button, td, pre)")]
            .filter((each) => each.checkVisibility())
            .filter((each) => {
                each.scrollIntoView({block: "center"});
                const box = each.getBoundingClientRect();
                const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
                const isCovered = each.form && top !== each;
                return isCovered || box.right > innerWidth || document.documentElement.scrollWidth > innerWidth;
            }).map((each) => each.outerHTML)""") == []  # fmt: skip


class Ruling(BaseModel):
    category: Literal["travel", "meals", "gear"]
    has_receipt: bool
    size: Literal["small", "large"]


@pytest.mark.browser
async def test_a_key_acts_only_on_the_group_that_has_the_focus(page, run):
    flow = Workflow("claim", start(str).to(Question("rule", input=str, output=Ruling)).finish(Ruling))
    await run(flow, "?")
    await page.goto("inbox")
    for key in ("3", "Tab", "2", "n", "Tab", "2", "Enter"):
        await page.keyboard.press(key)
    await expect(page.get_by_text("Your answer is recorded.")).to_be_visible()
    assert (await run(flow, "?")).output == Ruling(category="gear", has_receipt=False, size="large")


@pytest.mark.browser
async def test_the_form_follows_the_queue_until_someone_begins_to_answer(page, run, viewer):
    await page.goto("inbox")
    first, second, _ = [(await run(confirm, f"Go {id}?", id=id)).pauses[0] for id in "abc"]
    await expect(page.locator(".review")).to_contain_text("Go a?")
    await viewer.answer(first.id, True)
    await expect(page.locator(".review")).to_contain_text("Go b?")
    await page.wait_for_load_state()
    await page.get_by_label("Yes").check()
    await viewer.answer(second.id, False)
    await expect(page.get_by_role("link", name="Go to the next")).to_be_visible()
    await expect(page.locator(".review")).to_contain_text("Go b?")


class TestOnEveryBackend:
    @pytest.fixture(
        params=[
            pytest.param("sqlite", marks=pytest.mark.browser),
            *(pytest.param(name, marks=pytest.mark.fleet) for name in ("postgres", "temporal")),
        ]
    )
    def backend(self, request):
        return request.param

    @pytest.fixture
    def address(self, backend, address):
        return address if backend == "sqlite" else shared(Postgres).fresh_address()

    @pytest.fixture
    def studio_options(self, backend, monkeypatch, tmp_path):
        if backend != "temporal":
            return {}
        for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
        monkeypatch.setenv("TEMPORAL_TASK_QUEUE", f"queue-{secrets.token_hex(6)}")
        return {"temporal": shared(Temporal).address}

    async def test_two_keys_answer_each_question_and_a_worker_carries_on(self, page, address, studio_options):
        async with App(store=address, workflows=[many], **studio_options) as app:
            stop = asyncio.Event()
            worker = asyncio.create_task(app.serve(stop=stop))
            await app.execute(many, 3, id="three", tags={"team": "a"})
            await page.goto("inbox?tag=team%3Da")
            for waiting, key in zip((3, 2, 1), "yny", strict=True):
                await expect(page.get_by_text(f"{waiting} waiting")).to_be_visible()
                await expect(page.get_by_label("Yes")).to_be_focused()
                await page.keyboard.press(key)
                await page.keyboard.press("Enter")
            await expect(page.get_by_text("0 waiting")).to_be_visible()
            await page.get_by_role("link", name="Answered").click()
            await expect(page.locator("[data-label=Answer]")).to_have_text(["Yes", "No", "Yes"])
            await page.get_by_role("link", name="three").first.click()
            await expect(page.locator("h1 .badge")).to_have_text("finished")
            stop.set()
            await worker
            assert (await app.get("three")).output == [True, False, True]
