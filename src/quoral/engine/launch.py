"""Runs one launch: tells the driver about its branches, journals what it decides, and hands the answers to the path.

A launch that was begun earlier is rebuilt from its record. One that was decided only replays its winners.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from math import inf
from typing import Any

from msgspec.structs import replace

from quoral.analysis.plan import LaunchNode, StepNode
from quoral.core.error_records import ErrorRecord, record_error
from quoral.core.errors import (
    ArbiterError,
    BudgetExceededError,
    LimitError,
    ProviderAccessError,
    ProviderUnreachableError,
    StepFailedError,
)
from quoral.core.joins import Join, JoinGroups
from quoral.core.paths import StepPath, below, is_judging
from quoral.core.runtime import Suspended
from quoral.core.statuses import BranchStatus, BranchVerdict
from quoral.engine.arbiters import judge
from quoral.engine.branches import Branches
from quoral.engine.frame import Frame
from quoral.engine.intake import merge_changes, ranking_of, take_answers, won_vote
from quoral.engine.pauses import close_pauses
from quoral.engine.resting_clock import RestingClock
from quoral.engine.revisions import RunNodes
from quoral.engine.scores import score
from quoral.engine.tree.admission import branch_limit
from quoral.engine.walk import PathWalk, Rest
from quoral.journal import events as ev
from quoral.journal.cache import is_worth_keeping
from quoral.journal.replay import ChildRecord, LaunchRecord
from quoral.launch.driver import Driver
from quoral.launch.runner import BranchOutcome, BranchRunner
from quoral.results.render.wording import format_seconds
from quoral.rules.make import make_rule
from quoral.rules.rule import Decision

_ACCEPTED = BranchOutcome()
_SURPLUS, _CANCELLED = BranchVerdict.SURPLUS, BranchStatus.CANCELLED


class LaunchRun(BranchRunner):
    _record: LaunchRecord
    _finishing_children = 0
    _children_finished: asyncio.Event

    def __init__(self, node: LaunchNode, frame: Frame, path: StepPath, run_nodes: RunNodes) -> None:
        super().__init__()
        self._node = node
        self._frame = frame
        self._env = env = frame.env
        self._path = path
        self._branches = Branches(node, frame, path, run_nodes)
        self._is_vote = node.join.kind == "vote"
        self._needs: dict[int, int] = {}
        self._ended: dict[int, ev.BranchEnded] = {}
        """The branches that ended before the decision, in that order."""
        self._decided: ev.JoinDecided | None = None
        self._error: Exception | None = None
        self._surplus: list[int] = []
        self._taken_up_at: dict[int, float] = {}
        self._last_answered: asyncio.Task[Any] | None = None
        rule = make_rule(node.join, self._branches.layout.names)
        limit = node.max_concurrency if env.tree is None else branch_limit(node, env.replay.terms)
        self._is_staggered = limit is not None or node.join.launch != "all"
        """Whether a branch may start because another has ended."""
        self._clock = RestingClock(env.clock) if env.walk is not None else None
        self._resting: dict[int, PathWalk[BranchOutcome]] = {}
        """The parked branches that rest in a launch of their own."""
        self._driver = Driver(self, rule, node.join, path=path, clock=self._clock or env.clock, max_concurrency=limit)

    async def run(self) -> int | None:
        """Give the winning group, if there are groups. Raises the launch's error, or `Suspended`."""
        env, driver, path = self._env, self._driver, self._path
        if path not in env.replay.launches or path in env.replay.reopened:
            self._begin()
        self._recover(env.replay.launches[path])
        if self._decided is None:
            try:
                with env.launches.driving(path, driver):
                    await driver.run(self._record.started.deadline)
            finally:
                while self._resting:
                    self._resting.popitem()[1].close()
        elif driver.keeps_losers and not env.launches.has_losers(path):
            driver.restart_unfinished()
        decided = self._decided
        assert decided is not None
        if driver.keeps_losers:
            until = decided.at + self._node.join.grace
            if self._hands_over_votes(decided):
                if self._node.join.grace == Join().grace:  # Unless told otherwise, they have as long as they had.
                    until = max(until, self._record.started.deadline or inf)
                await driver.finish_losers(until)
            else:
                env.launches.let_losers_finish(path, driver, until)
        self._frame.needs = env.journal.added
        await self._hand_over(decided)
        if not driver.keeps_losers:
            del self._driver  # It leads back here, and a cycle would wait for the garbage collector.
        return decided.group

    async def rest(self, latest: float, *, is_paused: bool) -> bool:
        env = self._env
        if self._clock is None or not self._may_rest():
            return False
        with self._clock.stopped() as next_timer, env.wakeups.resting(self._path), env.launches.set_aside(self._path):
            wake_at = min(latest, next_timer)
            self._last_answered = None  # It has ended, and a task holds its context variables.
            with self._driver.resting():
                await Rest(Suspended([self._path], None if wake_at == inf else wake_at, is_paused=is_paused))
            self._frame.needs = env.journal.added
        return True

    def _may_rest(self) -> bool:
        frame = self._frame
        if frame.driver is None:
            return self._env.may_rest()
        is_wide = bool(self._resting) or is_worth_keeping(len(self._record.history))
        return is_wide and self._env.keeps_walks and not frame.driver.is_decided and not frame.is_cut_off()

    def _begin(self) -> None:
        self._frame.check_may_start()
        node, journal, now = self._node, self._env.journal, self._env.clock.time()
        duration = node.join.deadline
        is_watched = duration is not None or self._frame.plan.can_wait
        fewest, enough = self._driver.rule.bounds() if is_watched else (None, None)
        started = ev.LaunchStarted(
            at=now,
            path=self._path,
            join=node.join.kind,
            branches=self._branches.layout.listed,
            rule=node.rule,
            is_per_item=node.items is not None,
            deadline=None if duration is None else now + duration,
            losers_finish=self._driver.keeps_losers,
            fewest=fewest,
            enough=enough,
        )
        if duration is None:
            journal.add_lazily(started)
        else:  # A crash must not start the deadline afresh.
            self._frame.needs = journal.add(started)
        if self._branches.items is not None and (dropped := self._branches.items.dropped):
            assert node.items is not None and node.items.max_items is not None
            journal.add_lazily(ev.LaunchItemsTruncated(now, self._path, kept=node.items.max_items, dropped=dropped))

    def _recover(self, record: LaunchRecord) -> None:
        self._record = record
        if not record.history and record.decided is None:
            return
        for event in record.history[: record.decided_after]:
            if isinstance(event, ev.BranchEnded):
                self._ended[event.index] = event
                super().ended(event, _ACCEPTED)
        ended = (event for event in record.history if isinstance(event, ev.BranchEnded))
        self._surplus = [event.index for event in ended if event.verdict is BranchVerdict.SURPLUS]
        self._decided = record.decided
        self._driver.recover(record.history, is_decided=record.decided is not None)

    def _hands_over_votes(self, decided: ev.JoinDecided) -> bool:
        """Whether a side path takes over an undecided vote, and so must see every answer that was paid for."""
        is_undecided = not decided.is_reached and decided.reason != "fault"
        return is_undecided and self._is_vote and self._node.partial is not None

    def given_at(self, index: int) -> float | None:
        replay = self._env.replay
        if not replay.pauses and not replay.children:
            return None
        branch = self._branches[index]
        path = below(below(self._path, index), branch.nodes[-1].key)
        pause, child = replay.pauses.get(path), replay.children.get(path)
        if pause is not None and pause.answered is not None:
            return pause.answered.at
        report = None if child is None or branch.is_judged else child.report
        return report.at if report is not None and report.status == "finished" else None

    def _asking_child(self, index: int) -> ChildRecord | None:
        """The child that ends a branch, if it waits only for the answer that it will give."""
        branch = self._branches[index]
        child = self._env.replay.children.get(below(below(self._path, index), branch.nodes[-1].key))
        is_asking = child is not None and child.report is not None and child.report.final_pause is not None
        return child if is_asking else None

    def deadline_of(self, index: int | None) -> float:
        deadline, join = self._record.deadline_of(index), self._node.join
        if index is None or not self._frame.plan.can_wait or (self.given_at(index) or inf) >= deadline:
            return deadline
        # The answer came in time. Only an arbiter or scorer that hangs can still keep it from counting.
        is_judged = self._branches[index].is_judged
        return max(deadline, self._taken_up_at.get(index, inf) + join.grace) if is_judged else inf

    def is_asking(self, index: int) -> bool:
        replay = self._env.replay
        inside = replay.open_below(below(self._path, index))
        return any(path in replay.pauses or replay.children[path].is_paused for path in inside)

    async def close_questions(self, indexes: Sequence[int]) -> None:
        open_below = self._env.replay.open_below
        await close_pauses(
            self._frame, [path for at in indexes for path in open_below(below(self._path, at))], "withdrawn"
        )

    def name_of(self, index: int) -> str:
        return self._branches[index].name

    def obstacle(self) -> "asyncio.Future[None] | None":
        journal, needs = self._env.journal, self._needs_now()
        return journal.written(needs) if needs > journal.committed and journal.failure is None else None

    def _needs_now(self) -> int:
        """A branch that may start because another has ended waits for the record of that."""
        return self._env.journal.added if self._is_staggered and self._ended else self._frame.needs

    def prepare(self, index: int) -> None:
        self._needs[index] = self._needs_now()
        if self._env.replay.pauses:
            self._taken_up_at[index] = self._env.clock.time()

    def run_branch(self, index: int) -> Awaitable[BranchOutcome]:
        return self._run_in_answer_order(index) if self._frame.plan.can_wait else self._run_branch(index)

    async def _run_in_answer_order(self, index: int) -> BranchOutcome:
        """Answers that were given count in that order, however long their arbiters take."""
        earlier = None
        child = self._asking_child(index) if self._env.replay.children else None
        is_child_answered = child is not None and child.is_woken
        if is_child_answered or self.given_at(index) is not None:
            earlier, self._last_answered = self._last_answered, asyncio.current_task()
        is_held_back = is_child_answered and self._node.join.kind != "all" and not self._branches[index].is_judged
        if any(type(node) is not StepNode for node in self._branches[index].nodes):
            run = self._run_resting(index)
        else:
            run = self._run_branch(index)
        outcome = await (self._with_other_answered_children(run) if is_held_back else run)
        if earlier is not None and not earlier.done():
            await asyncio.wait([earlier])
        return outcome if self._branches[index].is_judged else replace(outcome, given_at=self.given_at(index))

    async def _run_resting(self, index: int) -> BranchOutcome:
        """Run a branch that may hold a launch, from where it rests if it does."""
        walk = self._resting.pop(index, None) or PathWalk(partial(self._run_branch, index))
        try:
            return await walk
        finally:
            if walk.is_resting:
                self._resting[index] = walk

    async def _with_other_answered_children(self, run: Awaitable[BranchOutcome]) -> BranchOutcome:
        """They have only to finish. None counts before all have, so that a decision cancels no accepted answer."""
        if not self._finishing_children:
            self._children_finished = asyncio.Event()
        self._finishing_children += 1
        finished = self._children_finished
        try:
            outcome = await run
        finally:
            self._finishing_children -= 1
            if not self._finishing_children:
                finished.set()
        await finished.wait()
        return outcome

    async def _run_branch(self, index: int) -> BranchOutcome:
        branches, revisions = self._branches, None
        try:
            frame = branches.new_frame(index, self._driver, self._needs.pop(index))
            branch, path = frame.branch, below(self._path, index)
            assert branch is not None
            if branch.revisions:
                revisions = branches.revisions_of(frame)
                rejection = await revisions.run()
            else:
                await branches.run(branch.nodes, frame, path)
                found = await judge(branch, frame, path) if branch.checks else None
                rejection = found and found[1]
            if rejection is not None:
                outcome = self._refuse(index, rejection)
            elif branch.scorer is not None:
                outcome = BranchOutcome(score=await score(branch.scorer, frame, path, branches.label(index)))
                branches.accept(frame)
            else:
                branches.accept(frame)
                outcome = BranchOutcome(branches.key_of(index)[1]) if self._is_vote else _ACCEPTED
        except (StepFailedError, LimitError) as error:
            outcome = BranchOutcome(error=error, is_fatal=self._is_fatal(index, error))
        return outcome if revisions is None else replace(outcome, revisions=len(revisions.rejected))

    def _refuse(self, index: int, rejection: BranchOutcome) -> BranchOutcome:
        """`.join()` needs every answer, so there a rejection is the branch's failure."""
        if self._node.join.kind != "all" or rejection.is_veto:
            return rejection
        name, because = self.name_of(index), f": {rejection.reason}" if rejection.reason else ""
        message = f"{' and '.join(rejection.rejected_by)} rejected the last answer of {name}{because}"
        return replace(rejection, error=StepFailedError(message, step=name, path=below(self._path, index)))

    def _is_fatal(self, index: int, error: Exception) -> bool:
        if isinstance(error, ArbiterError) and is_judging(below(self._path, index), StepPath(error.path)):
            return True  # One of a launch inside the branch fails only the branch.
        if isinstance(error, BudgetExceededError) and error.pool is not None:  # A child's own ends only that child.
            return any(budget.pool == error.pool for budget in self._env.replay.terms.budgets)
        return isinstance(error, LimitError) or (self._node.join.kind == "all" and self.is_outage(record_error(error)))

    def is_outage(self, error: ErrorRecord) -> bool:
        is_in_batch = self._env.started.map_id is not None
        return super().is_outage(error) or (is_in_batch and error.find(ProviderUnreachableError) is not None)

    def outage(self) -> Exception | None:
        """In a batch, also a provider's fault that branches were still waiting out at the deadline."""
        decision = self._driver.rule.decision
        is_cut_short = self._env.started.map_id is not None and decision is not None and decision.reason == "deadline"
        if is_cut_short and (fault := self._env.calls.outage_below(self._path)):
            return ProviderUnreachableError(
                f"the deadline passed while calls waited: {fault}", step=self._node.key, path=self._path
            )
        return super().outage()

    def note(self, event: ev.BranchEvent) -> None:
        if type(event) is ev.BranchPaused and not self._branches[event.index].is_judged:
            child = self._asking_child(event.index)
            event = replace(event, final_pause=None if child is None else child.report and child.report.final_pause)
        self._env.journal.add_lazily(event)

    def ended(self, event: ev.BranchEnded, outcome: BranchOutcome) -> None:
        self._env.journal.add(event)
        if self._decided is None:
            self._ended[event.index] = event
            if outcome is not _ACCEPTED:
                super().ended(event, outcome)
        if event.verdict is _SURPLUS:
            self._surplus.append(event.index)
        elif event.status is _CANCELLED:
            if event.index in self._resting:
                self._resting.pop(event.index).close()
            self._env.withdraw(below(self._path, event.index))

    def decided(self, decision: Decision) -> None:
        super().decided(decision)
        assert self.decision is not None
        join, env, decision = self._node.join, self._env, self.decision
        if not decision.is_reached:
            if self.outage():
                decision = replace(decision, reason="fault", answers=tuple(event.index for event in self._counted()))
            self._error = self.failure(
                join,
                decision,
                width=len(self._branches.layout.kinds),
                counted=self._driver.rule.counted,
                remark=self._waits(),
                step=self._node.key,
                path=self._path,
            )
        elif self.failures:
            self._warn_of_access()
        won = join.groups[decision.group] if isinstance(join, JoinGroups) and decision.group is not None else None
        self._decided = ev.JoinDecided(
            env.clock.time(),
            self._path,
            is_reached=decision.is_reached,
            reason=decision.reason,
            answers=() if join.kind == "all" else decision.answers,
            group=decision.group,
            members=won.members if won else (),
            priority=won.priority if won else None,
            tally=decision.tally,
            is_plurality=decision.is_plurality,
            error=None if self._error is None else record_error(self._error),
        )
        env.journal.add(self._decided)
        env.withdraw(self._path, spares_losers=True)

    def _waits(self) -> str:
        """For the error of a launch that was not reached: what its branches waited for."""
        moved, budget = self._record.queued_for, self._env.launches.awaited_budget(self._path)
        cause = "time in the tree's queue" if budget is None else f"waiting for room in {budget.budget!r}"
        return f"; {cause} moved the deadline by up to {format_seconds(moved)}" * (moved > 0)

    def _counted(self) -> list[ev.BranchEnded]:
        return [event for event in self._ended.values() if event.verdict is BranchVerdict.COUNTED]

    def _warn_of_access(self) -> None:
        for event, _ in self.failures:
            if event.error is not None and (refusal := event.error.find(ProviderAccessError)) is not None:
                step = f"{self._frame.plan.name} went on without {self.name_of(event.index)}"
                self._env.services.warn_once((self._frame.plan.name, self._node.key), f"{step}: {refusal.message}")
                return

    def changed_at(self, waits: Sequence[StepPath]) -> float:
        return self._env.wakeups.changed_at(waits)

    def watch(self, waits: Sequence[StepPath], wake: Callable[[], None]) -> Callable[[], None]:
        return self._env.wakeups.watch(waits, wake)

    def abandon(self, task: "asyncio.Task[None]") -> None:
        self._env.services.abandon(task)

    async def _hand_over(self, decided: ev.JoinDecided) -> None:
        node = self._node
        answers: Sequence[int] = decided.answers
        if node.join.kind == "all":
            answers = sorted([index for index, event in self._ended.items() if not (event.error or event.is_veto)])
        branches, ended = self._branches, self._ended.values()
        if decided.error is not None:
            if node.partial is not None:
                late = self._surplus if self._hands_over_votes(decided) else ()
                await take_answers(branches, node.partial, [*answers, *late], ended)
            raise self._error or decided.error.restore()
        intake = node.intake if decided.group is None else node.groups[decided.group].intake
        assert intake is not None
        if self._frame.state is not None or self._frame.plan.model_steps:
            await merge_changes(branches, answers)
        await take_answers(branches, intake, answers, ended)
        if intake.outcome is not None and node.join.kind == "best":
            self._frame.scope[intake.outcome] = ranking_of(branches, decided, self._counted())
        elif intake.outcome is not None:
            self._frame.scope[intake.outcome] = await won_vote(branches, decided, self._counted())
