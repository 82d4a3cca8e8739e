"""The journal that replaces a corrupt one, made from the index and from the journals around it.

It has what a cancellation needs: the execution's place in its tree, and its children. It names no flow, so no
code will ever run on it and repeat the steps whose records are lost.
"""

from contextlib import suppress

from msgspec.structs import replace

from quoral.core.error_records import record_error
from quoral.core.paths import StepPath
from quoral.journal.events import (
    NOTHING,
    ChildStarted,
    Event,
    ExecutionContinued,
    ExecutionStarted,
    ExecutionStopped,
    Link,
)
from quoral.stores.contract import CorruptError, Store, Summary


async def replacement_journal(store: Store, row: Summary, children: list[Summary], error: CorruptError) -> list[Event]:
    """The parent's journal should be readable, or have been replaced, by now."""
    at = row.updated_at
    started = await _start(store, row.id) or ExecutionStarted(
        row.started_at, workflow=row.workflow, flow="", start=0, input=NOTHING
    )
    started = replace(started, flow="", map_id=row.map_id, tags=row.tags, thread=row.thread)
    continued = ExecutionContinued(at)
    if row.parent_id is not None and (launch := await _launch(store, row.parent_id, row.id)):
        above = await _start(store, row.parent_id)
        ancestors = *(above.ancestors if above else ()), Link(row.parent_id, launch.path, launch.is_queued)
        started, continued = replace(started, ancestors=ancestors), replace(continued, round=launch.round)
    events: list[Event] = [started, continued]
    for position, child in enumerate(children):
        below = await _start(store, child.id)
        link = below.ancestors[-1] if below and below.ancestors else Link(row.id, StepPath(f"child-{position}"))
        events.append(ChildStarted(at, link.path, child_id=child.id, workflow=child.workflow, is_queued=link.is_queued))
    if row.status.has_ended:
        events.append(ExecutionStopped(at, status=row.status, error=record_error(error)))
    return events


async def _start(store: Store, execution_id: str) -> ExecutionStarted | None:
    with suppress(CorruptError):
        return await store.read_start(execution_id)
    return None


async def _launch(store: Store, parent_id: str, child_id: str) -> ChildStarted | None:
    with suppress(CorruptError):
        for event in reversed(await store.read(parent_id)):
            if isinstance(event, ChildStarted) and event.child_id == child_id:
                return event
    return None
