"""The workflows in the store, the statistics of one, and the runs behind a figure."""

from collections.abc import Callable

from starlette.responses import Response

from quoral.app.listing import parse_period
from quoral.core.errors import NotFoundError, UsageError
from quoral.studio.reports import report_for
from quoral.studio.statistics import Run, Statistics
from quoral.studio.visit import Visit
from quoral.studio.window import WINDOW_EXECUTIONS, Window

_FIGURES: dict[str, tuple[str, Callable[[Run], float | None]]] = {
    "runs": ("Runs", lambda run: 0),
    "failed": ("Failed runs", lambda run: 0 if run.has_failed else None),
    "won": ("Runs that won", lambda run: 0 if run.has_won else None),
    "lost": ("Runs that lost", lambda run: 0 if run.has_won is False else None),
    "rejected": ("Runs with a rejection", lambda run: run.rejections or None),
    "slowest": ("Slowest runs", lambda run: run.cut_off_after if run.seconds is None else run.seconds),
    "cost": ("Dearest runs", lambda run: _cost(run)),
    "wasted": ("Dearest runs in losers", lambda run: _cost(run) if run.is_wasted else None),
}
"""For each figure, a title and how high a run is listed. `None` leaves it out."""


async def names(visit: Visit) -> Response:
    return visit.render("workflows.html", workflows=await visit.store.workflows())


async def statistics(visit: Visit) -> Response:
    name, batch, store = visit.needed("name"), visit.given("batch"), visit.store
    since, until = parse_period(visit.given("since"), visit.given("until"))
    is_bounded = batch is None and since is None and until is None
    if (figure := visit.given("figure")) is not None and figure not in _FIGURES:
        raise UsageError(f"a figure is one of {', '.join(_FIGURES)}")
    if not await store.summaries(workflow=name, with_children=True, limit=1):
        raise NotFoundError(f"no workflow named {name!r} has an execution")

    async def read() -> Window:
        window = Window(store, name)
        await window.read(is_bounded=is_bounded, map_id=batch, since=since, until=until)
        return window

    report = await report_for(visit, ("workflow", name, batch, since, until), read)
    scope = {key: visit.given(key) for key in ("batch", "since", "until")}
    context = {"name": name, "report": report, "scope": scope}
    if figure is not None:
        runs = _runs_behind(visit, report.value.figures, figure) if report.is_ready else []
        return visit.render("figure.html", title=_FIGURES[figure][0], page=visit.page_of(runs), **context)
    batches = await store.map_ids(workflow=name)
    return visit.render("workflow.html", batches=batches, is_bounded=is_bounded, most=WINDOW_EXECUTIONS, **context)


def _runs_behind(visit: Visit, figures: Statistics, figure: str) -> list[Run]:
    step = (figures.arbiters if visit.given("arbiter") else figures.steps).get(visit.needed("step"))
    rank = _FIGURES[figure][1]
    ranked = [(place, run) for run in (step.runs if step else ()) if (place := rank(run)) is not None]
    return [run for _, run in sorted(ranked, key=lambda pair: -pair[0])]


def _cost(run: Run) -> float | None:
    return float(run.spend.known_usd) if run.calls else None
