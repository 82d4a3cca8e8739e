"""Times each feature through each interface that offers it, at a usual size and at ten times that, on SQLite.

    python -m benchmarks.features [JOB [library|command|http]]

Without JOB, it rewrites the table in the docs. A command's time includes its start, and a server's does not.
"""

import asyncio
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.features.interfaces import Interface
from benchmarks.features.jobs import JOBS, RUNS
from benchmarks.report import machine, publish, spread, table


async def time_runs(name: str, interface: type[Interface], size: int) -> list[float]:
    async with AsyncExitStack() as stack:
        via = interface(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        await stack.enter_async_context(via.app)
        run, times = await JOBS[name].prepare(via, size), []
        await via.start()
        for run_name in RUNS:
            started = time.perf_counter()
            await run(run_name)
            times.append(time.perf_counter() - started)
    return times


def measure(name: str, interface: type[Interface], size: int) -> list[float]:
    return asyncio.run(time_runs(name, interface, size))


def row(name: str, interface: type[Interface]) -> list[str]:
    job = JOBS[name]
    cells, medians = [job.title if interface is job.interfaces[0] else "", interface.name], []
    for size in (job.size, job.size * 10):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            times = pool.submit(measure, name, interface, size).result()
        cells.append(f"{size:,}: {spread(times)}")
        medians.append(statistics.median(times))
    cells.append(f"{medians[1] / medians[0]:.1f}x")
    print(name, *cells[1:], sep=" | ", flush=True)
    return cells


def main() -> None:
    cases = [(name, interface) for name, job in JOBS.items() for interface in job.interfaces]
    wanted = sys.argv[1:]
    chosen = [(name, interface) for name, interface in cases if [name, interface.name.lower()][: len(wanted)] == wanted]
    if not chosen:
        sys.exit(f"{__doc__}\nThe jobs are {', '.join(JOBS)}.")
    rows = [row(*case) for case in chosen]
    if not wanted:
        head = ["Feature, and what is counted", "Through", "Usual size", "Ten times", "Time grew"]
        publish("features", f"{table(head, rows)}\n\nMeasured on {machine()}.")


if __name__ == "__main__":
    main()
