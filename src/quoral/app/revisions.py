"""Refuses to pass off the stored results of an execution as the work of a workflow that has changed since."""

from quoral.analysis.changes import describe_changes, describe_version_changes
from quoral.analysis.plan import Plan
from quoral.core.errors import FlowChangedError
from quoral.journal.events import ExecutionStarted
from quoral.stores.contract import Store

MAX_CHANGES_SHOWN = 10


async def check_same_version(store: Store, execution_id: str, started: ExecutionStarted, plan: Plan) -> None:
    """Refuse the outcome of an ended execution once `version` has changed, in the workflow or in one below it."""
    flow = None if started.flow == plan.digest else await store.read_flow(started.flow)
    if flow is not None and (changes := describe_version_changes(flow.shape, plan.shape)):
        raise FlowChangedError(
            f"{plan.name} has changed since execution {execution_id!r} ended: {listed(changes)}. "
            "Use another id for a new result; the stored one can still be read by its id"
        )


async def flow_changes(store: Store, digest: str, plan: Plan) -> str:
    flow = await store.read_flow(digest)
    return listed([] if flow is None else describe_changes(flow.shape, plan.shape))


def listed(changes: list[str]) -> str:
    more = [f"and {len(changes) - MAX_CHANGES_SHOWN} more"] if len(changes) > MAX_CHANGES_SHOWN else []
    return "; ".join(changes[:MAX_CHANGES_SHOWN] + more)
