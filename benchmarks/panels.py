"""Lets `tune` choose a panel on half of the questions, and runs that panel through the engine on the other half.

    python benchmarks/panels.py FILE [--splits N] [--max-error E]

FILE is one for `quoral tune`, with labels and with answers by step. Every launch of the engine must give the winner,
calls and cost that `tune`'s replay gives for the same draw. The best step is the one whose full vote is the most
accurate on the first half. A token stands for a millisecond of a virtual clock, so no figure depends on the machine.
"""

import argparse
import asyncio
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from statistics import fmean, median, stdev

from quoral import App, Context, QuorumNotReachedError, Workflow, action, start
from quoral.testing import VirtualClock
from quoral.tuning import Panel, tune
from quoral.tuning.answer_files import read_questions
from quoral.tuning.answers import RecordedQuestion, Sample
from quoral.tuning.replay import Draw, Replayer
from quoral.tuning.transitions import Transitions

LAUNCHES = 1000


@dataclass
class Tape:
    """The draw that is being replayed, and the calls made on it."""

    draw: Draw = field(default_factory=dict)
    used: list[Sample] = field(default_factory=list)


def workflow_of(panel: Panel, replayer: Replayer) -> Workflow:
    def step_named(name: str):
        @action(name=name)
        async def answer(ctx: Context[Tape]) -> str:
            sample = ctx.deps.draw[name][ctx.step.copy_number - 1]
            ctx.deps.used.append(sample)
            await ctx.clock.sleep(timedelta(milliseconds=sample.amount(replayer.latency_unit)))
            return sample.key or ""

        return answer

    steps = {name: step_named(name) for name in panel.branches}
    options = panel.join_vote | ({"weights": {steps[name]: w for name, w in panel.weights}} if panel.weights else {})
    return Workflow("panel", start(int).parallel(*map(steps.get, panel.branches)).join_vote(**options).finish(str))


async def run_engine(panel: Panel, questions: list[RecordedQuestion], replayer: Replayer) -> tuple[float, float, float]:
    """The mean cost, and the shares that are decided and that are right."""
    workflow, runs = workflow_of(panel, replayer), []
    for question, draws in zip(questions, replayer.draws_of(questions), strict=True):
        tape = Tape()
        async with App(store="memory", clock=VirtualClock(autojump=True), deps=tape) as app:
            for draw in draws:
                tape.draw, tape.used = draw, []
                try:
                    winner = (await app.execute(workflow, 0)).output
                except QuorumNotReachedError:
                    winner = None
                cost = sum(sample.amount(replayer.cost_unit) for sample in tape.used)
                replayed = replayer.launch(Transitions(panel.join, panel.branches), draw)
                # When a lost vote gives up depends on the order of answers that arrive at the same moment.
                is_same_cost = len(tape.used) == replayed.calls and math.isclose(cost, replayed.cost)
                if winner != replayed.winner or (winner is not None and not is_same_cost):
                    raise SystemExit(f"{panel}: the engine gave {winner} for {cost}, but tune {replayed}")
                runs.append((cost, winner is not None, winner == question.gold))
    return tuple(map(fmean, zip(*runs, strict=True)))


def measure(questions: list[RecordedQuestion], split: int, max_error: float | None) -> dict[str, tuple[float, ...]]:
    shuffled = random.Random(split).sample(questions, len(questions))
    seen, unseen = shuffled[: math.ceil(len(shuffled) / 2)], shuffled[math.ceil(len(shuffled) / 2) :]
    tuning = tune(seen, max_error=max_error, draws=4, warn=lambda _: None)
    if tuning.panel is None:
        return {"Panel, in the engine": (0, 0, 0)}
    draws = 1 if tuning.draws == 1 else math.ceil(LAUNCHES / len(unseen))
    replayer, expected = Replayer(tuning.cost_unit, tuning.latency_unit, draws, split), tuning.held_out
    decided = expected.decided / 100
    figures = {
        "Panel, in the engine": asyncio.run(run_engine(tuning.panel, unseen, replayer)),
        "Panel, as tune predicted": (expected.cost, decided, expected.accuracy / 100 * (decided if max_error else 1)),
    }
    if max_error is None:
        best = tuning.scores[0].panel
        others = {
            "Best step, one call": Panel(best.branches[:1], ("lead", 1)),
            "Best step, lead=3": Panel(best.branches, ("lead", min(3, len(best.branches)))),
            "Best step, full vote": best,
        }
        rows = replayer.run(unseen, [[panel] * len(unseen) for panel in others.values()])
        for name, row in zip(others, rows, strict=True):
            figures[name] = tuple(fmean(getattr(means, part) for means in row) for part in ("cost", "decided", "right"))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--splits", type=int, default=40)
    parser.add_argument("--first-split", type=int, default=1000, help="the seed of the first split")
    parser.add_argument("--max-error", type=float)
    options = parser.parse_args()
    questions, rows = read_questions(options.file), defaultdict(list)
    for split in range(options.first_split, options.first_split + max(2, options.splits)):
        for name, figures in measure(questions, split, options.max_error).items():
            rows[name].append(figures)
    panel = rows["Panel, in the engine"]
    if options.max_error:
        shares = [decided for _, decided, _ in panel]
        print(f"A panel in {sum(map(bool, shares))} of {len(shares)} splits.")
        print(f"Decided: mean {fmean(shares):.1%}, median {median(shares):.1%}, where no panel counts as 0.")
        for name, splits in rows.items():
            if found := [(cost, decided, 1 - right / decided) for cost, decided, right in splits if decided]:
                print(
                    "{}: cost {:.1f}, {:.1%} decided, {:.1%} of those wrong".format(
                        name, *map(fmean, zip(*found, strict=True))
                    )
                )
        return
    print("| | Accuracy % | Cost | Times the panel's |\n|---|---|---|---|")
    for name, splits in rows.items():
        cost, _, right = map(fmean, zip(*splits, strict=True))
        print(f"| {name} | {100 * right:.1f} | {cost:,.0f} | {cost / fmean(row[0] for row in panel):.2f} |")
    losses = [100 * (full[2] - own[2]) for full, own in zip(rows["Best step, full vote"], panel, strict=True)]
    print(f"\nMean loss: {fmean(losses):.2f} points, standard error {stdev(losses) / math.sqrt(len(losses)):.2f}")


if __name__ == "__main__":
    main()
