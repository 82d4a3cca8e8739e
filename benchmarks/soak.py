"""Runs a mixed load on SQLite for minutes, and reports memory, file descriptors, tasks and threads (Linux).

    python -m benchmarks.soak [MINUTES]

Each execution has a quorum of streamed agents over loopback HTTP with a cancelled loser, a plain function,
a child, a budget, a listener and a pause. Without MINUTES, it runs for ten and rewrites the table in the docs.
"""

import asyncio
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.peers.common import INSTRUCTIONS, MODEL, TEXT, Item
from benchmarks.peers.model_server import model_server
from benchmarks.report import figure, publish, table
from quoral import Agent, App, Budget, Question, Workflow, action, seconds, start

LANES = 8
SAMPLES = 10

echo = Agent("echo", input=Item, output=Item, instructions=INSTRUCTIONS)


@action
def first(items: list[Item]) -> Item:
    return items[0]


child = Workflow(
    "child", start(Item).parallel(echo.times(3)).join_quorum(min=2, deadline=seconds(30)).to(first).finish(Item)
)
mixed = Workflow("mixed", start(Item).to(child).to(Question("approve", input=Item, output=bool)).finish(bool))


async def soak(store: str, url: str, minutes: float) -> list[list[str]]:
    done, rows, started = 0, [], time.monotonic()

    async def lane(app: App) -> None:
        nonlocal done
        while time.monotonic() < started + minutes * 60:
            handle = await app.start(mixed, Item(n=0, text=TEXT), budget=Budget(calls=20))
            async for _ in handle.events():
                pass
            (pause,) = (await handle.result()).pauses
            assert (await (await app.resume(pause.id, True)).result()).output is True
            done += 1

    async with App(store=store, model=f"{MODEL}@{url}") as app, asyncio.TaskGroup() as lanes:
        for _ in range(LANES):
            lanes.create_task(lane(app))
        for number in range(1, SAMPLES + 1):
            await asyncio.sleep(started + minutes * 60 * (number - 0.02) / SAMPLES - time.monotonic())
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            counts = len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks()), threading.active_count()
            rows.append([f"{minutes * number / SAMPLES:g}", f"{done:,}", figure(resident / 2**20), *map(str, counts)])
            print(" | ".join(rows[-1]), flush=True)
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, model_server() as url:
        rows = asyncio.run(soak(f"sqlite:///{folder}/soak.db", url, float(sys.argv[1]) if sys.argv[1:] else 10))
    if not sys.argv[1:]:
        publish("soak", table(["Minute", "Executions", "Resident MiB", "File descriptors", "Tasks", "Threads"], rows))


if __name__ == "__main__":
    main()
