"""Why an execution may not start or go on: its budget is used up, or nobody is left to take its answer."""

import os
from itertools import takewhile

from quoral.core.budgets import budget_exceeded, limits_at, overspent, used_up
from quoral.core.error_records import record_error
from quoral.core.errors import BudgetExceededError, ExecutionCancelledError, QuoralError, StoreError
from quoral.core.money import PoolLimit
from quoral.core.statuses import ExecutionStatus
from quoral.engine.environment import Environment
from quoral.journal.events import Event, ExecutionContinued, ExecutionStarted, ExecutionStopped, StepStarted
from quoral.journal.index import asks_for_retry
from quoral.stores.contract import Store

CONNECTED_ID_PREFIX = "chatcmpl-connected-"
"""Begins the id of a chat that only its open connection can take the answer of."""


def connected_id(store: Store) -> str:
    """A new id for such a chat. It names the server that has the connection, as the owner that `store` is."""
    return f"{CONNECTED_ID_PREFIX}{store.owner_id()}-{os.urandom(12).hex()}"


async def used_up_budget(
    store: Store, workflow: str, budgets: tuple[PoolLimit, ...], now: float
) -> BudgetExceededError | None:
    """What calls in flight hold is left aside, since they may not use it."""
    for limit in limits_at(budgets, now):
        if limit.key is not None and (used := used_up(limit.limit, await store.spent(limit.pool))):
            return budget_exceeded(f"{workflow} was not started: its budget is used up, with {used}.", limit)
    return None


async def refusal_to_go_on(env: Environment) -> tuple[ExecutionStopped, QuoralError] | None:
    """The stop and the error of an execution that was taken up again, and must run no step."""
    if env.journal.epoch == 1:
        return None
    events, budgets, now = env.journal.events, env.replay.terms.budgets, env.clock.time()
    if env.depth == 1 and env.id.startswith(CONNECTED_ID_PREFIX) and await _is_for_nobody(env):
        left = ExecutionCancelledError(f"execution {env.id} was cancelled, since it lost its client with its server")
        return ExecutionStopped(now, status=ExecutionStatus.CANCELLED, error=record_error(left)), left
    if not budgets or not (causes := _retries_and_queueings(events)):
        return None
    store, workflow = env.services.store, env.started.workflow
    try:
        error = await used_up_budget(store, workflow, budgets, now) if env.depth == 1 else None
        if error is None and any(map(asks_for_retry, causes)):
            error = await _overspent_budget(store, workflow, budgets)
    except StoreError as failure:
        raise env.journal.abort(failure) from None
    if error is None:
        return None
    return ExecutionStopped(now, status=ExecutionStatus.FAILED, error=record_error(error)), error


async def _overspent_budget(store: Store, workflow: str, budgets: tuple[PoolLimit, ...]) -> BudgetExceededError | None:
    """Of those with no key. One that is only just spent lets a retry through, since the steps left may be free."""
    for limit in budgets:
        if limit.key is None and (excess := overspent(limit.limit, await store.spent(limit.pool))):
            return budget_exceeded(f"{workflow} was not retried: it is over its budget, with {excess}.", limit)
    return None


def _retries_and_queueings(events: list[Event]) -> list[Event]:
    """Those after which it has begun no step."""
    latest = takewhile(lambda event: type(event) is not StepStarted, reversed(events))
    return [event for event in latest if asks_for_retry(event) or _is_stop(event, ExecutionStatus.QUEUED)]


async def _is_for_nobody(env: Environment) -> bool:
    """A chat that has begun is finished, unless that would put an answer that nobody saw into a thread."""
    events, has_thread = env.journal.events, env.started.thread is not None
    if any(asks_for_retry(event) or _is_stop(event, ExecutionStatus.PAUSED) for event in events):
        return False  # Somebody knows it by its id.
    if has_thread and _was_cut_off(events):
        return True
    if not has_thread and any(type(event) is StepStarted for event in events):
        return False
    try:
        return not await env.services.store.is_alive(env.id.removeprefix(CONNECTED_ID_PREFIX).partition("-")[0])
    except StoreError as failure:
        raise env.journal.abort(failure) from None


def _was_cut_off(events: list[Event]) -> bool:
    """Whether its last owner died or was interrupted."""
    marks = [event for event in events if isinstance(event, ExecutionStarted | ExecutionContinued | ExecutionStopped)]
    return any(
        type(mark) is not ExecutionStopped or mark.status is ExecutionStatus.INTERRUPTED for mark in marks[-2:-1]
    )


def _is_stop(event: Event, status: ExecutionStatus) -> bool:
    return type(event) is ExecutionStopped and event.status is status
