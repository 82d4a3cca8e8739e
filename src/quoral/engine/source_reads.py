"""Reads the journals that many runs reuse at once with one query, which costs little more than a query for one."""

import asyncio

from quoral.journal.events import Event
from quoral.stores.contract import Store


class SourceReads:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._next: tuple[set[str], asyncio.Task[dict[str, list[Event]]]] | None = None

    async def read(self, execution_id: str) -> list[Event]:
        """The whole journal, which the caller must not change. It is empty for an unknown id."""
        if self._next is None:
            self._next = set(), asyncio.create_task(self._read_together())
            # Every caller may have been cancelled by the time that the store fails.
            self._next[1].add_done_callback(lambda task: task.cancelled() or task.exception())
        ids, reading = self._next
        ids.add(execution_id)
        return (await asyncio.shield(reading)).get(execution_id, [])

    async def _read_together(self) -> dict[str, list[Event]]:
        assert self._next is not None
        ids, self._next = self._next[0], None
        return await self._store.read_many(ids)
