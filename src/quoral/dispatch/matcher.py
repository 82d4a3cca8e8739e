"""Finds a worker the ready executions that it can run, so that it never claims any other.

The store hands over those that run under one of the worker's own flows. Any other is read first, and claimed only if a
version fits it. One that none fits is left as it is, for a worker that has its code.
"""

from typing import Unpack

from quoral.analysis.plan import Plan
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.fitting import Match, find_match, own_version
from quoral.dispatch.runner import Runner, logger
from quoral.engine.execution import Execution
from quoral.results.render.wording import plain
from quoral.stores.contract import CorruptError, Summary
from quoral.stores.filters import ReadyFilters

LOOK_INTERVAL = 1.0
"""Seconds between looks for executions of other flows, while the worker has enough of its own."""
REFUSAL_SECONDS = 60.0
"""How long a refusal is trusted. Another worker may meanwhile end the child that did not fit."""


class Matcher:
    def __init__(self, runner: Runner, catalog: Catalog) -> None:
        self.catalog = catalog
        self._runner = runner
        self._refused_until: dict[str, float] = {}
        self._look_at = 0.0

    @property
    def has_refused(self) -> bool:
        return bool(self._refused_until)

    async def claim_ready(self, limit: int, **filters: Unpack[ReadyFilters]) -> list[Execution]:
        """Run up to `limit` executions. Gives none only if there is none that this worker can run."""
        is_due = self._now() >= self._look_at
        if is_due and (taken := await self._claim_other(**filters)):
            return taken
        taken = await self._runner.claim_ready(self.catalog, limit, **filters)
        return taken if taken or is_due else await self._claim_other(**filters)

    async def plan_for(self, summary: Summary) -> Plan | None:
        """The version to run an execution with, if there is one here."""
        if (own := own_version(self.catalog, summary)) is not None:
            return own
        if self._is_refused(summary.id):
            return None
        store = self._runner.store
        try:
            events = await store.read(summary.id)
            match = await find_match(store, self.catalog, events) if events else Match()
        except CorruptError as error:
            if (versions := self.catalog.versions(summary.workflow)) and error.execution_id == summary.id:
                return versions[0]  # The claim sets it aside.
            match = Match(None, str(error))
        if match.problem:
            self._refuse(summary.id, match.problem)
        return match.plan

    async def _claim_other(self, **filters: Unpack[ReadyFilters]) -> list[Execution]:
        """Claim the oldest ready execution that fits, whatever flow it runs under."""
        store, now = self._runner.store, self._now()
        seen: set[str] = set()
        self._look_at = now + LOOK_INTERVAL
        limit = len(self._refused_until) + 1
        while True:
            ready = await store.list_ready(list(self.catalog), now=now, limit=limit, **filters)
            for execution_id in [each for each in ready if each not in seen and not self._is_refused(each)]:
                seen.add(execution_id)
                summary = await store.summary(execution_id)
                if summary is None or summary.is_held or not (summary.is_ready or summary.is_due(now)):
                    continue
                if (plan := await self.plan_for(summary)) and (taken := await self._runner.claim(execution_id, plan)):
                    self._look_at = self._look_at if plan.digest == summary.flow else now
                    return [taken]
            if len(ready) < limit:
                return []
            limit *= 4

    def _refuse(self, execution_id: str, problem: str) -> None:
        now = self._now()
        if self._refused_until.pop(execution_id, None) is None:
            logger.warning("left execution %s to a worker whose code fits it: %s", execution_id, plain(problem))
        self._refused_until[execution_id] = now + REFUSAL_SECONDS
        while self._refused_until[oldest := next(iter(self._refused_until))] < now - REFUSAL_SECONDS:
            del self._refused_until[oldest]

    def _is_refused(self, execution_id: str) -> bool:
        return self._now() < self._refused_until.get(execution_id, 0.0)

    def _now(self) -> float:
        return self._runner.services.clock.time()
