"""Executions, pauses and events as clients get them: values as their types' own JSON, and no tracebacks."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from quoral.analysis.plan import Plan, StepNode
from quoral.analysis.walk import all_nodes
from quoral.analysis.workflow import Workflow
from quoral.core.encoding.codec import Codec, CodecError, codec_for, untyped_json
from quoral.core.error_records import ErrorRecord
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog
from quoral.journal import events
from quoral.journal.events import NOTHING, Event
from quoral.results.export import outcome_json, pause_json
from quoral.results.pauses import Pause
from quoral.results.plain import plain_event
from quoral.results.result import Result
from quoral.results.times import moment
from quoral.stores.contract import Summary


class ListedExecution(Struct):
    id: str
    workflow: str
    status: ExecutionStatus
    tags: dict[str, str]
    started_at: datetime
    updated_at: datetime
    finish: str | None
    error: str | None
    usd: Decimal | None
    """`None` if a call went to a model with no known price."""
    tokens: int
    calls: int


def listed(summary: Summary) -> ListedExecution:
    spend = summary.spend
    return ListedExecution(
        summary.id,
        summary.workflow,
        summary.status,
        dict(summary.tags),
        moment(summary.started_at),
        moment(summary.updated_at),
        summary.finish,
        summary.error,
        None if summary.has_unpriced_calls else spend.usd,
        spend.tokens,
        spend.calls,
    )


def execution_body(result: Result[Any]) -> dict[str, Any]:
    return {**outcome_json(result), "tags": dict(result.tags), "pauses": list(map(pause_body, result.pauses))}


def pause_body(pause: Pause) -> dict[str, Any]:
    return {**pause_json(pause), "input": Raw(untyped_json(pause.input, by_alias=True))}


class OwnJson:
    """Reads stored values with the served workflows' types. A value that no longer fits stays plain JSON."""

    def __init__(self, workflows: Iterable[Workflow[Any, Any]]) -> None:
        self.plans = Catalog(workflow.plan for workflow in workflows)
        self._steps = {
            (plan, node.name): node
            for plan in self.plans.every()
            for node in all_nodes(plan)
            if isinstance(node, StepNode)
        }

    def event(self, event: Event, workflow: str, flow: str, step: str | None) -> Event:
        """A `Presenter`."""
        if isinstance(event, events.ChildReported):  # The child's own `execution_stopped` has its values.
            return replace(event, stop=_without_traceback(replace(event.stop, output=NOTHING, state=NOTHING)))
        shown, plan = plain_event(event), next(iter(self.plans.versions(workflow, flow)), None)
        codecs = {} if plan is None else _codecs(event, plan, self._steps.get((plan, step or "")))
        for field, codec in codecs.items():
            if codec is not None and (data := getattr(event, field)) != NOTHING:
                with suppress(CodecError):
                    shown = replace(shown, **{field: Raw(codec.dump(codec.recall(bytes(data))))})
        return _without_traceback(shown)


def _codecs(event: Event, plan: Plan, node: StepNode | None) -> dict[str, Codec | None]:
    """The type of each field of `event` that holds a user's value."""
    match event:
        case events.ExecutionStarted() if event.start < len(plan.starts):
            return {"input": plan.starts[event.start].output.codec}
        case events.ExecutionStopped():
            return {"output": plan.output, "state": None if plan.state is None else codec_for(plan.state)}
        case events.StepFinished() if node is not None:
            return {"output": node.output.codec}
        case events.PauseOpened() if node is not None:
            return {"input": node.shown}
        case events.PauseAnswered() if node is not None and node.kind == "question":
            return {"answer": node.output.codec}
    return {}


def _without_traceback(event: Event) -> Event:
    record = getattr(event, "error", None)
    if not isinstance(record, ErrorRecord):
        return event
    return replace(event, error=ErrorRecord((record.name,), record.message))
