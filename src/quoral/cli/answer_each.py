"""`quoral answer --each`: the answers of a review file. A row that is refused does not stop the others."""

from typing import Any

from quoral.app.app import App
from quoral.app.inputs import check_id
from quoral.cli.output import FAILED, print_json, say
from quoral.cli.reading import locate_store
from quoral.cli.reviews import Review
from quoral.core.errors import InputError, NotFoundError, UsageError
from quoral.results.pauses import Pause, make_pause
from quoral.results.render.wording import one_line
from quoral.stores.contract import Store
from quoral.tables.cells import AmbiguousCellError, CellError
from quoral.tables.table import Row


async def answer_each(review: Review, address: str | None, *, as_json: bool) -> int:
    """Gives the exit code."""
    refused: dict[int, str] = {}
    async with App(store=await locate_store(address)) as app:
        asked = await _find_pauses(review, app.store, refused)
        answers = _read_answers(review, asked, refused)
        for number, pause_id, answer in answers:
            try:
                await app.answer(pause_id, answer)
            except UsageError as error:
                refused[number] = str(error)
    answered = sum(number not in refused for number, _, _ in answers)
    blank = len(review.rows) - answered - len(refused)
    for number, reason in sorted(refused.items()):
        say(f"{review.table.where(number)}: {one_line(reason, 400)}")
    if as_json:
        reasons = [{"row": number, "reason": reason} for number, reason in sorted(refused.items())]
        print_json({"answered": answered, "blank": blank, "refused": reasons})
    go_on = "; without a worker, run the batch again to go on" if answered else ""
    say(f"{answered:,} answered, {len(refused):,} refused, {blank:,} left blank{go_on}")
    return FAILED if refused else 0


async def _find_pauses(review: Review, store: Store, refused: dict[int, str]) -> list[tuple[Row, Pause]]:
    asked = []
    for row in review.rows:
        try:
            check_id(pause_id := review.pause_id(row))
            if (stored := await store.pause(pause_id)) is None:
                raise NotFoundError(f"no pause has the id {pause_id!r} in {store.address}")
            asked.append((row, make_pause(stored)))
        except UsageError as error:
            refused[row.number] = str(error)
    if refused and not asked:
        number, reason = next(iter(refused.items()))
        raise InputError(f"{review.table.where(number)}: {reason}. No row of the file names a pause of this store")
    return asked


def _read_answers(
    review: Review, asked: list[tuple[Row, Pause]], refused: dict[int, str]
) -> list[tuple[int, str, Any]]:
    """All of them before any is given, since an answer cannot be taken back if a later row shows a doubt."""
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
