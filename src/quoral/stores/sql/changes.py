"""From the contract's writes, messages and reservations to operations."""

from collections.abc import Container, Iterator, Sequence
from typing import cast

from msgspec.json import encode
from msgspec.structs import astuple

from quoral.core.money import PoolLimit
from quoral.journal.accounts import spend_by_day, spend_by_keyed_pool
from quoral.journal.events import Event, ExecutionStarted, PauseAnswered, PauseOpened
from quoral.journal.index import (
    RUNNING,
    Changes,
    StatusChange,
    Units,
    asks_for_retry,
    changes_of,
    is_queued,
    parent_of,
    root_of,
    stands_alone,
    state_after,
)
from quoral.stores.contract import Message, Write
from quoral.stores.limits import bounds_of
from quoral.stores.sql import operations as op
from quoral.stores.sql.operations import Operation
from quoral.stores.sql.repeats import encode_chunk, repeating_pauses
from quoral.stores.threads import ThreadChange, thread_change

_MAX_INTEGER = 2**63 - 1


def for_write(write: Write, saved_flows: Container[str]) -> list[Operation]:
    """The first operation is the guard, which refuses the write of a stale owner or of a taken id."""
    id_, changes = write.execution_id, changes_of(write.events)
    operations = _journal(write, changes.outcome)
    if changes.pauses or changes.spent:
        operations += _index(write, changes)
    if write.flow and write.position:
        operations.append(op.SetFlow(id_, write.flow.digest))
    if in_thread := thread_change(write):
        operations += _in_thread(id_, in_thread)
    if write.consumed or (changes.outcome and changes.outcome.status.has_ended):
        for key in write.consumed:
            operations.append(op.Consume(id_, key))
        operations.append(op.SweepInbox(id_))
    for key in write.freed:
        operations.append(op.Free(id_, key))
    if write.frees_stale_holds:
        operations.append(op.FreeStale(id_, write.epoch))
    if write.children or (write.flow and write.flow.digest not in saved_flows):
        flows = {flow.digest: flow for flow in (write.flow, *(child.flow for child in write.children)) if flow}
        operations += (op.SaveFlow(digest, flows[digest].shape) for digest in flows if digest not in saved_flows)
        for child in write.children:
            operations += _create(op.CreateIfNew, child.id, [child.started], is_queued(child.started))
    if write.messages:
        operations += map(_send, write.messages)
    return operations


def for_post(messages: Sequence[Message]) -> Iterator[Operation]:
    for message in messages:
        if isinstance(message.event, PauseAnswered):
            yield op.AnswerPause(message.to, message.event.id, message.event.at)
            yield _save_answer(message.to, message.event)
        yield _send(message)


def _save_answer(id_: str, event: PauseAnswered) -> Operation:
    return op.SaveAnswer(id_, event.id, event.at, bytes(event.answer), event.variant_name)


def for_hold(
    id_: str, epoch: int, key: str, wanted: Units, limits: Sequence[PoolLimit], ticket: int
) -> Iterator[Operation]:
    yield op.Fence(id_, epoch, None)
    yield op.Free(id_, key)
    for position, pool_limit in enumerate(limits):
        picos, tokens, calls = (None if (bound or 0) > _MAX_INTEGER else bound for bound in bounds_of(pool_limit.limit))
        amount = wanted.picos, wanted.tokens, wanted.calls
        yield op.HoldInPool(
            pool_limit.pool, id_, epoch, key, position, pool_limit.lapses, *amount, picos, tokens, calls, ticket
        )
    yield op.FreePartialHold(id_, key, len(limits))


def _journal(write: Write, outcome: StatusChange | None) -> list[Operation]:
    """The changes to the journal and to the execution's own row."""
    id_, position, events, release = write.execution_id, write.position, write.events, write.release
    operations: list[Operation]
    if position == 0:
        operations, outcome = _create(op.Create, id_, events, False), None if outcome is RUNNING else outcome
    elif not events:
        operations = [op.Fence(id_, write.epoch, position)]
    else:
        chunk = encode_chunk(events, position, write.journal)
        appended = id_, write.epoch, position, position + len(events), events[-1].at, chunk
        if outcome and release:
            readiness = (False, None) if outcome.status.has_ended else (release.is_ready, release.wake_at)
            return [op.AppendLast(*appended, outcome.status.value, outcome.finish, outcome.error, *readiness)]
        operations = [op.Append(*appended)]
    if outcome:
        operations.append(op.SetOutcome(id_, outcome.status.value, outcome.finish, outcome.error))
    if release:
        operations.append(op.ReleaseExecution(id_, release.is_ready, release.wake_at))
    return operations


def _create(kind: type[op.CreateIfNew], id_: str, events: list[Event], is_for_queue: bool) -> list[Operation]:
    started = cast(ExecutionStarted, events[0])
    created = kind(
        id_,
        root_of(id_, started),
        parent_of(started),
        started.map_id,
        started.workflow,
        stands_alone(started.ancestors),
        is_for_queue,
        started.at,
        events[-1].at,
        len(events),
        encode_chunk(events, 0, events),
        started.flow,
        encode(started.tags).decode() if started.tags else None,
        started.thread,
    )
    return [created, op.IndexTags(id_)] if started.tags else [created]


def _in_thread(id_: str, change: ThreadChange) -> Iterator[Operation]:
    if change.joins:
        yield op.JoinThread(change.thread, id_)
    if change.leaves:
        yield op.LeaveThread(change.thread, id_)
    yield from (op.AddExchange(change.thread, bytes(exchange)) for exchange in change.added)
    yield op.WakeThread(change.thread)


def _index(write: Write, changes: Changes) -> Iterator[Operation]:
    id_ = write.execution_id
    repeating = repeating_pauses(write) if changes.pauses else ()
    for event in changes.pauses:
        if isinstance(event, PauseOpened):
            values = bytes(event.input), bytes(event.schema), bytes(event.refused_answer), encode(event.refusal)
            yield op.InsertPause(id_, event.id, event.path, event.name, event.at, event.closes_at, *values)
        else:
            yield op.ClosePause(id_, event.id, state_after(event))
            if event.id in repeating:
                yield op.ClearPauseInput(id_, event.id, b"")
        if isinstance(event, PauseAnswered):
            yield _save_answer(id_, event)
    if changes.spent is not None:
        yield from (op.AddSpend(pool, *astuple(changes.spent)) for pool in write.pools)
        for pool, spent in spend_by_keyed_pool(changes.calls).items():
            yield op.AddKeyedSpend(pool, *astuple(spent))
        if write.started is not None and (tags := write.started.tags):
            for day, spent in spend_by_day(changes.calls).items():
                yield from (op.AddTagSpend(*tag, day.isoformat(), *astuple(spent)) for tag in tags.items())


def _send(message: Message) -> Operation:
    return op.Send(message.to, message.key, message.wakes, asks_for_retry(message.event), encode(message.event))
