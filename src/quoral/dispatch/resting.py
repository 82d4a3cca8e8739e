"""Keeps the state of the long executions that this process has lately left waiting, so that no answer replays them.

They are released as any other is, so any process may take them. The state is used only if the store says, with the next
claim, that the journal has not changed. Anything but answers and children's reports has it replayed as well.
"""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from quoral.analysis.plan import Plan
from quoral.engine.environment import Environment
from quoral.engine.execution import Execution
from quoral.journal import events as ev
from quoral.journal.cache import JournalCache, size_of
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Claim


class _Resting(Struct):
    env: Environment
    plan: Plan | None
    length: int = 0
    size: int = 0
    """Of the first `length` events."""


class RestingExecutions(Mapping[str, list[ev.Event]]):
    """As a mapping, it has their journals."""

    def __init__(self) -> None:
        self._cache = JournalCache[_Resting](on_drop=lambda resting: resting.env.drop_walk())
        self._running: dict[str, _Resting] = {}
        """Those that have been taken, with their size so far."""

    def __getitem__(self, execution_id: str) -> list[ev.Event]:
        if (resting := self._cache.get(execution_id)) is None:
            raise KeyError(execution_id)
        return resting.env.journal.events

    def __iter__(self) -> Iterator[str]:
        return iter(self._cache)

    def __len__(self) -> int:
        return len(tuple(self._cache))

    def keep(self, execution: Execution) -> None:
        """Take note that an execution has been released."""
        resting, env = self._running.pop(execution.id, None), execution.resting
        if env is None:
            self._cache.drop(execution.id)
            return
        if resting is None or resting.env is not env:
            resting = _Resting(env, execution.plan)
        events = env.journal.events
        resting.size += size_of(events[resting.length :])
        resting.length = len(events)
        self._cache.put(execution.id, resting, resting.size)

    def flow_of(self, claim: Claim) -> str | None:
        """The digest of the claimed execution's flow, if it is known here."""
        resting = self._find(claim)
        return None if resting is None else resting.env.replay.flow

    def take(self, claim: Claim, plan: Plan | None, now: float) -> Environment | None:
        """The state that a claimed execution can go on with, if there is one."""
        resting = self._find(claim)
        if resting is None or resting.plan is not plan or not _only_goes_on(claim, resting.env.replay, now):
            self._cache.drop(claim.execution_id)
            return None
        self._cache.take(claim.execution_id)
        self._running[claim.execution_id] = resting
        return resting.env

    def clear(self) -> None:
        for execution_id in self._cache:
            self._cache.drop(execution_id)

    def _find(self, claim: Claim) -> _Resting | None:
        resting = self._cache.get(claim.execution_id)
        return resting if resting is not None and resting.env.journal.events is claim.events else None


def _only_goes_on(claim: Claim, replay: ReplayState, now: float) -> bool:
    """Whether no time has run out, and the mail neither cancels, retries nor changes the terms."""
    assert replay.stop is not None
    if replay.stop.wake_at is not None and replay.stop.wake_at <= now:
        return False
    for event in (message.event for message in claim.mail):
        if type(event) is ev.CancelRequested:
            return False
        if type(event) is ev.ExecutionContinued and (event.is_retry or event.terms not in (None, replay.terms)):
            return False
    return True
