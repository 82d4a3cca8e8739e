"""Times every page of the studio, and `quoral runs list`, on a large SQLite store.

    python -m benchmarks.studio [--executions 100000] [--branches 10000]

The store holds that many small executions, and three wide ones whose branches are agents with an arbiter,
child workflows, and open questions. The studio runs as its own process and keeps nothing between requests.
It exits with 1 if a median is over the limit. Without options, it rewrites the table in the docs.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from benchmarks.report import duration, machine, publish, table
from quoral import Agent, App, Question, Workflow, action, arbiter, start
from quoral.core.errors import StoreError
from quoral.stores.contract import Release, Store, Write
from quoral.testing import ScriptedModel

LIMIT_MS = 500
COPIES_IN_FLIGHT = 2000
QUORAL = str(Path(sys.executable).with_name("quoral"))

judge = Agent("judge", input=int, output=str, instructions="Judge the number.")


@arbiter
async def is_polite(answer: str) -> bool:
    return "please" in answer


@action
async def count_up(width: float) -> list[int]:
    return list(range(int(width)))


@action
async def spell(number: int) -> str:
    return str(number)


def workflows(width: int) -> dict[str, Workflow]:
    items = start(float).to(count_up)
    child = Workflow("child", start(int).to(spell).finish(str))
    launches = {
        "agents": items.for_each(judge, max_concurrency=500).accepted_by(is_polite).join_quorum(min=width),
        "children": items.for_each(child).join(),
        "questions": items.for_each(Question("name_it", input=int, output=str)).join(),
    }
    return {
        name: Workflow(name, launch.finish(list[str]), max_concurrent_executions=500)
        for name, launch in launches.items()
    }


async def build(address: str, executions: int, width: int) -> str:
    """Gives the id of a pause."""
    small = start(int).parallel(judge.times(3)).accepted_by(is_polite).join_quorum(min=2).finish(list[str])
    async with App(store=address, model=ScriptedModel({judge: "yes please"})) as app:
        for name, workflow in workflows(width).items():
            result = await app.execute(workflow, float(width), id=name)
        await app.execute(Workflow("small", small), 0, id="small-0")
        await copy(app.store, "small-0", [f"small-{number}" for number in range(1, executions)])
    return result.pauses[-1].id


async def copy(store: Store, original: str, ids: list[str]) -> None:
    """Store a real journal again under each id, through the store's own write path."""
    events = await store.read(original)
    for first in range(0, len(ids), COPIES_IN_FLIGHT):
        batch, outcomes = ids[first : first + COPIES_IN_FLIGHT], asyncio.Queue[StoreError | None]()
        for id in batch:
            store.append(Write(id, 1, 0, events, (id,), release=Release()), outcomes.put_nowait)
        for _ in batch:
            if error := await outcomes.get():
                raise error


def pages(executions: int, width: int, pause_id: str) -> list[tuple[str, dict[str, object]]]:
    last = width - 1
    listed: list[tuple[str, dict[str, object]]] = [
        ("", {}),
        ("", {"before": f"small-{executions // 2}"}),
        ("", {"status": "failed"}),
        ("", {"workflow": "agents"}),
        ("inbox", {}),
        ("pause", {"id": pause_id}),
        ("workflows", {}),
        ("workflow", {"name": "small"}),
        ("execution", {"id": "small-0"}),
    ]
    for name, step in (("agents", "judge"), ("children", "child"), ("questions", "name_it")):
        listed += [
            ("execution", {"id": name}),
            ("launch", {"id": name, "path": "for_each", "page": width}),
            ("steps", {"id": name, "page": width}),
            ("step", {"id": name, "path": f"for_each/{last}/{step}"}),
            ("workflow", {"name": name}),
        ]
    return listed


def timed(label: str, request: Callable[[], object], repeats: int) -> float:
    """The median, in seconds."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        request()
        times.append(time.perf_counter() - began)
    print(f"{label}: {duration(median(times))}, slowest {duration(max(times))}", flush=True)
    return median(times)


def measure(address: str, listed: list[tuple[str, dict[str, object]]], repeats: int) -> dict[str, float]:
    """For each kind of page, the median of its slowest case."""
    listing = partial(subprocess.run, [QUORAL, "runs", "list", "--store", address], check=True, capture_output=True)
    worst = {"quoral runs list": timed("quoral runs list", listing, repeats)}
    opener = build_opener(ProxyHandler({}))
    command = [QUORAL, "studio", "--port", "0", "--store", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as studio:
        try:
            home = studio.stdout.readline().strip()
            for page, query in listed:
                place = f"{page}?{urlencode(query, safe='/')}".removesuffix("?")
                taken = timed(f"/{place}", lambda place=place: opener.open(home + place).read(), repeats)
                worst[f"/{page}"] = max(taken, worst.get(f"/{page}", 0))
        finally:
            studio.terminate()
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--executions", type=int, default=100_000)
    parser.add_argument("--branches", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        address = f"sqlite:///{folder}/studio.db"
        pause_id = asyncio.run(build(address, options.executions, options.branches))
        worst = measure(address, pages(options.executions, options.branches, pause_id), options.repeats)
    if not sys.argv[1:]:
        rows = ([f"`{name}`", duration(taken)] for name, taken in worst.items())
        publish("studio", f"{table(['Request', 'Time'], rows)}\n\nMeasured on {machine()}.", page="studio.md")
    if max(worst.values()) > LIMIT_MS / 1000:
        sys.exit(f"a median is over {LIMIT_MS} ms")


if __name__ == "__main__":
    main()
