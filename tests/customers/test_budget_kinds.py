"""A budget takes the place only of one of its own kind: with a key, or without."""

import pytest

from quoral import Agent, Budget, BudgetExceededError, ConfigurationError, Workflow, start
from quoral.app.budget_terms import Limits, limits_of
from quoral.journal.events import Terms
from quoral.testing import ScriptedModel

label = Agent("label", input=str)
TEXTS = list("abcdefgh")


def flow(budget=None, agent=label):
    return Workflow("labels", start(list[str]).for_each(agent).join().finish(list[str]), budget=budget)


def plain(calls):
    return Budget(calls=calls)


def keyed(calls):
    return Budget(calls=calls, key="acme", per="month")


either_order = pytest.mark.parametrize(("one", "other"), [(plain, keyed), (keyed, plain)])


@pytest.fixture
def app_with(new_app, clock):
    return lambda budget=None: new_app(model=ScriptedModel(default="ok"), budget=budget, clock=clock)


async def calls_until_stopped(run):
    with pytest.raises(BudgetExceededError) as caught:
        await run
    return caught.value.result.spend.calls


async def finished_rows(app, workflow, count, **options):
    rows = app.map(workflow, [["a"]] * count, id="batch", max_concurrency=1, **options)
    return sum([row.status == "finished" async for row in rows])


@either_order
@pytest.mark.parametrize(("tight", "wide"), [("workflow", "run"), ("app", "run"), ("app", "workflow")])
async def test_a_budget_leaves_one_of_the_other_kind_in_force(app_with, one, other, tight, wide):
    budgets = {tight: one(2), wide: other(100)}
    async with app_with(budgets.get("app")) as app:
        assert (
            await calls_until_stopped(app.execute(flow(budgets.get("workflow")), TEXTS, budget=budgets.get("run"))) == 2
        )


@pytest.mark.parametrize("kind", [plain, keyed])
async def test_a_budget_takes_the_place_of_those_of_its_kind(app_with, kind):
    async with app_with(kind(1)) as app:
        assert await calls_until_stopped(app.execute(flow(kind(2)), TEXTS, budget=kind(3))) == 3


@either_order
async def test_a_retry_raises_one_kind_and_keeps_the_other_over_any_default(app_with, one, other):
    async with app_with(other(1)) as app:

        def retry(budget):
            return calls_until_stopped(app.execute(flow(), TEXTS, id="run", budget=budget, retry=True))

        assert [await retry(budget) for budget in (one(3), other(5), one(100), None)] == [1, 3, 5, 5]


@either_order
async def test_a_batch_keeps_to_the_apps_budget_of_the_other_kind_also_when_it_goes_on_without(app_with, one, other):
    async with app_with(one(2)) as app:
        assert await finished_rows(app, flow(), 1, budget=other(100)) == 1
    async with app_with() as app:
        assert await finished_rows(app, flow(), 5) == 2


@either_order
async def test_later_rows_of_a_batch_keep_the_budget_of_each_kind(app_with, one, other):
    async with app_with() as app:
        assert await finished_rows(app, flow(), 1, budget=one(4)) == 1
        assert await finished_rows(app, flow(), 2, budget=other(100)) == 2
        assert await finished_rows(app, flow(), 6) == 4
        assert await finished_rows(app, flow(), 6, budget=one(5), retry=True) == 5


async def test_a_batch_follows_its_workflows_keyed_budget_when_that_is_raised(app_with):
    async with app_with() as app:
        assert await finished_rows(app, flow(keyed(1)), 2) == 1
        assert await finished_rows(app, flow(keyed(3)), 4) == 3


@pytest.mark.parametrize(("one", "other", "calls"), [(plain, keyed, 3), (keyed, plain, 1)])
async def test_a_fork_keeps_the_originals_budget_of_the_other_kind(app_with, one, other, calls):
    def chain(name, length):
        path = start(str).to(Agent("first", input=str, instructions=name))
        for number in range(1, length):
            path = path.to(Agent(f"{name}{number}", input=str))
        return Workflow("chain", path.finish(str))

    async with app_with() as app:
        await app.execute(chain("old", 2), "a", id="old", budget=one(3))
        fork = await app.fork(chain("new", 6), "old", from_step="first", budget=other(100))
        assert await calls_until_stopped(fork.result()) == calls


@either_order
async def test_dollars_of_the_other_kind_still_refuse_an_unpriced_model_before_the_start(new_app, one, other):
    async with new_app(model=ScriptedModel(default="ok", price=None), budget=Budget(usd=1, key=one(1).key)) as app:
        with pytest.raises(ConfigurationError, match="no known price"):
            await app.execute(flow(), TEXTS, budget=other(100))
        assert await app.store.summaries() == []


def test_a_stored_mark_on_a_first_budget_with_a_key_is_about_that_one():
    customer, own = keyed(9).in_pool(""), plain(1).in_pool("run")
    terms = Terms((customer, own), is_budget_given=True)
    assert limits_of(terms, is_keyed=True) == Limits((customer,), is_given=True)
    assert limits_of(terms, is_keyed=False) == Limits((own,), is_given=False)
