"""Runs one undo from what its step journalled, until it has finished or has used up its attempts."""

import asyncio
import logging
from datetime import timedelta
from functools import partial
from typing import Any

from quoral.analysis.plan import Plan
from quoral.analysis.planned_undo import PlannedUndo, undo_key
from quoral.core.error_records import record_error
from quoral.core.errors import FlowChangedError
from quoral.engine.context import StepContext
from quoral.engine.environment import Environment
from quoral.engine.frame import Frame
from quoral.engine.state.state import State
from quoral.engine.steps import as_step_error, backoff, run_with_timeout
from quoral.flow.steps import Retry
from quoral.journal import events as ev
from quoral.journal.effects import Effect
from quoral.results.render.wording import plain

DEFAULT_RETRY = Retry()


class UndoContext(StepContext):
    def __init__(self, frame: Frame, name: str, effect: ev.EffectStarted, attempt: int) -> None:
        super().__init__(frame, name, effect.path, attempt)
        self._effect = effect

    @property
    def execution_id(self) -> str:
        origin = self._effect.origin
        return super().execution_id if origin is None else origin.execution_id

    @property
    def depth(self) -> int:
        origin = self._effect.origin
        return super().depth + (0 if origin is None else len(origin.positions) - 1)

    @property
    def idempotency_key(self) -> str:
        return f"{self._effect.key}-undo"


async def run_undo(plan: Plan, env: Environment, effect: Effect) -> None:
    started, journal, clock = effect.started, env.journal, env.clock
    path, key, undo = started.path, started.key, plan.undos.get(undo_key(started.workflow, started.step))
    name, retry = (started.step, None) if undo is None else (undo.action.name, undo.action.retry or DEFAULT_RETRY)
    while key in env.replay.effects.pending:
        if effect.failure is not None and effect.failure.retry_at is not None:
            await clock.sleep(timedelta(seconds=effect.failure.retry_at - clock.time()))
        await journal.confirm_lease(clock)
        attempt = effect.failed_attempts + 1
        journal.add_lazily(ev.UndoStarted(clock.time(), path, key, step=name, attempt=attempt))
        try:
            if undo is None:
                raise FlowChangedError(
                    f"{started.step} of {started.workflow} had an undo when it ran, and has none now"
                )
            await _attempt(undo, Frame(env, plan, {}, None, 0), effect, attempt)
            ended: ev.EffectEvent = ev.UndoFinished(clock.time(), path, key)
        except (Exception, SystemExit, asyncio.CancelledError) as raised:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise asyncio.CancelledError from None
            error = as_step_error(raised, name, path)
            wait, now = backoff(retry, error, attempt), clock.time()
            ended = ev.UndoFailed(
                now, path, key, error=record_error(error), retry_at=None if wait is None else now + wait
            )
            if wait is None:
                message = "execution %s could not undo %s at %s, with the key %s: %s"
                reason = plain(record_error(error).message)
                logging.getLogger("quoral").warning(message, env.id, started.step, path, key, reason)
        await journal.flush(journal.add(ended))
        if env.lifecycle.has_let_go:
            return


async def _attempt(undo: PlannedUndo, frame: Frame, effect: Effect, attempt: int) -> None:
    started, services = effect.started, frame.env.services
    frame.copy_number, frame.item_index = started.copy_number, started.item_index
    if undo.state is not None and started.state is not ev.NOTHING:
        frame.state = State.initial(undo.state).apply(bytes(started.state))
    context = UndoContext(frame, undo.action.name, started, attempt)
    values: dict[str, Any] = {}
    for param in undo.params:
        if param.source == "context":
            values[param.name] = context
        elif param.source == "output":
            finished, codec = effect.finished, undo.output
            values[param.name] = codec.decode(bytes(finished.output), finished.variant) if finished and codec else None
        elif param.codec is not None and param.name in started.arguments:
            variant, data = started.arguments[param.name]
            values[param.name] = param.codec.decode(bytes(data), variant)
    args = [values.pop(param.name) for param in undo.params if param.is_positional and param.name in values]
    call = partial(services.threads.call, undo.action.function, args, values)
    timeout = undo.action.timeout
    await (call() if timeout is None else run_with_timeout(call, timeout, services, context))
