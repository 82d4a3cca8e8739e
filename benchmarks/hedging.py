"""Replays recorded request latencies through the engine on a virtual clock, with and without a hedge.

    python benchmarks/hedging.py FOLDER

FOLDER holds JSON lists of requests with `end_to_end_latency_s` and `error_code`, as published at
github.com/ray-project/llmperf-leaderboard. Requests with an error code are left out. Each recorded latency is the
first call equally often; the hedge's latency is an independent seeded draw, and it starts at the file's 90th
percentile. The figures do not depend on the machine.
"""

import argparse
import asyncio
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import quantiles

from quoral import App, Context, Workflow, action, seconds, start
from quoral.testing import VirtualClock


@dataclass
class Meter:
    calls: int = 0


@action
async def request(latencies: list[float], ctx: Context[Meter]) -> int:
    ctx.deps.calls += 1
    await ctx.clock.sleep(seconds(latencies[ctx.step.copy_number - 1]))
    return ctx.step.copy_number


async def measure(latencies: list[float], hedge_after: float | None, launches: int) -> tuple[float, float, float]:
    """The median and 99th percentile in seconds, and the extra calls in percent."""
    launch = start(list[float]).parallel(request.times(2))
    hedge = None if hedge_after is None else seconds(hedge_after)
    workflow = Workflow("first", launch.join_quorum(min=1, launch="as_needed", hedge_after=hedge).finish(int))
    chance, clock, meter, took = random.Random(0), VirtualClock(autojump=True), Meter(), []
    async with App(store="memory", clock=clock, deps=meter) as app:
        for first in latencies * math.ceil(launches / len(latencies)):
            began = clock.time()
            await app.execute(workflow, [first, chance.choice(latencies)])
            took.append(clock.time() - began)
    cuts = quantiles(took, n=100)
    return cuts[49], cuts[98], 100 * (meter.calls / len(took) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--launches", type=int, default=10_000, help="for each file and setting, at least")
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.json"))
    if not files:
        parser.error(f"{options.folder} has no .json files")
    print("| File | Requests | Hedge after | p50 | p50 hedged | p99 | p99 hedged | Extra calls |\n" + "|---" * 8 + "|")
    for file in files:
        requests = json.loads(file.read_text(encoding="utf-8"))
        latencies = [row["end_to_end_latency_s"] for row in requests if row["error_code"] is None]
        hedge_after = quantiles(latencies, n=10)[8]
        plain, hedged = (asyncio.run(measure(latencies, after, options.launches)) for after in (None, hedge_after))
        times = " | ".join(f"{time:.1f} s" for time in (hedge_after, plain[0], hedged[0], plain[1], hedged[1]))
        print(f"| {file.stem} | {len(latencies)} | {times} | {hedged[2]:.1f}% |", flush=True)


if __name__ == "__main__":
    main()
