import asyncio
import json
from decimal import Decimal

import pytest

from quoral import App, Budget, Price, ProviderLimits, ThisWorkflow, Workflow, minutes, seconds, start
from quoral.core.errors import BudgetExceededError, QuorumNotReachedError, StepFailedError
from quoral.journal.events import DeadlineStopped
from quoral.testing import CallTool, Reply, ScriptedModel, VirtualClock
from tests.models.flows import SEVEN, Score, alone, app_for, fan_out, run, scorer
from tests.support.model_server import MODELS, Say

DIME_FOR_100 = Price(input=0, output=1000)
ONE = Score(score=1)


async def test_twenty_calls_of_up_to_ten_cents_never_pass_one_dollar_and_a_larger_budget_continues():
    model = ScriptedModel(default=Reply(ONE, output_tokens=100), delay=seconds(1), price=DIME_FOR_100)
    workflow, items = fan_out(scorer(settings={"max_tokens": 100})), ["x"] * 20
    async with app_for(model) as app:
        with pytest.raises(BudgetExceededError, match="Retry with a larger budget") as caught:
            await app.execute(workflow, items, id="x", budget=Budget(usd=1))
        failed = caught.value.result
        assert failed.spend.usd == 1
        assert sum(branch.status == "finished" for branch in failed.launches[0].branches) == 10
        result = await app.execute(workflow, items, id="x", budget=Budget(usd=2), retry=True)
    assert (len(result.output), result.spend.usd, len(model.requests)) == (20, 2, 20)


async def test_a_call_waits_for_open_reservations_rather_than_fail():
    model = ScriptedModel(default=Reply(ONE, output_tokens=10), delay=seconds(1), price=DIME_FOR_100)
    result = await run(fan_out(scorer(settings={"max_tokens": 100})), model, ["x"] * 50, budget=Budget(usd=1))
    assert (len(result.output), result.spend.usd) == (50, Decimal("0.5"))


@pytest.mark.parametrize("budget", [Budget(usd="0.01"), Budget(tokens=2000), Budget(usd=1000)])
async def test_the_default_cap_is_finite_and_lets_a_panel_run_side_by_side(budget):
    model = ScriptedModel(default=ONE, delay=seconds(1))
    result = await run(fan_out(scorer()), model, ["x"] * 3, budget=budget)
    assert result.duration == seconds(1)
    assert all(256 <= request.max_tokens <= 128_000 for request in model.requests)


async def test_a_budget_smaller_than_the_default_cap_still_buys_an_answer():
    model = ScriptedModel(default=ONE)
    assert (await run(alone(scorer()), model, budget=Budget(tokens=250))).output == ONE
    assert model.requests[0].max_tokens < 250


async def test_an_answer_cut_by_the_budgets_cap_is_a_budget_error_and_is_asked_again_with_more():
    model = ScriptedModel(default=Reply("word " * 400))
    workflow = alone(scorer(output=str, on_error=lambda error: "substitute"))
    async with app_for(model) as app:
        with pytest.raises(BudgetExceededError, match="cut short") as caught:
            await app.execute(workflow, "cv", id="x", budget=Budget(tokens=300))
        assert caught.value.result.spend.tokens <= 300
        result = await app.execute(workflow, "cv", id="x", budget=Budget(tokens=50_000), retry=True)
    assert result.output == "word " * 400


async def test_a_cut_answer_is_not_asked_for_again_with_no_more_room_than_before():
    model = ScriptedModel(default=Reply(ONE, output_tokens=6000), price=DIME_FOR_100)
    with pytest.raises(BudgetExceededError, match="cut short at 256 tokens") as caught:
        await run(alone(scorer()), model, budget=Budget(usd="0.4"))
    assert (len(model.requests), caught.value.result.spend.usd) == (1, Decimal("0.256"))


async def test_a_budget_in_calls_ignores_turned_away_attempts_and_sets_no_cap():
    model = ScriptedModel({"scorer": [Reply(status=429), Reply(status=503), ONE, ONE]})
    assert len((await run(fan_out(scorer()), model, ["x"] * 2, budget=Budget(calls=2))).output) == 2
    assert {request.max_tokens for request in model.requests} == {None}
    with pytest.raises(BudgetExceededError, match="2 calls is used up"):
        await run(fan_out(scorer()), ScriptedModel(default=ONE), ["x"] * 3, budget=Budget(calls=2))


async def test_two_copies_have_separate_histories_and_separate_charges():
    def reply(request):
        return Reply(ONE, input_tokens=10, output_tokens={1: 40, 2: 20}[request.step.copy_number])

    model = ScriptedModel(default=reply)
    flow = start(str).parallel(scorer(history=True).times(2)).join().finish(list[Score])
    result = await run(Workflow("w", flow), model)
    assert [branch.spend.tokens for branch in result.launches[0].branches] == [50, 30]
    assert [len(request.messages) for request in model.requests] == [1, 1]


async def test_a_childs_own_budget_binds_within_its_parents():
    child = Workflow("child", start(list[str]).for_each(scorer()).join().finish(list[Score]), budget=Budget(calls=2))
    parent = Workflow("parent", start(list[str]).to(child).finish(list[Score]))
    model = ScriptedModel(default=ONE)
    with pytest.raises(BudgetExceededError):
        await run(parent, model, ["x"] * 5, budget=Budget(calls=100))
    assert len(model.requests) == 2


def delegate_to_five(request):
    is_leaf = request.tool_results or not request.tools
    return "done" if is_leaf else Reply(calls=[CallTool("delegate", input="part")] * 5)


async def test_depth_and_budget_hold_when_every_agent_delegates_to_five_more():
    workflow = Workflow("tree", start(str).to(scorer(output=str, tools=[ThisWorkflow])).finish(str), max_depth=3)
    model = ScriptedModel(default=delegate_to_five, delay=seconds(1))
    assert (await run(workflow, model)).spend.calls == 2 + 5 * 2 + 25
    assert len({(request.instructions, request.tools) for request in model.requests}) == 2
    model = ScriptedModel(default=delegate_to_five, delay=seconds(1))
    with pytest.raises(BudgetExceededError):
        await run(workflow, model, budget=Budget(calls=12))
    assert len(model.requests) <= 12


async def test_spend_stays_in_budget_against_a_provider_that_bills_all_it_can(server, wire):
    billed = []

    def greedy(seen):
        say = Say(SEVEN, input_tokens=len(json.dumps(seen.body, ensure_ascii=False).encode()), output_tokens=seen.cap)
        billed.append(say.input_tokens + say.output_tokens)
        return say

    server.replies = greedy
    with pytest.raises(BudgetExceededError) as caught:
        await run(fan_out(scorer()), wire, ["語" * 500] * 30, budget=Budget(tokens=30_000))
    assert 20_000 < sum(billed) == caught.value.result.spend.tokens <= 30_000


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens", "n"])
async def test_a_raw_field_that_would_defeat_the_output_cap_is_refused_under_a_budget(server, field):
    server.replies = Say(SEVEN)
    workflow = alone(scorer(settings={"extra_body": {field: 9000}}))
    with pytest.raises(StepFailedError, match=f"extra_body sets '{field}'"):
        await run(workflow, MODELS["chat"], budget=Budget(tokens=5000))
    assert not server.requests
    assert (await run(workflow, MODELS["chat"])).output == Score(score=7)


async def test_an_interrupted_call_stays_charged_after_a_restart(tmp_path):
    sent = asyncio.Event()

    async def hang(request):
        sent.set()
        await asyncio.Event().wait()

    store, workflow = f"sqlite:///{tmp_path}/q.db", alone(scorer(timeout=minutes(1)))
    async with App(store=store, model=ScriptedModel(default=hang)) as app:
        await app.start(workflow, "cv", id="x", budget=Budget(calls=1))
        await sent.wait()
    async with App(store=store, model=ScriptedModel(default=ONE)) as app:
        with pytest.raises(BudgetExceededError) as caught:
            await app.execute(workflow, "cv", id="x")
    assert caught.value.result.spend.is_estimated and caught.value.result.spend.usd > 0


async def test_two_apps_on_one_store_share_a_trees_budget(tmp_path):
    child = Workflow("child", start(str).to(scorer(settings={"max_tokens": 100})).finish(Score))
    tree = Workflow("tree", start(list[str]).for_each(child, placement="any_instance").join().finish(list[Score]))
    model = ScriptedModel(default=Reply(ONE, output_tokens=100), price=DIME_FOR_100)
    options = {"store": f"sqlite:///{tmp_path}/q.db", "model": model, "workflows": [tree, child]}
    stop = asyncio.Event()
    async with App(**options) as first, App(**options) as second:
        serving = asyncio.create_task(second.serve(stop=stop))
        with pytest.raises(BudgetExceededError):
            await first.execute(tree, ["x"] * 30, budget=Budget(usd=1))
        stop.set()
        await serving
    assert len(model.requests) == 10


def timed_panel(size, least):
    panel = start(str).parallel(scorer(settings={"max_tokens": 100}).times(size))
    return Workflow("w", panel.join_quorum(min=least, deadline=seconds(8)).finish(list[Score]))


def slow_model(delay):
    return ScriptedModel(default=Reply(ONE, output_tokens=1), delay=seconds(delay), price=DIME_FOR_100)


async def test_waiting_for_the_budget_does_not_count_against_a_deadline():
    assert (await run(timed_panel(4, 4), slow_model(5), budget=Budget(usd="0.15"))).output == [ONE] * 4


async def test_childrens_calls_that_outnumber_the_slots_keep_their_time_while_they_wait_for_the_budget():
    child = Workflow("child", start(str).to(scorer(settings={"max_tokens": 100})).finish(Score))
    flow = start(list[str]).for_each(child).join_quorum(min=5, deadline=seconds(8)).finish(list[Score])
    limits = {"scripted": ProviderLimits(max_concurrent_calls=2)}
    result = await run(Workflow("w", flow), slow_model(5), ["x"] * 5, budget=Budget(usd="0.15"), limits=limits)
    assert result.output == [ONE] * 5


@pytest.mark.parametrize(("usd", "has_waited"), [("0.15", True), ("10", False)])
async def test_slow_calls_still_miss_a_deadline_and_the_error_names_a_budget_that_moved_it(usd, has_waited):
    with pytest.raises(QuorumNotReachedError, match="the deadline passed") as caught:
        await run(timed_panel(2, 1), slow_model(9), budget=Budget(usd=usd))
    assert (f"room in {Budget(usd=usd)!r} moved the deadline by up to 8 s" in str(caught.value)) == has_waited


async def test_a_branch_that_waited_for_the_budget_at_a_restart_keeps_its_time_and_no_more():
    async with app_for(model := slow_model(9), clock=VirtualClock()) as app:
        await app.start(timed_panel(2, 2), "x", id="x", budget=Budget(usd="0.15"))
        while not any(isinstance(event, DeadlineStopped) for event in await app.store.read("x")):
            await asyncio.sleep(0)
    async with app_for(model, store=app.store) as again:
        with pytest.raises(QuorumNotReachedError, match="the deadline passed"):
            await again.execute(timed_panel(2, 2), "x", id="x", budget=Budget(usd=9))


async def test_calls_that_wait_for_one_budget_leave_the_providers_slots_to_others():
    limits, workflow = {"scripted": ProviderLimits(max_concurrent_calls=2)}, timed_panel(6, 6)
    rows = fan_out(scorer(settings={"max_tokens": 100}))
    async with app_for(slow_model(1), limits=limits) as app:
        tight = await app.start(rows, ["x"] * 20, budget=Budget(usd="0.15"))
        await app.clock.sleep(seconds(1.5))
        other = await app.execute(workflow, "x")
        assert other.status == "finished" and (await tight.result()).spend.calls == 20


@pytest.mark.parametrize(("delay", "statuses"), [(5, ["finished"] * 3), (9, ["skipped"] * 3)])
async def test_waiting_for_the_budget_does_not_count_against_a_steps_timeout(delay, statuses):
    step, model = scorer(settings={"max_tokens": 100}, timeout=seconds(8)), slow_model(delay)
    result = await run(fan_out(step, failures="skip"), model, ["x"] * 3, budget=Budget(usd="0.15"))
    assert [branch.status for branch in result.launches[0].branches] == statuses
    assert len(model.requests) == 3
