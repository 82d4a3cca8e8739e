"""What `quoral tune` finds in a workflow's stored votes."""

import asyncio

from markupsafe import Markup
from msgspec import Struct
from starlette.responses import Response

from quoral.core.error_records import message_of
from quoral.core.errors import InputError, NotFoundError, UsageError
from quoral.studio.reports import report_for
from quoral.studio.visit import Visit
from quoral.tuning import Tuning, plot, recorded_answers, tune


class Frontier(Struct):
    found: Tuning | None = None
    plot: Markup = Markup()
    notes: list[str] = []
    """What was left out, or why nothing was found."""


async def frontier(visit: Visit) -> Response:
    name, batch, launch, question = visit.needed("name"), *map(visit.given, ("batch", "launch", "gold_from"))

    async def work() -> Frontier:
        notes: list[str] = []
        try:
            answers = await recorded_answers(
                visit.store, workflow=name, batch=batch, launch=launch, gold_from=question, warn=notes.append
            )
            found = await asyncio.to_thread(tune, answers, warn=notes.append)
        except (InputError, NotFoundError, UsageError) as error:
            return Frontier(notes=[*notes, message_of(error)])
        return Frontier(found, Markup(plot(found)), notes)  # The plot escapes its texts.

    report = await report_for(visit, ("frontier", name, batch, launch, question), work)
    return visit.render("frontier.html", name=name, report=report, batches=await visit.store.map_ids(workflow=name))
