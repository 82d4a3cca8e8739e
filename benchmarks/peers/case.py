"""Times one peer on one workload in a fresh process.

python -m benchmarks.peers.case quoral fanout --store sqlite -n 1000
"""

import argparse
import asyncio
import gc
import importlib
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.peers.common import (
    AGENT_CALLS,
    CHAIN_STEPS,
    PANEL_CONCURRENCY,
    PANEL_RUNS,
    PANEL_WIDTH,
    PROBE,
    QUORUM,
    QUORUM_DELAYS_MS,
    TEXT,
    Case,
    Item,
    Run,
)
from benchmarks.peers.model_server import model_server
from tests.support.servers import Postgres, shared

NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "ENABLE_INSTRUMENTATION": "false",
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
}
CAP_SECONDS = 60
LEAST_SECONDS = 4
BUDGET_SECONDS = 6
MIN_SAMPLES = 9


def expected_n(case: Case) -> int:
    """Every execution's answer is checked, so that no engine can be quick by being wrong."""
    return {
        "chain": CHAIN_STEPS,
        "fanout": case.n * (case.n + 1) // 2 + 1,
        "panel": 2 * PANEL_WIDTH + 1,
        "quorum": sum(QUORUM_DELAYS_MS[:QUORUM]) + 1,
        "agents": case.n + 1,
        "call": AGENT_CALLS,
        "call-streamed": AGENT_CALLS,
        "call-paced": AGENT_CALLS,
    }[case.workload]


async def sample(case: Case, run: Run, panel_runs: int = PANEL_RUNS) -> tuple[float, float]:
    """The seconds of wall time and of CPU."""
    expected = Item(n=expected_n(case), text=TEXT)
    lanes, rounds = (PANEL_CONCURRENCY, panel_runs // PANEL_CONCURRENCY) if case.workload == "panel" else (1, 1)

    async def lane() -> None:
        for _ in range(rounds):
            result = await run(Item(n=0, text=TEXT))
            assert result == expected, result

    started, cpu = time.perf_counter(), time.process_time()
    await (lane() if lanes == 1 else asyncio.gather(*(lane() for _ in range(lanes))))
    taken = time.perf_counter() - started, time.process_time() - cpu
    if case.workload == "quorum":
        await asyncio.sleep(max(QUORUM_DELAYS_MS) / 1000 + 0.05)  # See what becomes of the loser.
    return taken


async def measure(case: Case, pipe: Connection) -> None:
    """Warm up once, then sample for `LEAST_SECONDS` and `MIN_SAMPLES` times, within the budget."""
    peer = importlib.import_module("benchmarks.peers.peer_" + case.peer.replace("-", "_"))
    async with peer.build(case) as run:
        pipe.send("built")
        first = await sample(case, run, PANEL_CONCURRENCY)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        # A wide fan-out may fit in the budget only once; that first pass is then the only sample.
        samples = [first] if case.n and first[0] > BUDGET_SECONDS else await repeat(case, run, pipe)
        report: dict[str, Any] = {
            "peer": case.peer,
            "samples": len(samples),
            "seconds": statistics.median(wall for wall, _ in samples),
            "cpu_seconds": statistics.median(cpu for _, cpu in samples),
            "extremes": [
                dict(zip(("seconds", "cpu_seconds"), map(pick, zip(*samples, strict=True)), strict=True))
                for pick in (min, max)
            ],
            "first_run_peak_mib": peak / 2**20,
        }
        if case.workload == "quorum":
            report |= {"handover": statistics.median(PROBE.handovers), "slowest_branch": Counter(PROBE.slowest_branch)}
        pipe.send(report)


async def repeat(case: Case, run: Run, pipe: Connection) -> list[tuple[float, float]]:
    PROBE.slowest_branch.clear()
    PROBE.handovers.clear()
    gc.collect()
    samples, started = [], time.perf_counter()
    while True:
        pipe.send("sampling")
        samples.append(await sample(case, run))
        spent = time.perf_counter() - started
        if (len(samples) >= MIN_SAMPLES and spent > LEAST_SECONDS) or spent + samples[-1][0] > BUDGET_SECONDS:
            return samples


def child(case: Case, pipe: Connection) -> None:
    asyncio.run(measure(case, pipe))


def supervise(case: Case) -> dict[str, Any] | None:
    """Enforce the cap from outside, since a busy event loop cannot time itself out. `None` if it ran past it."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(case, writer))
    process.start()
    writer.close()
    try:
        while reader.poll(CAP_SECONDS):
            message = reader.recv()
            if isinstance(message, dict):
                process.join(3)
                return message
        return None
    finally:
        process.kill()
        process.join()


def fresh_database(server: Postgres) -> str:
    name = f"bench_{os.urandom(6).hex()}"
    server.run(server.programs / "psql", server.address, "-c", f"CREATE DATABASE {name}").check_returncode()
    return f"{server.address.rpartition('/')[0]}/{name}"


def run_case(case: Case) -> dict[str, Any] | None:
    """Measure `case` against an empty store. SQLite files go under `BENCH_DIR`, which should be on a real disk."""
    os.environ.update(NO_TELEMETRY)
    with ExitStack() as stack:
        if case.store == "sqlite":
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")))
            case = replace(case, location=os.path.join(folder, "bench.db"))
        elif case.store == "postgres":
            case = replace(case, location=fresh_database(shared(Postgres)))
        if case.workload == "agents" or case.workload.startswith("call"):
            case = replace(case, model_url=stack.enter_context(model_server(is_paced=case.workload == "call-paced")))
        return supervise(case)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer")
    parser.add_argument("workload")
    parser.add_argument("--store", default="none", choices=["none", "sqlite", "postgres"])
    parser.add_argument("-n", type=int, default=0, help="the width of `fanout` and `agents`")
    print(json.dumps(run_case(Case(**vars(parser.parse_args())))))
