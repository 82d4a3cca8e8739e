import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from quoral import App, ModelArbiter, Question, StepFailedError, Telemetry, Workflow, start
from tests.journal.viewed import SCRIPT, Score, app_with, family, good, panel, single
from tests.support.model_server import ModelServer, Say


class Collector:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    def app(self, script=SCRIPT, **options):
        return app_with(script, observers=[Telemetry(tracer_provider=self.provider, **options)])

    def spans(self):
        """Each span with the names from the root down to it."""
        by_id = {span.context.span_id: span for span in self._exporter.get_finished_spans()}

        def place(span):
            name = "chat" if span.name.startswith("chat ") else span.name
            return name if span.parent is None else f"{place(by_id[span.parent.span_id])} > {name}"

        return [(place(span), span) for span in by_id.values()]


@pytest.fixture
def collector():
    return Collector()


async def test_spans_nest_under_the_callers_and_losers_are_cancelled_not_errors(collector):
    async with collector.app() as app:
        with collector.provider.get_tracer("test").start_as_current_span("request"):
            result = await app.execute(panel, "x")
    spans, launch = dict(collector.spans()), "request > invoke_workflow panel > launch parallel"
    call, branch = spans[f"{launch} > branch good > invoke_agent good > chat"], spans[f"{launch} > branch good"]

    assert len(spans) == 3 + 4 * 3 + 3
    assert {span.status.status_code for span in spans.values()} == {StatusCode.UNSET}
    assert {span.attributes["quoral.status"] for place, span in spans.items() if "slow" in place} == {"cancelled"}
    assert spans[f"{launch} > branch wild > arbiter in_range"].attributes["quoral.arbiter.is_accepted"] is False
    assert (call.attributes["gen_ai.operation.name"], call.attributes["gen_ai.usage.input_tokens"]) == ("chat", 100)
    assert (branch.start_time, branch.end_time - branch.start_time) == (int(result.started_at.timestamp()) * 10**9, 2e9)
    assert branch.attributes["quoral.branch.verdict"] == "counted"


async def test_children_and_model_arbiters_nest(collector):
    judge = ModelArbiter("judge", prompt="Judge.", criteria={good: "Any"})
    judged = Workflow("w", start(str).parallel(good).accepted_by(judge).join_quorum(min=1).finish(list[Score]))
    async with collector.app({**SCRIPT, judge: True}) as app:
        await app.execute(family, "x")
        await app.execute(judged, "x")
    calls = [place for place, _ in collector.spans() if place.endswith("chat")]

    child = "branch single > workflow single > invoke_workflow single > invoke_agent good > chat"
    assert calls.count(f"invoke_workflow family > launch parallel > {child}") == 2
    assert "invoke_workflow w > launch parallel > branch good > arbiter judge > chat" in calls


async def test_a_model_named_by_its_address_keeps_its_name(collector):
    observers = [Telemetry(tracer_provider=collector.provider)]
    async with (
        ModelServer(Say('{"score": 7}')) as server,
        App(store="memory", model=f"qwen3:8b@{server.url}", observers=observers) as app,
    ):
        await app.execute(single, "x")
    [call] = [span for place, span in collector.spans() if place.endswith("chat")]

    assert (call.name, call.attributes["gen_ai.request.model"]) == ("chat qwen3:8b", "qwen3:8b")
    assert "gen_ai.provider.name" not in call.attributes


async def test_a_failure_is_an_error_that_quotes_nothing(collector):
    async with collector.app({good: ValueError("a secret")}) as app:
        with pytest.raises(StepFailedError):
            await app.execute(single, "x")
    root = dict(collector.spans())["invoke_workflow single"]

    assert (root.status.status_code, root.attributes["error.type"]) == (StatusCode.ERROR, "StepFailedError")
    assert not any("secret" in span.to_json() for _, span in collector.spans())


async def test_a_pause_ends_the_spans_and_the_answer_starts_nested_ones(collector):
    workflow = Workflow("w", start(str).parallel(Question("ok", input=str, output=bool)).join().finish(list[bool]))
    async with collector.app() as app:
        paused = await app.execute(workflow, "x")
        await (await app.resume(paused.pauses[0].id, True)).result()

    branch = "invoke_workflow w > launch parallel > branch ok"
    assert [span.attributes["quoral.status"] for at, span in collector.spans() if at == branch] == [
        "paused",
        "finished",
    ]


@pytest.mark.parametrize("is_asked", [False, True])
async def test_no_prompt_answer_or_reason_is_exported_unless_asked(collector, is_asked):
    async with collector.app(**{"include_content": True} if is_asked else {}) as app:
        await app.execute(panel, "the input")
    exported = "".join(span.to_json() for _, span in collector.spans())

    assert [text in exported for text in ("the input", "secret instruction", "too high")] == [is_asked] * 3


def test_a_global_provider_is_used_by_itself_and_without_one_nothing_is_imported():
    program = """
import sys
from quoral import App, Workflow, start
app, workflow = App(store="memory"), Workflow("w", start(int).finish(int))
app.execute_sync(workflow, 1)
assert "opentelemetry" not in sys.modules
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
app.execute_sync(workflow, 1)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout

    assert printed.count('"name": "invoke_workflow w"') == 1
