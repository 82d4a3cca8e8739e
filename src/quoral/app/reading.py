"""Reads an execution and its descendants from a store into a `Result`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from quoral.analysis.plan import Plan, StepNode
from quoral.analysis.walk import all_nodes
from quoral.app.paused_trees import PausedTrees
from quoral.core.encoding.codec import Codec, CodecError, codec_for
from quoral.core.encoding.stored import plain_json, plain_value
from quoral.core.errors import FlowChangedError, NotFoundError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import versions_in
from quoral.engine.fit.fit import flow_of
from quoral.engine.fit.values import read_strictly
from quoral.engine.variants import finish_codec, variant_names
from quoral.journal.events import NOTHING, ChildStarted, Event, ExecutionStarted, ExecutionStopped
from quoral.results.result import Result
from quoral.stores.contract import Store


async def read_result(
    store: Store, execution_id: str, plans: Mapping[str, Plan] | None = None, paused: PausedTrees | None = None
) -> Result[Any]:
    """The execution as it stands. Its values are typed if its workflow is among `plans`, and plain JSON if not."""
    summary = await store.summary(execution_id)
    if paused is not None and summary is not None and (journals := await paused.read(summary)) is not None:
        return Result(execution_id, journals, status=summary.status, pause_input=partial(pause_input, plans or {}))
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
    types = _PlanTypes(plans, started.workflow, journals[execution_id]) if started.workflow in plans else None
    return Result(execution_id, journals, types=types, status=status, pause_input=partial(pause_input, plans))


class _PlanTypes:
    """Types a result by the version that it ran under, or else by the last one."""

    def __init__(self, plans: Mapping[str, Plan], workflow: str, events: list[Event]) -> None:
        flow = flow_of(events)
        self._plan = versions_in(plans, workflow, flow)[0]
        self._is_unchanged = self._plan.digest == flow

    def output(self, stop: ExecutionStopped) -> Any:
        codec, data = finish_codec(self._plan, stop), bytes(stop.output)
        if self._is_unchanged:
            return codec.decode(data, stop.variant)
        if stop.variant_name in (names := variant_names(codec)):
            with suppress(CodecError):
                return read_strictly(codec, data, names.index(stop.variant_name))
        return self._recall("output", self._plan.output, data)

    def output_json(self, stop: ExecutionStopped) -> bytes:
        codec = finish_codec(self._plan, stop) if self._is_unchanged else self._plan.output
        try:
            return codec.dump(self.output(stop))
        except (CodecError, FlowChangedError):
            return plain_json(stop.output)

    def state(self, stop: ExecutionStopped) -> Any:
        if self._plan.state is None or stop.state == NOTHING:
            return plain_value(stop.state)
        return self._recall("state", codec_for(self._plan.state), bytes(stop.state))

    def _recall(self, what: str, codec: Codec, data: bytes) -> Any:
        try:
            return codec.decode(data) if self._is_unchanged else codec.recall(data)
        except CodecError as error:
            message = f"{self._plan.name} has changed, and the stored {what} no longer fits it: {error}"
            raise FlowChangedError(message) from None


def pause_input(plans: Mapping[str, Plan], workflow: str, name: str, data: bytes) -> Any:
    """What a pause shows: typed by the last version of a known workflow that it fits, else plain JSON."""
    for plan in versions_in(plans, workflow):
        if (node := question_in(plan, name)) is not None and node.shown is not None:
            with suppress(CodecError):
                return node.shown.recall(data)
    return plain_value(data)


def question_in(plan: Plan, name: str) -> StepNode | None:
    questions = (node for node in all_nodes(plan) if isinstance(node, StepNode) and node.kind == "question")
    return next((node for node in questions if node.name == name), None)
