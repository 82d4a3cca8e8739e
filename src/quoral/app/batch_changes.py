"""Finds the rows of a batch whose stored answers came from another flow, or from other requests to a model.

An execution records the digest of its flow, and the version of what each of its steps sends to a model. It records the
versions again whenever it goes on with other ones, so its journal tells which version gave each stored answer.
"""

from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal

from quoral.analysis.plan import Plan
from quoral.app.revisions import flow_changes, listed
from quoral.core.errors import FlowChangedError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.fitting import find_mismatch
from quoral.dispatch.runner import logger
from quoral.engine.fit.fit import flow_of
from quoral.journal.events import ArbiterChecked, Event, ExecutionContinued, ExecutionStarted, StepFinished, StepStarted
from quoral.models.service import Models
from quoral.models.versions import changed_parts
from quoral.results.render.wording import count_of
from quoral.stores.contract import Store, Summary

OnChange = Literal["raise", "redo", "keep"]
CHOICES = (
    'Use --redo (on_change="redo") to run those rows again, paying only for what differs, '
    'or --keep (on_change="keep") to keep them and go on with the rest'
)
_SUMMARIES_AT_ONCE = 5_000
_JOURNALS_AT_ONCE = 100
_GIVEN_AS_STORED = (ExecutionStatus.FINISHED, ExecutionStatus.FAILED)


class BatchChanges:
    """How the stored executions of a batch differ from today's workflows."""

    def __init__(self, models: Models, plan: Plan, plans: Mapping[str, Plan]) -> None:
        self._models = models
        self._plan = plan
        self._plans = plans
        self._in_answers: dict[str, set[str]] = {}
        """By row: the changes since its steps gave their stored answers."""
        self._in_outcomes: dict[str, set[str]] = {}
        """By row: the changes since its executions last ran. An open row goes on with today's versions."""
        self.other_flows: set[str] = set()
        """The digests of the stale rows' flows, where they are not today's."""
        self.stale_rows: dict[str, ExecutionStatus] = {}
        """By id, the status of each row whose outcome or stored answers are from before `changes`."""
        self.begun_rows = 0
        """How many unfinished rows have such answers."""
        self.changes: set[str] = set()
        self.changed_workflows: set[str] = set()
        self.current_workflows: set[str] = set()
        """Those that have already run with today's versions."""
        self.has_unfinished = False
        self.actions: set[str] = set()
        """The names of the actions that stale rows have run."""
        self._actions: dict[str, set[str]] = {}

    @property
    def repeats(self) -> str:
        return (
            f"A redo runs actions again ({listed(sorted(self.actions))}), "
            "under the same idempotency keys if their arguments are the same"
        )

    def check(self, map_id: str, on_change: OnChange, *, retry: bool) -> None:
        """Raise `FlowChangedError` if rows are stale and the caller has not said what becomes of them.

        `retry` keeps them if the change may be the fix for an unfinished row, or was accepted for this batch before.
        """
        if not self.stale_rows or on_change == "redo":
            return
        changes = listed(sorted(self.changes))
        may_be_fix = self.has_unfinished or not self.changed_workflows.isdisjoint(self.current_workflows)
        may_retry = may_be_fix and not self.other_flows
        if on_change == "raise" and not (retry and may_retry):
            also = ". --retry (retry=True) keeps them too, and runs what failed" * (may_retry and self.has_unfinished)
            also += f". {self.repeats}" if self.actions else ""
            rows = count_of(len(self.stale_rows), "row")
            raise FlowChangedError(
                f"{self._plan.name} has changed since {rows} of batch {map_id!r} ran: {changes}. {CHOICES}{also}"
            )
        finished = Counter(self.stale_rows.values())[ExecutionStatus.FINISHED]
        for count, kept in ((finished, "finished row"), (self.begun_rows, "partly finished row")):
            if count:
                logger.warning("batch %s keeps %s from before a change: %s", map_id, count_of(count, kept), changes)

    def add(self, summary: Summary, events: Sequence[Event], other_flow: str | None) -> None:
        """Take one execution, with its flow if it is a row that cannot move to today's. It follows its descendants."""
        name, is_row = summary.workflow, summary.parent_id is None
        if name not in self._plans or (is_row and name != self._plan.name):
            return  # The row of another workflow is refused by its id.
        in_answers, in_outcome = self._compare(self._plans[name], events)
        if in_answers or in_outcome:
            self.changed_workflows.add(name)
            self._in_answers.setdefault(summary.root_id, set()).update(in_answers)
            self._in_outcomes.setdefault(summary.root_id, set()).update(in_outcome)
        if not in_outcome:
            self.current_workflows.add(name)
        actions = self._actions.setdefault(summary.root_id, set())
        actions.update(event.step for event in events if type(event) is StepStarted and event.kind == "action")
        if is_row:
            self._add_row(summary, other_flow)
            del self._actions[summary.root_id]
            if summary.id in self.stale_rows:
                self.actions |= actions

    def _add_row(self, row: Summary, other_flow: str | None) -> None:
        if other_flow is not None:
            self.other_flows.add(other_flow)
            self.stale_rows[row.id] = row.status
        in_answers, in_outcome = self._in_answers.pop(row.id, set()), self._in_outcomes.pop(row.id, set())
        if changes := in_answers | in_outcome if row.status in _GIVEN_AS_STORED else in_answers:
            self.stale_rows[row.id] = row.status
            self.changes |= changes
        if row.status is not ExecutionStatus.FINISHED:
            self.has_unfinished = True
            self.begun_rows += bool(in_answers)

    def _compare(self, plan: Plan, events: Sequence[Event]) -> tuple[set[str], set[str]]:
        """What has changed since an execution's steps answered, and since it last ran."""
        prompts = models = ""
        versions: Mapping[str, str] = {}
        steps: dict[str, str] = {}
        answered: set[tuple[str, str]] = set()
        for event in events:
            if isinstance(event, ExecutionStarted | ExecutionContinued):
                prompts, models = event.prompt_version or prompts, event.model_version or models
                versions = event.settings_versions or versions
            elif isinstance(event, StepStarted):
                steps[event.path] = event.step
            elif isinstance(event, StepFinished | ArbiterChecked):
                step = event.arbiter if isinstance(event, ArbiterChecked) else steps.get(event.path, "")
                answered.add((step, versions.get(step, "")))
        in_answers = {change for step, version in answered for change in self._describe(plan, {step: version})}
        if versions:
            return in_answers, self._describe(plan, versions)
        # Format 1 has only one digest of all the prompts, and one of all the models.
        differs = {"prompt": prompts != plan.prompt_version, "model": models != self._models.version(plan.model_steps)}
        return in_answers, {f"a {part} of {plan.name} changed" for part in differs if differs[part]}

    def _describe(self, plan: Plan, versions: Mapping[str, str]) -> set[str]:
        changes = set()
        for name, part in changed_parts(versions, self._models.settings_versions(plan)):
            step = next(step for step in plan.model_steps if step.name == name)
            now = f" (it now uses {self._models.name_of(step)})" * (part == "model")
            changes.add(f"the {part} of {name} in {plan.name} changed{now}")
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


async def changes_in(
    store: Store, models: Models, map_id: str, plan: Plan, plans: Mapping[str, Plan], *, retry: bool
) -> BatchChanges:
    """Compare a stored batch with `plan`. `plans` are those of its whole tree."""
    batch = BatchChanges(models, plan, plans)
    async for summary, events in _executions(store, map_id):
        other_flow = None
        if summary.parent_id is None and summary.workflow == plan.name and (flow := flow_of(events)) != plan.digest:
            goes_on = not summary.status.has_ended or (retry and summary.status is not ExecutionStatus.FINISHED)
            other_flow = None if goes_on and await find_mismatch(store, plan, events) is None else flow
        batch.add(summary, events, other_flow)
    for digest in batch.other_flows:
        batch.changes.add(await flow_changes(store, digest, plan) or "its flow changed")
    return batch
