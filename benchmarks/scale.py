"""Times large jobs at a usual size and at ten times that, each in a fresh process on SQLite.

    python -m benchmarks.scale [NAME [--without-gc]]

Without NAME, it rewrites the table in the docs.
"""

import asyncio
import gc
import multiprocessing
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from benchmarks.report import duration, figure, machine, publish, spread, table
from quoral import Agent, App, Context, Question, Workflow, action, start, to
from quoral.testing import ScriptedModel

RUNS = 3
LONG_SECONDS = 5
"""A job that takes longer runs only once."""
PANEL = Path(__file__).parents[1] / "examples" / "panel.py"


class Findings(BaseModel):
    by_item: dict[str, int] = {}
    order: list[int] = []


class Message(BaseModel):
    role: str
    text: str


@action
async def numbers_below(count: int) -> list[int]:
    return list(range(count))


@action
async def same(number: int) -> int:
    return number


@action
async def total(numbers: list[int]) -> int:
    return sum(numbers)


each = start(int).to(numbers_below)
single = Workflow("single", start(int).to(same).finish(int))


async def timed(work: Awaitable) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def run(store: str, workflow: Workflow, value: object, **options: object) -> float:
    async with App(store=store, **options) as app:
        return await timed(app.execute(workflow, value))


async def quorum(store: str, size: int) -> float:
    return await run(store, Workflow("w", each.for_each(same).join_quorum(min=size).to(total).finish(int)), size)


def racer(size: int) -> Callable[[int], Awaitable[int]]:
    """The first two finish once all have started, and the rest never do."""
    started, all_started = 0, asyncio.Event()

    async def race(number: int) -> int:
        nonlocal started
        if (started := started + 1) == size:
            all_started.set()
        await (all_started if number < 2 else asyncio.Event()).wait()
        return number

    return race


async def losers(store: str, size: int) -> float:
    path = each.for_each(action(racer(size))).join_quorum(min=2)
    return await run(store, Workflow("w", path.to(total).finish(int)), size)


async def plain_losers(store: str, size: int) -> float:
    async def first_two() -> None:
        race = racer(size)
        tasks = [asyncio.create_task(race(number)) for number in range(size)]
        await asyncio.wait(tasks[:2])
        for task in tasks:
            task.cancel()
        await asyncio.sleep(0)  # In which they all end.

    return await timed(first_two())


async def vote(store: str, size: int) -> float:
    path = each.for_each(same).join_vote(key=lambda number: number % 7, or_plurality=True)
    return await run(store, Workflow("w", path.finish(int)), size)


async def items(store: str, size: int) -> float:
    return await run(store, Workflow("w", each.for_each(same, max_concurrency=100).join().to(total).finish(int)), size)


async def history(store: str, size: int) -> float:
    talker = Agent("talker", input=str, history=True)
    workflow = Workflow("w", start(str).loop(to(talker), max_iterations=size).finish(str))
    async with App(store=store, model=ScriptedModel({talker: "word " * 40})) as app:
        await app.execute(Workflow("warm", start(str).to(talker).finish(str)), "hello")
        return await timed(app.execute(workflow, "hello"))


async def state(store: str, size: int) -> float:
    @action
    async def note(number: int, ctx: Context) -> int:
        ctx.state.by_item[str(number)] = number
        ctx.state.order.append(number)
        return number

    return await run(store, Workflow("w", each.for_each(note).join().to(total).finish(int), state=Findings), size)


async def messages(store: str, size: int) -> float:
    @action
    async def reply(earlier: list[str]) -> list[str]:
        return [*earlier, random.Random(len(earlier)).randbytes(500).hex()]

    return await run(store, Workflow("w", start(list[str]).loop(to(reply), max_iterations=size).finish(list[str])), [])


async def models(store: str, size: int) -> float:
    @action
    async def reply(earlier: list[Message]) -> list[Message]:
        return [*earlier, Message(role="user", text=random.Random(len(earlier)).randbytes(500).hex())]

    path = start(list[Message]).loop(to(reply), max_iterations=size)
    return await run(store, Workflow("w", path.finish(list[Message])), [])


async def appends(store: str, size: int) -> float:
    @action
    async def note(number: int, ctx: Context) -> int:
        ctx.state.order.append(number)
        return number + 1

    return await run(
        store, Workflow("w", start(int).loop(to(note), max_iterations=size).finish(int), state=Findings), 0
    )


async def questions(store: str, size: int) -> float:
    workflow = Workflow("w", each.for_each(Question("go", input=int, output=int)).join().to(total).finish(int))
    async with App(store=store) as app:

        async def answer_each(pauses) -> None:
            for pause in pauses:
                result = await (await app.resume(pause.id, 1)).result()
            assert result.output == size

        return await timed(answer_each((await app.execute(workflow, size)).pauses))


async def values(store: str, size: int) -> float:
    @action
    async def copy(text: str) -> str:
        return text

    return await run(store, Workflow("w", start(str).loop(to(copy), max_iterations=20).finish(str)), "x" * size * 2**20)


async def children(store: str, size: int) -> float:
    return await run(store, Workflow("w", each.for_each(single).join().to(total).finish(int)), size)


async def queued(store: str, size: int) -> float:
    path = each.for_each(single, placement="any_instance").join()
    return await run(store, Workflow("w", path.to(total).finish(int)), size)


async def recovery(store: str, size: int) -> float:
    path = each.for_each(same, max_concurrency=100).join().to(total).to(Question("go", input=int, output=bool))
    workflow = Workflow("w", path.finish(bool))
    async with App(store=store) as app:
        (pause,) = (await app.execute(workflow, size // 4, id="long")).pauses  # A branch writes four events.
        await app.answer(pause.id, True)
    async with App(store=store) as app:
        return await timed(app.execute(workflow, size // 4, id="long"))


async def drain(results) -> None:
    async for result in results:
        assert result.status in ("finished", "paused")


async def mapping(store: str, size: int) -> float:
    async with App(store=store) as app:
        return await timed(drain(app.map(single, range(size))))


async def paused(store: str, size: int) -> float:
    workflow = Workflow("w", start(int).to(Question("go", input=int, output=bool)).finish(bool))
    async with App(store=store, workflows=[workflow]) as app:

        async def pause_list_and_answer() -> None:
            await drain(app.map(workflow, range(size)))
            await (await app.resume((await app.pauses())[-1].id, True)).result()

        return await timed(pause_list_and_answer())


async def check(store: str, size: int) -> float:
    path, started = start(int), time.perf_counter()
    for number in range(size):
        path = path.to(action(same.function, name=f"step{number}"))
    Workflow("w", path.finish(int))
    return time.perf_counter() - started


JOBS = {
    quorum: ("Quorum that counts them all, branches", 10_000),
    losers: ("Quorum of two that cancels the rest, running branches", 10_000),
    plain_losers: ("The same in plain asyncio with no store, tasks", 10_000),
    vote: ("Vote, branches", 10_000),
    items: ("`for_each` with `max_concurrency=100`, items", 10_000),
    history: ("Loop with growing history, turns", 100),
    messages: ("Loop that passes on a growing list of 1 kB messages, rounds", 100),
    models: ("The same with Pydantic messages, rounds", 100),
    appends: ("Loop that appends to state, rounds", 1000),
    questions: ("Answering one launch's questions one by one", 50),
    state: ("State in a wide launch, branches", 1000),
    values: ("Twenty steps on one value, MB", 1),
    children: ("Tree, children", 1000),
    queued: ("Tree with `any_instance`, children", 1000),
    recovery: ("Recovery, events", 100_000),
    mapping: ("`app.map`, inputs", 5000),
    paused: ("Pause all, list them, answer one; executions", 1000),
    check: ("Checking a flow, steps", 1000),
}


def measure(job, size: int) -> tuple[float, float, float]:
    """Seconds, and in MiB the process's peak memory and the store."""
    if "--without-gc" in sys.argv:
        gc.disable()
    with tempfile.TemporaryDirectory() as folder:
        taken = asyncio.run(job(f"sqlite:///{folder}/scale.db", size))
        stored = sum(file.stat().st_size for file in Path(folder).iterdir() if file.is_file())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)
    return taken, peak / 2**20, stored / 2**20


def in_fresh_process(job, size: int) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, job, size).result()


def row(job) -> list[str]:
    title, usual = JOBS[job]
    cells, medians = [title], []
    for size in (usual, usual * 10):
        runs = [in_fresh_process(job, size)]
        runs += (in_fresh_process(job, size) for _ in range(RUNS - 1) if runs[0][0] < LONG_SECONDS)
        times, peaks, stores = zip(*runs, strict=True)
        taken = spread(times) if len(times) > 1 else duration(times[0])
        cells.append(f"{size:,}: {taken}; {figure(max(peaks))} and {figure(max(stores), 'MiB')}")
        medians.append(statistics.median(times))
    cells.append(f"{medians[1] / medians[0]:.1f}x")
    print(" | ".join(cells), flush=True)
    return cells


def start_up() -> list[list[str]]:
    """Five whole runs of each command, on a small store."""
    with tempfile.TemporaryDirectory() as folder:

        def once(*words: str) -> float:
            started = time.perf_counter()
            command = [Path(sys.executable).with_name("quoral"), *words]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - started

        Path(folder, "panel.py").write_text(PANEL.read_text())
        Path(folder, "rows.jsonl").write_text("".join(f'{{"cv": "{number}"}}\n' for number in range(100)))
        once("run", "panel.py", "--id", "done", "--input", '{"cv":"x"}', "--tag", "customer=acme")
        commands = ["check panel.py", "describe panel.py", 'run panel.py --input {"cv":"x"}']
        commands += ["run panel.py --each rows.jsonl --store memory", "runs list", "runs list --search x"]
        commands += ["runs show done", "runs export done", "runs fork done panel.py --from parallel", "pauses"]
        commands += ["spend --tag customer", "runs prune --older-than 30d --dry-run"]
        times = {command: [once(*command.split()) for _ in range(5)] for command in commands}
    return [[f"`quoral {command}`", spread(taken)] for command, taken in times.items()]


def main() -> None:
    if sys.argv[1:] == ["start_up"]:
        print(table(["Command", "Time"], start_up()))
        return
    rows = [row(job) for job in JOBS if sys.argv[1:2] in ([], [job.__name__])]
    if not sys.argv[1:]:
        sizes = table(["Job, and what is counted", "Usual size", "Ten times", "Time grew"], rows)
        publish("scale", f"{sizes}\n\n{table(['Command', 'Time'], start_up())}\n\nMeasured on {machine()}.")


if __name__ == "__main__":
    main()
