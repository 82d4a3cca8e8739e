"""One process's hold on an execution: from its creation or claim to the write that releases it.

This is the only module that moves an execution through its `Lifecycle`, and the only one that reads its inbox.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.core.error_records import record_error
from quoral.core.errors import (
    ExecutionCancelledError,
    ProviderUnreachableError,
    RepeatedCrashError,
)
from quoral.core.paths import ROOT
from quoral.core.statuses import ExecutionStatus
from quoral.engine.crashes import FREE_DEATHS, MAX_DEATHS, count_deaths, crash_error
from quoral.engine.environment import Environment
from quoral.engine.fit.fit import Fit, check_fit, flow_changed_error
from quoral.engine.interpreter import interpret
from quoral.engine.lifecycle import Ending, Phase
from quoral.engine.services import Services
from quoral.engine.starts import model_version
from quoral.engine.tree.children import Owner
from quoral.engine.tree.routing import route
from quoral.engine.undo.attempts import run_undo
from quoral.engine.undo.leftovers import LEFTOVERS_KEY
from quoral.engine.undo.reset import with_cost_of_retry
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev
from quoral.journal.index import map_pool, stands_alone
from quoral.stores.contract import Message, Release, StoredFlow, Write

RECHECK_AFTER = 30.0
"""Seconds until workers try again what an error interrupted: an outage, or code that does not match."""
_execution_id_of = attrgetter("execution_id")


class Execution:
    def __init__(
        self,
        services: Services,
        owner: Owner,
        *,
        id: str,
        epoch: int,
        started: ev.ExecutionStarted,
        events: list[ev.Event],
        plan: Plan | None,
        on_end: Callable[["Execution"], None],
        rested: Environment | None = None,
    ) -> None:
        """Without its `plan`, it can only journal its mail or be cancelled. `on_end` comes before any waiter wakes.

        `rested` is what `resting` gave when it was last released, with the same `events` and `plan`.
        """
        self.id = id
        if rested is None:
            pools = (id, *map(_execution_id_of, started.ancestors))
            if started.map_id is not None:
                pools += (map_pool(started.map_id),)
            first = Write(id, epoch, len(events), [], pools)
            self.journal = JournalWriter(services.writes, first, events, on_commit=self._committed, on_error=self.abort)
            has_children = bool(self.journal.replay.children) or (plan is not None and plan.has_children)
            self._env = Environment(services, owner, id, started, self.journal, has_children=has_children)
        else:
            self._env, self.journal = rested, rested.journal
            self.journal.reopen(epoch, on_commit=self._committed, on_error=self.abort)
            rested.reopen()
        if (plan is not None and plan.undos) or self.journal.replay.effects.has_any:
            self._env.enable_undos(None if plan is None else partial(run_undo, plan))
        self.lifecycle = self._env.lifecycle
        self.plan = plan
        self.resting: Environment | None = None
        """Once it has been released to wait: its state, if a later claim can go on with that."""
        self._on_end = on_end
        self._taken_keys: dict[str, None] = {}
        self._cancel_keys: list[str] = []
        self._parent_takes_undos = False
        self._ending: Ending | None = None
        """Set with the last write."""

    @property
    def uncommitted_children(self) -> list[str]:
        """Those that a failed write may have created for this owner."""
        return [] if self._env.tree is None else self._env.tree.children.uncommitted_ids

    def begin(self) -> None:
        """Run an execution that has no events yet, or only its start."""
        if not self.journal.events:
            self._create()
        self.lifecycle.enter(Phase.RUNNING, self._run())

    def enqueue(self) -> None:
        """Store a new execution and leave it to a worker."""
        self._create()
        stop = self._stop(ExecutionStatus.QUEUED)
        self.journal.add(stop)
        self._release(stop, Release(is_ready=True))

    def resume(self, mail: Iterable[Message], shape: bytes | None = None) -> None:
        """Go on from the records. `shape` is that of the flow that it last ran under, if the plan has another."""
        env, journal, replay, plan = self._env, self.journal, self.journal.replay, self.plan
        last_stop, length, was_asked = replay.stop, len(journal.events), False
        deaths = count_deaths(journal)
        if (env.tree is not None or replay.timed) and not replay.has_ended and env.walk is None:
            env.queue_time.recover(env.clock.time())
        for message in mail:
            self._take(message)
            was_asked |= isinstance(message.event, ev.ExecutionContinued)
        if replay.stop is not None and replay.has_ended:
            if was_asked:  # A parent that cancelled it too late dropped its report, and wants it after all.
                self._report(replay.stop)
            self._release(replay.stop, Release())
            return
        env.calls.end_all("lost")
        journal.free_stale_holds()
        fit = Fit() if plan is None or plan.digest == replay.flow else check_fit(plan, shape, journal.events)
        if replay.effects.ending is not None:
            self._end_from_outside(replay.effects.ending, None)
        elif replay.is_cancel_requested:
            self._cancel()
        elif plan is not None and fit.problem is None:
            if fit.migration is not None:
                journal.create(StoredFlow(plan.digest, plan.shape))
            journal.add(self._continuation(plan, deaths, fit.migration))
            if deaths >= MAX_DEATHS:
                error = crash_error(env, deaths)
                self._end_from_outside(replace(self._stop(ExecutionStatus.FAILED), error=record_error(error)), error)
            elif deaths > FREE_DEATHS:
                self.abort(crash_error(env, deaths))
            else:
                self.lifecycle.enter(Phase.RUNNING, self._run())
        else:
            stop = self._stop(ExecutionStatus.INTERRUPTED)
            if last_stop is None or last_stop.status is not stop.status or len(journal.events) > length:
                journal.add(stop)
            changed = None if fit.problem is None else flow_changed_error(env.started.workflow, self.id, fit.problem)
            self._release(stop, self._release_for(stop, changed), changed)

    async def wait_until_stored(self) -> None:
        """Wait for the first commit, or for its failure."""
        if not self.journal.committed and self.journal.failure is None:
            await asyncio.wait([asyncio.ensure_future(self.journal.flush())])

    def deliver(self, message: Message) -> None:
        """Take a message from the inbox. One that comes while the execution stops is left for its next owner."""
        if not self.lifecycle.is_stopping and message.key not in self._taken_keys:
            self._take(message)
            if isinstance(message.event, ev.CancelRequested):
                self._cancel()

    def interrupt(self) -> None:
        """Stop, and leave the execution to be continued."""
        is_undoing = self.journal.replay.effects.ending is not None
        self._close_from_outside(
            self._stop(ExecutionStatus.UNDOING if is_undoing else ExecutionStatus.INTERRUPTED), None
        )

    def abort(self, error: BaseException) -> None:
        """`interrupt` because of an error, so that workers wait before they try again."""
        stop = self._stop(ExecutionStatus.INTERRUPTED)
        if isinstance(error, RepeatedCrashError):
            stop = replace(stop, error=record_error(error), wake_at=error.retry_at)
        if self.journal.failure is None:
            self._close_from_outside(stop, error)
        elif self.lifecycle.phase is not Phase.RELEASED:
            # A last write that failed may still have been stored.
            wake_at = None if self._ending is None else self._ending.wake_at
            self._cancel_task()
            self._end(Ending(stop, self.journal.events, self.journal.replay.round, error, wake_at))
            self._drop_work()
            if self._env.tree is not None:
                self._env.tree.children.interrupt()

    def _stop(self, status: ExecutionStatus) -> ev.ExecutionStopped:
        return ev.ExecutionStopped(self._env.clock.time(), status=status)

    def _create(self) -> None:
        assert self.plan is not None
        self.journal.create(StoredFlow(self.plan.digest, self.plan.shape))
        self.journal.add(self._env.started)

    def _continuation(self, plan: Plan, deaths: int, migration: ev.Migration | None) -> ev.ExecutionContinued:
        replay, models = self.journal.replay, model_version(self._env.services, plan)
        settings = self._env.services.models.settings_versions(plan) if plan.model_steps else {}
        return ev.ExecutionContinued(
            self._env.clock.time(),
            prompt_version=None if plan.prompt_version == replay.prompt_version else plan.prompt_version,
            model_version=None if models == replay.model_version else models,
            settings_versions=None if settings == replay.settings_versions else settings,
            deaths=deaths,
            migration=migration,
            terms=replace(replay.terms, is_spread=True) if plan.is_spread and not replay.terms.is_spread else None,
        )

    def _take(self, message: Message) -> None:
        """Journal a message, or drop one that no longer applies."""
        event, env, replay = message.event, self._env, self.journal.replay
        self._taken_keys[message.key] = None
        if isinstance(event, ev.CancelRequested) and not replay.has_ended:
            # It stays in the inbox until the execution ends: after a crash, nothing else would wake a child.
            self._cancel_keys.append(message.key)
            self._parent_takes_undos |= event.is_from_parent
            if not replay.is_cancel_requested:
                self.journal.add(event)
                if env.undos is not None and not event.is_from_parent:
                    env.undos.request_failed()
            return
        self.journal.consume(message.key)
        if isinstance(event, ev.CancelRequested):
            # An ended child's effects are its parent's to undo.
            has_leftovers = replay.has_leftovers or message.key == LEFTOVERS_KEY
            if replay.stop is not None and has_leftovers and env.undos is not None and env.depth == 1:
                # Its thread already has its exchanges.
                self.journal.add(ev.UndoAllRequested(env.clock.time(), replace(replay.stop, history=())))
                env.undos.request_failed()
        elif isinstance(event, ev.ExecutionContinued):
            # A retry cannot reset what the interpreter is using.
            is_retry = event.is_retry and self.lifecycle.phase is Phase.LOADED and replay.can_retry
            while is_retry and self._cancel_keys:
                self.journal.consume(self._cancel_keys.pop())
                self._parent_takes_undos = False
            if is_retry or not replay.has_ended:
                self.journal.add(replace(event, is_retry=is_retry))
        elif isinstance(event, ev.PauseAnswered) and not replay.has_ended:
            pause = replay.pauses.get(event.path)
            if pause is not None and pause.takes_answer and pause.opened.id == event.id:
                self.journal.add(event)
                env.wakeups.notify(event)
        elif isinstance(event, ev.PathEvent) and env.tree is not None and not replay.has_ended:
            env.tree.children.take(event)

    def _cancel(self) -> None:
        error = ExecutionCancelledError(f"execution {self.id} was cancelled")
        self._end_from_outside(replace(self._stop(ExecutionStatus.CANCELLED), error=record_error(error)), error)

    async def _run(self) -> None:
        assert self.plan is not None
        error: BaseException | None
        try:
            stop, error = await interpret(self._env, self.plan)
            if self._env.undos is not None and stop.status.has_ended and not self._undoes_all(stop):
                self._env.withdraw(ROOT)
                await self._env.undos.finish()
                stop = replace(stop, at=self._env.clock.time())
        except BaseException as crash:
            stop, error = self._stop(ExecutionStatus.INTERRUPTED), crash
        if self.lifecycle.is_stopping:
            return
        undoes_all = self._undoes_all(stop)
        if undoes_all and (explained := with_cost_of_retry(stop)) is not None:
            stop, error = explained, None
        self.lifecycle.enter(Phase.UNDOING if undoes_all else Phase.CLOSING)
        self._drop_work()
        await (self._undo_all if undoes_all else self._close)(stop, error)

    def _undoes_all(self, stop: ev.ExecutionStopped) -> bool:
        """Whether effects must be taken back before it ends with `stop`."""
        effects = self.journal.replay.effects
        if not effects.open:
            return False
        if effects.ending is not None:
            return stop.status.has_ended
        if stop.status is ExecutionStatus.FAILED:
            return self.plan is not None and self.plan.undo_on_failure and not self._is_batch_outage(stop)
        return stop.status is ExecutionStatus.CANCELLED

    def _end_from_outside(self, stop: ev.ExecutionStopped, error: BaseException | None) -> None:
        if not self._undoes_all(stop):
            self._close_from_outside(replace(stop, at=self._env.clock.time()), error)
        elif not self.lifecycle.is_stopping:
            self._cancel_task()
            self.lifecycle.enter(Phase.UNDOING, self._undo_all(stop, error))
            self._drop_work()

    async def _undo_all(self, stop: ev.ExecutionStopped, error: BaseException | None) -> None:
        """Then end with `stop`. Without the workflow's code, the undos are left for a worker."""
        env = self._env
        assert env.undos is not None
        env.withdraw(ROOT)
        if self._parent_takes_undos:
            await env.undos.hand_over()
        else:
            self.journal.add(ev.UndoAllRequested(env.clock.time(), stop))
            if stop.status is ExecutionStatus.FINISHED:
                await env.undos.take_over_failed()
            await env.undos.finish()
            if env.replay.effects.pending:
                stop, error = self._stop(ExecutionStatus.UNDOING), None
        if not self.lifecycle.has_let_go:
            self.lifecycle.enter(Phase.CLOSING)
            await self._close(replace(stop, at=env.clock.time()), error)

    def _close_from_outside(self, stop: ev.ExecutionStopped, error: BaseException | None) -> None:
        """The interpreter may be stuck in a step that ignores cancellation, so another task does the closing."""
        if self.lifecycle.phase in (Phase.LOADED, Phase.RUNNING, Phase.UNDOING):
            self._cancel_task()
            self.lifecycle.enter(Phase.CLOSING, self._close(stop, error))
            self._drop_work()

    def _cancel_task(self) -> None:
        if (task := self.lifecycle.task) is not None:
            task.cancel()
            self._env.services.abandon(task)

    def _drop_work(self) -> None:
        self._env.launches.close()
        if self._env.undos is not None and self.lifecycle.has_let_go:
            self._env.undos.close()
        if self._env.tree is not None:
            self._env.tree.permit.close()

    async def _close(self, stop: ev.ExecutionStopped, error: BaseException | None) -> None:
        env = self._env
        if stop.status.has_ended:
            env.withdraw(ROOT)
        if env.replay.open_calls:
            await env.calls.wait_for_cancelled()
        if env.tree is not None and env.replay.children:
            await env.tree.children.close()
        if self._is_batch_outage(stop):
            self.journal.add(ev.ExecutionContinued(stop.at, is_retry=True))
            stop, error = replace(stop, status=ExecutionStatus.INTERRUPTED), None
        self.journal.add(stop)
        self._report(stop)
        self._release(stop, self._release_for(stop, error), error)

    def _is_batch_outage(self, stop: ev.ExecutionStopped) -> bool:
        """An outage says nothing about a row of a batch, so the row is kept for later."""
        is_batch_row = self._env.started.map_id is not None and self._env.depth == 1
        return is_batch_row and stop.error is not None and stop.error.find(ProviderUnreachableError) is not None

    def _report(self, stop: ev.ExecutionStopped) -> None:
        """Tell the parent of a queued child. Any other parent is watching."""
        ancestors = self._env.started.ancestors
        if ancestors and ancestors[-1].is_queued and (stop.status.has_ended or stop.status is ExecutionStatus.PAUSED):
            *above, parent = ancestors
            reported = ev.ChildReported(
                stop.at, parent.path, round=self.journal.replay.round, stop=stop, child_id=self.id
            )
            for message in route(parent.execution_id, above, reported, from_root=False):
                self.journal.send(message)

    def _release_for(self, stop: ev.ExecutionStopped, error: BaseException | None) -> Release:
        if stop.status in (ExecutionStatus.INTERRUPTED, ExecutionStatus.UNDOING):
            is_clean = error is None and stop.error is None
            return Release(is_ready=True) if is_clean else Release(wake_at=stop.wake_at or stop.at + RECHECK_AFTER)
        ancestors = self._env.started.ancestors
        keeps_own_timer = not ancestors or (stands_alone(ancestors) and stop.status is ExecutionStatus.WAITING)
        return Release(wake_at=stop.wake_at if keeps_own_timer else None)

    def _release(self, stop: ev.ExecutionStopped, release: Release, error: BaseException | None = None) -> None:
        if self.lifecycle.phase is not Phase.RELEASED:  # A write has failed meanwhile.
            self.lifecycle.enter(Phase.RELEASING)
            self._ending = Ending(stop, self.journal.events, self.journal.replay.round, error, release.wake_at)
            self.journal.close(release)

    def _committed(self, write: Write) -> None:
        env = self._env
        if env.services.listeners.is_active and write.events:
            env.services.listeners.publish(self.id, env.root_id, write.position, write.events)
        if env.tree is not None and (write.messages or write.children):
            env.tree.children.committed(write)
        if env.undos is not None:
            env.undos.committed(write.events)
        if write.release is not None and self._ending is not None:
            self._end(self._ending)

    def _end(self, ending: Ending) -> None:
        if (walk := self._env.walk) is not None:
            is_waiting = ending.stop.status in (ExecutionStatus.PAUSED, ExecutionStatus.WAITING)
            if is_waiting and walk.is_resting:
                self._env.rest()
                self.resting = self._env
            else:
                self._env.drop_walk()
        self._on_end(self)
        self.lifecycle.end(ending)
