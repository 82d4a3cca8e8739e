"""`quoral answer`, for one pause or for a review file, in which a refused row does not stop the others."""

import asyncio
import sys
import time
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from quoral.app.app import App
from quoral.app.inputs import check_id
from quoral.app.offers import Offers
from quoral.cli.asking import ask, hint, interpret
from quoral.cli.inputs import DecimalOption, given_text
from quoral.cli.options import JsonOption, StoreOption
from quoral.cli.output import FAILED, command_line, print_json, say
from quoral.cli.reviews import Review
from quoral.cli.stores import existing_app, store_option
from quoral.core.errors import InputError, NotFoundError, UsageError
from quoral.results.pauses import Pause, make_pause
from quoral.results.render.wording import one_line
from quoral.stores.contract import Store, StoredPause
from quoral.tables.cells import AmbiguousCellError, CellError
from quoral.tables.table import Row

_TREES_AT_ONCE = 32

_Answer = tuple[int, str, Any]
"""The row's number, the pause's id and the value."""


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
    if each is not None:
        if pause_id is not None or file is not None:
            raise UsageError("--each reads the pauses and their answers from its file, so it takes no others")
        raise typer.Exit(asyncio.run(_answer_each(Review(each, decimal), store, as_json=as_json)))
    if pause_id is None:
        raise UsageError("name a PAUSE from `quoral pauses`, or a file of answers with --each")
    given = given_text(text, file)

    async def submit() -> tuple[str, str | None]:
        async with existing_app(store) as app:
            row = await app.store.pause(pause_id)
            if row is None:
                raise NotFoundError(f"no pause has the id {pause_id!r}; `quoral pauses` lists the open ones")
            pause = make_pause(row)
            if given is None and row.state != "open":
                await Offers(app.store).check_open(row, time.time())  # Raises, and says why it is closed.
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


async def _answer_each(review: Review, address: str | None, *, as_json: bool) -> int:
    """Gives the exit code."""
    refused: dict[int, str] = {}
    async with existing_app(address) as app:
        asked, stored = await _find_pauses(review, app.store, refused)
        answers = _read_answers(review, asked, refused)
        await _record(app, answers, stored, refused)
        roots = {stored[number].root_id for number, _, _ in answers if number not in refused}
        go_on = f"; without a worker, {await _how_to_go_on(app.store, roots)}" if roots else ""
    answered = sum(number not in refused for number, _, _ in answers)
    blank = len(review.rows) - answered - len(refused)
    for number, reason in sorted(refused.items()):
        say(f"{review.table.where(number)}: {one_line(reason, 400)}")
    if as_json:
        reasons = [{"row": number, "reason": reason} for number, reason in sorted(refused.items())]
        print_json({"answered": answered, "blank": blank, "refused": reasons})
    say(f"{answered:,} answered, {len(refused):,} refused, {blank:,} left blank{go_on}")
    if repeated := [number for number in refused if number in stored and stored[number].state == "answered"]:
        say(f"{len(repeated):,} of the refused rows had been answered before, and those answers stand")
    return FAILED if refused else 0


async def _how_to_go_on(store: Store, root_ids: set[str]) -> str:
    alone = [id for id in root_ids if (summary := await store.summary(id)) is not None and summary.map_id is None]
    if not alone:
        return "run the batch again to go on"
    command = command_line("run", "FILE", "--id", alone[0] if len(alone) == 1 else "ID", store=store_option(store))
    batch = "run the batch again, and " if len(alone) < len(root_ids) else ""
    return f"{batch}go on with{' each execution' * (len(alone) > 1)}: {command}"


async def _record(app: App, answers: list[_Answer], stored: dict[int, StoredPause], refused: dict[int, str]) -> None:
    """Several trees at once, so that they share commits. One tree's go in order, since the first may decide a join."""
    by_root: dict[str, list[_Answer]] = {}
    for answer in answers:
        by_root.setdefault(stored[answer[0]].root_id, []).append(answer)
    trees = iter(by_root.values())

    async def record_trees() -> None:
        for number, pause_id, value in chain.from_iterable(trees):
            try:
                await app.answer(pause_id, value)
            except UsageError as error:
                refused[number] = str(error)

    lanes = [asyncio.create_task(record_trees()) for _ in range(_TREES_AT_ONCE)]
    try:
        await asyncio.gather(*lanes)
    finally:
        for lane in lanes:
            lane.cancel()
        await asyncio.wait(lanes)


async def _find_pauses(
    review: Review, store: Store, refused: dict[int, str]
) -> tuple[list[tuple[Row, Pause]], dict[int, StoredPause]]:
    """Each row with its pause, and that pause as it is stored, by the row's number."""
    asked, by_number = [], {}
    for row in review.rows:
        try:
            check_id(pause_id := review.pause_id(row))
            if (stored := await store.pause(pause_id)) is None:
                raise NotFoundError(f"no pause has the id {pause_id!r} in {store.address}")
            asked.append((row, make_pause(stored)))
            by_number[row.number] = stored
        except UsageError as error:
            refused[row.number] = str(error)
    if refused and not asked:
        number, reason = next(iter(refused.items()))
        raise InputError(f"{review.table.where(number)}: {reason}. No row of the file names a pause of this store")
    return asked, by_number


def _read_answers(review: Review, asked: list[tuple[Row, Pause]], refused: dict[int, str]) -> list[_Answer]:
    """Reads every answer before any is recorded, since a later row may show that the file is ambiguous."""
    review.check_has_columns([pause.schema for _, pause in asked])
    reader = review.reader([(row, pause.schema) for row, pause in asked])
    answers = []
    for row, pause in asked:
        try:
            if review.given(row, pause.schema):
                answers.append((row.number, pause.id, review.answer(row, pause.schema, reader)))
        except AmbiguousCellError as error:
            raise InputError(f"{review.table.where(row.number)}, {error}") from None
        except CellError as error:
            refused[row.number] = str(error)
    return answers
