import asyncio
import json
from functools import partial
from typing import Annotated

import pytest
from fastmcp.client.transports import StdioTransport
from pydantic import Field
from pydantic_ai import FunctionToolset
from pydantic_ai.mcp import MCPToolset

from quoral import Context, Denial, File, Question, ToolError, Workflow, seconds, start, tool
from quoral.core.errors import InvalidOutputError, ModelError, StepFailedError
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.models.flows import Score, alone, app_for, calculator, run, scorer


def calling(*calls):
    """A reply that makes `calls`, and then answers with their results."""
    return lambda request: " | ".join(request.tool_results) if request.tool_results else Reply(calls=calls)


def worker(*tools, name="worker", **options):
    return scorer(name, output=str, tools=tools, **options)


async def test_a_function_gets_validated_arguments_its_defaults_and_the_context():
    def search(base: str, score: Score, ctx: Context, limit: Annotated[int, Field(gt=0)] = 5) -> dict:
        return {"base": base, "score": score.score, "limit": limit, "deps": ctx.deps}

    model = ScriptedModel(default=calling(CallTool("search", score={"score": 2})))
    result = await run(alone(worker(partial(search, "docs"))), model, deps="db")
    assert json.loads(result.output) == {"base": "docs", "score": 2, "limit": 5, "deps": "db"}


async def test_the_calls_of_one_turn_run_side_by_side_each_with_its_own_key():
    async def wait(count: int, ctx: Context) -> str:
        await ctx.clock.sleep(seconds(count))
        return f"{count} {ctx.idempotency_key}"

    model = ScriptedModel(default=calling(CallTool("wait", count=3), CallTool("wait", count=2)))
    result = await run(alone(worker(wait)), model)
    (first, first_key), (second, second_key) = map(str.split, result.output.split(" | "))
    assert (first, second, result.duration) == ("3", "2", seconds(3))
    assert first_key != second_key


async def test_the_models_mistakes_and_tool_errors_go_back_to_the_model():
    def find(id: int) -> str:
        raise ToolError(f"no record {id}")

    model = ScriptedModel(default=calling(CallTool("find", id=4), CallTool("find", name="x"), CallTool("lost")))
    told, invalid, unknown = (await run(alone(worker(find)), model)).output.split(" | ")
    assert told == "no record 4"
    assert "id: Field required" in invalid and "The tools are: find" in unknown


async def test_a_failing_tool_fails_the_step_and_its_siblings_result_is_kept():
    ran = []

    async def work(name: str, ctx: Context) -> str:
        ran.append(name)
        if ran == ["bad"]:
            raise OSError("disk")
        await ctx.clock.sleep(seconds(1))
        return name

    workflow = alone(worker(work))
    model = ScriptedModel(default=calling(CallTool("work", name="bad"), CallTool("work", name="good")))
    async with app_for(model) as app:
        with pytest.raises(StepFailedError, match="disk"):
            await app.execute(workflow, "cv", id="x")
        assert (await app.execute(workflow, "cv", id="x", retry=True)).output == "bad | good"
    assert (ran, len(model.requests)) == (["bad", "good", "bad"], 2)


async def test_the_loop_is_bounded_and_the_last_calls_are_not_run():
    ran = []

    def again() -> None:
        ran.append(1)

    model = ScriptedModel(default=CallTool("again"))
    with pytest.raises(ModelError, match="max_turns=3"):
        await run(alone(worker(again, max_turns=3)), model)
    assert (len(model.requests), len(ran)) == (3, 2)


async def test_a_tool_can_return_a_file_but_not_a_value_without_a_json_form():
    def draw() -> list:
        return [File(b"x", "image/png", "a.png")]

    def leak() -> object:
        return object()

    model = ScriptedModel(default=calling(CallTool("draw")))
    assert (await run(alone(worker(draw)), model)).output == '["[attachment 1: a.png]"]'
    assert model.requests[1].files[0].data == b"x"
    with pytest.raises(InvalidOutputError, match="the tool 'leak'"):
        await run(alone(worker(leak)), ScriptedModel(default=calling(CallTool("leak"))))


async def test_approval_pauses_only_its_branch_and_nothing_runs_twice_after_a_restart(tmp_path):
    paid = []

    def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    payer = worker(tool(pay, needs_approval=lambda request: request.arguments["amount"] > 10), name="payer")
    workflow = Workflow("w", start(str).parallel(payer, worker(name="other")).join().finish(list[str]))
    model = ScriptedModel({payer: calling(*(CallTool("pay", amount=n) for n in (5, 50, 500, 5000))), "other": "free"})
    options = {"store": f"sqlite:///{tmp_path}/q.db", "workflows": [workflow]}
    async with app_for(model, **options) as app:
        result = await app.execute(workflow, "cv")
    assert [branch.status for branch in result.launches[0].branches] == ["paused", "finished"]
    assert paid == [5]
    for pause, answer in zip(result.pauses, [True, False, Denial("too much")], strict=True):
        async with app_for(model, **options) as app:
            last = await (await app.resume(pause.id, answer)).result()
    denied = "A person denied this call"
    assert last.output == [f"paid 5 | paid 50 | {denied}. | {denied}: too much", "free"]
    assert (paid, len(model.requests)) == ([5, 50], 3)


async def test_a_workflow_is_a_tool_and_may_pause_without_paying_twice():
    confirm = Question("confirm", input=Score, output=int)
    child = Workflow("ask someone", start(Score).to(scorer("inner", input=Score)).to(confirm).finish(int))
    workflow = alone(worker(child))
    model = ScriptedModel({"worker": calling(CallTool("ask_someone", score=1)), "inner": Score(score=2)})
    async with app_for(model, workflows=[workflow]) as app:
        [pause] = (await app.execute(workflow, "cv")).pauses
        result = await (await app.resume(pause.id, 42)).result()
    assert (result.output, result.spend.calls, len(model.requests)) == ("42", 3, 3)


async def test_a_shared_mcp_session_outlives_the_branch_that_opened_it_and_closes_once(tmp_path):
    log = tmp_path / "log"
    server = calculator(log)
    early, late = worker(server, name="early"), worker(server, name="late")

    def slowly(request):
        calls = [CallTool("add", a=2, b=3), CallTool("divide", a=1, b=0)]
        return " | ".join(request.tool_results) if request.tool_results else Reply(calls=calls, delay=seconds(9))

    model = ScriptedModel({early: calling(CallTool("add", a=1, b=1)), late: slowly})
    result = await run(Workflow("w", start(str).parallel(early, late).join().finish(list[str])), model)
    assert result.output[0] == "2" and result.output[1].startswith("5 | Error")
    assert [line.split()[0] for line in log.read_text().splitlines()] == ["opened", "closed"]


async def test_an_mcp_server_that_died_is_started_again_for_the_next_step(tmp_path):
    workflow = alone(worker(calculator(tmp_path / "log")))
    model = ScriptedModel({"worker": [CallTool("crash"), "survived", *[calling(CallTool("add", a=1, b=2))] * 2]})
    async with app_for(model) as app:
        await app.execute(workflow, "cv")
        assert (await app.execute(workflow, "cv")).output == "3"


async def test_an_mcp_server_that_does_not_start_gives_a_clear_error(tmp_path):
    broken = MCPToolset(StdioTransport(str(tmp_path / "missing"), []))
    with pytest.raises(StepFailedError, match="cannot be opened"):
        await run(alone(worker(broken)), ScriptedModel())


@pytest.mark.parametrize(
    "guarded",
    [
        lambda ping: tool(FunctionToolset([ping]), needs_approval=True),
        lambda ping: FunctionToolset([ping], requires_approval=True),
        lambda ping: FunctionToolset([ping]).approval_required(),
    ],
)
async def test_a_toolsets_call_for_approval_is_honoured_however_it_is_written(guarded):
    ran = []

    async def ping() -> str:
        ran.append(1)
        return "pong"

    workflow = alone(worker(guarded(ping)))
    async with app_for(ScriptedModel(default=calling(CallTool("ping"))), workflows=[workflow]) as app:
        [pause] = (await app.execute(workflow, "cv")).pauses
        assert not ran
        assert (await (await app.resume(pause.id, True)).result()).output == "pong"


async def test_a_losing_branchs_tools_are_cancelled():
    stopped = []

    async def hang() -> str:
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(1)

    flow = start(str).parallel(worker(hang), worker(name="quick")).join_quorum(min=1).finish(list[str])
    model = ScriptedModel({"worker": calling(*[CallTool("hang")] * 2), "quick": Reply("won", delay=seconds(1))})
    assert (await run(Workflow("w", flow), model)).output == ["won"]
    assert stopped == [1, 1]


async def test_a_sequential_tool_runs_alone_and_in_its_place():
    log = []

    async def read(name: str) -> str:
        log.append(f"+{name}")
        await asyncio.sleep(0)
        log.append(f"-{name}")
        return name

    toolset = FunctionToolset([read])
    toolset.add_function(read, name="write", sequential=True)
    kinds = {"a": "read", "b": "read", "c": "write", "d": "write", "e": "read"}
    calls = [CallTool(kind, name=name) for name, kind in kinds.items()]
    assert (await run(alone(worker(toolset)), ScriptedModel(default=calling(*calls)))).output == "a | b | c | d | e"
    assert log == ["+a", "+b", "-a", "-b", "+c", "-c", "+d", "-d", "+e", "-e"]


async def test_the_calls_after_a_sequential_one_wait_for_its_approval():
    ran = []

    async def note(text: str) -> str:
        ran.append(text)
        return text

    toolset = FunctionToolset([note])
    toolset.add_function(note, name="write", sequential=True, requires_approval=True)
    workflow = alone(worker(toolset))
    model = ScriptedModel(default=calling(CallTool("write", text="first"), CallTool("note", text="second")))
    async with app_for(model, workflows=[workflow]) as app:
        [pause] = (await app.execute(workflow, "cv")).pauses
        assert not ran
        await (await app.resume(pause.id, True)).result()
    assert ran == ["first", "second"]
