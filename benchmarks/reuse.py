"""Runs a batch on SQLite, then runs it again in a fresh process with every model call reused.

    python -m benchmarks.reuse [ROWS]

Without ROWS, it runs 1,000 and 10,000 rows and rewrites the table in the docs.
"""

import asyncio
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from pydantic import BaseModel

from benchmarks.report import duration, figure, machine, publish, table
from quoral import Agent, App, Workflow, start
from quoral.testing import ScriptedModel

ROWS = (1_000, 10_000)


class Label(BaseModel):
    team: str
    is_urgent: bool


classify = Agent("classify", input=str, output=Label, instructions="Name the team for this ticket.")
triage = Workflow("triage", start(str).to(classify).finish(Label))


async def run_batch(store: str, count: int, reuse: str | None) -> tuple[float, float]:
    model = ScriptedModel() if reuse else ScriptedModel(default=Label(team="billing", is_urgent=False))
    tickets = (f"Ticket {number}: I was charged twice for a parcel that came late." for number in range(count))
    async with App(store=store, model=model) as app:
        began, cpu, reused = time.perf_counter(), time.process_time(), 0
        async for result in app.map(triage, tickets, id="again" if reuse else "first", reuse=reuse):
            reused += result.spend.reused_calls
        taken = time.perf_counter() - began, time.process_time() - cpu
    if reused != (count if reuse else 0):
        raise SystemExit(f"{reused:,} of {count:,} calls were reused")
    return taken


def measure(store: str, count: int, reuse: str | None) -> tuple[float, float, float]:
    """Seconds, CPU seconds and the peak memory of this process in MiB."""
    taken, cpu = asyncio.run(run_batch(store, count, reuse))
    return (
        taken,
        cpu,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    )


def row(count: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        for reuse in (None, "first"):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                taken, cpu, peak = process.submit(measure, f"sqlite:///{folder}/reuse.db", count, reuse).result()
    return [f"{count:,}", figure(count / taken), duration(cpu / count), figure(peak, "MiB")]


def main() -> None:
    counts = [int(sys.argv[1])] if sys.argv[1:] else ROWS
    text = table(["Rows, all reused", "Rows a second", "CPU time a row", "Peak memory"], map(row, counts))
    print(text)
    if not sys.argv[1:]:
        publish("reuse", f"{text}\n\nMeasured on {machine()}.")


if __name__ == "__main__":
    main()
