"""`testing.replay` gives the recorded run again, and calls no model or tool."""

import asyncio
from contextlib import suppress
from datetime import date

import pydantic_ai
import pytest
from pydantic import BaseModel

from quoral import (
    Agent,
    App,
    Context,
    InputError,
    PydanticAgent,
    Question,
    QuoralError,
    Workflow,
    action,
    seconds,
    start,
    tool,
)
from quoral.testing import CallTool, ReplayError, Reply, ScriptedModel, VirtualClock, replay, replay_sync
from tests.forks.flows import Steps, ask, exchanges_seen, writer


@pytest.fixture
def record(export):
    async def run(flow, value=1, script=None, answers=()):
        model = ScriptedModel(script, default="text")
        async with App(store="memory", model=model, clock=VirtualClock(autojump=True)) as app:
            with suppress(QuoralError):
                result = await app.execute(flow, value, id="old")
                for answer in answers:
                    result = await (await app.resume(result.pauses[0].id, answer)).result()
            return await app.get("old"), await export(app, "old")

    return run


async def test_a_failure_comes_again_and_a_fix_passes(record):
    steps = Steps()
    child = Workflow(
        "child", start(int).to(Agent("named", input=int, model="openai:gpt-6.1-terra")).to(ask).finish(int)
    )
    flow = Workflow("flow", start(int).to(child).to(steps.shaky).finish(int))
    steps.is_broken = True
    old, path = await record(flow, answers=[7])
    assert str((await replay(flow, path)).error) == str(old.error) == "shaky failed: ValueError: broken"
    steps.is_broken = False
    fixed = await asyncio.to_thread(replay_sync, flow, str(path))
    assert (fixed.output, fixed.spend.calls, fixed.spend.reused_calls) == (8, 0, 1)


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_a_changed_request_is_an_error_that_shows_the_difference(record, placement):
    def flow(instructions):
        child = Workflow("child", start(int).to(Agent("writer", instructions=instructions, input=int)).finish(str))
        return Workflow("flow", start(int).to(child, placement=placement).finish(str))

    _, path = await record(flow("Be brief."))
    with pytest.raises(ReplayError, match=r"-instructions: Be brief\.\n\+instructions: Be kind\."):
        await replay(flow("Be kind."), path)


async def test_a_new_request_a_changed_question_and_another_workflow_are_refused(record):
    _, path = await record(Workflow("flow", start(int).to(ask).finish(int)), answers=[2])
    with pytest.raises(ReplayError, match="writer sends a new request"):
        await replay(Workflow("flow", start(int).to(ask).to(writer).finish(str)), path)
    with pytest.raises(ReplayError, match=r"another question than it did:[\s\S]*-1\n\+2"):
        await replay(Workflow("flow", start(int).to(Steps().a).to(ask).finish(int)), path)
    with pytest.raises(InputError, match="an export of flow, not of other"):
        await replay(Workflow("other", start(int).to(ask).finish(int)), path)


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("ending", ["answers", "raises", "waits"])
async def test_tools_give_their_recorded_results_and_never_run(record, is_own, ending):
    paid = []

    def pay(dollars: int) -> str:
        paid.append(dollars)
        if ending == "raises":
            raise ValueError("no funds")
        return f"receipt {len(paid)}"

    if is_own:
        own = pydantic_ai.Agent(tools=[pydantic_ai.Tool(pay, requires_approval=True)])
        payer = PydanticAgent(own, name="payer", input=int)
    else:
        payer = Agent("payer", input=int, tools=[tool(pay, needs_approval=True)])
    flow = Workflow("flow", start(int).to(payer).finish(str))
    old, path = await record(flow, 1, {"payer": [CallTool("pay", dollars=5), "paid"]}, [True] * (ending != "waits"))
    paid.clear()
    result = await replay(flow, path)
    assert (result.status, str(result.error), paid) == (old.status, str(old.error), [])
    assert old.status == {"answers": "finished", "raises": "failed", "waits": "paused"}[ending]


async def test_steps_end_in_the_recorded_order_however_long_they_take_now(record):
    delays = {"slow": 2, "quick": 1, "lost": 9}

    def timed(name):
        @action(name=name)
        async def run(value: int, context: Context) -> str:
            await (context.clock.sleep(seconds(delays[name])) if delays else asyncio.sleep(0.02 * (name == "quick")))
            return name

        return run

    @action
    def listed(texts: list[str]) -> list[str]:
        return texts

    launch = start(int).parallel(*map(timed, ("lost", "slow", "quick")), writer, Agent("late", input=int))
    flow = Workflow("flow", launch.join_quorum(min=3, deadline=seconds(30)).to(listed).finish(list[str]))
    script = {"writer": Reply("text", delay=seconds(1.5)), "late": Reply("late", delay=seconds(8))}
    old, path = await record(flow, 1, script)
    delays.clear()
    result = await replay(flow, path)
    order = [[branch.accepted_sequence for branch in each.launches[0].branches] for each in (old, result)]
    assert result.output == old.output and order[0] == order[1] and order[0][2] < order[0][3] < order[0][1]


async def test_deadlines_and_model_errors_come_again(record):
    agents = [Agent(name, input=int) for name in ("good", "late", "refused")]
    flow = Workflow(
        "flow", start(int).parallel(*agents).join_quorum(min=1, max=3, deadline=seconds(5)).finish(list[str])
    )
    old, path = await record(flow, 1, {"late": Reply("late", delay=seconds(8)), "refused": Reply(status=400)})
    outcomes = [
        [(branch.status, str(branch.error)) for branch in each.launches[0].branches]
        for each in (old, await replay(flow, path))
    ]
    assert outcomes[0] == outcomes[1] and [status for status, _ in outcomes[0]] == ["finished", "cancelled", "skipped"]


async def test_values_come_back_exactly(record):
    class Parcel(BaseModel):
        facts: dict[str, object]

    flow = Workflow("flow", start(Parcel).to(Question("check", input=Parcel, output=Parcel)).finish(Parcel))
    parcel = Parcel(facts={"day": date(2027, 1, 2), "pair": (1, 2**70), "text": "\x1b\u202e"})
    _, path = await record(flow, parcel, answers=[parcel])
    assert (await replay(flow, path)).output == parcel


async def test_a_thread_and_a_fork_replay_from_their_own_export(export):
    flow = exchanges_seen("Be brief.")
    async with App(store="memory", model=ScriptedModel(default=["one", "two", "three"])) as app:
        for id in ("first", "old", "last"):
            await app.execute(flow, id, id=id, thread="chat")
        await (await app.fork(flow, "old", from_step="chat", new_id="new")).result()
        paths = [await export(app, id) for id in ("old", "new")]
    assert [(await replay(flow, path)).output for path in paths] == ["two", "two"]


async def test_a_question_that_expired_expires_again_and_an_open_one_stays_open(export):
    flow = Workflow("flow", start(int).to(Question("ask", input=int, output=int, expires=seconds(60))).finish(int))
    async with App(store="memory", clock=(clock := VirtualClock())) as app:
        await app.execute(flow, 1, id="old")
        assert (await replay(flow, await export(app, "old"))).status == "paused"
        await clock.advance(seconds(61))
        with pytest.raises(QuoralError) as raised:
            await app.execute(flow, 1, id="old")
        assert str((await replay(flow, await export(app, "old"))).error) == str(raised.value)
