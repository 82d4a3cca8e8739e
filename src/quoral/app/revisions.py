"""Refuses to pass off stored results as the work of a workflow that has changed since."""

from collections.abc import AsyncIterator, Mapping, Sequence

from quoral.analysis.changes import describe_changes, describe_version_changes
from quoral.analysis.plan import Plan
from quoral.core.errors import FlowChangedError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.runner import logger
from quoral.journal.events import Event, ExecutionContinued, ExecutionStarted
from quoral.models.service import Models
from quoral.results.render.wording import count_of
from quoral.stores.contract import Store, Summary

MAX_CHANGES_SHOWN = 10
_SUMMARIES_AT_ONCE = 5_000
_JOURNALS_AT_ONCE = 100
_GIVEN_AS_STORED = (ExecutionStatus.FINISHED, ExecutionStatus.FAILED)


async def check_unchanged(store: Store, execution_id: str, started: ExecutionStarted, plan: Plan) -> None:
    """Refuse to go on with a flow that differs from the one the execution began with."""
    if started.flow != plan.digest:
        raise FlowChangedError(
            f"{plan.name} has changed since execution {execution_id!r} began: "
            f"{await _flow_changes(store, started.flow, plan)}. "
            "Finish it with the earlier code, or cancel it and start anew"
        )


async def check_same_version(store: Store, execution_id: str, started: ExecutionStarted, plan: Plan) -> None:
    """Refuse the outcome of an ended execution once `version` has changed, in the workflow or in one below it."""
    flow = None if started.flow == plan.digest else await store.read_flow(started.flow)
    if flow is not None and (changes := describe_version_changes(flow.shape, plan.shape)):
        raise FlowChangedError(
            f"{plan.name} has changed since execution {execution_id!r} ended: {_listed(changes)}. "
            "Use another id for a new result; the stored one can still be read by its id"
        )


async def check_batch(
    store: Store, models: Models, map_id: str, plan: Plan, plans: Mapping[str, Plan], *, retry: bool
) -> None:
    """Refuse to continue a batch whose stored rows were made by another flow, prompt or model.

    `plans` are those of the whole tree. `retry` accepts other prompts and models where they may be the fix for an
    unfinished row, or have already been accepted for this batch.
    """
    survey = _Survey(models, plan, plans)
    async for summary, events in _executions(store, map_id):
        survey.add(summary, events)
    if survey.other_flows:
        changes = await _flow_changes(store, survey.other_flows[0], plan)
        raise FlowChangedError(
            f"{plan.name} has changed since {count_of(len(survey.other_flows), 'row')} of batch {map_id!r} began: "
            f"{changes}. Use another id to run every row afresh, or continue with the earlier code"
        )
    if not (stale := survey.stale_rows()):
        return
    changes = _listed(sorted({change for row in stale for change in survey.changes[row]}))
    may_retry = survey.has_unfinished or not survey.changed_workflows.isdisjoint(survey.current_workflows)
    if not (retry and may_retry):
        keep = ", or retry (retry=True, --retry) to keep the finished rows and run the others" * may_retry
        raise FlowChangedError(
            f"{plan.name} has changed since {count_of(len(stale), 'row')} of batch {map_id!r} ended: {changes}. "
            f"Use another id to run every row afresh{keep}"
        )
    if kept := sum(survey.rows[row] is ExecutionStatus.FINISHED for row in stale):
        logger.warning("batch %s keeps %s from before a change: %s", map_id, count_of(kept, "finished row"), changes)


class _Survey:
    """How the stored executions of a batch differ from today's workflows."""

    def __init__(self, models: Models, plan: Plan, plans: Mapping[str, Plan]) -> None:
        self._plan = plan
        self._versions = {name: (each.prompt_version, models.version(each.model_steps)) for name, each in plans.items()}
        self._models = {
            name: ", ".join(sorted({models.name_of(step) or "none" for step in each.model_steps}))
            for name, each in plans.items()
        }
        self.other_flows: list[str] = []
        """The digest of each row's flow, where it is not today's."""
        self.changes: dict[str, set[str]] = {}
        """By row."""
        self.rows: dict[str, ExecutionStatus] = {}
        """The status of each row in `changes`."""
        self.changed_workflows: set[str] = set()
        self.current_workflows: set[str] = set()
        self.has_unfinished = False

    def add(self, summary: Summary, events: Sequence[Event]) -> None:
        """Take one execution. A row comes after its descendants."""
        started, name, is_row = events[0], summary.workflow, summary.parent_id is None
        assert isinstance(started, ExecutionStarted)
        if name not in self._versions or (is_row and name != self._plan.name):
            return  # The row of another workflow is refused by its id.
        if is_row and started.flow != self._plan.digest:
            self.other_flows.append(started.flow)
        if changes := self._changes_since(name, events):
            self.changed_workflows.add(name)
            self.changes.setdefault(summary.root_id, set()).update(changes)
        else:
            self.current_workflows.add(name)
        if is_row:
            self.has_unfinished |= summary.status is not ExecutionStatus.FINISHED
            if summary.id in self.changes:
                self.rows[summary.id] = summary.status

    def stale_rows(self) -> list[str]:
        """The rows with an outcome from other prompts or models. An open row goes on with today's."""
        return [row for row, status in self.rows.items() if status in _GIVEN_AS_STORED]

    def _changes_since(self, name: str, events: Sequence[Event]) -> list[str]:
        prompts = models = ""
        for event in events:
            if isinstance(event, ExecutionStarted | ExecutionContinued):
                prompts, models = event.prompt_version or prompts, event.model_version or models
        changes = []
        if prompts != self._versions[name][0]:
            changes.append(f"a prompt of {name} changed")
        if models != self._versions[name][1]:
            changes.append(f"a model of {name} changed (it now uses {self._models[name] or 'none'})")
        return changes


async def _executions(store: Store, map_id: str) -> AsyncIterator[tuple[Summary, list[Event]]]:
    """A batch's executions with their journals, newest first, a page at a time."""
    before = None
    while page := await store.summaries(map_id=map_id, with_children=True, before=before, limit=_SUMMARIES_AT_ONCE):
        for first in range(0, len(page), _JOURNALS_AT_ONCE):
            summaries = page[first : first + _JOURNALS_AT_ONCE]
            journals = await store.read_many([summary.id for summary in summaries])
            for summary in summaries:
                if summary.id in journals:
                    yield summary, journals[summary.id]
        before = page[-1].id


async def _flow_changes(store: Store, digest: str, plan: Plan) -> str:
    flow = await store.read_flow(digest)
    return _listed([] if flow is None else describe_changes(flow.shape, plan.shape))


def _listed(changes: list[str]) -> str:
    more = [f"and {len(changes) - MAX_CHANGES_SHOWN} more"] if len(changes) > MAX_CHANGES_SHOWN else []
    return "; ".join(changes[:MAX_CHANGES_SHOWN] + more)
