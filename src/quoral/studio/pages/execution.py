"""One execution: its timeline, the branches of a launch, and cancelling and retrying it."""

from collections import Counter
from typing import Any

from starlette.responses import Response

from quoral.app.answers import open_pauses
from quoral.app.reading import read_result
from quoral.core.errors import NotFoundError
from quoral.core.paths import StepPath
from quoral.core.statuses import ExecutionStatus
from quoral.results.launches import Launch
from quoral.results.render.timeline import lay_out, lay_out_branches
from quoral.stores.contract import Summary
from quoral.studio.visit import Visit

_MOST_PAUSES = 5
_MOST_VOTES = 6


async def overview(visit: Visit) -> Response:
    summary = await visit.summary(visit.needed("id"))
    result = await read_result(visit.store, summary.id)
    root = summary if summary.parent_id is None else await visit.summary(summary.root_id)
    pauses = await open_pauses(visit.store, now=visit.now, root_id=root.id, limit=_MOST_PAUSES + 1)
    votes = [launch for launch in result.launches if launch.join == "vote"][:_MOST_VOTES]
    return visit.render(
        "execution.html",
        summary=summary,
        result=result,
        timeline=lay_out(result, now=visit.now),
        pauses=pauses[:_MOST_PAUSES],
        has_more_pauses=len(pauses) > _MOST_PAUSES,
        tallies=[(launch, tally) for launch in votes if (tally := _tally(launch))],
        needs_worker=_needs_worker(summary, visit.now)
        or (not summary.status.has_ended and _needs_worker(root, visit.now)),
    )


async def branches(visit: Visit) -> Response:
    result = await read_result(visit.store, visit.needed("id"))
    path, state = visit.needed("path"), visit.given("state")
    if (launch := result.launches_by_path.get(StepPath(path))) is None:
        raise NotFoundError(f"execution {result.id} has no launch at {path!r}")
    page = visit.page_of([branch for branch in launch.branches if state is None or branch.state == state])
    return visit.render(
        "launch.html",
        result=result,
        launch=launch,
        page=page,
        states=Counter(branch.state for branch in launch.branches),
        tally=_tally(launch) if launch.join == "vote" else {},
        timeline=lay_out_branches(result, launch, page.items, now=visit.now),
    )


async def cancel(visit: Visit) -> Response:
    summary = await visit.summary(visit.needed("id"))
    await visit.cancellations.begin(summary.id)
    return visit.go_to("execution", id=summary.id)


async def retry(visit: Visit) -> Response:
    await visit.app.retry(visit.needed("id"))
    return visit.go_to("execution", id=visit.needed("id"), done="retry")


def _needs_worker(summary: Summary, now: float) -> bool:
    return not summary.is_held and (summary.is_ready or summary.is_due(now) or summary.status is ExecutionStatus.QUEUED)


def _tally(launch: Launch) -> dict[Any, float]:
    """The journal holds weights only in the decision. Until then, each vote counts once."""
    if launch.is_decided:
        return launch.tally
    votes = (branch.vote for branch in launch.branches if branch.state == "counted")
    return dict(Counter(str(vote) for vote in votes if vote is not None).most_common())
