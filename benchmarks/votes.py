"""Replays recorded model answers through the engine on a virtual clock, under several vote rules.

    python benchmarks/votes.py FOLDER

FOLDER holds JSONL files with `gold_answer` and `all_answers`, a list of `[answer, tokens]`, as published at
github.com/jkomiyama/BoInf-code-publish. A token stands for one millisecond, so latency is in tokens. Every rule
sees the same seeded draws, and the figures do not depend on the machine.
"""

import argparse
import asyncio
import json
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from statistics import fmean, quantiles

from quoral import App, Context, QuorumNotReachedError, Workflow, action, start
from quoral.testing import VirtualClock

WIDTH = 40
FULL = f"plurality of {WIDTH}"


@dataclass
class Tape:
    """The draw that is being replayed, and the calls made on it."""

    draw: list[tuple[str | None, int]] = field(default_factory=list)
    calls: int = 0


@action
async def sample(ctx: Context[Tape]) -> str:
    answer, tokens = ctx.deps.draw[ctx.step.copy_number - 1]
    ctx.deps.calls += 1
    await ctx.clock.sleep(timedelta(milliseconds=tokens))
    return answer or ""


def blank_abstains(answer: str) -> str | None:
    return answer or None


@action
async def commonest(answers: list[str]) -> str:
    return max(filter(None, answers), key=answers.count, default="")


def voting(width: int, **threshold: float) -> Workflow:
    launch = start(int).parallel(sample.times(width))
    return Workflow("vote", launch.join_vote(key=blank_abstains, or_plurality=True, **threshold).finish(str))


RULES = {
    "one call": Workflow("one", start(int).to(sample).finish(str)),
    FULL: voting(WIDTH, agree=WIDTH),
    "confidence=0.95": voting(WIDTH, confidence=0.95),
    "lead=3": voting(WIDTH, lead=3),
    "3 at random": Workflow("three", start(int).parallel(sample.times(3)).join().to(commonest).finish(str)),
    "fastest 3 of 9": Workflow(
        "fastest", start(int).parallel(sample.times(9)).join_quorum(min=3).to(commonest).finish(str)
    ),
}


@dataclass
class Run:
    is_right: bool
    calls: int
    latency: float


async def replay(app: App, clock: VirtualClock, tape: Tape, workflow: Workflow, gold: str) -> Run:
    tape.calls, began = 0, clock.time()
    try:
        answer = (await app.execute(workflow, 0)).output
    except QuorumNotReachedError:
        answer = None
    return Run(answer == gold, tape.calls, (clock.time() - began) * 1000)


async def measure(file: Path, launches: int) -> dict[str, list[Run]]:
    problems = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    chance, runs = random.Random(0), defaultdict(list)
    for problem in problems:
        clock, tape = VirtualClock(autojump=True), Tape()
        async with App(store="memory", clock=clock, deps=tape) as app:
            for _ in range(math.ceil(launches / len(problems))):
                tape.draw = chance.sample(problem["all_answers"], WIDTH)
                for rule, workflow in RULES.items():
                    runs[rule].append(await replay(app, clock, tape, workflow, problem["gold_answer"]))
    return runs


def summarise(runs: list[Run]) -> tuple[float, ...]:
    cuts = quantiles([run.latency for run in runs], n=100)
    return 100 * fmean(run.is_right for run in runs), fmean(run.calls for run in runs), cuts[49], cuts[98]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--launches", type=int, default=6000, help="for each file and rule, at least")
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.jsonl"))
    if not files:
        parser.error(f"{options.folder} has no .jsonl files")
    print("| File | Rule | Accuracy % | Calls | Latency p50 | Latency p99 |\n|---|---|---|---|---|---|")
    rows = defaultdict(list)
    for file in files:
        for rule, runs in asyncio.run(measure(file, options.launches)).items():
            rows[rule].append(summarise(runs))
            print(
                "| {} | {} | {:.1f} | {:.1f} | {:,.0f} | {:,.0f} |".format(file.stem, rule, *rows[rule][-1]), flush=True
            )
    print("\n| Mean of the files | Accuracy % | Points lost | Calls | Times fewer |\n|---|---|---|---|---|")
    for rule, figures in rows.items():
        accuracy, calls = (fmean(row[column] for row in figures) for column in (0, 1))
        lost = fmean(row[0] for row in rows[FULL]) - accuracy
        print(f"| {rule} | {accuracy:.2f} | {lost:z.2f} | {calls:.2f} | {WIDTH / calls:.1f} |")


if __name__ == "__main__":
    main()
