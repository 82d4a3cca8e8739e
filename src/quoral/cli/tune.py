"""`quoral tune`: which vote rule should I use?"""

import asyncio
import math
from pathlib import Path
from statistics import median_low
from typing import Annotated

import msgspec
import typer

from quoral.cli.options import JsonOption, StoreOption
from quoral.cli.output import print_json, print_table, say
from quoral.cli.stores import existing_store
from quoral.core.errors import InputError, UsageError
from quoral.results.render.wording import count_of
from quoral.tables.files import file_errors
from quoral.tuning.answer_files import read_gold, read_questions
from quoral.tuning.labels import match_labels
from quoral.tuning.plot import plot
from quoral.tuning.replay import Comparison, RecordedQuestion, Score, Unit, compare, join_line
from quoral.tuning.stored_votes import read_votes

_FEW_QUESTIONS = 30


def tune(
    file: Annotated[
        Path | None, typer.Argument(help="A table of recorded answers. Without it, read the store.")
    ] = None,
    loss: Annotated[float, typer.Option(min=0, max=100, help="The points of accuracy that you would give up.")] = 0.5,
    width: Annotated[int | None, typer.Option(min=1, help="Branches in a launch. Default: as recorded.")] = None,
    svg: Annotated[Path, typer.Option(help="Where to write the plot.")] = Path("quoral-tune.svg"),
    workflow: Annotated[str | None, typer.Option(metavar="NAME", help="Read only this workflow's votes.")] = None,
    launch: Annotated[str | None, typer.Option(metavar="PATH", help="Read only the vote at this path.")] = None,
    gold: Annotated[Path | None, typer.Option(help="For the store: a table with id and gold.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the store's newest executions to read.")] = 2000,
    store: StoreOption = None,
    draws: Annotated[int | None, typer.Option(min=1, help="Random orders to replay for each question.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds those orders.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Replay recorded answers under candidate vote rules, and recommend one. No model is called."""
    if math.isnan(loss):
        raise UsageError("--loss takes a number from 0 to 100")
    if svg.suffix.lower() != ".svg":
        raise UsageError(f"--svg takes a name that ends in .svg, not {svg}")

    async def read_stored() -> list[RecordedQuestion]:
        labels = read_gold(gold, say) if gold else None
        async with existing_store(store) as opened:
            return await read_votes(opened, workflow, launch, labels, limit, say)

    if file is None:
        questions = asyncio.run(read_stored())
    elif store or workflow or launch or gold:
        raise UsageError("--store, --workflow, --launch and --gold are for reading the store, so they take no FILE")
    else:
        questions = read_questions(file)
    width = width or median_low(len(question.samples) for question in questions)
    comparison = compare(match_labels(_wide_enough(questions, width), say), width=width, draws=draws, seed=seed)
    if not comparison.scores[0].accuracy:
        raise InputError(
            "the full vote is right on no question, so no rule can be recommended; "
            "check that each gold answer stands beside its own question"
        )
    chosen = comparison.recommend(loss)
    if as_json:
        print_json({**msgspec.to_builtins(comparison), "recommended": join_line(chosen)})
    else:
        _print_report(comparison, chosen, loss)
    say("The figures are for that line as it stands: no weights, deadline or max_concurrency.")
    if comparison.questions < _FEW_QUESTIONS:
        say(f"With fewer than {_FEW_QUESTIONS} questions, the recommendation is rough.")
    with file_errors(svg, "write"):
        svg.write_text(plot(comparison, chosen, loss), encoding="utf-8")
    say(f"Wrote {svg}")


def _wide_enough(questions: list[RecordedQuestion], width: int) -> list[RecordedQuestion]:
    kept = [question for question in questions if len(question.samples) >= width]
    if not kept:
        most = max(len(question.samples) for question in questions)
        raise InputError(f"--width is {width}, but no question has more than {most} recorded answers")
    if len(kept) < len(questions):
        say(f"Left out {len(questions) - len(kept):,} of {len(questions):,} questions with fewer than {width} answers.")
    if all(sample.key is None for question in kept for sample in question.samples):
        raise InputError("every recorded answer abstains, so there is nothing to compare")
    return kept


def _print_report(comparison: Comparison, chosen: Score, loss: float) -> None:
    questions, answers = count_of(comparison.questions, "question"), count_of(comparison.width, "answer")
    print(f"{questions}, {answers} each, in {count_of(comparison.draws, 'order')}\n")
    latency = f"latency ({comparison.latency_unit})" if comparison.latency_unit else "latency"
    headers = ["rule", "calls", f"cost ({comparison.cost_unit})", latency, comparison.measure, "loss (95%)"]
    print_table(headers, [_row(comparison, score) for score in sorted(comparison.scores, key=lambda s: s.cost)])
    saving = comparison.scores[0].calls / chosen.calls
    print(f"\nCheapest within {loss:g} points of the full vote, with {saving:.1f}x fewer calls (keep your key=):\n")
    print(f"    {join_line(chosen)}")


def _row(comparison: Comparison, score: Score) -> list[str]:
    return [
        comparison.label(score),
        f"{score.calls:.1f}",
        _amount(score.cost, comparison.cost_unit),
        "unknown" if score.latency is None else _amount(score.latency, comparison.latency_unit),
        f"{score.accuracy:.1f}%",
        f"{score.loss:z.2f}" + ("" if score.margin is None else f" +/- {score.margin:.2f}"),
    ]


def _amount(value: float, unit: Unit | None) -> str:
    return format(value, {"usd": ".6f", "tokens": ",.0f", "seconds": ",.2f"}.get(unit or "", ".1f"))
