"""The parts of one execution that all its frames share. Each part owns its state; this only holds them together."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property, partial
from itertools import count

from msgspec import Struct

from quoral.core.paths import StepPath, branches_above
from quoral.engine.calls import CallLedger
from quoral.engine.histories import Histories
from quoral.engine.lifecycle import Lifecycle
from quoral.engine.open_launches import OpenLaunches
from quoral.engine.reuse import Reuse
from quoral.engine.services import Services
from quoral.engine.tree.children import Children, Owner
from quoral.engine.tree.permits import Permit, PermitShare
from quoral.engine.tree.queue_time import QueueTime
from quoral.engine.undo.undos import Undos
from quoral.engine.wakeups import Wakeups
from quoral.engine.walk import PathWalk
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev
from quoral.journal.cache import is_worth_keeping
from quoral.journal.effects import Effect
from quoral.journal.index import root_of
from quoral.journal.keys import execution_digest, kept_key, own_key


class Tree(Struct, frozen=True):
    """The parts that only a parent or a child needs."""

    permit: Permit
    children: Children


class Environment:
    def __init__(
        self,
        services: Services,
        owner: Owner,
        execution_id: str,
        started: ev.ExecutionStarted,
        journal: JournalWriter,
        *,
        has_children: bool,
    ) -> None:
        self.services = services
        self.owner = owner
        self.clock = services.clock
        self.id = execution_id
        self.started = started
        self.root_id = root_of(execution_id, started)
        self.depth = len(started.ancestors) + 1
        self.journal = journal
        self.replay = journal.replay
        self.lifecycle = Lifecycle(services.writes.loop)
        self.wakeups = Wakeups(journal.events)
        self.calls = CallLedger(services, execution_id, journal)
        self.launches = OpenLaunches()
        self.step_numbers = count(1)
        self.tree: Tree | None = None
        if has_children or started.ancestors:
            queue_time = self.queue_time = QueueTime(
                execution_id, started.ancestors, journal, self.launches.deadline_moved
            )
            permit = Permit(services, self.root_id, journal, self.calls, queue_time)
            children = Children(services, owner, self.root_id, journal, self.wakeups, permit, queue_time)
            self.tree = Tree(permit, children)
        self.is_plain = self.tree is None and services.intercept is None
        """Whether no permit, interceptor or reuse has to know of each step."""
        self._histories: Histories | None = None
        self.undos: Undos | None = None
        self.reuse: Reuse | None = None
        """The recorded answers that this execution may take."""
        self.walk: PathWalk[ev.ExecutionStopped] | None = None
        """Only for a flow that can wait."""

    @property
    def histories(self) -> Histories:
        if self._histories is None:
            self._histories = Histories()
        return self._histories

    @property
    def keeps_walks(self) -> bool:
        """Not below a deadline, whose owner must be told every open pause."""
        is_timed = any(link.has_deadline for link in self.started.ancestors)
        return self.walk is not None and not is_timed and not self.lifecycle.is_stopping

    def may_rest(self) -> bool:
        """Whether its own path may wait where it is. Nothing else may be going on, and a replay must cost enough."""
        if not is_worth_keeping(len(self.journal.events)) or not self.keeps_walks or self.launches.has_losers():
            return False
        if self.undos is not None:
            self.undos.losers_ended()
        return not self.replay.effects.pending

    def rest(self) -> None:
        """The execution has been released with its walk resting. Drop the parts that hold its caller's context."""
        self.undos = None
        self.lifecycle.forget_task()

    def reopen(self) -> None:
        """The execution was released with its walk resting, and has been claimed again."""
        self.lifecycle = Lifecycle(self.services.writes.loop)
        if self.tree is not None:
            self.tree.permit.reopen()

    def drop_walk(self) -> None:
        if self.walk is not None:
            self.walk.close()
            self.walk = None

    def enable_undos(self, run_undo: "Callable[[Environment, Effect], Awaitable[None]] | None") -> None:
        """Only an execution that has undos, or had some, pays for them."""
        run = None if run_undo is None else partial(run_undo, self)
        self.undos = Undos(self.services, self.owner, self.journal, self.lifecycle, run)

    def begin_reuse(self) -> None:
        """Call once the terms that it runs under are settled."""
        if (source := self.replay.terms.reuse) is not None:
            self.reuse = (self.services.playback or Reuse)(self.services, self.journal, source)
            self.is_plain = False

    @cached_property
    def queue_time(self) -> QueueTime:
        """Outside a tree, only a budget under a deadline needs it."""
        return QueueTime(self.id, (), self.journal, self.launches.deadline_moved, is_in_tree=False)

    def digest(self, *parts: object) -> str:
        """A short name that is the same whenever this execution gives the same parts."""
        return execution_digest(self.id, self.started, *parts)

    def key_of(self, path: StepPath) -> str:
        """The idempotency key of the work at `path`. A row that is redone keeps that of unchanged work."""
        kept = self.started.terms.kept_keys and kept_key(self.started, self.journal.events, self.replay, path)
        return kept or own_key(self.id, self.started, self.replay, path)

    def share_permit(self, path: StepPath) -> AbstractAsyncContextManager[None]:
        """The right of the work at `path` to run, under the tree's `max_concurrent_executions`."""
        if self.tree is not None:
            return PermitShare(self.tree.permit, path)
        is_counted = self.replay.timed and self.replay.terms.budgets
        return self.queue_time.running(path, self.clock) if is_counted else nullcontext()

    def withdraw(self, path: StepPath, *, spares_losers: bool = False) -> None:
        """Close the pauses and cancel the children at or below `path`."""
        for inner in self.replay.open_below(path):
            pause, child = self.replay.pauses.get(inner), self.replay.children.get(inner)
            if pause is not None and pause.is_open:
                self.journal.add(ev.PauseClosed(self.clock.time(), inner, id=pause.opened.id, reason="withdrawn"))
            if self.tree is None or child is None or child.has_ended:
                continue
            if child.is_paused or not (spares_losers and self._may_finish(inner, path)):
                self.tree.children.cancel(inner)

    def _may_finish(self, path: StepPath, top: StepPath) -> bool:
        return any(
            launch.decided and launch.started.losers_finish and len(launch.started.path) >= len(top)
            for launch, _ in branches_above(self.replay.launches, path)
        )
