"""`quoral pauses`, which does not need the workflow's code."""

import asyncio
import time
from pathlib import Path
from typing import Annotated

import typer

from quoral.app.offers import Offers
from quoral.cli.asking import hint, refusal_of
from quoral.cli.options import JsonOption, StoreOption, TagFilterOption
from quoral.cli.output import command_line, json_text, local_time, print_json, print_table, say
from quoral.cli.reviews import write_review
from quoral.cli.stores import existing_store, store_option
from quoral.core.errors import NotFoundError, UsageError
from quoral.core.tags import parse_tags
from quoral.results.export import pause_json
from quoral.results.pauses import Pause, make_pause
from quoral.results.render.wording import count_of, one_line
from quoral.stores.filters import PauseFilters
from quoral.tables.cells import DecimalMark

_LISTED = 100


def pauses(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Only those of this execution's tree.")] = None,
    batch: Annotated[str | None, typer.Option(metavar="ID", help="Only those of this batch.")] = None,
    tag: TagFilterOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.csv", help="Write a table for `answer --each`.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1_000_000, help="How many. Default: 100; with --output, all.")
    ] = None,
    decimal: Annotated[
        DecimalMark | None,
        typer.Option(help="With --output: comma writes decimal commas, and semicolons between cells."),
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the questions and approvals that wait for an answer, oldest first."""
    if output is not None and as_json:
        raise UsageError("--output writes a table, so leave out --json")
    most, tags = limit or (_LISTED if output is None else None), parse_tags(tag)

    async def read() -> tuple[list[Pause], int]:
        async with existing_store(store, or_empty=True) as opened:
            summary = None if id is None else await opened.summary(id)
            if id is not None and summary is None:
                raise NotFoundError(f"no execution has the id {id!r}; for a batch, use --batch")
            if batch is not None and not await opened.summaries(map_id=batch, limit=1):
                raise NotFoundError(f"no batch has the id {batch!r}; `quoral run --each` prints it when it ends")
            filters = PauseFilters(root_id=None if summary is None else summary.root_id, map_id=batch, tags=tags)
            now = time.time()
            rows = await Offers(opened).open_pauses(now=now, limit=most and most + 1, **filters)
            found = [make_pause(row) for row in rows[:most]]
            if output is not None:
                await write_review(output, found, opened, decimal)
                again = command_line("answer", "--each", str(output), store=store and store_option(opened))
                say(f"wrote {count_of(len(found), 'pause')} to {output}; fill in the answers, then: {again}")
            return found, await opened.count_pauses(now=now, **filters) if len(rows) > len(found) else len(found)

    found, total = asyncio.run(read())
    if as_json:
        print_json([pause_json(pause) for pause in found])
    elif output is None:
        _print_pauses(found)
    if total > len(found):
        say(f"these are the oldest {len(found):,} of {total:,}; for all of them, add --limit {total}")


def _print_pauses(found: list[Pause]) -> None:
    if not found:
        say("no open pauses")
        return
    print_table(["PAUSE", "EXECUTION", "NAME", "EXPIRES", "ANSWER", "INPUT"], list(map(_cells, found)))
    for pause in found:
        if pause.refusal is not None:
            print(f"{pause.id} is asked again: {refusal_of(pause)}")


def _cells(pause: Pause) -> list[str]:
    expiry = "" if pause.expires_at is None else local_time(pause.expires_at)
    question = one_line(json_text(pause.input), 80)
    return [pause.id, pause.execution_id, pause.name, expiry, one_line(hint(pause.schema), 40), question]
