"""Decides which effects of one execution are undone, and has their undos run one at a time, newest first.

An undo starts only when the request for it is on disk, and with it the decision that caused it.

A child counts as one effect. To undo it, its parent waits until it has ended and takes over the effects that it left,
so a child that has finished is never reopened, and one order holds for the whole tree.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from msgspec.structs import replace

from quoral.core.paths import StepPath, below, branches_above, prefixes
from quoral.core.statuses import ExecutionStatus
from quoral.engine.lifecycle import Lifecycle
from quoral.engine.services import Services
from quoral.engine.threads import tracked_as
from quoral.engine.tree.children import Owner
from quoral.engine.undo.leftovers import failed_in_children, left_by, taken_over
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev
from quoral.journal.effects import Effect


class Undos:
    def __init__(
        self,
        services: Services,
        owner: Owner,
        journal: JournalWriter,
        lifecycle: Lifecycle,
        run_undo: Callable[[Effect], Awaitable[None]] | None,
    ) -> None:
        """Without `run_undo`, which needs the workflow's code, it only takes over the effects of children."""
        self._services = services
        self._clock = services.clock
        self._owner = owner
        self._journal = journal
        self._effects = journal.replay.effects
        self._lifecycle = lifecycle
        self._run_undo = run_undo
        self._task: asyncio.Task[None] | None = None
        self._context = copy_context()
        """The context variables that the execution's steps see."""
        self._is_handed_over = False
        self._finishing: dict[StepPath, None] = {}
        """The unused branches that may still run, under `losers="finish"`."""
        self._attempts: dict[str, list[asyncio.Event]] = {}
        """By key, the attempts at a step that have not unwound yet."""

    @contextmanager
    def running(self, key: str, on_late: Callable[[object], None]) -> Iterator[None]:
        """Around an attempt at a step, so that its undo waits for it. `on_late` is as for `tracked_as`."""
        attempts, has_unwound = self._attempts.setdefault(key, []), asyncio.Event()
        attempts.append(has_unwound)
        try:
            with tracked_as(key, on_late):
                yield
        finally:
            has_unwound.set()
            attempts.remove(has_unwound)
            if not attempts:
                del self._attempts[key]

    def discard(self, path: StepPath, used: Iterable[int]) -> None:
        """Undo what the other branches of a decided launch began. Those that may finish do so first."""
        launch, kept = self._journal.replay.launches[path], self._effects.kept.get(path)
        is_new = kept is None
        kept = frozenset(used) if kept is None else kept
        latest = {event.index: event for event in launch.history if event.index not in kept}
        # A branch may have effects from before a retry, and not have started since.
        begun = (branches_above({path: None}, effect.started.path) for effect in self._effects.standing_below(path))
        idle = sorted({index for above in begun for _, index in above} - kept - latest.keys())
        if (latest or idle) and is_new:
            self._journal.add(ev.BranchesDiscarded(self._clock.time(), path, tuple(sorted(kept))))
        for index in idle:
            self.request_below(below(path, index))
        for index, event in latest.items():
            if launch.started.losers_finish and not isinstance(event, ev.BranchEnded):
                self._finishing[below(path, index)] = None
            else:
                self.request_below(below(path, index))

    def give_up(self, path: StepPath) -> None:
        """Undo what the failed launches and children at or below `path` kept for a retry, since none will come."""
        replay, failed = self._journal.replay, dict[StepPath, None]()
        for effect in self._effects.standing_below(path):
            at = effect.started.path
            for launch, _ in branches_above(replay.launches, at):
                if launch.decided and not launch.decided.is_reached and path in prefixes(launch.started.path):
                    failed[launch.started.path] = None
            child = replay.children.get(at)
            if child is not None and child.report is not None and child.report.status is ExecutionStatus.FAILED:
                self.request_below(at)
        for launch_path in failed:
            self.discard(launch_path, ())

    def request_failed(self) -> None:
        """Give each undo that has used up its attempts a new set."""
        for key, effect in tuple(self._effects.failed.items()):
            self._journal.add(ev.UndoRequested(self._clock.time(), effect.started.path, key))

    async def take_over_failed(self) -> None:
        """Have the undos run here that failed in the children that have finished."""
        try:
            for effect in await failed_in_children(self._services.store, self._journal.events):
                self._add_taken(effect)
        except Exception as error:
            self._journal.abort(error)

    def losers_ended(self) -> None:
        """No loser runs any more, here or elsewhere."""
        finishing, self._finishing = self._finishing, {}
        for branch in finishing:
            self.request_below(branch)

    def committed(self, events: Iterable[ev.Event]) -> None:
        for event in events if self._finishing else ():
            if isinstance(event, ev.BranchEnded) and (branch := below(event.path, event.index)) in self._finishing:
                del self._finishing[branch]
                self.request_below(branch)
        self._start()

    async def finish(self, leave: "asyncio.Future[None] | None" = None) -> None:
        """Wait for every undo that is pending and can run here, unless `leave` is done first."""
        if (task := self._start()) is not None:
            await asyncio.wait([task] if leave is None else [task, leave], return_when=asyncio.FIRST_COMPLETED)

    async def hand_over(self) -> None:
        """Leave the undos to the parent, once nothing runs here that they must wait for."""
        self._is_handed_over = True
        await self.finish()
        for key in tuple(self._effects.open):
            await self._outwait(key)

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._services.abandon(self._task)

    def request_below(self, branch: StepPath) -> None:
        for effect in self._effects.standing_below(branch):
            path = effect.started.path
            above = branches_above(self._journal.replay.launches, path)
            if not any(below(launch.started.path, index) in self._finishing for launch, index in above):
                self._journal.add(ev.UndoRequested(self._clock.time(), path, effect.started.key))

    def _has_work(self) -> bool:
        return bool(self._effects.pending) and not (self._is_handed_over or self._lifecycle.has_let_go)

    def _start(self) -> "asyncio.Task[None] | None":
        if self._task is None and self._has_work():
            self._task = asyncio.create_task(self._run(), context=self._context.copy())
        return self._task

    async def _run(self) -> None:
        try:
            while self._has_work() and await self._run_pending():
                pass
        except Exception as error:
            self._journal.abort(error)
        finally:
            self._task = None

    async def _run_pending(self) -> bool:
        """Work until more are requested, which may be newer than the rest. False if the rest need the code."""
        pending = self._effects.pending
        oldest_first = sorted(pending.values(), key=lambda effect: effect.order)
        await self._journal.flush()
        if children := [effect for effect in oldest_first if not effect.started.step]:
            for child in children:
                await self._take_over(child)
            return True
        if self._run_undo is None:
            return False
        while oldest_first and len(pending) <= len(oldest_first) and self._has_work():
            effect = oldest_first.pop()
            await self._outwait(effect.started.key)
            if effect.started.key in pending:
                await self._run_undo(effect)
        return True

    async def _outwait(self, key: str) -> None:
        while key in self._attempts:
            await self._attempts[key][0].wait()
        await self._services.threads.outwait(key)

    async def _take_over(self, child: Effect) -> None:
        store, changes = self._services.store, self._services.changes
        path, child_id = child.started.path, child.started.key
        while True:
            version, summary = changes.version, await store.summary(child_id)
            if summary is None or summary.status.has_ended:
                break
            if not await self._owner.cancel(child_id):
                await changes.wait(version)
        for effect in await left_by(store, child_id, self._effects):
            self._add_taken(taken_over(child, effect))
        self._journal.add(ev.EffectDropped(self._clock.time(), path, child_id))

    def _add_taken(self, effect: Effect) -> None:
        now = self._clock.time()
        self._journal.add(replace(effect.started, at=now))
        if effect.finished is not None:
            self._journal.add(replace(effect.finished, at=now))
