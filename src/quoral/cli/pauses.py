"""`quoral pauses` and `quoral answer`. Neither needs the workflow's code."""

import asyncio
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from quoral.app.answers import open_pauses
from quoral.cli.asking import ask, hint, interpret, refusal_of
from quoral.cli.inputs import DecimalOption, given_text
from quoral.cli.options import JsonOption, StoreOption
from quoral.cli.output import FAILED, command_line, json_text, local_time, print_json, print_table, say
from quoral.cli.reading import existing_store, locate_store, store_option
from quoral.cli.reviews import Review, write_review
from quoral.core.errors import InputError, NotFoundError, PauseClosedError, UsageError
from quoral.results.export import pause_json
from quoral.results.pauses import Pause, make_pause
from quoral.results.render.wording import count_of, one_line

_LISTED = 100


def pauses(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Only those of this execution's tree.")] = None,
    batch: Annotated[str | None, typer.Option(metavar="ID", help="Only those of this batch.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.csv", help="Write a table for `answer --each`.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1_000_000, help="How many. Default: 100; with --output, all.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the questions and approvals that wait for an answer, oldest first."""
    if output is not None and as_json:
        raise UsageError("--output writes a table, so leave out --json")
    most = limit or (_LISTED if output is None else None)

    async def read() -> tuple[list[Pause], bool]:
        async with existing_store(store, or_empty=True) as opened:
            summary = None if id is None else await opened.summary(id)
            if id is not None and summary is None:
                raise NotFoundError(f"no execution has the id {id!r}; for a batch, use --batch")
            if batch is not None and not await opened.summaries(map_id=batch, limit=1):
                raise NotFoundError(f"no batch has the id {batch!r}; `quoral run --each` prints it when it ends")
            root_id = None if summary is None else summary.root_id
            rows = await open_pauses(opened, now=time.time(), root_id=root_id, map_id=batch, limit=most and most + 1)
            found = [make_pause(row) for row in rows[:most]]
            if output is not None:
                await write_review(output, found, opened)
                again = command_line("answer", "--each", str(output), store=store and store_option(opened))
                say(f"wrote {count_of(len(found), 'pause')} to {output}; fill in the answers, then: {again}")
            return found, len(rows) > len(found)

    found, has_more = asyncio.run(read())
    if as_json:
        print_json([pause_json(pause) for pause in found])
    elif output is None:
        _print_pauses(found)
    if has_more:
        say("there are more: raise --limit")


def answer(
    pause_id: Annotated[str | None, typer.Argument(metavar="[PAUSE]", help="From `quoral pauses`.")] = None,
    text: Annotated[
        str | None, typer.Argument(metavar="[ANSWER]", help="JSON, plain text, or y/n. Left out, it is asked for.")
    ] = None,
    file: Annotated[Path | None, typer.Option("--file", metavar="FILE", help="Read the answer from a file.")] = None,
    each: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Give the answers in a table from `pauses --output`.")
    ] = None,
    decimal: DecimalOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check an answer against its type and record it. A worker, or `quoral run --id`, then goes on."""
    from quoral.app.app import App

    if each is not None:
        if pause_id is not None or file is not None:
            raise UsageError("--each reads the pauses and their answers from its file, so it takes no others")
        from quoral.cli.answer_each import answer_each

        raise typer.Exit(asyncio.run(answer_each(Review(each, decimal), store, as_json=as_json)))
    if pause_id is None:
        raise UsageError("name a PAUSE from `quoral pauses`, or a file of answers with --each")
    given = given_text(text, file)

    async def submit() -> tuple[str, str | None]:
        async with App(store=await locate_store(store)) as app:
            row = await app.store.pause(pause_id)
            if row is None:
                raise NotFoundError(f"no pause has the id {pause_id!r}; `quoral pauses` lists the open ones")
            pause = make_pause(row)
            if given is None and row.state != "open":
                raise PauseClosedError(f"the pause {pause_id} is closed ({row.state})")
            if given is None and not sys.stdin.isatty():
                raise InputError(f"{pause.name} needs an answer: {hint(pause.schema)}")
            await app.answer(pause_id, await ask(pause) if given is None else interpret(given.strip(), pause.schema))
            return row.root_id, store_option(app.store)

    try:
        root_id, address = asyncio.run(submit())
    except EOFError:
        say("left open")
        raise typer.Exit(FAILED) from None
    if as_json:
        print_json({"id": pause_id, "execution_id": root_id, "state": "answered"})
    else:
        say(f"answered; without a worker, go on with: {command_line('run', 'FILE', '--id', root_id, store=address)}")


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
