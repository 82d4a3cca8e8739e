"""Keeps the large executions that were shown last, so that going through their pages reads and folds them once."""

import asyncio
from typing import Any

from msgspec import Struct

from quoral.app.reading import read_result
from quoral.core.statuses import ExecutionStatus
from quoral.results.result import Result
from quoral.stores.contract import Store, Summary

FEWEST_EVENTS = 2_000
"""A smaller tree is quick to read again."""
MOST_KEPT = 2
KEPT_SECONDS = 120.0


class _Kept(Struct, frozen=True):
    summary: Summary
    result: Result[Any]
    expiry: asyncio.TimerHandle


class RecentResults:
    """Keeps only a whole tree in which all has ended or is paused, since any change then shows in its root.

    A child is not kept, because what is below it can change without it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: dict[str, _Kept] = {}

    async def read(self, summary: Summary) -> Result[Any]:
        """The execution as it stands. `summary` has just been read."""
        kept = self._kept.get(summary.id)
        if kept and kept.summary == summary and not await self._store.read(summary.id, len(kept.result.shared_events)):
            self._keep(summary, kept.result)
            return kept.result
        self._drop(summary.id)
        result = await read_result(self._store, summary.id)
        if summary.parent_id is None and summary.is_at_rest and _is_large_and_still(result):
            self._keep(summary, result)
        return result

    def _keep(self, summary: Summary, result: Result[Any]) -> None:
        self._drop(summary.id)
        expiry = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._drop, summary.id)
        self._kept[summary.id] = _Kept(summary, result, expiry)
        if len(self._kept) > MOST_KEPT:
            self._drop(next(iter(self._kept)))

    def _drop(self, execution_id: str) -> None:
        if kept := self._kept.pop(execution_id, None):
            kept.expiry.cancel()


def _is_large_and_still(result: Result[Any]) -> bool:
    tree = result.walk()
    statuses = {member.status for member in tree} - {ExecutionStatus.PAUSED}
    return sum(len(member.shared_events) for member in tree) >= FEWEST_EVENTS and all(
        each.has_ended for each in statuses
    )
