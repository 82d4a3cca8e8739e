"""Times every page of the studio, and `quoral runs list`, on a large SQLite store.

    python -m benchmarks.studio [--executions 100000] [--branches 10000] [--pauses 100000]

The store holds that many small executions, each with a text of its own: nine tenths in one batch, of which a
fiftieth failed, and the rest in two batches of the same inputs. It also holds three wide ones whose branches are
agents with an arbiter, child workflows, and open questions. The studio runs as its own process and is timed
while it builds the text index and afterwards. A page that works its figures out in the background is timed before
and after they are there, and that wait is printed too.
A second store holds the pauses, each in an execution of its own.
It exits with 1 if a median is over its limit. Without options, it rewrites the table in the docs.
"""

import argparse
import asyncio
import random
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

from msgspec import Raw, json
from msgspec.structs import replace

from benchmarks.report import duration, machine, publish, table
from quoral import Agent, App, Question, Workflow, action, arbiter, hours, start
from quoral.core.error_records import record_error
from quoral.core.errors import StoreError
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event, PauseAnswered, PauseOpened
from quoral.journal.index import map_pool
from quoral.stores.contract import Release, Store, Write
from quoral.testing import ScriptedModel

LIMIT_MS = 250
COMMAND_LIMIT_MS = 500
"""A command has to start Python."""
WIDE = ("agents", "children", "questions")
VOCABULARY = [f"{stem}{ending}" for stem in ("refund", "parcel", "invoice", "login") for ending in range(5000)]
COPIES_IN_FLIGHT = 2000
QUORAL = str(Path(sys.executable).with_name("quoral"))

Figures = dict[str, tuple[float, ...]]
"""For each kind of page, the highest median of its cases, and the slowest first request."""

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
    vote = start(int).parallel(judge.times(3)).join_vote(agree=3).finish(str)
    async with App(store=address, model=ScriptedModel({judge: "yes please"})) as app:
        for name, workflow in workflows(width).items():
            result = await app.execute(workflow, float(width), id=name)
        await app.execute(Workflow("small", small), 0, id="small-0")
        await app.execute(Workflow("vote", vote), 0, id="vote-0")
        compared = executions // 20
        await copy(app.store, "small-0", "small", range(1, executions - 2 * compared))
        for batch in ("old", "new"):
            await copy(app.store, "vote-0", batch, range(compared))
    return result.pauses[-1].id


async def build_inbox(address: str, pauses: int) -> None:
    """That many open pauses, nine tenths of them in one batch, and a tenth as many that were answered."""
    ask = Question("approve", input=int, output=bool, expires=hours(24))
    async with App(store=address) as app:
        for batch, count in (("answered", pauses // 10), ("refunds", pauses - pauses // 10), ("returns", pauses // 10)):
            result = await app.execute(Workflow(batch, start(int).to(ask).finish(bool)), 0, id=f"{batch}-0")
            if batch == "answered":
                await (await app.resume(result.pauses[0].id, True)).result()
            await copy(app.store, result.id, batch, range(1, count))


async def copy(store: Store, original: str, map_id: str, numbers: range) -> None:
    """Store a real journal again as each row of a batch, through the store's own write path."""
    events = await store.read(original)
    for first in range(0, len(numbers), COPIES_IN_FLIGHT):
        batch, outcomes = numbers[first : first + COPIES_IN_FLIGHT], asyncio.Queue[StoreError | None]()
        for number in batch:
            id, own = f"{map_id}-{number}", varied(events, map_id, number)
            store.append(Write(id, 1, 0, own, (id, map_pool(map_id)), release=Release()), outcomes.put_nowait)
        for _ in batch:
            if error := await outcomes.get():
                raise error


def varied(events: list[Event], map_id: str, number: int) -> list[Event]:
    started, *middle, stop = events
    text = f"Ticket {number} from a customer: {' '.join(random.Random(number).sample(VOCABULARY, 30))}"
    started = replace(started, input=Raw(json.encode(text)), map_id=map_id, tags={"shard": str(number % 2)})
    middle = [
        replace(event, id=f"pause-{map_id}-{number}") if isinstance(event, PauseOpened | PauseAnswered) else event
        for event in middle
    ]
    if number % 50 == (map_id == "new") and stop.status.has_ended:
        stop = replace(stop, status=ExecutionStatus.FAILED, error=record_error(ValueError(f"bad ticket {number}")))
    return [started, *middle, stop]


def pages(executions: int, width: int, pause_id: str) -> list[tuple[str, dict[str, object]]]:
    last = width - 1
    listed: list[tuple[str, dict[str, object]]] = [
        ("", {}),
        ("", {"before": f"small-{executions // 2}"}),
        ("", {"status": "failed"}),
        ("", {"workflow": "agents"}),
        ("", {"search": "customer"}),
        ("", {"search": "refund"}),
        ("", {"search": "ticket 7"}),
        ("", {"search": "nowhere"}),
        ("", {"search": "customer", "status": "cancelled", "tag": "shard=1"}),
        ("", {"id": "nothing"}),
        ("", {"until": "2000-01-01"}),
        ("batches", {}),
        ("batch", {"id": "small"}),
        ("inbox", {}),
        ("pause", {"id": pause_id}),
        ("workflows", {}),
        ("workflow", {"name": "small"}),
        ("workflow", {"name": "small", "step": "judge", "figure": "cost"}),
        ("workflow", {"name": "vote", "batch": "new"}),
        ("compare", {"a": "old", "b": "new"}),
        ("frontier", {"name": "vote"}),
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


def inbox_pages(pauses: int) -> list[tuple[str, dict[str, object]]]:
    queues: list[dict[str, object]] = [{}, {"workflow": "returns"}, {"name": "nothing"}, {"tag": "shard=1"}]
    queues += [{"batch": "refunds"}, {"batch": "returns"}, {"batch": "returns", "tag": "shard=1"}]
    queues += [{"execution": "returns-1"}]
    middle = f"pause-refunds-{pauses // 2}"
    listed = [("inbox", queue | shown) for queue in queues for shown in ({}, {"show": "answered"})]
    listed += [("pause", queue | {"id": middle, "skip": 1}) for queue in queues]
    return [*listed, ("inbox", {"after": middle}), ("pause", {"id": middle})]


def timed(label: str, request: Callable[[], object], repeats: int) -> list[float]:
    """The seconds of each request."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        request()
        times.append(time.perf_counter() - began)
    print(f"{label}: {duration(median(times))}, first {duration(times[0])}", flush=True)
    return times


def measure(address: str, listed: list[tuple[str, dict[str, object]]], repeats: int, note: str = "") -> Figures:
    opener, worst = build_opener(ProxyHandler({})), {}
    command = [QUORAL, "studio", "--port", "0", "--store", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as studio:
        try:
            home = studio.stdout.readline().strip()

            def read(place: str) -> bytes:
                return opener.open(home + place).read()

            for page, query in [("", {"search": "ticket"}), *listed]:
                place, began = f"{page}?{urlencode(query, safe='/')}".removesuffix("?"), time.perf_counter()
                times = timed(f"/{place}", partial(read, place), repeats)
                taken = median(times)
                if is_unready(read(place)):
                    while is_unready(read(place)):
                        time.sleep(0.3)
                    print(f"  complete after {duration(time.perf_counter() - began)}", flush=True)
                    taken = max(taken, median(timed("  and then", partial(read, place), repeats)))
                kind = f"`/{page}`" + ", search" * ("search" in query)
                kind += ", wide" * (query.get("id", query.get("name")) in WIDE) + note * bool(page)
                worst[kind] = tuple(map(max, (taken, times[0]), worst.get(kind, (0, 0))))
        finally:
            studio.terminate()
    return worst


def measure_commands(address: str, repeats: int) -> Figures:
    figures = {}
    for label, options in (("quoral runs list", []), ("quoral runs list --search", ["--search", "customer"])):
        listing = [QUORAL, "runs", "list", "--store", address, *options]
        times = timed(label, partial(subprocess.run, listing, check=True, capture_output=True), repeats)
        figures[f"`{label}`"] = median(times), times[0]
    return figures


def is_unready(page: bytes) -> bool:
    return b'data-key="working"' in page or b'data-key="indexing"' in page


def limit_of(kind: str) -> float:
    return (COMMAND_LIMIT_MS if "quoral" in kind else LIMIT_MS) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--executions", type=int, default=100_000)
    parser.add_argument("--branches", type=int, default=10_000)
    parser.add_argument("--pauses", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        address = f"sqlite:///{folder}/studio.db"
        pause_id = asyncio.run(build(address, options.executions, options.branches))
        worst = measure(address, pages(options.executions, options.branches, pause_id), options.repeats)
        worst |= measure_commands(address, options.repeats)
        address = f"sqlite:///{folder}/inbox.db"
        asyncio.run(build_inbox(address, options.pauses))
        inbox = measure(address, inbox_pages(options.pauses), options.repeats, f", {options.pauses:,} pauses")
        worst |= {kind: times for kind, times in inbox.items() if kind not in worst}
    if not sys.argv[1:]:
        rows = ([name, *map(duration, times)] for name, times in worst.items())
        publish(
            "studio",
            f"{table(['Request', 'Median', 'First request'], rows)}\n\nMeasured on {machine()}.",
            page="studio.md",
        )
    if slow := [kind for kind, (taken, _) in worst.items() if taken > limit_of(kind)]:
        sys.exit(f"over the limit: {'; '.join(slow)}")


if __name__ == "__main__":
    main()
