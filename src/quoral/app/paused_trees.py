"""Reads a paused tree for a `Result`. Of a long one that was read lately, only what has been added since is read.

A child goes on only when its parent says so, so the new events of a journal name the children that may have changed.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter

from quoral.app.known_journals import read_known
from quoral.core.paths import StepPath
from quoral.core.statuses import ExecutionStatus
from quoral.journal import events as ev
from quoral.journal.cache import JournalCache, is_worth_keeping, size_of
from quoral.journal.index import NO_UNITS, changes_of
from quoral.stores.contract import KnownJournals, Store, Summary


class PausedTrees:
    def __init__(self, store: Store, known: KnownJournals) -> None:
        self._store = store
        self._known = known
        self._cache = JournalCache["_ReadTree"]()

    async def read(self, summary: Summary) -> Mapping[str, Sequence[ev.Event]] | None:
        """The journals of the execution and its descendants as they stand, or `None` if it is not paused."""
        if summary.status is not ExecutionStatus.PAUSED:
            self._cache.drop(summary.id)
            return None
        tree = self._cache.get(summary.id)
        # A late charge reaches a child without its parent's knowing.
        if tree is None or not await tree.update(self._store, self._known) or tree.spent.amount != summary.spend:
            self._cache.drop(summary.id)
            if not await (tree := _ReadTree(summary.id)).update(self._store, self._known):
                return None
        if is_worth_keeping(tree.event_count):
            self._cache.put(summary.id, tree, tree.size)
        return tree.snapshot()


class _Journal:
    """It only grows, and remembers its length at each reading of the tree."""

    __slots__ = ("events", "lengths")

    def __init__(self) -> None:
        self.events: list[ev.Event] = []
        self.lengths: list[tuple[int, int]] = []

    def length_at(self, reading: int) -> int:
        count = bisect_right(self.lengths, reading, key=itemgetter(0))
        return self.lengths[count - 1][1] if count else 0

    @property
    def status(self) -> ExecutionStatus:
        return last.status if type(last := self.events[-1]) is ev.ExecutionStopped else ExecutionStatus.RUNNING


class _ReadTree:
    def __init__(self, root_id: str) -> None:
        self.event_count = self.size = 0
        self.spent = NO_UNITS
        self._root_id = root_id
        self._journals: dict[str, _Journal] = {}
        self._child_ids: dict[tuple[str, StepPath], str] = {}
        self._cancelled: set[str] = set()
        self._unsettled: set[str] = set()
        """The children that may change although their parent writes nothing."""
        self._reading = 0
        self._is_whole = True
        self._lock = asyncio.Lock()

    def snapshot(self) -> "_Snapshot | None":
        is_paused = self._journals[self._root_id].status is ExecutionStatus.PAUSED
        return _Snapshot(self._journals, self._reading) if is_paused else None

    async def update(self, store: Store, known: KnownJournals) -> bool:
        """False if the store no longer has what was read, or if an earlier update was cut short."""
        async with self._lock:
            if not self._is_whole:
                return False
            self._is_whole = False
            self._reading += 1
            due, self._unsettled = {self._root_id, *self._unsettled}, set()
            while due:
                new = [id for id in due if id not in self._journals]
                added = {id: events for id in new if (events := await read_known(store, known, id))}
                if unknown := [id for id in new if id not in added]:
                    added |= await store.read_many(unknown)
                for id in due.difference(new):
                    earlier = self._journals[id].events
                    if (events := await store.read_since(id, len(earlier), earlier[-1])) is None:
                        return False
                    added[id] = events
                due = {child_id for id, events in added.items() for child_id in self._add(id, events)}
            self._is_whole = self._root_id in self._journals
            return self._is_whole

    def _add(self, id: str, events: list[ev.Event]) -> list[str]:
        """Gives the children that the events speak of."""
        journal = self._journals.get(id) or _Journal()
        if events:
            journal.events += events
            journal.lengths.append((self._reading, len(journal.events)))
            self._journals[id] = journal
            self.event_count += len(events)
            self.size += size_of(events)
            self.spent += changes_of(events).spent or NO_UNITS
        if not (journal.status.has_ended or (journal.status is ExecutionStatus.PAUSED and id not in self._cancelled)):
            self._unsettled.add(id)
        named = []
        for event in events:
            if type(event) is ev.ChildStarted:
                self._child_ids[id, event.path] = event.child_id
                self._cancelled.discard(event.child_id)
            elif type(event) is ev.ChildCancelled:
                self._cancelled.add(self._child_ids[id, event.path])
            elif type(event) is not ev.ChildReported:
                continue
            named.append(self._child_ids[id, event.path])
        return named


class _Snapshot(Mapping[str, Sequence[ev.Event]]):
    """The journals as they were at one reading. Each is copied when it is first used."""

    def __init__(self, journals: dict[str, _Journal], reading: int) -> None:
        self._journals = journals
        self._reading = reading
        self._copies: dict[str, list[ev.Event]] = {}

    def __getitem__(self, id: str) -> list[ev.Event]:
        if id not in self._copies:
            if not (length := self._journals[id].length_at(self._reading)):
                raise KeyError(id)
            self._copies[id] = self._journals[id].events[:length]
        return self._copies[id]

    def __iter__(self) -> Iterator[str]:
        return (id for id, journal in self._journals.copy().items() if journal.length_at(self._reading))

    def __len__(self) -> int:
        return sum(1 for _ in self)
