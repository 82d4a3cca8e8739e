"""Moves the journals of a new fork to the flow that it was given."""

from quoral.analysis.plan import Plan
from quoral.engine.fit.fit import check_fit, flow_of
from quoral.journal.events import Event, ExecutionContinued
from quoral.journal.replay import ReplayState
from quoral.stores.contract import StoredFlow


def move_tree(
    plan: Plan, root_id: str, journals: dict[str, list[Event]], flows: dict[str, StoredFlow], at: float
) -> None:
    """Add a migration to each journal that goes on, and its flow to `flows`. The tree must fit `plan`.

    The fork is then stored under the new flow. A worker that has it can claim the fork even if steps were dropped,
    and a worker with the old flow claims it only if that flow fits.
    """
    pending = [(root_id, plan)]
    for id, own in pending:
        if not (events := journals.get(id)) or (id != root_id and ReplayState(events).has_ended):
            continue
        flow = flows.get(flow_of(events))
        fit = check_fit(own, None if flow is None else flow.shape, events, may_drop=True)
        if fit.migration is not None:
            events.append(ExecutionContinued(at, migration=fit.migration))
            flows[own.digest] = StoredFlow(own.digest, own.shape)
        pending += fit.children.items()
