"""The model calls of one execution that are in flight, and its holds on budgets and slots."""

import asyncio
from collections.abc import Callable, Sequence

from quoral.core.clock import resolve
from quoral.core.errors import StoreError
from quoral.core.money import Amount, PoolLimit, Refusal, Usage
from quoral.core.paths import StepPath, prefixes
from quoral.core.runtime import CallOutcome
from quoral.engine.services import Services
from quoral.engine.stopping import StoppableSteps
from quoral.engine.writer import JournalWriter
from quoral.journal.events import CallEnded

CALL_GRACE = 0.5
"""Real seconds for which a stopping execution waits for cancelled calls to say what they used."""


class CallLedger:
    __slots__ = (
        "_all_ended",
        "_budget_errors",
        "_execution_id",
        "_holds",
        "_journal",
        "_keys",
        "_outages",
        "_services",
        "stoppable",
    )

    def __init__(self, services: Services, execution_id: str, journal: JournalWriter) -> None:
        self._services = services
        self._execution_id = execution_id
        self._journal = journal
        self._keys = 0
        self.stoppable = StoppableSteps()
        self._budget_errors: dict[StepPath, Exception] = {}
        self._holds: dict[str, None] = {}
        self._outages: dict[Callable[[], str | None], StepPath] = {}
        self._all_ended: asyncio.Future[None] | None = None

    def new_key(self) -> str:
        """A key for a call or hold that this execution has never used."""
        self._keys += 1
        return f"{self._journal.epoch}.{self._keys}"

    def watch(self, outage: Callable[[], str | None], path: StepPath) -> None:
        self._outages[outage] = path

    def unwatch(self, outage: Callable[[], str | None]) -> None:
        del self._outages[outage]

    def outage_below(self, path: StepPath) -> str | None:
        """The provider's fault that some request at or below `path` is waiting out."""
        faults = (outage() for outage, where in self._outages.items() if path in prefixes(where))
        return next(filter(None, faults), None)

    def note_budget_error(self, path: StepPath, error: Exception) -> None:
        self._budget_errors.update(dict.fromkeys((*prefixes(path), path), error))

    def budget_error(self, path: StepPath) -> Exception | None:
        """What a charge at or below `path` raised. It fails the step there, even if the step caught it."""
        return self._budget_errors.get(path)

    async def reserve(self, key: str, amount: Amount, limits: Sequence[PoolLimit]) -> Refusal | None:
        """Try once to hold `amount` on all of `limits`. A hold that is granted after its caller has left is freed."""
        journal = self._journal
        reserving = self._services.store.reserve(self._execution_id, journal.epoch, key, amount, limits)
        attempt = asyncio.ensure_future(reserving)
        try:
            refusal = await asyncio.shield(attempt)
        except StoreError as error:
            raise journal.abort(error) from None
        except asyncio.CancelledError:
            attempt.add_done_callback(lambda _: journal.free_hold(key))
            self._services.abandon(attempt)
            raise
        if refusal is None:
            self._holds[key] = None
        return refusal

    def release(self, key: str) -> None:
        if key in self._holds:
            del self._holds[key]
            self._journal.free_hold(key)

    def end(self, key: str, outcome: CallOutcome, usage: Usage | None = None) -> None:
        """Journal what a call used, by default its estimate, and free its hold in the same write."""
        open_calls = self._journal.replay.open_calls
        if (call := open_calls.get(key)) is not None:
            now = self._services.clock.time()
            used = usage or call.estimate
            self._journal.add(CallEnded(now, call.path, key=key, outcome=outcome, usage=used, booking=call.booking))
            if self._all_ended is not None and not open_calls:
                resolve(self._all_ended)
        self.release(key)

    def end_all(self, outcome: CallOutcome) -> None:
        for key in tuple(self._journal.replay.open_calls):
            self.end(key, outcome)

    async def wait_for_cancelled(self) -> None:
        self._all_ended = self._services.writes.loop.create_future()
        await asyncio.wait([self._all_ended], timeout=CALL_GRACE)
        self.end_all("cancelled")
