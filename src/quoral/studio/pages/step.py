"""One step: its inputs, its messages, and the verdict on its answer."""

from collections.abc import Iterator
from typing import Any, cast

from starlette.responses import Response

from quoral.app.reading import read_result
from quoral.core.errors import NotFoundError
from quoral.core.paths import ROOT, StepPath, prefixes, split
from quoral.journal.events import ExecutionStarted
from quoral.results.history import ArbiterAttempt, Attempt
from quoral.results.launches import Branch
from quoral.results.result import Result
from quoral.results.spend import Spend
from quoral.results.trace import TraceEntry
from quoral.studio.inputs import Sources
from quoral.studio.visit import Visit


async def step(visit: Visit) -> Response:
    result = await read_result(visit.store, visit.needed("id"))
    path, view = StepPath(visit.given("path") or ROOT), result.view
    if path in view.history.launches:
        return visit.go_to("launch", id=result.id, path=path)
    attempts = [attempt for attempt in _attempts(result) if attempt.started.path == path]
    if not attempts:
        if path and not view.contents(path):
            raise NotFoundError(f"execution {result.id} has no step at {path!r}")
        return visit.go_to("steps", id=result.id, under=path or None)
    number = visit.number("attempt", default=len(attempts), most=len(attempts))
    attempt = attempts[number - 1]
    sources = Sources(result, await visit.store.read_flow(cast(ExecutionStarted, result.events[0]).flow), path)
    branch = sources.around[-1][1] if sources.around else None
    judged = branch if branch is not None and branch.answer_source is attempt else None
    return visit.render(
        "step.html",
        result=result,
        entry=TraceEntry(view, attempt),
        number=number,
        attempts=len(attempts),
        inputs=[sources.input(source) for source in attempt.started.inputs],
        branch=branch,
        judged=judged,
        checks=[] if judged is None else _checks(result, judged),
        calls=[(call, Spend([call])) for call in attempt.calls],
        children=visit.page_of([child for id in attempt.child_ids if (child := result.children_by_id.get(id))]),
    )


async def steps(visit: Visit) -> Response:
    """Every attempt in the order in which they began, for what the timeline has no room for."""
    result = await read_result(visit.store, visit.needed("id"))
    under = visit.given("under")
    numbered, counts = [], dict[str, int]()
    for attempt in _attempts(result):
        if StepPath(under or ROOT) in prefixes(split(path := attempt.started.path)[0]):
            counts[path] = counts.get(path, 0) + 1
            numbered.append((attempt, counts[path]))
    page = visit.page_of(numbered)
    entries = [(TraceEntry(result.view, attempt), number) for attempt, number in page.items]
    return visit.render("steps.html", result=result, under=under, page=page, entries=entries)


def _attempts(result: Result[Any]) -> Iterator[Attempt]:
    return (entry for entry in result.view.history.entries if isinstance(entry, Attempt))


def _checks(result: Result[Any], branch: Branch) -> list[tuple[ArbiterAttempt, Spend]]:
    checks = (entry for entry in result.view.history.entries if isinstance(entry, ArbiterAttempt))
    return [(check, Spend(check.calls)) for check in checks if check.checked and split(check.path)[0] == branch.path]
