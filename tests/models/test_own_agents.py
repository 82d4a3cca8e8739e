"""A user's own `pydantic_ai.Agent` as a step."""

from decimal import Decimal

import pydantic_ai
import pytest
from pydantic_ai import BinaryContent, ModelRetry, NativeOutput, RunContext, ToolOutput
from pydantic_ai.capabilities import ProcessEventStream

from quoral import App, Budget, ModelArbiter, PydanticAgent, Workflow, seconds, start
from quoral.core.errors import BudgetExceededError, ModelError
from quoral.testing import CallTool, Reply, ScriptedModel, VirtualClock
from tests.models.flows import SEVEN, Score, alone, app_for, calculator, run, scorer
from tests.support.model_server import MODELS, Say

ANSWER = Say(calls=[("final_result", {"score": 7})])


def own(model=None, **options):
    return pydantic_ai.Agent(model, **{"name": "own", "output_type": Score, "instructions": "Be mine.", **options})


def flow_of(agent):
    return Workflow("w", start(str).to(agent).finish(Score))


async def test_it_runs_unchanged_and_is_metered_on_every_wire(server, wire):
    agent = own(wire, deps_type=str)

    @agent.tool
    def whose(ctx: RunContext[str]) -> dict:
        return {"owner": ctx.deps}

    server.replies = [Say("busy", status=429), Say(calls=[("whose", {})]), ANSWER]
    result = await run(flow_of(agent), None, budget=Budget(usd=1), deps="acme-corp")
    assert result.output == Score(score=7)
    assert result.spend.by_account["own"].tokens == 60 and result.spend.usd > 0
    assert "acme-corp" in server.requests[-1].text
    assert server.requests[-1].cap is None or server.requests[-1].cap >= 16_384


async def test_it_is_cancelled_as_a_loser(server):
    async def reply(seen):
        await server.has_seen(2)
        return Say("words " * 20, cut="stall") if "Be mine" in seen.text else Say(SEVEN)

    server.replies = reply
    flow = start(str).parallel(own(), scorer()).join_quorum(min=1).finish(list[Score])
    async with App(store="memory", model=MODELS["chat"]) as app:
        result = await app.execute(Workflow("w", flow), "cv")
        await next(seen for seen in server.requests if "Be mine" in seen.text).closed.wait()
    assert result.spend.by_account["own"].is_estimated and result.spend.by_account["own"].usd > Decimal(0)


async def test_it_pauses_for_approval_and_goes_on_from_its_records(server, wire, tmp_path):
    agent, ran = own(wire), []

    @agent.tool_plain
    def draw() -> list:
        ran.append("draw")
        return ["chart", BinaryContent(b"\x89PNG\xff", media_type="image/png")]

    @agent.tool_plain
    def fussy() -> str:
        ran.append("fussy")
        raise ModelRetry("not like that")

    @agent.tool_plain(requires_approval=True)
    def pay(amount: int) -> str:
        ran.append("pay")
        return "paid-in-full"

    server.replies = [Say(calls=[("draw", {}), ("fussy", {})]), Say(calls=[("pay", {"amount": 3})]), ANSWER]
    workflow = flow_of(agent)
    options = {"store": f"sqlite:///{tmp_path}/q.db", "workflows": [workflow]}
    async with app_for(None, **options) as app:
        [pause] = (await app.execute(workflow, "cv")).pauses
    async with app_for(None, **options) as app:
        result = await (await app.resume(pause.id, True)).result()
    assert (result.output, sorted(ran), len(server.requests)) == (Score(score=7), ["draw", "fussy", "pay"], 3)
    assert all(word in server.requests[2].text for word in ("iVBOR/8=", "not like that", "paid-in-full"))


async def test_a_denied_call_does_not_run():
    agent = own()

    @agent.tool_plain(requires_approval=True)
    def pay() -> str:
        raise AssertionError("denied")

    model, workflow = ScriptedModel({"own": [CallTool("pay"), Score(score=1)]}), flow_of(agent)
    async with app_for(model, workflows=[workflow]) as app:
        [pause] = (await app.execute(workflow, "cv")).pauses
        await (await app.resume(pause.id, False)).result()
    assert model.requests[1].tool_results == ["A person denied this call."]


@pytest.mark.parametrize(
    ("output_type", "answer"),
    [
        (str, "text"),
        (int, 3),
        (Score, Score(score=1)),
        ([Score, str], "text"),
        ([int, Score], Score(score=1)),
        (ToolOutput(list[int]), [1]),
        (NativeOutput(Score), Score(score=1)),
    ],
)
async def test_a_script_answers_for_it_whatever_its_output(output_type, answer):
    agent = own("openai:gpt-6.1-terra", output_type=output_type, defer_model_check=True)
    model = ScriptedModel({"own": Reply(answer, delay=seconds(5))})
    result = await run(alone(PydanticAgent(agent, input=str)), model)
    assert (result.output, result.duration) == (answer, seconds(5))
    assert (model.requests[0].prompt, model.requests[0].instructions) == ("cv", "Be mine.")


async def test_when_its_own_retries_run_out_a_retry_asks_afresh():
    model = ScriptedModel({"own": [{"score": "x"}, {"score": "y"}, Score(score=1)]})
    workflow = flow_of(own(retries=1))
    async with app_for(model) as app:
        with pytest.raises(ModelError, match="retries"):
            await app.execute(workflow, "cv", id="x")
        assert (await app.execute(workflow, "cv", id="x", retry=True)).output == Score(score=1)


async def test_a_budget_stops_it():
    with pytest.raises(BudgetExceededError):
        await run(flow_of(own()), ScriptedModel(default={"score": "x"}), budget=Budget(calls=1))


async def test_its_own_stream_handler_still_gets_events():
    kinds = []

    async def handle(ctx, events):
        kinds.extend([event.event_kind async for event in events])

    await run(flow_of(own(capabilities=[ProcessEventStream(handle)])), ScriptedModel(default=Score(score=1)))
    assert "part_start" in kinds


async def test_its_mcp_server_is_opened_once_for_all_its_runs(tmp_path):
    agent = own(toolsets=[calculator(tmp_path / "log")])
    model = ScriptedModel(
        default=lambda r: Score(score=r.tool_results[0]) if r.tool_results else CallTool("add", a=1, b=2)
    )
    async with app_for(model) as app:
        for _ in range(2):
            assert (await app.execute(flow_of(agent), "cv")).output == Score(score=3)
    assert (tmp_path / "log").read_text().count("opened") == 1


async def test_bare_agents_are_judged_and_weighed_by_name():
    junior, senior = (pydantic_ai.Agent(name=name, output_type=Score) for name in ("junior", "senior"))
    judge = ModelArbiter("judge", prompt="Judge.", criteria={"junior": "Any", "senior": "Any"})
    launch = start(str).parallel(junior, senior).accepted_by(judge)
    workflow = Workflow("w", launch.join_vote(key=lambda answer: answer.score, weights={"senior": 2}).finish(Score))
    model = ScriptedModel({"junior": Score(score=1), "senior": Score(score=2), judge: True})
    assert (await run(workflow, model)).output == Score(score=2)


async def test_virtual_time_moves_while_a_renamed_async_tool_sleeps():
    clock = VirtualClock(autojump=True)

    async def wait() -> str:
        await clock.sleep(seconds(3600))
        return "waited"

    agent = own(toolsets=[pydantic_ai.FunctionToolset([wait]).prefixed("my")])
    async with app_for(ScriptedModel({"own": [CallTool("my_wait"), Score(score=7)]}), clock=clock) as app:
        assert (await app.execute(flow_of(agent), "cv")).output == Score(score=7)
