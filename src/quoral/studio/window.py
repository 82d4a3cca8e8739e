"""Reads the executions that a workflow's statistics cover."""

import asyncio
from collections import Counter
from functools import partial
from typing import Unpack

from quoral.app.reading import read_tree
from quoral.core.statuses import ExecutionStatus
from quoral.results.result import Result
from quoral.stores.contract import Store, Summary
from quoral.stores.filters import SummaryFilters
from quoral.studio.statistics import Statistics

WINDOW_EXECUTIONS = 200
WINDOW_EVENTS = 50_000
"""Without a period or a batch, the window closes early once it holds this many."""
_MOST_AT_ONCE = 50
_EVENTS_AT_ONCE = 5_000


class Window:
    """Executions of one workflow. One that is inside another of the same workflow is covered as a part of that one."""

    def __init__(self, store: Store, workflow: str) -> None:
        self.figures = Statistics()
        self.statuses: Counter[ExecutionStatus] = Counter()
        self.since = float("inf")
        self._store, self._workflow = store, workflow
        self._added: set[str] = set()
        self._outermost: dict[str | None, Summary | None] = {None: None}
        self._events = 0

    @property
    def size(self) -> int:
        return self.statuses.total()

    async def read(self, *, is_bounded: bool, **filters: Unpack[SummaryFilters]) -> None:
        """Add those that pass `filters`, newest first."""
        filters.update(SummaryFilters(workflow=self._workflow, with_children=True))
        while page := await self._store.summaries(limit=self._page_size(), **filters):
            outer = [await self._outermost_from(row.parent_id) or row for row in page]
            tops = {row.id: row for row in outer if row.id not in self._added}
            own = await self._store.read_many(tops)
            for execution_id in filter(own.__contains__, tops):  # The others were pruned since they were listed.
                journals = await read_tree(self._store, execution_id, own[execution_id])
                events = sum(map(len, journals.values()))
                self._events += events
                if is_bounded and self.size and self._events > WINDOW_EVENTS:
                    return
                add = partial(self._add, tops[execution_id], Result(execution_id, journals))
                if events < _EVENTS_AT_ONCE:
                    add()
                else:  # Pages go on answering meanwhile.
                    await asyncio.to_thread(add)
                if is_bounded and (self.size == WINDOW_EXECUTIONS or self._events > WINDOW_EVENTS):
                    return
            filters["before"] = page[-1].id

    def _page_size(self) -> int:
        """Wide journals are read one at a time."""
        return max(1, min(_MOST_AT_ONCE, _EVENTS_AT_ONCE * self.size // max(self._events, 1)))

    def _add(self, row: Summary, result: Result) -> None:
        self._added.add(row.id)
        self.statuses[row.status] += 1
        self.since = min(self.since, row.started_at)
        self.figures.add(result)

    async def _outermost_from(self, execution_id: str | None) -> Summary | None:
        """The outermost execution of the workflow among this one and its ancestors."""
        chain: list[Summary] = []
        while execution_id is not None and execution_id not in self._outermost:
            if (row := await self._store.summary(execution_id)) is None:  # Pruned since it was listed.
                return None
            chain.append(row)
            execution_id = row.parent_id
        found = self._outermost[execution_id]
        for row in reversed(chain):
            found = self._outermost[row.id] = found or (row if row.workflow == self._workflow else None)
        return found
