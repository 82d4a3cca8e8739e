"""Reads an execution and its descendants from a store into a `Result`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import json

from quoral.analysis.plan import Plan, StepNode
from quoral.analysis.walk import all_nodes
from quoral.core.codec import CodecError
from quoral.core.errors import FlowChangedError, NotFoundError
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import ChildStarted, Event, ExecutionStarted, ExecutionStopped
from quoral.journal.result import Result
from quoral.stores.contract import Store


async def read_result(store: Store, execution_id: str, plans: Mapping[str, Plan] | None = None) -> Result[Any]:
    """The execution as it stands. Its values are typed if its workflow is among `plans`, and plain JSON if not."""
    summary = await store.summary(execution_id)
    events = await store.read(execution_id)
    if summary is None or not events:
        raise NotFoundError(f"no execution has the id {execution_id!r} in {store.address}")
    is_orphan = summary.status is ExecutionStatus.INTERRUPTED and not isinstance(events[-1], ExecutionStopped)
    status = summary.status if is_orphan or (summary.status is ExecutionStatus.QUEUED and len(events) == 1) else None
    return make_result(execution_id, await read_tree(store, execution_id, events), plans or {}, status)


async def read_tree(store: Store, execution_id: str, events: list[Event]) -> dict[str, list[Event]]:
    """The journals of an execution, whose own `events` are known, and of all its descendants."""
    journals = level = {execution_id: events}
    while ids := {event.child_id for each in level.values() for event in each if type(event) is ChildStarted}:
        level = await store.read_many(ids)
        journals.update(level)
    return journals


def make_result(
    execution_id: str,
    journals: dict[str, list[Event]],
    plans: Mapping[str, Plan],
    status: ExecutionStatus | None = None,
) -> Result[Any]:
    started = journals[execution_id][0]
    assert isinstance(started, ExecutionStarted)
    plan = plans.get(started.workflow)
    decode = None if plan is None else partial(_decode_output, plan, started)
    return Result(execution_id, journals, decode=decode, status=status, pause_input=partial(pause_input, plans))


def _decode_output(plan: Plan, started: ExecutionStarted, stop: ExecutionStopped) -> Any:
    if plan.digest == started.flow:
        return plan.finishes[stop.finish_index].codec.decode(bytes(stop.output), stop.variant)
    try:
        return plan.output.parse(bytes(stop.output))
    except CodecError as error:
        raise FlowChangedError(f"{plan.name} has changed, and the stored output no longer fits it: {error}") from None


def pause_input(plans: Mapping[str, Plan], workflow: str, name: str, data: bytes) -> Any:
    """What a pause shows: typed if it is a question of a known workflow that still fits, else plain JSON."""
    node = question_in(plans[workflow], name) if workflow in plans else None
    if node is not None and node.params[0].codec is not None:
        with suppress(CodecError):
            return node.params[0].codec.parse(data)
    return json.decode(data)


def question_in(plan: Plan, name: str) -> StepNode | None:
    questions = (node for node in all_nodes(plan) if isinstance(node, StepNode) and node.kind == "question")
    return next((node for node in questions if node.name == name), None)
