"""Refuses a new execution whose keyed budget is used up, before anything is stored or run."""

from quoral.core.budgets import budget_exceeded, limits_at, used_up
from quoral.journal.events import ExecutionStarted
from quoral.stores.contract import Store


async def check_keyed_budgets(store: Store, started: ExecutionStarted) -> None:
    """Raises `BudgetExceededError`. What calls in flight hold is left aside, since they may not use it."""
    for limit in limits_at(started.terms.budgets, started.at):
        if limit.key is not None and (used := used_up(limit.limit, await store.spent(limit.pool))):
            raise budget_exceeded(f"{started.workflow} was not started: its budget is used up, with {used}.", limit)
