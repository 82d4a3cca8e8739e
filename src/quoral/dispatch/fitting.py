"""Which version of a workflow can go on with a stored execution and its children. It only reads."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from quoral.analysis.plan import Plan
from quoral.core.encoding.codec import CodecError
from quoral.core.error_records import message_of
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog
from quoral.engine.fit.fit import check_fit, flow_changed_error, flow_of, read_input
from quoral.engine.fit.losses import require_whole
from quoral.engine.fit.records import FlowMismatchError
from quoral.engine.variants import finished_output
from quoral.journal.events import Event, ExecutionStarted, ExecutionStopped
from quoral.stores.contract import Store, Summary


class Match(Struct, frozen=True):
    """The version that an execution goes to, or else why the last one does not fit."""

    plan: Plan | None = None
    problem: str = ""


async def find_mismatch(store: Store, plan: Plan, events: Sequence[Event], *, may_drop: bool = False) -> str | None:
    """Why `plan` cannot go on with this journal, or with a child that may still run. `None` if it can."""
    level = [("", plan, events)]
    while level:
        children: dict[str, Plan] = {}
        for where, own, journal in level:
            if (flow := flow_of(journal)) != own.digest:
                stored = await store.read_flow(flow)
                fit = check_fit(own, None if stored is None else stored.shape, journal, may_drop=may_drop)
                if fit.problem is not None:
                    # A reason that `removed_steps` would not lift is the more useful one.
                    firmer = None if may_drop else await find_mismatch(store, plan, events, may_drop=True)
                    return firmer or where + fit.problem
                children |= fit.children
        level = []
        for child_id, journal in (await store.read_many(children) if children else {}).items():
            own = children[child_id]
            where = f"in its child {child_id} ({own.name}), "
            if (stop := finish_of(journal)) is None:
                level.append((where, own, journal))
                continue
            try:
                require_whole(bytes(stop.output), finished_output(own, stop).value)
            except CodecError as error:
                return f"{where}the output no longer fits its type: {message_of(error)}"
    return None


async def require_fit(store: Store, execution_id: str, plan: Plan, events: Sequence[Event]) -> None:
    """Raise `FlowChangedError` unless `plan` can go on with the execution."""
    if (problem := await find_mismatch(store, plan, events)) is not None:
        raise flow_changed_error(plan.name, execution_id, problem)


async def find_match(store: Store, catalog: Catalog, events: Sequence[Event]) -> Match:
    """An execution stays with its own version if that is here, and otherwise goes to the last one that fits."""
    started = events[0]
    assert isinstance(started, ExecutionStarted)
    flow, problem = flow_of(events), f"{started.workflow} is not served here"
    for plan in catalog.versions(started.workflow, flow):
        if plan.digest == flow or finish_of(events) is not None:
            return Match(plan)
        found = await find_mismatch(store, plan, events) or await _find_parent_mismatch(store, catalog, plan, started)
        if found is None:
            return Match(plan)
        problem = found if plan is catalog[plan.name] else problem
    return Match(None, problem)


def own_version(catalog: Catalog, summary: Summary | None) -> Plan | None:
    """The version that an execution runs under, if it is here. That needs no look at its journal."""
    if summary is None:
        return None
    return next((plan for plan in catalog.versions(summary.workflow) if plan.digest == summary.flow), None)


async def match_root(store: Store, catalog: Catalog, root_id: str) -> Plan | None:
    """The version for a root, or `None` if its workflow is not known. Raises `FlowChangedError` if none fits."""
    summary = await store.summary(root_id)
    if (own := own_version(catalog, summary)) is not None or summary is None or summary.workflow not in catalog:
        return own
    events = await store.read(root_id)
    if not events or not isinstance(events[0], ExecutionStarted) or events[0].workflow not in catalog:
        return None
    match = await find_match(store, catalog, events)
    if match.plan is None:
        raise flow_changed_error(events[0].workflow, root_id, match.problem)
    return match.plan


async def stored_input(store: Store, execution_id: str, plan: Plan, started: ExecutionStarted) -> Any:
    """An execution's input, to continue it with. Raises `FlowChangedError` if `plan` no longer takes it."""
    flow = await store.read_flow(started.flow)
    try:
        return read_input(plan, plan.shape if flow is None else flow.shape, started)
    except FlowMismatchError as mismatch:
        raise flow_changed_error(plan.name, execution_id, str(mismatch)) from None


def finish_of(events: Sequence[Event]) -> ExecutionStopped | None:
    stop = next((event for event in reversed(events) if type(event) is ExecutionStopped), None)
    return stop if stop is not None and stop.status is ExecutionStatus.FINISHED else None


async def _find_parent_mismatch(store: Store, catalog: Catalog, plan: Plan, child: ExecutionStarted) -> str | None:
    """A child moves only where its parent can follow, or the parent might be unable to read its output."""
    if not child.ancestors:
        return None
    parent_id = child.ancestors[-1].execution_id
    events = await store.read(parent_id)
    if not events or not isinstance(events[0], ExecutionStarted):
        return None
    problem = None
    for parent in catalog.versions(events[0].workflow):
        if any(each.digest == plan.digest for each in (parent, *parent.children.values())):
            if (found := await find_mismatch(store, parent, events)) is None:
                return None
            problem = f"in its parent {parent_id}, {found}"
    return problem
