"""Which pauses can be answered now.

The store's index closes a pause only when an owner has acted. Until then, this says what the owner will find: that a
deadline has passed, that a child is cancelled, or that answers and expiries have settled a launch.
"""

from math import inf
from typing import Unpack

from msgspec import Struct

from quoral.app.closed_pauses import Withdrawals, why_closed
from quoral.app.known_journals import read_known
from quoral.core.errors import NotFoundError, PauseClosedError
from quoral.core.paths import StepPath, branches_above
from quoral.core.statuses import ExecutionStatus
from quoral.journal.cache import JournalCache, is_worth_keeping, size_of
from quoral.journal.events import BranchEnded, BranchPaused, Event, ExecutionStarted
from quoral.journal.replay import LaunchRecord, ReplayState
from quoral.stores.contract import NONE_KNOWN, KnownJournals, Store, StoredPause, Summary
from quoral.stores.filters import PauseFilters

MAX_DUE_CHECKED = 1000
"""A listing looks into this many overdue trees at most. An answer is always checked."""


class _Margin(Struct, frozen=True):
    """How far a launch was from being settled. Each new event, and each pause that closes, may bring it one nearer."""

    branches: float
    journal_length: int
    open_pauses: int
    counts_expiries: bool


class _Fold:
    """The replay state of a journal as far as it has been read."""

    def __init__(self) -> None:
        self.replay = ReplayState()
        self.withdrawals = Withdrawals()
        self.length = self.size = 0
        self.started: ExecutionStarted | None = None
        self.last: Event | None = None
        self.margins: dict[StepPath, _Margin] = {}

    def add(self, events: list[Event]) -> None:
        for event in events:
            self.replay.apply(event)
            self.withdrawals.apply(event)
            if type(event) is ExecutionStarted:
                self.started = event
        self.length += len(events)
        self.size += size_of(events)
        self.last = events[-1] if events else self.last


class _Folds:
    def __init__(self, store: Store, known: KnownJournals) -> None:
        self._store = store
        self._known = known
        self._cache = JournalCache[_Fold]()

    async def read(self, execution_id: str) -> _Fold:
        store, fold, events = self._store, self._cache.get(execution_id), None
        if fold is not None and fold.last is not None:
            length = fold.length
            if (events := await store.read_since(execution_id, length, fold.last)) is not None:
                events = events[fold.length - length :]  # Another check may have added some meanwhile.
        if fold is None or events is None:
            self._cache.drop(execution_id)
            fold, events = _Fold(), await read_known(store, self._known, execution_id) or await store.read(execution_id)
        fold.add(events)
        if is_worth_keeping(fold.length):
            self._cache.put(execution_id, fold, fold.size)
        return fold


class Offers:
    def __init__(self, store: Store, known: KnownJournals = NONE_KNOWN) -> None:
        self._store = store
        self._folds = _Folds(store, known)

    async def open_pauses(
        self, *, now: float, limit: int | None = None, **filters: Unpack[PauseFilters]
    ) -> list[StoredPause]:
        """`Store.pauses`, less those whose launch is over, with no owner there to see it."""
        store = self._store
        due = set(await store.list_ready(None, now=now, limit=MAX_DUE_CHECKED))
        check = _MootCheck(store, self._folds, now)
        found: list[StoredPause] = []
        while True:
            rows = await store.pauses(now=now, limit=limit, **filters)
            for row in rows:
                if due.isdisjoint((row.root_id, row.execution_id)) or not await check.is_moot(row):
                    found.append(row)
            if limit is None or len(rows) < limit or len(found) >= limit:
                return found[:limit]
            filters["after"] = rows[-1].id

    async def check_open(self, pause: StoredPause, now: float) -> None:
        """Refuse a late or needless answer, even if no owner has closed its pause yet."""
        is_late = pause.closes_at is not None and now >= pause.closes_at
        if pause.state != "open" or is_late or await _MootCheck(self._store, self._folds, now).is_moot(pause):
            fold = await self._folds.read(pause.execution_id)
            reason = await why_closed(self._store, pause, fold.replay, fold.withdrawals)
            raise PauseClosedError(f"pause {pause.id} ({pause.name}) takes no answer: {reason}")

    async def start_of(self, execution_id: str) -> ExecutionStarted:
        """It holds the whole input, so it is not read again for each answer. Raises `NotFoundError`."""
        if (started := (await self._folds.read(execution_id)).started) is None:
            raise NotFoundError(f"no execution has the id {execution_id!r} in {self._store.address}")
        return started


class _MootCheck:
    """One look at the store, for any number of pauses."""

    def __init__(self, store: Store, folds: _Folds, now: float) -> None:
        self._store = store
        self._folds = folds
        self._now = now
        self._journals: dict[str, tuple[_Fold, Summary | None]] = {}
        self._settled: dict[tuple[str, StepPath], bool] = {}

    async def is_moot(self, pause: StoredPause) -> bool:
        started = (await self._read(pause.execution_id))[0].started
        above = [(link.execution_id, link.path) for link in started.ancestors if link.may_cancel] if started else []
        for execution_id, path in (*above, (pause.execution_id, pause.path)):
            fold, summary = await self._read(execution_id)
            if summary is None:
                continue
            if (child := fold.replay.children.get(path)) is not None and child.is_cancelled and not child.needs_retry:
                return True
            for launch, index in list(branches_above(fold.replay.launches, path)):
                if launch.decided is not None and launch.decided.is_reached:
                    return True
                if launch.decided is not None or launch.started.path in fold.replay.reopened:
                    continue
                key = execution_id, launch.started.path
                if key not in self._settled:
                    self._settled[key] = await self._is_settled(summary, fold, launch)
                # An owner applies its deadlines itself, and may be moving them.
                if self._settled[key] or (not summary.is_held and self._now >= launch.deadline_of(index)):
                    return True
        return False

    async def _is_settled(self, summary: Summary, fold: _Fold, launch: LaunchRecord) -> bool:
        root_id, started, stop = summary.root_id, launch.started, fold.replay.stop
        width = sum(copies for _, copies in started.branches)
        is_on_time = stop is not None and stop.status is ExecutionStatus.PAUSED and self._now < (stop.wake_at or inf)
        counts_expiries = not summary.is_held and not is_on_time
        may_have_answers = summary.id != root_id or not summary.is_at_rest
        if not started.fewest or not (counts_expiries or (may_have_answers and (started.enough or inf) < width)):
            return False
        length, open_pauses = fold.length, await self._store.count_pauses(now=self._now, root_id=root_id)
        last = fold.margins.get(started.path)
        if last is not None and last.counts_expiries >= counts_expiries:
            changes = length - last.journal_length + max(last.open_pauses - open_pauses, 0)
            if changes < last.branches:
                return False
        counted, lost = await self._outcomes(root_id, fold.replay, launch, counts_expiries=counts_expiries)
        spare = width - len(lost) - started.fewest if counts_expiries else inf
        margin = min((started.enough or inf) - len(counted), spare + 1)
        fold.margins[started.path] = _Margin(margin, length, open_pauses, counts_expiries)
        return margin <= 0

    async def _outcomes(
        self, root_id: str, replay: ReplayState, launch: LaunchRecord, *, counts_expiries: bool
    ) -> tuple[set[int], set[int]]:
        """The branches that are sure to count, and those that are sure not to."""
        ended = {event.index: event for event in launch.history if type(event) is BranchEnded}
        counted = {index for index, event in ended.items() if event.verdict == "counted"}
        lost = {index for index, event in ended.items() if event.status != "finished" or event.rejected_by}
        paused = {event.index: event for event in launch.history if type(event) is BranchPaused}
        final = {event.final_pause: index for index, event in paused.items() if event.final_pause is not None}
        required: dict[str, int] = {}
        for path, pause in replay.pauses.items():
            own, index = next(branches_above(replay.launches, path), (None, 0))
            if own is launch and pause.opened.is_final:
                final[pause.opened.id] = index
            has_expired = counts_expiries and pause.is_open and self._now >= (pause.opened.expires_at or inf)
            if own is launch and pause.opened.is_required and has_expired:
                required[pause.opened.id] = index
        closed = {id: index for id, index in (final | required).items() if index not in ended}
        for each in await self._store.pauses(now=self._now, root_id=root_id) if closed else ():
            closed.pop(each.id, None)
        for id, index in closed.items():
            is_answered = (row := await self._store.pause(id)) is not None and row.state == "answered"
            if is_answered and id in final:
                counted.add(index)
            elif not is_answered and id in required:
                lost.add(index)
        return counted, lost

    async def _read(self, execution_id: str) -> tuple[_Fold, Summary | None]:
        if execution_id not in self._journals:
            summary = await self._store.summary(execution_id)
            fold = await self._folds.read(execution_id)
            self._journals[execution_id] = fold, summary
        return self._journals[execution_id]
