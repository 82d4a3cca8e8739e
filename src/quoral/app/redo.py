"""Makes room for a row of a batch to run again under its own id. Its earlier runs stay, as `BATCH~1:KEY` and so on."""

from collections.abc import Awaitable, Callable
from itertools import count

from quoral.core.errors import ExecutionConflictError
from quoral.stores.contract import Store

Cancel = Callable[[str], Awaitable[object]]


async def earlier_runs(store: Store, batch_id: str, key: str) -> tuple[str | None, str]:
    """The id of the row's latest earlier run, if it has one, and the id for the next."""
    latest = None
    for number in count(1):
        if await store.summary(id := f"{batch_id}~{number}:{key}") is None:
            break
        latest = id
    return latest, id


async def set_aside(store: Store, row_id: str, new_id: str, cancel: Cancel) -> None:
    """Give the row's run `new_id`, after cancelling it if it has not ended. Raises `ExecutionConflictError`."""
    if await store.rename(row_id, new_id):
        return
    await cancel(row_id)
    if not await store.rename(row_id, new_id):
        raise ExecutionConflictError(f"{row_id} cannot be run again while its earlier run is still stopping; try later")
