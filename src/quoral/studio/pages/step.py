"""One step: its inputs, its messages, and the verdict on its answer."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

from starlette.responses import Response

from quoral.core.errors import NotFoundError
from quoral.core.paths import ROOT, StepPath, is_scorer, nearest, prefixes, split, split_revision
from quoral.journal.events import ExecutionStarted, RecordReused
from quoral.results.history import Attempt, UndoAttempt
from quoral.results.render.verdicts import verdict_on
from quoral.results.result import Result
from quoral.results.spend import Spend
from quoral.results.trace import TraceEntry
from quoral.studio.conversation import conversations_of
from quoral.studio.failures import place_of
from quoral.studio.inputs import Sources
from quoral.studio.thread_history import history_records
from quoral.studio.visit import Visit


async def step(visit: Visit) -> Response:
    result = await visit.result()
    path, view = StepPath(visit.given("path") or ROOT), result.view
    if path in view.history.launches:
        return visit.go_to("launch", id=result.id, path=path)
    attempts = [attempt for attempt in _attempts(result) if attempt.started.path == path]
    if not attempts:
        if path and not view.contents(path):
            if (holder := nearest(view.history.attempts, path)) and _has_part_at(holder, result, path):
                return visit.go_to("step", id=result.id, path=holder.started.path)
            raise NotFoundError(f"execution {result.id} has no step at {path!r}")
        return visit.go_to("steps", id=result.id, under=path or None)
    number = visit.number("attempt", default=len(attempts), most=len(attempts))
    attempt, started = attempts[number - 1], cast(ExecutionStarted, result.shared_events[0])
    entry, sources = TraceEntry(view, attempt), Sources(result, await visit.store.read_flow(started.flow), path)
    records = await history_records(visit.store, started, view.history, attempt) | view.replay.contents
    place = place_of(result, entry.error_record)
    return visit.render(
        "step.html",
        result=result,
        entry=entry,
        number=number,
        attempts=len(attempts),
        inputs=[sources.input(source) for source in attempt.started.inputs],
        branch=sources.around[-1][1] if sources.around else None,
        verdict=verdict_on(result, attempt),
        is_scorer=is_scorer(path),
        place=None if place is None or place.result is result else place,
        revisions=_revisions(result, path),
        conversations=conversations_of(attempt, records),
        checks=[
            (check, Spend(check.calls), conversations_of(check, records))
            for check in view.checks_of(attempt)
            if check.checked
        ],
        calls=[(call, Spend([call])) for call in attempt.calls],
        reused=next((e for e in result.shared_events if type(e) is RecordReused and path in prefixes(e.path)), None),
        undos=[TraceEntry(view, undo) for undo in view.history.undos if path in prefixes(undo.started.path)],
        children=visit.page_of([child for id in attempt.child_ids if (child := result.children_by_id.get(id))]),
    )


async def steps(visit: Visit) -> Response:
    """Every attempt at a step or an undo in the order in which they began, for what the timeline has no room for."""
    result = await visit.result()
    under = visit.given("under")
    numbered, counts = [], Counter[StepPath]()
    for source in result.view.history.entries:
        if isinstance(source, Attempt | UndoAttempt):
            path = source.started.path
            counts[path] += isinstance(source, Attempt)
            if StepPath(under or ROOT) in prefixes(split(path)[0]):
                numbered.append((source, counts[path]))
    page = visit.page_of(numbered)
    entries = [
        (TraceEntry(result.view, source), number, verdict_on(result, source) if isinstance(source, Attempt) else None)
        for source, number in page.items
    ]
    return visit.render("steps.html", result=result, under=under, page=page, entries=entries)


def _attempts(result: Result[Any]) -> Iterator[Attempt]:
    return (entry for entry in result.view.history.entries if isinstance(entry, Attempt))


def _revisions(result: Result[Any], path: StepPath) -> list[StepPath]:
    """The paths of an agent's first answer and of each revision of it."""
    agent, attempts = split_revision(path)[0], result.view.history.attempts
    return [each for each in attempts if each.startswith(agent) and split_revision(each)[0] == agent]


def _has_part_at(attempt: Attempt, result: Result[Any], path: StepPath) -> bool:
    """Whether `path` is that of one of its turns, or of a tool call that was undone."""
    undone = (undo.started.path for undo in result.view.history.undos)
    return path in (*(part.path for part in attempt.parts), *undone)
