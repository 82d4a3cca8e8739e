"""Writes whole journals to a store: what a fork, an import and a replay share."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from quoral.core.errors import StoreError
from quoral.journal.events import Event, ExecutionStarted
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Release, Store, StoredFlow, Write

_PAGE = 200


async def read_flows(store: Store, journals: Iterable[Sequence[Event]]) -> dict[str, StoredFlow]:
    """The flows that the journals began under, and those that they run under now."""
    digests = {ReplayState(part).flow for events in journals for part in (events[:1], events)}
    return {digest: flow for digest in sorted(digests) if (flow := await store.read_flow(digest)) is not None}


async def write_journals(
    store: Store, journals: Mapping[str, Sequence[Event]], flows: Mapping[str, StoredFlow]
) -> None:
    """Create executions that no worker takes unasked. The first is the root, and is written last.

    Their calls count in their own tree's spend, and in no batch's. Raises `ExecutionExistsError`.
    """
    root, *others = journals.items()
    for start in range(0, len(others), _PAGE):
        await asyncio.gather(*(_create(store, *each, flows) for each in others[start : start + _PAGE]))
    await _create(store, *root, flows)


async def _create(store: Store, id: str, events: Sequence[Event], flows: Mapping[str, StoredFlow]) -> None:
    started, flow = events[0], ReplayState(events).flow
    assert isinstance(started, ExecutionStarted)
    pools = (id, *(link.execution_id for link in started.ancestors))
    release = Release() if flow == started.flow else None
    await _append(store, Write(id, 1, 0, list(events), pools, flows.get(started.flow), release=release, journal=events))
    if release is None:
        await _append(store, Write(id, 1, len(events), [], pools, flows.get(flow), release=Release(), journal=events))


async def _append(store: Store, write: Write) -> None:
    written: asyncio.Future[StoreError | None] = asyncio.get_running_loop().create_future()
    store.append(write, partial(_settle, written))
    if (error := await written) is not None:
        raise error


def _settle(written: "asyncio.Future[StoreError | None]", error: StoreError | None) -> None:
    if not written.done():
        written.set_result(error)
