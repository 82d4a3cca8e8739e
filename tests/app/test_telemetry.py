import subprocess
import sys
from contextlib import suppress

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes.gen_ai_attributes import GenAiProviderNameValues
from opentelemetry.trace import StatusCode

from quoral import Agent, App, ModelArbiter, Question, StepFailedError, Telemetry, ToolError, Workflow, start, tool
from quoral.app.spans import call_attributes
from quoral.core.money import Usage
from quoral.journal.events import CallStarted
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
    assert call.attributes["gen_ai.provider.name"] == "openai"
    assert f"{call.attributes['server.address']}:{call.attributes['server.port']}" == server.host


@pytest.mark.parametrize(
    ("model", "provider", "expected"),
    [
        ("openai-chat:m", "openai", "openai"),
        ("azure:m", "azure", "azure.ai.openai"),
        ("bedrock:m", "bedrock", "aws.bedrock"),
        ("google:m", "google", "gcp.gemini"),
        ("google-cloud:m", "google-cloud", "gcp.vertex_ai"),
        ("mistral:m", "mistral", "mistral_ai"),
        ("xai:m", "xai", "x_ai"),
    ],
)
def test_a_provider_has_its_name_in_the_semantic_conventions(model, provider, expected):
    attributes = call_attributes(
        CallStarted(
            0,
            "a",
            key="key",
            account="a",
            model=model,
            estimate=Usage(),
            provider=provider,
            address="https://models.test/v1",
        )
    )

    assert attributes["gen_ai.provider.name"] == expected and expected in {
        each.value for each in GenAiProviderNameValues
    }
    assert [attributes[name] for name in ("gen_ai.request.model", "server.address", "server.port")] == [
        "m",
        "models.test",
        443,
    ]


async def traced(collector, tools, *replies, **options):
    """The spans of an agent that gets these replies, by their place below it."""
    agent = Agent("a", input=str, tools=tools, **options)
    observers = [Telemetry(tracer_provider=collector.provider)]
    async with (
        ModelServer(list(replies)) as server,
        App(store="memory", model=f"m@{server.url}", observers=observers) as app,
    ):
        with suppress(StepFailedError):
            await app.execute(Workflow("w", start(str).to(agent).finish(agent.output)), "x")
    return {place.removeprefix("invoke_workflow w > invoke_agent a > "): span for place, span in collector.spans()}


async def test_each_tool_call_has_a_span_that_quotes_nothing_and_the_answer_has_none(collector):
    def find(name: str) -> str:
        return "a secret result"

    def refuse() -> str:
        raise ToolError("a secret reason")

    calls = [("find", {"name": "a secret argument"}), ("refuse", {}), ("child", {"input": 1})]
    child = Workflow("child", start(int).finish(int))
    replies = Say(calls=calls, call_ids=("c1", "c2", "c3")), Say(calls=[("final_answer", {"score": 7})])
    spans = await traced(collector, [find, refuse, tool(child, description="Echo.")], *replies, output=Score)
    found = spans["execute_tool find"]

    assert sorted(place for place in spans if "execute_tool" in place) == [
        "execute_tool child",
        "execute_tool child > invoke_workflow child",
        "execute_tool find",
        "execute_tool refuse",
    ]
    assert (found.attributes["gen_ai.tool.name"], found.attributes["gen_ai.tool.call.id"]) == ("find", "c1")
    assert found.start_time < found.end_time and found.status.status_code is StatusCode.UNSET
    assert spans["execute_tool refuse"].status.status_code is StatusCode.ERROR
    assert not any("secret" in span.to_json() for span in spans.values())


@pytest.mark.parametrize(("needs_approval", "status"), [(False, "failed"), (True, "paused")])
async def test_a_tool_call_without_a_result_says_why(collector, needs_approval, status):
    def crash() -> str:
        raise KeyError("gone")

    spans = await traced(collector, [tool(crash, needs_approval=needs_approval)], Say(calls=[("crash", {})]))

    assert spans["execute_tool crash"].attributes["quoral.status"] == status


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
