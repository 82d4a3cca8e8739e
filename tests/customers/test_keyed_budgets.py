import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from quoral import Agent, Budget, BudgetExceededError, Context, Price, StepFailedError, Workflow, action, minutes, start
from quoral.testing import Reply, ScriptedModel, run_step

label = Agent("label", input=str, settings={"max_tokens": 100})
again = Agent("again", input=str, settings={"max_tokens": 100})
once = Workflow("once", start(str).to(label).finish(str))
twice = Workflow("twice", start(str).to(label).to(again).finish(str))
JUNE = datetime(2026, 6, 1, tzinfo=UTC).timestamp()


def model(**options):
    """Each call costs ten cents."""
    return ScriptedModel(default=Reply("ok", output_tokens=100), price=Price(input=0, output=1000), **options)


async def finishes(app, workflow, budget):
    try:
        return (await app.execute(workflow, "text", budget=budget)).status == "finished"
    except BudgetExceededError:
        return False


async def test_runs_in_several_processes_share_a_key_and_no_other(new_app):
    script, budget = model(), Budget(usd=0.35, key="acme")
    async with new_app(model=script) as one, new_app(model=script) as two:
        outcomes = await asyncio.gather(*(finishes(app, once, budget) for app in [one, two] * 5))

        assert sum(outcomes) == 3
        assert sum(summary.spend.usd for summary in await one.store.summaries()) <= Decimal("0.35")
        assert await finishes(one, once, Budget(usd=0.35, key="initech"))


async def test_a_used_up_budget_refuses_a_run_after_pruning_and_a_restart(new_app, clock):
    budget = Budget(calls=1, key="acme", per="day")
    async with new_app(model=model(), clock=clock) as app:
        await app.execute(once, "text", id="first", budget=budget)
        assert (await app.execute(once, "text", id="first", budget=budget)).output == "ok"
        assert await app.store.prune(before=JUNE) == 1
    async with new_app(model=model(), clock=clock) as app:
        for call in (app.execute, app.start):
            with pytest.raises(BudgetExceededError, match=r"1 of 1 calls.*renews at 2026-06-01 00:00 UTC") as refused:
                await call(once, "text", budget=budget)
            assert refused.value.renews_at == JUNE
        [row] = [row async for row in app.map(once, ["text"], budget=budget)]

        assert row.error.renews_at == JUNE
        assert await app.store.summaries() == []


@pytest.mark.parametrize("address", ["memory"])
@pytest.mark.parametrize(("per", "next_renewal"), [("day", "06-02"), ("week", "06-08"), ("month", "07-01")])
async def test_a_budget_renews_when_its_period_ends_in_utc(new_app, clock, per, next_renewal):
    budget = Budget(calls=1, key="acme", per=per)
    async with new_app(model=model(), clock=clock) as app:
        assert [await finishes(app, once, budget) for _ in range(2)] == [True, False]
        await clock.advance(minutes(1))
        with pytest.raises(BudgetExceededError, match=f"does not fit.*renews at 2026-{next_renewal} 00:00 UTC"):
            await app.execute(twice, "text", budget=budget)
        with pytest.raises(BudgetExceededError, match=r"2 of 2 calls.*does not renew"):
            await app.execute(once, "text", budget=Budget(calls=2, key="acme"))


async def test_each_call_is_paid_by_the_period_in_which_it_began(new_app, clock):
    budget, script = Budget(calls=1, key="acme", per="day"), model(delay=minutes(2))
    async with new_app(model=script, clock=clock) as app:
        handle = await app.start(twice, "text", budget=budget, tags={"customer": "acme"})
        await clock.advance(minutes(5))

        assert (await handle.result()).spend.calls == 2
        assert [(row.day.day, row.spent.calls) for row in await app.store.tag_spend("customer")] == [(31, 1), (1, 1)]
        assert not await finishes(app, once, budget)


@pytest.mark.parametrize("address", ["memory"])
async def test_a_call_that_a_crash_cut_off_still_counts(new_app, clock):
    budget = Budget(calls=2, key="acme")
    async with new_app(model=model(delay=minutes(2)), clock=clock) as dying, new_app(model=model(), clock=clock) as app:
        await dying.start(once, "text", id="cut", budget=budget)
        await clock.idle()
        dying.store.kill()

        assert (await app.execute(once, "text", id="cut")).spend.calls == 2
        assert not await finishes(app, once, budget)


@pytest.mark.parametrize("address", ["memory"])
async def test_a_child_cannot_widen_the_key_that_it_shares_with_its_parent(new_app):
    child = Workflow("child", start(str).to(label).to(again).finish(str), budget=Budget(calls=9, key="acme"))
    async with new_app(model=(script := model())) as app:
        assert not await finishes(
            app, Workflow("parent", start(str).to(child).finish(str)), Budget(calls=1, key="acme")
        )
        assert len(script.requests) == 1


@pytest.mark.parametrize("address", ["memory"])
async def test_a_batch_that_is_continued_keeps_its_keyed_budget(new_app):
    async with new_app(model=model()) as app:
        assert [row.status async for row in app.map(once, "a", id="b", budget=Budget(calls=2, key="k"))] == ["finished"]
        rows = [row.status async for row in app.map(once, "abc", id="b", max_concurrency=1)]
        assert rows == ["finished", "finished", "failed"]


@pytest.mark.parametrize(
    ("options", "said"), [({"per": "day"}, "needs a key"), ({"key": "k", "per": "year"}, "year"), ({"key": ""}, "1 to")]
)
def test_a_budget_names_what_is_wrong_with_its_key_or_period(options, said):
    with pytest.raises(ValueError, match=said):
        Budget(usd=1, **options)


def charging(times, **charge):
    @action
    async def own_calls(_: str, context: Context) -> int:
        for _ in range(times):
            await context.charge(**{"model": "mine", "input_tokens": 900, "output_tokens": 100, **charge})
        return times

    return own_calls, Workflow("charging", start(str).to(own_calls).finish(int))


async def test_a_charge_counts_in_spend_tags_and_keyed_budgets(new_app):
    budget = Budget(usd="0.5", key="acme")
    async with new_app(model=model()) as app:
        spend = (await app.execute(charging(2, usd="0.25")[1], "", budget=budget, tags={"customer": "acme"})).spend

        assert (spend.usd, spend.tokens, spend.by_account["own_calls"].calls) == (Decimal("0.5"), 2000, 2)
        assert [row.spent.amount.usd for row in await app.store.tag_spend("customer")] == [Decimal("0.5")]
        assert not await finishes(app, once, budget)


@pytest.mark.parametrize("address", ["memory"])
@pytest.mark.parametrize(
    ("calls", "usd", "is_refused"), [(3, "0.333", True), (1, "0.9", False), (200, "0.00497", False)]
)
async def test_only_a_rest_that_is_of_no_use_counts_as_nothing(new_app, calls, usd, is_refused):
    budget = Budget(usd=1, key="acme")
    async with new_app() as app:
        await app.execute(charging(calls, usd=usd)[1], "", budget=budget)
        assert await finishes(app, charging(0)[1], budget) is not is_refused


async def test_the_charge_that_overspends_is_booked_and_stops_the_step(new_app):
    async with new_app() as app:
        with pytest.raises(BudgetExceededError, match="2 of 1 calls") as stopped:
            await app.execute(charging(9)[1], "", budget=Budget(calls=1))
        assert stopped.value.result.spend.calls == 2


@pytest.mark.parametrize("address", ["memory"])
async def test_a_charge_without_a_cost_is_priced_by_its_model(new_app):
    async with new_app(prices={"local": Price(input=1, output=10)}) as app:
        assert (await app.execute(charging(1, model="ollama:local")[1], "")).spend.usd == Decimal("0.0019")
        assert (await app.execute(charging(1, model="openai:gpt-4o-mini")[1], "")).spend.usd > 0
        assert (await app.execute(charging(1)[1], "")).spend.usd is None
        with pytest.raises(StepFailedError, match="mine has no known price"):
            await app.execute(charging(1)[1], "", budget=Budget(usd=1))


@pytest.mark.parametrize("address", ["memory"])
@pytest.mark.parametrize("bad", [{"usd": -1}, {"usd": "nan"}, {"usd": 1e30}, {"input_tokens": -1}, {"model": ""}])
async def test_a_bad_charge_books_nothing(new_app, bad):
    async with new_app() as app:
        with pytest.raises(StepFailedError, match="charge") as failed:
            await app.execute(charging(1, **bad)[1], "")
        assert failed.value.result.spend.calls == 0


async def test_a_plain_function_charges_from_its_thread(new_app):
    @action
    def blocking(_: str, context: Context) -> int:
        asyncio.run(context.charge(model="mine", usd=1))
        return 1

    async with new_app() as app:
        assert (await app.execute(Workflow("plain", start(str).to(blocking).finish(int)), "")).spend.usd == 1


async def test_a_step_that_is_tested_alone_shows_its_charges():
    [(name, usage)] = (await run_step(charging(1, usd=2)[0], "")).charges
    assert (name, usage.input_tokens, usage.usd) == ("mine", 900, 2)
