"""One step: what it was given, what was said, and what became of its answer."""

from collections.abc import Iterator
from typing import Any, cast

from starlette.responses import Response

from quoral.app.reading import read_result
from quoral.core.errors import NotFoundError
from quoral.journal.events import ExecutionStarted
from quoral.results.history import ArbiterAttempt, Attempt
from quoral.results.launches import Branch
from quoral.results.result import Result
from quoral.results.spend import Spend
from quoral.results.trace import step_entry
from quoral.studio.inputs import Sources
from quoral.studio.visit import Visit


async def step(visit: Visit) -> Response:
    result = await read_result(visit.store, visit.needed("id"))
    path, reading = visit.given("path") or "", result.reading
    if path in reading.outline.launches:
        return visit.go_to("launch", id=result.id, path=path)
    attempts = [attempt for attempt in _attempts(result) if attempt.started.path == path]
    if not attempts:
        if path and not reading.contents(path):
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
        entry=step_entry(reading, attempt),
        number=number,
        attempts=len(attempts),
        inputs=[sources.input(source) for source in attempt.started.inputs],
        branch=branch,
        judged=judged,
        checks=[] if judged is None else _checks(result, judged),
        calls=[(call, Spend([call])) for call in attempt.calls],
        children=visit.page_of([reading.children[id] for id in attempt.child_ids if id in reading.children]),
    )


async def steps(visit: Visit) -> Response:
    """Every attempt in the order in which they began, for what the timeline has no room for."""
    result = await read_result(visit.store, visit.needed("id"))
    under = visit.given("under")
    prefix = "" if under is None else f"{under}/"
    numbered, counts = [], dict[str, int]()
    for attempt in _attempts(result):
        if (path := attempt.started.path).startswith(prefix):
            counts[path] = counts.get(path, 0) + 1
            numbered.append((attempt, counts[path]))
    page = visit.page_of(numbered)
    entries = [(step_entry(result.reading, attempt), number) for attempt, number in page.items]
    return visit.render("steps.html", result=result, under=under, page=page, entries=entries)


def _attempts(result: Result[Any]) -> Iterator[Attempt]:
    return (entry for entry in result.reading.outline.entries if isinstance(entry, Attempt))


def _checks(result: Result[Any], branch: Branch) -> list[tuple[ArbiterAttempt, Spend]]:
    prefix = f"{branch.path}/#"
    checks = (entry for entry in result.reading.outline.entries if isinstance(entry, ArbiterAttempt))
    return [(check, Spend(check.calls)) for check in checks if check.checked and check.path.startswith(prefix)]
