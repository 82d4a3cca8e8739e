"""Makes room for a row of a batch to run again under its own id. Its earlier runs stay, as `BATCH~1:KEY` and so on."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import count

from msgspec.structs import replace

from quoral.app.opening import RunRequest, describe_start
from quoral.app.reading import read_tree
from quoral.app.sources import ReuseSources
from quoral.core.budgets import budget_exceeded, limits_at, used_up
from quoral.core.errors import ExecutionConflictError
from quoral.engine.services import Services
from quoral.journal.events import ExecutionStarted
from quoral.journal.index import map_pool
from quoral.journal.keys import keys_to_keep
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Store

Cancel = Callable[[str], Awaitable[object]]


class Redo:
    def __init__(self, services: Services, batch_id: str, stale: Iterable[str], cancel: Cancel) -> None:
        self._services = services
        self._store = services.store
        self._batch_id = batch_id
        self._stale = frozenset(stale)
        self._cancel = cancel
        self._rows = ReuseSources(services.store, batch_id, is_batch=True)
        self._preparing: set[asyncio.Event] = set()
        """One for each stale row that is being prepared."""
        self._new_ids: dict[str, str] = {}
        """By row id, the id of the run that this redo has set aside."""

    async def prepare(self, key: str, row: RunRequest, *, is_stale: bool) -> RunRequest:
        """Set a stale row's run aside. Gives `row` with the answers and idempotency keys of its earlier runs.

        Raises `InputError` or `BudgetExceededError` for a row that could not run, before it displaces a result.
        """
        if not is_stale:
            return await self._prepare(key, row, is_stale=False)
        self._preparing.add(prepared := asyncio.Event())
        try:
            return await self._prepare(key, row, is_stale=True)
        finally:
            self._preparing.remove(prepared)
            prepared.set()

    async def _prepare(self, key: str, row: RunRequest, *, is_stale: bool) -> RunRequest:
        store, batch_id = self._store, self._batch_id
        latest, next_id = await _earlier_runs(store, batch_id, key)
        twin = row.id
        if is_stale:
            await self._check_budgets(describe_start(self._services, row))
            twin = await self._rows.of(row, key)
            await _set_aside(store, row.id, latest := next_id, self._cancel)
            self._new_ids[row.id] = next_id
        if latest is None:  # Otherwise the process may have died before the row began again.
            return await self._prepare_new(row)
        wanted = bytes(describe_start(self._services, row).input)
        if twin == row.id or not twin:  # Keys follow the input, which may have moved to another row.
            keys = await self._keys_of(latest, row.id, wanted) if twin else {}
            return replace(row, reuse=latest, also_reuse=(row.reuse,) if row.reuse else (), kept_keys=keys)
        # The input was that of another row, which is set aside in its own time.
        older, newer = await _earlier_runs(store, batch_id, twin.removeprefix(f"{batch_id}:"))
        keys = {}
        ids = [id for id in (twin, newer, older) if id and await self._input_of(id) == wanted][:1]
        if ids and twin in self._stale:
            keys = await self._keys_of(ids[0], twin, wanted) or await self._keys_of(newer, twin, wanted)
        others = (*ids, newer) if ids == [twin] else ids
        return replace(row, reuse=latest, also_reuse=tuple(filter(None, (*others, row.reuse))), kept_keys=keys)

    async def _prepare_new(self, row: RunRequest) -> RunRequest:
        """A row with no earlier run takes over one with the same input, if another input has displaced that run."""
        for prepared in tuple(self._preparing):
            await prepared.wait()
        if not self._new_ids or await self._store.summary(row.id) is not None:
            return row
        if not (twin := self._rows.take_moved(row, self._new_ids)):
            return row
        source = self._new_ids[twin]
        keys = await self._keys_of(source, twin, bytes(describe_start(self._services, row).input))
        return replace(row, reuse=source, also_reuse=(row.reuse,) if row.reuse else (), kept_keys=keys)

    async def _input_of(self, id: str) -> bytes | None:
        started = await self._store.read_start(id)
        return None if started is None else bytes(started.input)

    async def _keys_of(self, id: str, row_id: str, input: bytes) -> dict[str, str]:
        """None from a run with another `input`, or from one that has not ended and so may yet be undone."""
        events = await self._store.read(id)
        replay = ReplayState(events)
        if not replay.has_ended or input != bytes(replay.input):
            return {}
        return keys_to_keep(await read_tree(self._store, id, events), row_id)

    async def _check_budgets(self, started: ExecutionStarted) -> None:
        for limit in limits_at(started.terms.budgets, started.at):
            is_shared = limit.key is not None or limit.pool == map_pool(self._batch_id)
            if is_shared and (used := used_up(limit.limit, await self._store.spent(limit.pool))):
                raise budget_exceeded(f"the row was not redone: the budget is used up, with {used}.", limit)


async def _earlier_runs(store: Store, batch_id: str, key: str) -> tuple[str | None, str]:
    """The id of the row's latest earlier run, if it has one, and the id for the next."""
    latest = None
    for number in count(1):
        if await store.summary(id := f"{batch_id}~{number}:{key}") is None:
            break
        latest = id
    return latest, id


async def _set_aside(store: Store, row_id: str, new_id: str, cancel: Cancel) -> None:
    """Give the row's run `new_id`, after cancelling it if it has not ended. Raises `ExecutionConflictError`."""
    if await store.rename(row_id, new_id):
        return
    await cancel(row_id)
    if not await store.rename(row_id, new_id):
        raise ExecutionConflictError(f"{row_id} cannot be run again while its earlier run is still stopping; try later")
