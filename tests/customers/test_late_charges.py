"""Charges that a step makes after a cancel, after a refusal, or on a key that is used up."""

import asyncio
import threading
from contextlib import suppress
from datetime import timedelta

import pytest

from quoral import App, Budget, BudgetExceededError, Context, Question, StepFailedError, Workflow, action, start
from tests.customers.test_keyed_budgets import charging


def slow_loser():
    """A race, the event that lets its loser charge, and the one that says that it has."""
    began, release, done = threading.Event(), threading.Event(), threading.Event()

    @action
    async def quick(text: str) -> str:
        await asyncio.to_thread(began.wait)
        return text

    @action
    def slow(text: str, context: Context) -> str:
        began.set()
        release.wait()
        try:
            asyncio.run(context.charge(model="mine", usd=1))
        finally:
            done.set()
        return text

    return start(str).parallel(quick, slow).join_quorum(min=1), release, done


def test_a_loser_that_charges_after_a_blocking_call_returned_is_booked(tmp_path):
    (flow, release, done), app = slow_loser(), App(store=f"sqlite:///{tmp_path}/q.db")
    result = app.execute_sync(Workflow("race", flow.finish(list[str])), "", budget=Budget(usd=5))
    release.set()
    done.wait()
    assert app.get_sync(result.id).spend.usd == 1


@pytest.mark.parametrize("then", ["the loop ends", "the loop goes on", "the app opens again"])
def test_a_loser_that_charges_after_its_app_closed_is_booked(new_app, then):
    (flow, release, done), app = slow_loser(), new_app()

    async def let_it_charge():
        release.set()
        await asyncio.to_thread(done.wait)

    async def race():
        async with app:
            await app.execute(Workflow("race", flow.finish(list[str])), "", id="a", budget=Budget(usd=1, key="acme"))
        if then == "the loop goes on":
            await let_it_charge()
        elif then == "the app opens again":
            async with app:
                await let_it_charge()
                assert (await app.get("a")).spend.usd == 1

    asyncio.run(race())
    asyncio.run(let_it_charge())
    result = app.get_sync("a")
    assert (result.status, result.spend.usd) == ("finished", 1)
    with pytest.raises(BudgetExceededError):
        app.execute_sync(charging(1, usd=1)[1], "", budget=Budget(usd=1, key="acme"))


@pytest.mark.parametrize("pauses", [False, True])
async def test_a_loser_that_charges_after_its_execution_stopped_is_booked(new_app, pauses):
    flow, release, done = slow_loser()
    asking = flow.to(Question("ok", input=list[str], output=bool)).finish(bool)
    race, budget = Workflow("race", asking if pauses else flow.finish(list[str])), Budget(usd=1, key="acme")
    async with new_app() as app:
        before = await app.execute(race, "", budget=budget, tags={"customer": "acme"}, thread="t")
        release.set()
        await asyncio.to_thread(done.wait)
        after = await app.handle(before.id).result()

        assert (after.status, after.spend.usd) == (before.status, 1)
        assert [row.spent.amount.usd for row in await app.store.tag_spend("customer")] == [1]
        with pytest.raises(BudgetExceededError):
            await app.execute(race, "", budget=budget)
        if pauses:
            assert (await (await app.resume(after.pauses[0].id, True)).result()).output is True


@pytest.mark.parametrize(("items", "calls"), [(2, 2), (9, 3)])
async def test_a_step_that_catches_its_overspending_is_stopped_and_fails(new_app, items, calls):
    @action
    async def stubborn(_: str, context: Context) -> int:
        for _item in range(items):
            with suppress(Exception):
                await context.charge(model="mine", usd=1)
        return items

    async with new_app() as app:
        with pytest.raises(BudgetExceededError) as stopped:
            await app.execute(Workflow("stubborn", start(str).to(stubborn).finish(int)), "", budget=Budget(calls=1))
        assert stopped.value.result.spend.calls == calls


async def test_a_used_up_key_refuses_a_retry(new_app):
    workflow = charging(1, usd=1)[1]
    async with new_app() as app:
        for _ in range(3):
            with pytest.raises(BudgetExceededError) as stopped:
                await app.execute(workflow, "", id="a", budget=Budget(usd="0.5", key="acme"), retry=True)
            assert stopped.value.result.spend.usd == 1
        assert (await app.execute(workflow, "", id="a", budget=Budget(usd=5, key="acme"), retry=True)).output == 1


async def test_a_used_up_key_refuses_the_runs_that_waited_in_a_thread(new_app):
    release = asyncio.Event()

    @action
    async def paid(_: str, context: Context) -> int:
        await release.wait()
        await context.charge(model="mine", usd=1)
        return 1

    workflow, budget = Workflow("paid", start(str).to(paid).finish(int)), Budget(usd=1, key="acme")
    async with new_app() as app:
        handles = [await app.start(workflow, "", budget=budget, thread="t") for _ in range(3)]
        release.set()
        await asyncio.gather(*(handle.result() for handle in handles), return_exceptions=True)
        results = [await app.get(handle.id) for handle in handles]

        assert [(each.status, each.spend.calls) for each in results] == [("finished", 1), ("failed", 0), ("failed", 0)]


@pytest.mark.parametrize("place", ["alone", "timed", "branch"])
@pytest.mark.parametrize(("width", "calls"), [(1, 3), (4, 4)])
async def test_a_step_that_gathers_its_overspending_is_stopped(new_app, place, width, calls):
    made = []

    @action(timeout=timedelta(hours=1) if place == "timed" else None)
    async def batches(_: str, context: Context) -> int:
        async def one() -> None:
            made.append(1)
            await context.charge(model="mine", usd=1)

        for _round in range(9):
            await asyncio.gather(*(one() for _ in range(width)), return_exceptions=True)
        return 0

    flow = start(str).parallel(batches).join().finish(list[int]) if place == "branch" else None
    workflow = Workflow("batches", flow or start(str).to(batches).finish(int))
    async with new_app() as app:
        with pytest.raises(BudgetExceededError) as stopped:
            await app.execute(workflow, "", id="a", budget=Budget(calls=1))
        assert (stopped.value.result.status, stopped.value.result.spend.calls, len(made)) == ("failed", calls, calls)
        assert (await app.execute(workflow, "", id="a", budget=Budget(calls=99), retry=True)).status == "finished"


@pytest.mark.parametrize("owner", ["root", "parent", "child"])
async def test_an_overspent_budget_with_no_key_refuses_a_retry(new_app, owner):
    (step, workflow), small = charging(1, usd=1), Budget(usd="0.5")
    if owner != "root":
        child = Workflow("child", start(str).to(step).finish(int), budget=small if owner == "child" else None)
        workflow = Workflow("parent", start(str).to(child).finish(int))
    async with new_app() as app:
        for _ in range(3):
            with pytest.raises(BudgetExceededError) as stopped:
                await app.execute(workflow, "", id="a", budget=None if owner == "child" else small, retry=True)
            assert stopped.value.result.spend.usd == 1
        if owner != "child":
            assert (await app.execute(workflow, "", id="a", budget=Budget(usd=5), retry=True)).output == 1


async def test_a_budget_that_is_exactly_spent_lets_a_free_step_be_retried(new_app):
    outcomes = [1, 0]

    @action
    async def flaky(count: int) -> int:
        return count // outcomes.pop()

    workflow = Workflow("flaky", start(str).to(charging(1, usd=1)[0]).to(flaky).finish(int))
    async with new_app() as app:
        with pytest.raises(StepFailedError):
            await app.execute(workflow, "", id="a", budget=Budget(calls=1))
        assert (await app.execute(workflow, "", id="a", budget=Budget(calls=1), retry=True)).output == 1
