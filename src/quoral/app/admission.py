"""Refuses a new execution whose keyed budget is used up, before anything is stored or run."""

from quoral.engine.admission import used_up_budget
from quoral.journal.events import ExecutionStarted
from quoral.stores.contract import Store


async def check_keyed_budgets(store: Store, started: ExecutionStarted) -> None:
    """Raises `BudgetExceededError`."""
    if error := await used_up_budget(store, started.workflow, started.terms.budgets, started.at):
        raise error
