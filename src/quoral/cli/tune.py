"""`quoral tune`: which models, weights and threshold should my vote have?"""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quoral import tuning
from quoral.cli.options import JsonOption, StoreOption
from quoral.cli.output import print_json, say
from quoral.cli.stores import existing_store
from quoral.cli.tune_report import print_report
from quoral.core.errors import UsageError
from quoral.tables.files import file_errors

if TYPE_CHECKING:
    from quoral.tuning.answers import RecordedQuestion

_FEW_QUESTIONS = 100


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise typer.BadParameter(f"it takes a share, such as 0.05 or 5%, not {text!r}") from None


def tune(
    file: Annotated[
        Path | None, typer.Argument(help="A table of recorded answers. Without it, read the store.")
    ] = None,
    loss: Annotated[
        float | None,
        typer.Option(metavar="POINTS", help="The cheapest panel within this loss of accuracy. Default: 0.5."),
    ] = None,
    max_cost: Annotated[
        float | None, typer.Option(metavar="X", help="The most accurate panel at this mean cost for a question.")
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="E", parser=_share, help="The panel that decides the most with at most this share wrong."),
    ] = None,
    width: Annotated[int | None, typer.Option(min=1, help="The most branches. Default: as recorded.")] = None,
    svg: Annotated[Path, typer.Option(help="Where to write the plot.")] = Path("quoral-tune.svg"),
    workflow: Annotated[str | None, typer.Option(metavar="NAME", help="Read only this workflow's votes.")] = None,
    batch: Annotated[str | None, typer.Option(metavar="ID", help="Read only this batch's votes.")] = None,
    launch: Annotated[str | None, typer.Option(metavar="PATH", help="Read only the vote at this path.")] = None,
    gold: Annotated[Path | None, typer.Option(help="For the store: a table with gold, and an id or the input.")] = None,
    gold_from: Annotated[
        str | None, typer.Option(metavar="QUESTION", help="For the store: take people's answers to it as labels.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the store's newest executions to read.")] = 2000,
    store: StoreOption = None,
    draws: Annotated[int | None, typer.Option(min=1, help="Random orders to replay for each question.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds those orders, and which questions are held out.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Choose a vote's steps, order, weights and threshold from recorded answers. No model is called."""
    if svg.suffix.lower() != ".svg":
        raise UsageError(f"--svg takes a name that ends in .svg, not {svg}")
    if file and (store or workflow or batch or launch or gold or gold_from):
        raise UsageError(
            "--store, --workflow, --batch, --launch, --gold and --gold-from are for reading the store, "
            "so they take no FILE"
        )

    async def read_stored() -> "list[RecordedQuestion]":
        async with existing_store(store) as opened:
            return await tuning.recorded_answers(
                opened,
                workflow=workflow,
                batch=batch,
                launch=launch,
                gold=gold,
                gold_from=gold_from,
                limit=limit,
                warn=say,
            )

    answers = file or asyncio.run(read_stored())
    found = tuning.tune(
        answers, loss=loss, max_cost=max_cost, max_error=max_error, width=width, draws=draws, seed=seed, warn=say
    )
    if as_json:
        print_json(found.to_json())
    else:
        print_report(found)
    if not found.has_gold:
        say("There are no labels, so this aims at agreement with the full panel, which may itself be wrong.")
    if found.held_out:
        say("The figures are for that flow as it stands: no other weights, deadline or max_concurrency.")
        if found.scored_questions < _FEW_QUESTIONS:
            low, high = found.held_out.interval
            say(
                f"With so few questions the choice is rough: its {found.measure} may be from {low:.0f}% to {high:.0f}%."
            )
    with file_errors(svg, "write"):
        svg.write_text(tuning.plot(found), encoding="utf-8")
    say(f"Wrote {svg}")
