"""One execution: its timeline, the branches of a launch, and cancelling and retrying it."""

from collections import Counter
from typing import Any

from starlette.responses import Response

from quoral.core.errors import NotFoundError
from quoral.core.paths import StepPath
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import ExecutionContinued, UndoStarted
from quoral.results.render.timeline import lay_out, lay_out_branches, split_unstarted
from quoral.results.result import Result
from quoral.results.trace import TraceEntry
from quoral.stores.contract import Summary
from quoral.studio.failures import place_of
from quoral.studio.visit import Visit

_MOST_PAUSES = 5
_MOST_CONTESTS = 4
_MOST_UNDOS = 20


async def overview(visit: Visit) -> Response:
    summary = await visit.summary(visit.needed("id"))
    result = await visit.result(summary)
    root = summary if summary.parent_id is None else await visit.summary(summary.root_id)
    pauses = await visit.offers.open_pauses(now=visit.now, root_id=root.id, limit=_MOST_PAUSES + 1)
    contests = [launch for launch in result.launches if launch.join in ("vote", "best")]
    contests.sort(key=lambda launch: bool(result.view.branch_around(launch.path)))
    undos = _undos(result)
    source_id = result.view.replay.terms.reuse if result.origin is None else result.origin.execution_id
    return visit.render(
        "execution.html",
        summary=summary,
        result=result,
        timeline=lay_out(result, now=visit.now),
        pauses=pauses[:_MOST_PAUSES],
        has_more_pauses=len(pauses) > _MOST_PAUSES,
        contests=contests[:_MOST_CONTESTS],
        more_contests=len(contests[_MOST_CONTESTS:]),
        place=place_of(result, result.error_record),
        source_id=source_id,
        is_source_stored=source_id is not None and await visit.store.summary(source_id) is not None,
        undos=undos[:_MOST_UNDOS],
        more_undos=len(undos[_MOST_UNDOS:]),
        moves=[event for event in result.shared_events if type(event) is ExecutionContinued and event.migration],
        is_retry_pending=summary.status.has_ended and not summary.is_at_rest,
        has_leftovers=summary.parent_id is None and result.view.replay.has_leftovers,
        needs_worker=_needs_worker(summary, visit.now)
        or (not summary.status.has_ended and _needs_worker(root, visit.now)),
    )


async def branches(visit: Visit) -> Response:
    result = await visit.result()
    path, state = visit.needed("path"), visit.given("state")
    if (launch := result.launches_by_path.get(StepPath(path))) is None:
        raise NotFoundError(f"execution {result.id} has no launch at {path!r}")
    listed, unstarted = split_unstarted(launch.branches)
    if state is not None:
        listed, unstarted = [branch for branch in launch.branches if branch.outcome == state], ()
    page = visit.page_of(listed)
    place = place_of(result, launch.error_record)
    return visit.render(
        "launch.html",
        result=result,
        launch=launch,
        page=page,
        states=Counter(branch.outcome for branch in launch.branches),
        place=None if place is None or (place.result, place.path) == (result, launch.path) else place,
        timeline=lay_out_branches(
            result, launch, page.items, unstarted=unstarted if page.number == page.last else (), now=visit.now
        ),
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


def _undos(result: Result[Any]) -> list[tuple[str, TraceEntry]]:
    """The latest attempt at each undo of the tree, with the id of the execution that made it. Failures come first."""
    latest = {
        (member.id, undo.started.key): (member.id, TraceEntry(member.view, undo))
        for member in result.walk()
        if UndoStarted in map(type, member.shared_events)
        for undo in member.view.history.undos
    }
    return sorted(latest.values(), key=lambda pair: pair[1].status is ExecutionStatus.FINISHED)
