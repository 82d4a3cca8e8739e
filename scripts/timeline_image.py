"""Draws docs/images/timeline.png: the studio's timeline of a scripted quorum. It needs `chromium` on the PATH.

python scripts/timeline_image.py
"""

import asyncio
import shutil
from pathlib import Path

from playwright.async_api import async_playwright

from quoral import Agent, App, Reject, Workflow, arbiter, seconds, start
from quoral.studio.server import Studio
from quoral.testing import Reply, ScriptedModel, VirtualClock
from quoral.web.listening import listen

IMAGE = Path(__file__).parents[1] / "docs/images/timeline.png"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
REPLIES = {"skills": (8, 2.1), "risks": (14, 1.3), "fit": (7, 3.4), "growth": (9, 40), "references": (6, 2.8)}
"""Each agent's score, and its delay in seconds."""


@arbiter
async def in_range(score: int) -> bool | Reject:
    return 1 <= score <= 10 or Reject(f"{score} is not between 1 and 10")


judges = [Agent(name, input=str, output=int) for name in REPLIES]
summary = Agent("summary", input=list[int], output=str)
panel = Workflow(
    "panel",
    start(str)
    .parallel(*judges)
    .accepted_by(in_range)
    .join_quorum(min=3, max=3, deadline=seconds(6))
    .to(summary)
    .finish(str),
)


async def main() -> None:
    replies = {
        name: Reply(answer, delay=seconds(delay), input_tokens=1200, output_tokens=round(delay * 90))
        for name, (answer, delay) in {**REPLIES, "summary": ("Hire.", 1.2)}.items()
    }
    async with App(store="memory", model=ScriptedModel(replies), clock=VirtualClock(autojump=True)) as app:
        result = await app.execute(panel, "Eight years of Python. Led a team of four. " * 110)
        studio = Studio(app, listen(0))
        serving = asyncio.create_task(studio.serve())
        await photograph(f"{studio.address}execution?id={result.id}")
        studio.stop()
        await serving


async def photograph(address: str) -> None:
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = await browser.new_page(viewport={"width": 900, "height": 700}, device_scale_factor=2)
        await page.goto(address)
        await page.locator("#timeline").screenshot(path=IMAGE)
        await browser.close()


if __name__ == "__main__":
    asyncio.run(main())
