"""Stops the deadline of a branch while all of its work waits in the tree's queue, or for room in a budget.

A piece of *work* is a step of this execution or one of its children, and it either runs or queues. A branch whose work
all queues gets that time back. One that has anything running does not, so hung children cannot hold up a deadline by
keeping their siblings in the queue. An execution tells its parent the same of itself as a whole.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext

from quoral.core.clock import Clock
from quoral.core.paths import ROOT, StepPath, branches_above
from quoral.engine.tree.routing import route
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev

_Holder = tuple[StepPath, int | None]
"""A launch's path, with one of its branches or with `None` for all of them. An empty path is the execution."""
_EXECUTION: _Holder = (ROOT, None)


class QueueTime:
    def __init__(
        self,
        execution_id: str,
        ancestors: Sequence[ev.Link],
        journal: JournalWriter,
        on_moved: Callable[[StepPath, int | None], None],
        *,
        is_in_tree: bool = True,
    ) -> None:
        self._is_in_tree = is_in_tree
        self._execution_id = execution_id
        self._ancestors = ancestors
        self._replay = journal.replay
        self._journal = journal
        self._on_moved = on_moved
        self._work: dict[Hashable, tuple[bool, list[_Holder]]] = {}
        self._counts = {False: Counter[_Holder](), True: Counter[_Holder]()}
        """How much work runs, and how much queues."""
        self._changed_at: dict[_Holder, float] = {}
        self._has_deadline_above = any(link.has_deadline for link in ancestors)

    def recover(self, now: float) -> None:
        """Go on from an earlier owner's records."""
        if len(self._journal.events) == 1 and self._has_deadline_above and self._ancestors[-1].is_queued:
            self._journal.add(ev.QueueEntered(now, ROOT, self._execution_id))  # It has waited for a worker.
        for path, child in self._replay.children.items():
            if child.is_active:
                self._count(path, path, child.is_in_queue)
        stopped = [(path, index) for path, launch in self._replay.timed.items() for index in launch.queued]
        for holder in (_EXECUTION, *stopped):  # The steps that queued under an earlier owner are gone.
            self._settle(holder, now)
        self._changed_at.clear()  # The inbox may hold messages from before now.

    def update_child(self, path: StepPath, at: float) -> None:
        child = self._replay.children[path]
        self.update(path, path, child.is_in_queue if child.is_active else None, at)

    def update(self, work: Hashable, path: StepPath, is_queued: bool | None, at: float) -> None:
        """Say whether the work at `path` queues or runs, or with `None` that it is over."""
        for holder in self._count(work, path, is_queued):
            self._settle(holder, at)

    @asynccontextmanager
    async def running(self, path: StepPath, clock: Clock) -> AsyncIterator[None]:
        """Count the step at `path` as work that runs. In a tree, its share of the permit does that."""
        with self._counting(path, clock, running=1, queued=0):
            yield

    @contextmanager
    def waiting_for_budget(self, path: StepPath, clock: Clock) -> Iterator[None]:
        """Count the running step at `path` as queued, unless no deadline is above it."""
        is_timed = self._has_deadline_above or any(branches_above(self._replay.timed, path))
        with self._counting(path, clock, running=-1, queued=1) if is_timed else nullcontext():
            yield

    @contextmanager
    def _counting(self, path: StepPath, clock: Clock, *, running: int, queued: int) -> Iterator[None]:
        # Outside a tree, nobody asks whether the execution queues as a whole.
        holders = self._holders_of(path)[not self._is_in_tree :]

        def count(sign: int) -> None:
            for holder in holders:
                self._counts[False][holder] += sign * running
                self._counts[True][holder] += sign * queued
                if self._replay.stop is None and not self._journal.is_closed:  # A cancelled step may unwind late.
                    self._settle(holder, clock.time())

        count(1)
        try:
            yield
        finally:
            count(-1)

    def _holders_of(self, path: StepPath) -> list[_Holder]:
        above = branches_above(self._replay.timed, path)
        return [_EXECUTION, *((each.started.path, key) for each, index in above for key in (index, None))]

    def _count(self, work: Hashable, path: StepPath, is_queued: bool | None) -> list[_Holder]:
        if work in self._work:
            was_queued, holders = self._work.pop(work)
            self._counts[was_queued].subtract(holders)
        elif is_queued is None:
            return []
        else:
            holders = self._holders_of(path)
        if is_queued is not None:
            self._work[work] = is_queued, holders
            self._counts[is_queued].update(holders)
        return holders

    def _settle(self, holder: _Holder, at: float) -> None:
        path, index = holder
        launch = self._replay.timed.get(path)
        if path and launch is None:
            return
        # Children's messages may overtake each other.
        at = self._changed_at[holder] = max(at, self._changed_at.get(holder, at))
        is_queued = self._counts[True][holder] > 0 and self._counts[False][holder] <= 0
        if launch is None:
            if is_queued != (self._replay.own_queue is not None):
                self._announce(ev.QueueEntered if is_queued else ev.QueueLeft, at)
        elif is_queued and index not in launch.queued:
            self._journal.add(ev.DeadlineStopped(at, path, index))
            self._on_moved(path, index)
        elif not is_queued and index in launch.queued:
            self._journal.add(ev.DeadlineResumed(at, path, index))
            self._on_moved(path, index)

    def _announce(self, kind: type[ev.QueueEntered | ev.QueueLeft], at: float) -> None:
        self._journal.add(kind(at, ROOT, self._execution_id))
        if self._has_deadline_above:
            *above, parent = self._ancestors
            for message in route(
                parent.execution_id, above, kind(at, parent.path, self._execution_id), from_root=False
            ):
                self._journal.send(message)
