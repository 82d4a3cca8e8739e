"""Events to OpenTelemetry spans, with the journal's times.

Open spans form a tree by step path. A span that is still open when the one above it ends was cut off, and ends
with it as `cancelled`, which is not an error. An execution that pauses ends its spans, and gets new ones when it
goes on, because the process that continues it may be another one.
"""

from collections import OrderedDict
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct, json
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode

from quoral.core.error_records import ErrorRecord
from quoral.core.paths import ROOT, StepPath, arbiter_around, below, nearest, prefixes, split, split_revision
from quoral.flow.tools import ANSWER_TOOL
from quoral.journal import events
from quoral.models.exchange import ModelTurn, ToolCall, ToolResult
from quoral.results.stream import StreamEvent

_MAX_PARENTS = 10_000
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
"""Where Pydantic AI's name is not the semantic conventions' own."""
_PORTS = {"http": 80, "https": 443}


class _OpenSpan(Struct, eq=False):
    path: StepPath
    span: Span
    parent: "_OpenSpan | None"
    turn_at: float
    """When an agent's latest turn ended, which is when its tool calls start."""
    children: dict[StepPath, "_OpenSpan"] = {}
    losers_finish: bool = False
    tool_calls: dict[StepPath, ToolCall] = {}
    """The calls of an agent's latest turn that have no span yet. A call that gives the answer gets none."""


class Spans:
    def __init__(self, provider: trace.TracerProvider | None, *, include_content: bool) -> None:
        self._tracer = trace.get_tracer("quoral", tracer_provider=provider)
        self._include_content = include_content
        self._parents: OrderedDict[str, Span] = OrderedDict()
        self._executions: dict[str, _ExecutionSpans] = {}

    def nest_under_current_span(self, execution_id: str) -> None:
        if (span := trace.get_current_span()).get_span_context().is_valid:
            self._nest(execution_id, span)

    def record(self, item: StreamEvent) -> None:
        event = item.data
        spans = self._executions.get(item.execution_id)
        if spans is None:
            parent = self._parents.pop(item.execution_id, trace.INVALID_SPAN)
            spans = _ExecutionSpans(self._tracer, parent, item, include_content=self._include_content)
            self._executions[item.execution_id] = spans
        if isinstance(event, events.ExecutionStopped):
            self._executions.pop(item.execution_id).stop(event)
        elif isinstance(event, events.ChildStarted):
            self._nest(event.child_id, spans.parent_of_child(event.path))
        elif isinstance(event, events.PathEvent):
            spans.record(item, event)

    def _nest(self, execution_id: str, span: Span) -> None:
        self._parents[execution_id] = span
        if len(self._parents) > _MAX_PARENTS:
            self._parents.popitem(last=False)


class _ExecutionSpans:
    def __init__(self, tracer: trace.Tracer, parent: Span, first: StreamEvent, *, include_content: bool) -> None:
        self._tracer = tracer
        self._include_content = include_content
        self._open: dict[StepPath, _OpenSpan] = {}
        self._calls: dict[str, Span] = {}
        self._undos: dict[str, Span] = {}
        self._decided: set[StepPath] = set()
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": first.workflow,
            "quoral.execution.id": first.execution_id,
        }
        span = self._start(f"invoke_workflow {first.workflow}", parent, first.data.at, attributes)
        self._top = _OpenSpan(ROOT, span, None, first.data.at)

    def around(self, path: StepPath) -> _OpenSpan:
        return nearest(self._open, path) or self._top

    def parent_of_child(self, path: StepPath) -> Span:
        """The span that a child started at `path` nests under: that of its tool call, if it is a tool."""
        above = self.around(path)
        if call := nearest({each: each for each in above.tool_calls}, path):
            return self._enter_tool(above, call, above.tool_calls.pop(call)).span
        return above.span

    def stop(self, event: events.ExecutionStopped) -> None:
        cut_off = "cancelled" if event.status.has_ended else event.status.value
        for call in (*self._calls.values(), *self._undos.values()):
            self._end(call, event.at, cut_off)
        for place in list(self._open.values()):
            self._close(place.path, event.at, cut_off, cut_off=cut_off)
        _set(self._top.span, {"quoral.finish": event.finish})
        self._end(self._top.span, event.at, event.status.value, event.error if event.status == "failed" else None)

    def record(self, item: StreamEvent, event: events.PathEvent) -> None:
        match event:
            case events.StepStarted():
                self._enter_branch(item)
                self._start_step(event)
            case events.StepFinished():
                self._close(event.path, event.at, "finished")
            case events.StepFailed():
                self._end_tools(event.path, event.at, "failed", event.error)
                self._close(event.path, event.at, "failed", event.error)
            case events.LaunchStarted():
                self._enter_branch(item)
                self._decided.discard(event.path)
                self._enter_launch(item, event.path).span.set_attribute("quoral.launch.rule", event.rule)
                self._open[event.path].losers_finish = event.losers_finish
            case events.BranchStarted():
                self._enter_branch(item).span.set_attribute("quoral.branch.is_hedge", event.is_hedge)
            case events.BranchPaused():
                self._close(below(event.path, event.index), event.at, "paused", cut_off="paused")
            case events.BranchEnded():
                self._enter_branch(item)
                self._end_branch(event)
            case events.ArbiterChecked():
                self._end_arbiter(event)
            case events.JoinDecided():
                self._end_launch(item, event)
            case events.CallStarted():
                self._start_call(event)
            case events.CallEnded():
                self._end_call(event)
            case events.PartRecorded():
                self._note_part(event)
            case events.UndoStarted():
                self._start_undo(event)
            case events.UndoFinished() if event.key in self._undos:
                self._end(self._undos.pop(event.key), event.at, "finished")
            case events.UndoFailed() if event.key in self._undos:
                self._end(self._undos.pop(event.key), event.at, "failed", event.error)

    def _start_undo(self, event: events.UndoStarted) -> None:
        """Directly under the execution, because the span of its step has ended."""
        attributes = {"quoral.path": event.path, "quoral.step.attempt": event.attempt}
        self._undos[event.key] = self._start(f"undo {event.step}", self._top.span, event.at, attributes)

    def _note_part(self, event: events.PartRecorded) -> None:
        above, key = split(event.path)
        place = self.around(event.path)
        if event.kind == "turn":
            prefix = f"tool{key.removeprefix('turn')}"
            calls = enumerate(json.decode(bytes(event.data), type=ModelTurn).calls, 1)
            asked = ((number, call) for number, call in calls if call.name != ANSWER_TOOL)
            place.tool_calls = {below(above, f"{prefix}.{number}"): call for number, call in asked}
            place.turn_at = event.at
        if self._include_content:
            content = {"quoral.content": bytes(event.data).decode()}
            place.span.add_event(f"quoral.{event.kind}", content, _nanoseconds(event.at))
        if event.kind == "tool" and (result := json.decode(bytes(event.data), type=ToolResult)).name != ANSWER_TOOL:
            place.tool_calls.pop(above, None)
            span = self._enter_tool(place, above, result).span
            if result.is_error:
                span.set_attribute("error.type", "ToolError")
                span.set_status(StatusCode.ERROR)
            self._close(above, event.at, "failed" if result.is_error else "finished")

    def _enter_tool(self, agent: _OpenSpan, path: StepPath, call: ToolCall | ToolResult) -> _OpenSpan:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
        }
        return self._enter(path, f"execute_tool {call.name}", agent.turn_at, attributes)

    def _end_tools(self, path: StepPath, at: float, status: str, error: ErrorRecord | None = None) -> None:
        """End the calls that the agent at `path` has no result for."""
        if (agent := self._open.get(path)) is not None:
            while agent.tool_calls:
                self._close(self._enter_tool(agent, *agent.tool_calls.popitem()).path, at, status, error)

    def _start_step(self, event: events.StepStarted) -> None:
        self._close(event.path, event.at, "interrupted", cut_off="interrupted")
        name, attributes = f"{event.kind} {event.step}", dict[str, Any]({"quoral.step.attempt": event.attempt})
        attributes["quoral.step.revision"] = split_revision(event.path)[1] or None
        if event.kind == "agent":
            name = f"invoke_agent {event.step}"
            attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": event.step}
        self._enter(event.path, name, event.at, attributes)

    def _enter_launch(self, item: StreamEvent, path: StepPath) -> _OpenSpan:
        return self._enter(path, f"launch {split(path)[1]}", item.data.at, {"quoral.launch.join": item.join})

    def _enter_branch(self, item: StreamEvent) -> _OpenSpan:
        """The span of the event's branch. A continued execution opens it again, unless its launch is over."""
        if (branch := item.branch) is None:
            return self._top
        launch = split(branch.path)[0]
        if branch.path in self._open or not self._decided.isdisjoint(prefixes(launch)):
            return self.around(branch.path)
        self._enter_launch(item, launch)
        attributes = {
            "quoral.branch.index": branch.index,
            "quoral.branch.copy_number": branch.copy_number,
            "quoral.branch.item_index": branch.item_index,
        }
        return self._enter(branch.path, f"branch {branch.name}", item.data.at, attributes)

    def _end_branch(self, event: events.BranchEnded) -> None:
        path = below(event.path, event.index)
        attributes = {
            "quoral.branch.verdict": event.verdict and event.verdict.value,
            "quoral.branch.accepted_sequence": event.sequence,
            "quoral.branch.rejected_by": event.rejected_by or None,
            "quoral.branch.score": None if event.score is None else float(event.score),
            "quoral.branch.revisions": event.revisions or None,
        }
        if place := self._open.get(path):
            _set(place.span, attributes)
        self._close(path, event.at, event.status.value, event.error if event.status == "failed" else None)

    def _end_arbiter(self, event: events.ArbiterChecked) -> None:
        span = self._enter(event.path, f"arbiter {event.arbiter}", event.started_at, {}).span
        reason = event.reason if self._include_content else None
        _set(span, {"quoral.arbiter.is_accepted": event.is_accepted, "quoral.arbiter.reason": reason})
        self._close(event.path, event.at, "finished")

    def _end_launch(self, item: StreamEvent, event: events.JoinDecided) -> None:
        launch = self._enter_launch(item, event.path)
        _set(launch.span, {"quoral.launch.is_reached": event.is_reached, "quoral.launch.reason": event.reason})
        if launch.losers_finish:
            launch.children = {}
        else:
            self._decided.add(event.path)
        self._close(event.path, event.at, "finished" if event.is_reached else "failed", event.error)

    def _start_call(self, event: events.CallStarted) -> None:
        if (arbiter := arbiter_around(event.path)) and event.account.startswith("arbiter:"):
            self._enter(arbiter, f"arbiter {event.account.removeprefix('arbiter:')}", event.at, {})
        attributes, parent = call_attributes(event), self.around(event.path).span
        name = f"chat {attributes['gen_ai.request.model']}"
        self._calls[event.key] = self._start(name, parent, event.at, attributes, SpanKind.CLIENT)

    def _end_call(self, event: events.CallEnded) -> None:
        if (span := self._calls.pop(event.key, None)) is None:
            return
        usage = event.usage
        attributes = {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "quoral.usage.usd": None if usage.usd is None else float(usage.usd),
            "quoral.usage.is_estimated": usage.is_estimated,
        }
        _set(span, attributes)
        if event.outcome == "failed":
            span.set_attribute("error.type", "_OTHER")
            span.set_status(StatusCode.ERROR)
        self._end(span, event.at, event.outcome)

    def _enter(self, path: StepPath, name: str, at: float, attributes: dict[str, Any]) -> _OpenSpan:
        """The open span at `path`, started now if there is none."""
        if path not in self._open:
            parent = self.around(path)
            span = self._start(name, parent.span, at, {"quoral.path": path, **attributes})
            self._open[path] = parent.children[path] = _OpenSpan(path, span, parent, at)
        return self._open[path]

    def _close(
        self, path: StepPath, at: float, status: str, error: ErrorRecord | None = None, *, cut_off: str = "cancelled"
    ) -> None:
        if status != "finished":
            self._end_tools(path, at, cut_off)
        if (place := self._open.pop(path, None)) is None:
            return
        for child in list(place.children):
            self._close(child, at, cut_off, cut_off=cut_off)
        if place.parent is not None:
            place.parent.children.pop(path, None)
        self._end(place.span, at, status, error)

    def _start(
        self, name: str, parent: Span, at: float, attributes: dict[str, Any], kind: SpanKind = SpanKind.INTERNAL
    ) -> Span:
        context = trace.set_span_in_context(parent, Context())
        return self._tracer.start_span(name, context, kind, _known(attributes), start_time=_nanoseconds(at))

    def _end(self, span: Span, at: float, status: str, error: ErrorRecord | None = None) -> None:
        span.set_attribute("quoral.status", status)
        if error is not None:
            span.set_attribute("error.type", error.name)
            # A message may quote a prompt or an answer.
            span.set_status(StatusCode.ERROR, error.message if self._include_content else error.name)
        span.end(_nanoseconds(at))


def call_attributes(event: events.CallStarted) -> dict[str, str | int | None]:
    """`event.model` is `PROVIDER:NAME`, `NAME@ADDRESS` or a bare name. A name may hold a colon, as in `qwen3:8b`."""
    model, is_served, _ = event.model.partition("@http")
    prefix, has_prefix, rest = model.partition(":")
    # The conventions name the API that the client speaks, and `server.address` tells which server speaks it.
    provider = "openai" if is_served else event.provider or (prefix if has_prefix else None)
    address = urlsplit(event.address)
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider and _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": rest if has_prefix and not is_served else model,
        "server.address": address.hostname,
        "server.port": address.port or _PORTS.get(address.scheme),
        "quoral.call.account": event.account,
    }


def _set(span: Span, attributes: dict[str, Any]) -> None:
    span.set_attributes(_known(attributes))


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _nanoseconds(at: float) -> int:
    return round(at * 1e6) * 1000
