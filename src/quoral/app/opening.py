"""Turns a call to run a workflow into a root execution: a new one, or the one that has its id."""

import asyncio
from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.app.admission import check_keyed_budgets
from quoral.app.budget_terms import Limits, first_of_kind, limits_of, with_limits
from quoral.app.revisions import check_same_version
from quoral.core.encoding.codec import CodecError
from quoral.core.errors import ExecutionConflictError, InputError
from quoral.core.money import Budget
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.dispatcher import Dispatcher
from quoral.dispatch.fitting import require_fit
from quoral.dispatch.runner import Runner
from quoral.engine.execution import Execution
from quoral.engine.services import Services
from quoral.engine.starts import conflict_hint, new_start, pick_start, same_input
from quoral.journal.events import Event, ExecutionContinued, ExecutionStarted, Terms
from quoral.journal.index import map_pool
from quoral.journal.replay import ReplayState
from quoral.stores.contract import ExecutionExistsError, Store


class RunRequest(Struct, frozen=True):
    """One call of `execute` or `start`, or one row of `map`. `describe_start` turns it into the first event."""

    plan: Plan
    plans: Mapping[str, Plan]
    """Those of its whole tree."""
    input: Any
    id: str
    is_id_new: bool
    """Whether the id was just made up, so that there is no need to look for it."""
    budget: Budget | None
    """The caller's own."""
    default_budgets: tuple[Budget, ...]
    """The app's. The first of each kind applies."""
    retry: bool
    map_id: str | None = None
    reuse: str | None = None
    """The execution, or batch, whose recorded answers it may take."""
    also_reuse: tuple[str, ...] = ()
    kept_keys: dict[str, str] = {}
    history: bytes | None = None
    """As `encode_history` gives it."""
    tags: dict[str, str] = {}
    thread: str | None = None
    earlier_budgets: tuple[Budget, ...] = ()
    """Those that its batch was run under before."""

    @property
    def has_keyed_budget(self) -> bool:
        budgets = self._budgets
        return any(budgets) and any(each and each.key for each in budgets)

    @property
    def _budgets(self) -> tuple[Budget | None, ...]:
        return self.budget, *self.earlier_budgets, self.plan.budget, *self.default_budgets

    def terms(self) -> Terms:
        terms = Terms(
            (),
            self.plan.max_concurrent_executions,
            self.plan.is_spread,
            reuse=self.reuse,
            also_reuse=self.also_reuse,
            kept_keys=self.kept_keys,
        )
        return with_limits(terms, self._limits) if any(self._budgets) else terms

    def _limits(self, is_keyed: bool) -> Limits:
        given = first_of_kind((self.budget, *self.earlier_budgets), is_keyed=is_keyed)
        own = first_of_kind((self.plan.budget,), is_keyed=is_keyed)
        default = first_of_kind(self.default_budgets, is_keyed=is_keyed)
        if self.map_id is None:
            pooled = [(given or own or default, self.id)]
        else:
            pooled = [(given or default, map_pool(self.map_id)), (own, self.id)]
        return Limits(tuple(budget.in_pool(pool) for budget, pool in pooled if budget), given is not None)


async def earlier_map_budgets(store: Store, batch: RunRequest) -> tuple[Budget, ...]:
    """The budgets that a map was run under, which its later rows keep by the rule of `_terms_to_go_on`."""
    kept, own_key = [], batch.plan.budget and batch.plan.budget.key
    for newest in await store.summaries(map_id=batch.id, limit=1):
        terms = ReplayState(await store.read(newest.id)).terms
        for is_keyed in (False, True):
            limits = limits_of(terms, is_keyed=is_keyed)
            may_keep = limits.is_given or first_of_kind(batch.default_budgets, is_keyed=is_keyed) is None
            for limit in limits.each[:1]:
                is_shared = (limits.is_given or limit.key != own_key) if is_keyed else limit.pool == map_pool(batch.id)
                if is_shared and may_keep:
                    kept.append(limit.budget)
    return tuple(kept)


def describe_start(services: Services, request: RunRequest) -> ExecutionStarted:
    try:
        start, variant, data, _ = pick_start(request.plan, request.input)
    except CodecError as error:
        raise InputError(f"the input does not fit {request.plan.name}: {error}") from None
    started = new_start(services, request.plan, start, Raw(data), variant, request.terms(), map_id=request.map_id)
    if request.tags or request.thread is not None:
        started = replace(started, tags=request.tags, thread=request.thread)
    return started if request.history is None else replace(started, history=Raw(request.history))


async def open_execution(dispatcher: Dispatcher, request: RunRequest) -> Execution | None:
    """Store a new execution and give it, or check the existing one and ask it to go on as the request says."""
    runner, started = dispatcher.runner, describe_start(dispatcher.runner.services, request)
    while True:
        events = [] if request.is_id_new else await runner.store.read(request.id)
        if events:
            await _reopen(runner, request, started, events)
            return None
        await check_keyed_budgets(runner.store, started)
        concurrent = runner.live.get(request.id)
        execution = concurrent or dispatcher.begin(request.id, request.plan, started)
        try:
            await execution.wait_until_stored()
        except asyncio.CancelledError:
            if concurrent is None:
                execution.interrupt()
            raise
        failure = execution.journal.failure
        if concurrent is None and failure is None:
            return execution
        if failure is not None:
            await asyncio.wait([execution.lifecycle.ending])
            if not isinstance(failure, ExecutionExistsError):
                raise failure


async def _reopen(runner: Runner, request: RunRequest, wanted: ExecutionStarted, events: list[Event]) -> None:
    stored, plan, replay = events[0], request.plan, ReplayState(events)
    assert isinstance(stored, ExecutionStarted)
    if stored.workflow != plan.name or stored.ancestors:
        what = f"a child of {stored.ancestors[0].execution_id!r}" if stored.ancestors else f"a run of {stored.workflow}"
        raise ExecutionConflictError(f"execution {request.id!r} is {what}, not a run of {plan.name}; use another id")
    is_finished = replay.stop is not None and replay.stop.status is ExecutionStatus.FINISHED
    is_retry = request.retry and (replay.has_ended or replay.effects.ending is not None) and not is_finished
    goes_on = is_retry or not replay.has_ended
    if is_retry and stored.map_id is not None and not request.id.startswith(f"{stored.map_id}:"):
        raise ExecutionConflictError(
            f"execution {request.id!r} was replaced when batch {stored.map_id!r} was redone, so it cannot be retried; "
            "fork it instead"
        )
    if goes_on:
        await require_fit(runner.store, request.id, plan, events)
    else:
        await check_same_version(runner.store, request.id, stored, plan)
    if not same_input(plan, stored, wanted):
        hint = conflict_hint(plan, stored, wanted)
        raise ExecutionConflictError(f"execution {request.id!r} was started with another input; {hint}")
    if request.history is not None and request.history != bytes(stored.history):
        raise ExecutionConflictError(f"execution {request.id!r} was started with another history; use another id")
    if wanted.tags not in ({}, stored.tags):
        raise ExecutionConflictError(f"execution {request.id!r} was started with other tags; use another id")
    if wanted.thread not in (None, stored.thread):
        raise ExecutionConflictError(f"execution {request.id!r} is not in the thread {wanted.thread!r}; use another id")
    terms = _terms_to_go_on(replay.terms, wanted.terms)
    if is_retry or (goes_on and terms != replay.terms):
        await runner.post(request.id, stored, ExecutionContinued(wanted.at, is_retry=is_retry, terms=terms))


def _terms_to_go_on(stored: Terms, wanted: Terms) -> Terms:
    """A budget that a caller named stays until a caller names another of its kind. None is dropped by omission."""
    sources = wanted if wanted.reuse else stored
    wanted = replace(wanted, reuse=sources.reuse, also_reuse=sources.also_reuse, kept_keys=stored.kept_keys)

    def choose(is_keyed: bool) -> Limits:
        old, new = limits_of(stored, is_keyed=is_keyed), limits_of(wanted, is_keyed=is_keyed)
        return new if new.is_given or (new.each and not old.is_given) else old

    return with_limits(wanted, choose)
