"""Writes whole journals to a store: what a fork, an import and a replay share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from quoral.journal.events import Event, ExecutionStarted
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Release, Store, StoredFlow, Write


async def read_flows(store: Store, journals: Iterable[Sequence[Event]]) -> dict[str, StoredFlow]:
    """The flows that the journals began under, and those that they run under now."""
    digests = {ReplayState(part).flow for events in journals for part in (events[:1], events)}
    return {digest: flow for digest in sorted(digests) if (flow := await store.read_flow(digest)) is not None}


async def write_journals(
    store: Store, journals: Mapping[str, Sequence[Event]], flows: Mapping[str, StoredFlow]
) -> None:
    """Create executions that no worker takes unasked, all or none, so that a crash leaves no child without its root.

    Their calls count in their own tree's spend, and in no batch's. Raises `ExecutionExistsError`.
    """
    await store.create_all([write for id, events in journals.items() for write in _writes(id, events, flows)])


def _writes(id: str, events: Sequence[Event], flows: Mapping[str, StoredFlow]) -> Iterator[Write]:
    started, flow = events[0], ReplayState(events).flow
    assert isinstance(started, ExecutionStarted)
    pools = (id, *(link.execution_id for link in started.ancestors))
    release = Release() if flow == started.flow else None
    yield Write(id, 1, 0, list(events), pools, flows.get(started.flow), release=release, journal=events)
    if release is None:
        yield Write(id, 1, len(events), [], pools, flows.get(flow), release=Release(), journal=events)
