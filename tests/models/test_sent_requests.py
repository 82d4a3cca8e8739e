"""The journal holds each request as it was sent, and answers it again without the provider or its key."""

import msgspec
import pydantic_ai
import pytest
from pydantic import BaseModel

from quoral import Agent, App, Budget, ConfigurationError, PydanticAgent, Workflow, start
from quoral.journal.repeats import whole
from quoral.testing import CallTool, ScriptedModel
from tests.support.model_server import KEY, Say


class Score(BaseModel):
    n: int


rate = Agent("rate", input=str, output=Score, instructions="Rate it.")


def one(step, output=Score):
    return Workflow("flow", start(str).to(step).finish(output))


def forget_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name)


async def test_the_record_holds_every_message_that_the_server_received(server):
    server.replies = [Say("no"), Say('{"n": 1}')]
    async with App(store="memory", model=f"local@{server.url}") as app:
        result = await app.execute(one(rate), "x" * 5000, budget=Budget(tokens=50_000))
    for seen, sent in zip(server.requests, result.trace[0].requests, strict=True):
        system = [message["content"] for message in seen.body["messages"] if message["role"] == "system"]
        others = [(message["role"], message["content"]) for message in seen.body["messages"][len(system) :]]
        assert "\n\n".join(system) == f"{sent.instructions}\n\n{sent.schema_message}"
        assert others == [(message.role, message.text) for message in sent.messages]
        assert (sent.max_tokens, sent.output_mode, sent.schema) == (seen.cap, "native", Score.model_json_schema())
    assert [message.is_repair for message in sent.messages] == [False, False, True]


async def test_the_record_holds_the_hint_of_a_repair_by_tool_and_no_key(server):
    def look() -> str:
        """Look."""
        return ""

    agent = Agent(
        "rate",
        input=str,
        output=Score,
        tools=[look],
        settings={"extra_headers": {"x-api-key": KEY, "x-gate": "open sesame"}},
    )
    server.replies = [Say("no"), Say('{"n": 1}')]
    async with App(store="memory", model="openai-chat:gpt-4o-mini") as app:
        result = await app.execute(one(agent), "q")
    sent = result.trace[0].requests[-1]
    assert (sent.output_mode, sent.tools[0]["name"]) == ("tool", "look")
    assert sent.messages[-1].text == server.requests[-1].body["messages"][-1]["content"]
    stored = msgspec.json.encode(result.events).decode()
    assert KEY not in stored
    assert "sesame" not in stored


@pytest.mark.parametrize("kind", ["history", "tools", "own agent"])
async def test_the_journal_grows_linearly_with_the_turns_of_a_conversation(kind):
    async def look() -> str:
        """Look."""
        return "r" * 2000

    async def size(turns):
        replies = [*[CallTool("look")] * turns, "done"]
        if kind == "history":
            looped = start(str).loop(Agent("chat", input=str, history=True), max_iterations=turns + 1)
            flow, replies = Workflow("flow", looped.finish(str)), "a" * 2000
        elif kind == "tools":
            flow = one(Agent("chat", input=str, tools=[look], max_turns=50), str)
        else:
            flow = one(PydanticAgent(pydantic_ai.Agent(name="chat", tools=[look]), max_calls=50), str)
        async with App(store="memory", model=ScriptedModel(default=replies)) as app:
            result = await app.execute(flow, "q")
        assert len(result.trace[-1].requests[-1].messages) == 2 * turns + 1
        return len(msgspec.json.encode(list(map(whole, result.events))))

    assert await size(24) < 2.2 * await size(12)


@pytest.mark.parametrize("is_own", [False, True])
async def test_a_run_that_is_all_reused_needs_no_key(server, wire, monkeypatch, tmp_path, is_own):
    async def look() -> str:
        """Look."""
        return "seen"

    agent = (
        pydantic_ai.Agent(name="a", tools=[look], instructions="Hi") if is_own else Agent("a", input=str, tools=[look])
    )
    flow, options = one(agent, str), {"store": f"sqlite:///{tmp_path / 'store.db'}", "model": wire}
    server.replies = [Say(calls=[("look", {})], signature="signed"), Say("done")]
    async with App(**options) as app:
        await app.execute(flow, "q", id="old")
    forget_keys(monkeypatch)
    async with App(**options) as app:
        result = await app.execute(flow, "q", reuse="old", budget=Budget(usd=1))
    assert (result.output, result.spend.reused_calls, len(server.requests)) == ("done", 2, 2)
    assert result.trace[0].requests[0].output_mode == "text"


async def test_a_miss_without_a_key_stops_the_run_instead_of_losing_a_vote(server, monkeypatch, tmp_path):
    def flow(second):
        jurors = Agent("a", input=str), Agent("b", input=str, instructions=second)
        return Workflow("flow", start(str).parallel(*jurors).join_quorum(min=1, max=2).finish(list[str]))

    options = {"store": f"sqlite:///{tmp_path / 'store.db'}", "model": "openai:gpt-4o-mini"}
    server.replies = Say("yes")
    async with App(**options) as app:
        await app.execute(flow("old"), "q", id="old")
    with monkeypatch.context() as keyless:
        forget_keys(keyless)
        async with App(**options) as app:
            with pytest.raises(ConfigurationError, match=r"b has no recorded answer to reuse.*OPENAI_API_KEY"):
                await app.execute(flow("new"), "q", id="new", reuse="old")
    async with App(**options) as app:
        result = await app.execute(flow("new"), "q", id="new")
    assert (result.output, result.spend.calls, result.spend.reused_calls) == (["yes", "yes"], 1, 1)
