"""The agents that a user's own `pydantic_ai.Agent` runs in turn."""

import asyncio
import functools
import gc
import weakref
from dataclasses import dataclass
from types import ModuleType

import pydantic_ai
import pytest
from pydantic_ai import FunctionToolset, RunContext, UsageLimits
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.exceptions import ModelHTTPError

from quoral import Agent, App, Budget, BudgetExceededError, PydanticAgent, StepFailedError, Workflow, seconds, start
from quoral.core.errors import ModelError, ProviderAccessError, QuorumNotReachedError
from quoral.models.agents.nested_search import AgentSearch
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.models.flows import run
from tests.support.model_server import MODELS, Say

CHAT = MODELS["chat"]
CONSULT = Say(calls=[("consult", {})])


def helper(**options):
    return pydantic_ai.Agent(CHAT, name="helper", instructions="Help.", **options)


def boss(consult=None, **options):
    return pydantic_ai.Agent(CHAT, name="boss", tools=[consult] if consult else [], **options)


def flow(agent):
    return Workflow("w", start(str).to(agent).finish(str))


def advised(seen):
    return Say("advice") if "Help." in seen.text else Say("done") if "tool_call_id" in seen.text else CONSULT


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("budget", [None, Budget(usd=1)])
async def test_a_delegate_is_metered_once_under_its_own_name(server, shares, budget):
    inner, server.replies = helper(), advised

    async def consult(ctx: RunContext[None]) -> list[str]:
        runs = [inner.run("go", usage=ctx.usage if shares else None) for _ in range(3)]
        return [result.output for result in await asyncio.gather(*runs)]

    spend = (await run(flow(boss(consult)), None, budget=budget)).spend
    assert (spend.by_account["boss"].calls, spend.by_account["helper"].calls, len(server.requests)) == (2, 3, 5)
    assert spend.tokens == 5 * 30 and spend.by_account["helper"].usd > 0


@pytest.mark.parametrize("is_plain", [False, True])
async def test_a_budget_refuses_a_delegates_call_before_it_is_sent(server, is_plain):
    inner, server.replies = helper(), advised

    async def nine() -> list[str]:
        return [(await inner.run("go")).output for _ in range(9)]

    def consult() -> list[str]:
        return asyncio.run(nine())

    tool = pydantic_ai.Tool(consult if is_plain else nine, name="consult")
    with pytest.raises(BudgetExceededError) as caught:
        await run(flow(boss(tool)), None, budget=Budget(calls=3))
    assert len(server.requests) == caught.value.result.spend.calls == 3


async def test_a_delegate_keeps_its_own_usage_limits_and_is_unchanged_afterwards(server):
    inner, server.replies = helper(), advised

    async def consult() -> str:
        return (await inner.run("go", usage_limits=UsageLimits(total_tokens_limit=5))).output

    with pytest.raises(StepFailedError, match="total_tokens_limit"):
        await run(flow(boss(consult)), None)
    assert (await inner.run("go")).output == "advice"


async def test_agents_in_output_functions_history_processors_and_deeper_tools_are_metered(server):
    deepest = helper()

    async def consult() -> str:
        return (await deepest.run("go")).output

    middle = pydantic_ai.Agent(CHAT, name="middle", tools=[consult])

    async def hand_off(text: str) -> str:
        return (await middle.run(text)).output

    async def summarise(messages):
        await deepest.run("sum up")
        return messages

    server.replies = [Say("sum"), Say(calls=[("final_result", {"text": "t"})]), CONSULT, Say("advice"), Say("done")]
    result = await run(flow(boss(output_type=hand_off, capabilities=[ProcessHistory(summarise)])), None)
    calls = {name: each.calls for name, each in result.spend.by_account.items()}
    assert (result.output, calls) == ("done", {"boss": 1, "middle": 2, "helper": 2})


async def test_an_agent_that_calls_itself_is_metered_once_for_each_call(server):
    async def consult() -> str:
        return (await agent.run("Help.")).output

    agent, server.replies = boss(consult), advised
    assert (await run(flow(agent), None)).spend.calls == len(server.requests) == 3


async def test_a_script_stands_in_for_a_delegates_provider(server):
    inner = helper()

    async def consult() -> str:
        return (await inner.run("go")).output

    model = ScriptedModel({"boss": [CallTool("consult"), "done"], "helper": "advice"})
    assert (await run(flow(boss(consult)), model)).spend.calls == 3
    assert not server.requests


async def test_a_delegate_is_cancelled_with_its_step_and_charged(server):
    inner = helper()

    async def consult() -> str:
        return (await inner.run("go")).output

    server.replies = [CONSULT, Say("half", cut="stall")]
    async with App(store="memory") as app:
        handle = await app.start(flow(boss(consult)), "x")
        await server.has_seen(2)
        await app.cancel(handle.id)
        await server.requests[1].closed.wait()
        assert (await app.get(handle.id)).spend.by_account["helper"].usd > 0


@pytest.mark.parametrize("budget", [None, Budget(usd=1)])
async def test_an_agent_that_a_tool_builds_is_booked_from_the_usage_that_it_shares(server, budget):
    async def consult(ctx: RunContext[None]) -> list[str]:
        results = await asyncio.gather(*(helper().run("go", usage=ctx.usage) for _ in range(3)))
        return [result.output for result in results]

    server.replies = advised
    spend = (await run(flow(boss(consult)), None, budget=budget)).spend
    assert (spend.calls, spend.tokens) == (5, 150)
    assert len({call.usage.usd for call in spend.by_call}) == 1


async def test_such_an_agent_is_stopped_once_it_has_overspent(server):
    async def consult(ctx: RunContext[None]) -> list[str]:
        return [(await helper().run("go", usage=ctx.usage)).output for _ in range(20)]

    server.replies = advised
    with pytest.raises(BudgetExceededError) as caught:
        await run(flow(boss(consult)), None, budget=Budget(calls=3))
    assert len(server.requests) == caught.value.result.spend.calls <= 5


async def test_one_that_a_history_processor_builds_is_booked_too(server):
    async def summarise(ctx: RunContext[None], messages):
        await helper().run("sum up", usage=ctx.usage)
        return messages

    workflow, server.replies = flow(boss(capabilities=[ProcessHistory(summarise)])), Say("done")
    assert (await run(workflow, None)).spend.tokens == 60
    assert (await run(workflow, None, budget=Budget(usd=1))).spend.calls == 2


async def test_a_paused_turn_of_the_agent_itself_is_not_taken_for_another_agents(server):
    server.replies = [Say("half", finish="pause_turn"), Say("rest", input_tokens=33)]
    result = await run(flow(pydantic_ai.Agent(MODELS["anthropic"], name="boss")), None, budget=Budget(usd=1))
    assert (result.spend.calls, result.spend.tokens) == (2, 73)


@pytest.mark.parametrize("shares", [False, True])
async def test_an_agent_that_the_toolset_of_a_quoral_agent_runs_is_booked(server, shares):
    inner, server.replies = helper(), advised

    async def consult(ctx: RunContext[None]) -> str:
        return (await inner.run("go", usage=ctx.usage if shares else None)).output

    asker = Agent("asker", input=str, tools=[FunctionToolset([consult])])
    assert (await run(flow(asker), CHAT)).spend.calls == len(server.requests) == 3


async def test_one_that_shares_no_usage_is_booked_without_a_budget_and_refused_under_one(server):
    earlier = []

    async def consult() -> str:
        result = await helper().run("go", message_history=earlier)
        earlier[:] = result.all_messages()
        return result.output

    workflow, server.replies = flow(boss(consult)), advised
    with pytest.raises(StepFailedError, match=r"usage=ctx\.usage"):
        await run(workflow, None, budget=Budget(usd=1))
    assert len(server.requests) == 2
    assert [(await run(workflow, None)).spend.tokens for _ in range(2)] == [90, 90]


class Desk:
    def __init__(self):
        self.expert = pydantic_ai.Agent(CHAT, name="helper", instructions="Help.")
        self.agent = pydantic_ai.Agent(CHAT, name="boss", tools=[self.consult])

    async def consult(self) -> str:
        assert isinstance(self.expert, pydantic_ai.Agent)
        return (await self.expert.run("go")).output


async def test_a_budget_takes_agents_that_a_class_has_built(server):
    server.replies = advised
    assert (await run(flow(Desk().agent), None, budget=Budget(usd=1))).spend.calls == len(server.requests) == 3


@pytest.mark.parametrize("budget", [None, Budget(usd=1)])
@pytest.mark.parametrize("runs", [1, 2])
async def test_usage_that_a_tool_adds_by_hand_is_booked_once(server, budget, runs):
    async def consult(ctx: RunContext[None]) -> str:
        for _ in range(runs):
            ctx.usage.incr((await helper().run("go")).usage)
        return "asked"

    server.replies = advised
    spend = (await run(flow(boss(consult)), None, budget=budget)).spend
    assert (spend.calls, spend.tokens) == (2 + runs, 30 * len(server.requests))


@pytest.mark.parametrize("budget", [None, Budget(usd=1)])
async def test_an_execution_that_a_tool_begins_books_its_own_calls_once(server, budget):
    inner, spends, server.replies = flow(helper()), [], advised

    async def consult() -> str:
        spends.append((await app.execute(inner, "y")).spend)
        return "asked"

    async with App(store="memory") as app:
        spends.append((await app.execute(flow(boss(consult)), "x", budget=budget)).spend)
    assert [(spend.calls, spend.tokens) for spend in spends] == [(1, 30), (2, 60)]


async def test_a_tool_catches_the_providers_error_of_its_delegate(server):
    inner = helper()

    async def consult() -> str:
        try:
            return (await inner.run("go")).output
        except ModelHTTPError as error:
            return f"the expert gave {error.status_code}"

    server.replies = [CONSULT, Say(status=400), Say("done")]
    assert (await run(flow(boss(consult)), None)).output == "done"
    assert "the expert gave 400" in server.requests[-1].text


@pytest.mark.parametrize(("status", "kind"), [(400, ModelError), (401, ProviderAccessError)])
async def test_a_delegates_error_that_no_tool_catches_keeps_its_kind(server, status, kind):
    inner = helper()

    async def consult() -> str:
        return (await inner.run("go")).output

    server.replies = [CONSULT, Say(status=status)]
    with pytest.raises(kind, match=f"HTTP {status}"):
        await run(flow(boss(consult)), None)


@pytest.mark.parametrize("budget", [None, Budget(usd=1)])
async def test_a_worker_that_a_tool_starts_serves_later_executions_unless_it_would_pass_a_budget(
    server, caplog, budget
):
    inner, jobs, workers, server.replies = helper(), asyncio.Queue(), [], advised

    async def work():
        while True:
            (await jobs.get()).set_result(asyncio.create_task(inner.run("go")))

    async def consult() -> str:
        workers[:] = workers or [asyncio.create_task(work())]
        jobs.put_nowait(job := asyncio.get_running_loop().create_future())
        return (await (await job)).output

    workflow = flow(boss(consult))
    assert (await run(workflow, None, budget=budget)).spend.calls == 3
    if budget:
        with pytest.raises(StepFailedError, match=r"a budget cannot be kept.*Await its run in the tool"):
            await run(workflow, None, budget=budget)
    else:
        assert (await run(workflow, None)).output == "done"
        assert "helper calls a model without being metered" in caplog.text
    workers[0].cancel()


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
@pytest.mark.parametrize("calls", [2, 3])
async def test_a_steps_time_runs_while_its_calls_wait_for_the_budget_that_its_own_slow_call_holds(server, limit, calls):
    inner = helper(model_settings={"max_tokens": 1000})

    async def consult() -> list[str]:
        return [result.output for result in await asyncio.gather(*(inner.run("go") for _ in range(calls)))]

    agent = boss(consult, model_settings={"max_tokens": 100})
    step = PydanticAgent(agent, timeout=seconds(2) if limit == "timeout" else None)
    quorum = start(str).parallel(step).join_quorum(min=1, deadline=seconds(2 if limit == "deadline" else 9000))
    model = ScriptedModel({"boss": [CallTool("consult"), "done"], "helper": Reply("advice", delay=seconds(600))})
    with pytest.raises(QuorumNotReachedError, match=limit):
        await run(Workflow("w", quorum.finish(list[str])), model, budget=Budget(tokens=1900))
    assert len(model.requests) == 2


@dataclass(slots=True)
class Team:
    members: dict

    def pick(self):
        return self.members["a"]


def test_agents_are_found_wherever_the_code_names_them():
    agents = [pydantic_ai.Agent("test") for _ in range(5)]
    in_deps, in_module, in_default, in_partial, in_cached = agents
    module = ModuleType("desk")
    module.expert = in_module
    bound, cached = functools.partial(print, in_partial), functools.cache(lambda: in_cached)
    module.unused = pydantic_ai.Agent("test")

    def consult(ctx: RunContext[Team], other: object = in_default) -> object:
        return ctx.deps.pick(), module.expert, bound, cached

    search = AgentSearch(pydantic_ai.Agent("test", instructions=consult), Team({"a": in_deps}))
    assert {id(agent) for agent in search.agents} == set(map(id, agents))


async def test_an_app_does_not_keep_a_delegate_alive():
    def build():
        inner = pydantic_ai.Agent("test")

        async def consult() -> str:
            return (await inner.run("go")).output

        return weakref.ref(inner), flow(pydantic_ai.Agent("test", name="boss", tools=[consult]))

    async with App(store="memory") as app:
        timer = asyncio.get_running_loop().call_later(30, gc.collect)  # Cancelled timers stay in the heap behind it.
        reference, workflow = build()
        assert (await app.execute(workflow, "x")).spend.calls == 3
        del workflow
        await app.execute(build()[1], "x")
        gc.collect()
        timer.cancel()
        assert reference() is None
