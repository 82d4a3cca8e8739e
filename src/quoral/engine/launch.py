"""Runs one launch: its branches through the driver, then its answers into the scope."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from typing import Any

from msgspec.structs import replace

from quoral.analysis.layout import lay_out, lay_out_items
from quoral.analysis.plan import Intake, Items, LaunchNode, Node, PlannedBranch
from quoral.core.encoding.codec import CodecError
from quoral.core.error_records import ErrorRecord, describe_error, record_error
from quoral.core.errors import (
    ArbiterError,
    BudgetExceededError,
    InvalidOutputError,
    LimitError,
    ProviderAccessError,
    ProviderUnreachableError,
    StepFailedError,
)
from quoral.core.joins import Join, JoinAll, JoinGroups, JoinVote
from quoral.core.paths import StepPath, below
from quoral.core.statuses import BranchStatus, BranchVerdict
from quoral.engine.arbiters import judge
from quoral.engine.frame import Frame
from quoral.engine.intake import Ballots, failures_of, merge_into, take_in
from quoral.engine.pauses import close_pauses
from quoral.engine.scope import Made, Value, put, validated
from quoral.journal import events as ev
from quoral.journal.replay import LaunchRecord
from quoral.launch.driver import Driver
from quoral.launch.runner import BranchOutcome, BranchRunner
from quoral.results.render.wording import format_seconds
from quoral.rules.keys import recorded_key, recorded_tally, vote_key
from quoral.rules.make import make_rule
from quoral.rules.rule import Decision

RunNodes = Callable[[Sequence[Node], Frame, StepPath], Awaitable[Any]]

_ACCEPTED = BranchOutcome()


class LaunchRun(BranchRunner):
    _record: LaunchRecord

    def __init__(self, node: LaunchNode, frame: Frame, path: StepPath, run_nodes: RunNodes) -> None:
        super().__init__()
        self._node = node
        self._frame = frame
        self._env = env = frame.env
        self._path = path
        self._run_nodes = run_nodes
        # Losers that finish late must still see the path as it was at the launch.
        self._scope, self._state, self._history = dict(frame.scope), frame.state, frame.history
        self._dropped = 0
        self._items: Sequence[Any] = ()
        if node.items is not None:
            self._take_items(node.items)
            layout = lay_out_items(node.branches[0], len(self._items))
        else:
            layout = lay_out(node.branches, frame.chosen) if frame.chosen else node.layout
        self._kinds, self._copies, self._listed = layout.kinds, layout.copies, layout.listed
        self._frames: dict[int, Frame] = {}
        self._needs: dict[int, int] = {}
        self._ended: dict[int, ev.BranchEnded] = {}
        """The branches that ended before the decision, in that order."""
        self._decided: ev.JoinDecided | None = None
        self._error: Exception | None = None
        self._surplus: list[int] = []
        self._taken_up_at: dict[int, float] = {}
        self._last_answered: asyncio.Task[Any] | None = None
        rule = make_rule(node.join, layout.names)
        self._driver = Driver(self, rule, node.join, path=path, clock=env.clock, max_concurrency=node.max_concurrency)

    def _take_items(self, wanted: Items) -> None:
        items, most, size = self._scope[wanted.source].take(), wanted.max_items, wanted.batch_size
        if most is not None and len(items) > most:
            self._dropped, items = len(items) - most, items[:most]
        self._items = items if size is None else [items[at : at + size] for at in range(0, len(items), size)]

    async def run(self) -> int | None:
        """Give the winning group, if there are groups. Raises the launch's error, or `Suspended`."""
        env, driver, path = self._env, self._driver, self._path
        if path not in env.replay.launches or path in env.replay.reopened:
            self._begin()
        self._recover(env.replay.launches[path])
        if self._decided is None:
            with env.launches.driving(path, driver):
                await driver.run(self._record.started.deadline)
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
        await self._take_answers(decided)
        if not driver.keeps_losers:
            del self._driver, self._frames  # They lead back here, and a cycle would wait for the garbage collector.
        return decided.group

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
            branches=self._listed,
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
        if self._dropped and node.items is not None and node.items.max_items is not None:
            journal.add_lazily(
                ev.LaunchItemsTruncated(now, self._path, kept=node.items.max_items, dropped=self._dropped)
            )

    def _recover(self, record: LaunchRecord) -> None:
        self._record = record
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
        return is_undecided and type(self._node.join) is JoinVote and self._node.partial is not None

    def given_at(self, index: int) -> float | None:
        branch, replay = self._branch(index), self._env.replay
        path = below(below(self._path, index), branch.nodes[-1].key)
        pause, child = replay.pauses.get(path), replay.children.get(path)
        if pause is not None and pause.answered is not None:
            return pause.answered.at
        if child is not None and child.report is not None and child.report.status == "finished" and not branch.checks:
            return child.report.at
        return None

    def deadline_of(self, index: int | None) -> float:
        deadline, join = self._record.deadline_of(index), self._node.join
        if index is None or not self._frame.plan.can_wait or (self.given_at(index) or inf) >= deadline:
            return deadline
        # The answer came in time. Only an arbiter that hangs can still keep it from counting.
        return max(deadline, self._taken_up_at.get(index, inf) + join.grace) if self._branch(index).checks else inf

    def is_asking(self, index: int) -> bool:
        replay = self._env.replay
        inside = replay.open_below(below(self._path, index))
        return any(path in replay.pauses or replay.children[path].is_paused for path in inside)

    async def close_questions(self, indexes: Sequence[int]) -> None:
        open_below = self._env.replay.open_below
        await close_pauses(
            self._frame, [path for at in indexes for path in open_below(below(self._path, at))], "withdrawn"
        )

    def _branch(self, index: int) -> PlannedBranch:
        return self._node.branches[self._kinds[index]]

    def name_of(self, index: int) -> str:
        return self._branch(index).name

    def _new_frame(self, index: int) -> Frame:
        parent, items = self._frame, self._node.items
        state = None if self._state is None else self._state.fork()
        frame = Frame(self._env, parent.plan, self._scope.copy(), state, self._needs.pop(index, 0))
        frame.parent, frame.driver, frame.history = parent, self._driver, self._history
        frame.branch, frame.index = self._branch(index), index
        frame.may_cancel = parent.may_cancel or (len(self._kinds) > 1 and not _waits_for_all(self._node))
        frame.deadline = parent.deadline
        if self._record.started.deadline is not None:
            frame.may_cancel, frame.deadline = True, min(self._record.closes_at(index), parent.deadline or inf)
        if items is None:
            frame.copy_number, frame.item_index = self._copies[index], parent.item_index
            return frame
        frame.copy_number, frame.item_index = parent.copy_number, index
        source = self._scope[items.source]
        producer = source.producer
        try:
            item = items.output.codec.encode(validated(source, self._items[index]))
        except CodecError as error:
            raise InvalidOutputError(f"item {index}: {error}", step=producer, path=self._path) from None
        put(frame.scope, items.output, Value(items.output.codec, *item, producer, source.path, 1, index))
        return frame

    def prepare(self, index: int) -> None:
        # A branch that takes over a slot waits for the record of the one that freed it.
        self._needs[index] = self._env.journal.added if self._ended else self._frame.needs
        if self._env.replay.pauses:
            self._taken_up_at[index] = self._env.clock.time()

    def run_branch(self, index: int) -> Awaitable[BranchOutcome]:
        return self._run_in_answer_order(index) if self._frame.plan.can_wait else self._run_branch(index)

    async def _run_in_answer_order(self, index: int) -> BranchOutcome:
        """Answers that were given count in that order, however long their arbiters take."""
        earlier = None
        if self.given_at(index) is not None:
            earlier, self._last_answered = self._last_answered, asyncio.current_task()
        outcome = await self._run_branch(index)
        if earlier is not None and not earlier.done():
            await asyncio.wait([earlier])
        return outcome if self._branch(index).checks else replace(outcome, given_at=self.given_at(index))

    async def _run_branch(self, index: int) -> BranchOutcome:
        branch, path = self._node.branches[self._kinds[index]], below(self._path, index)
        try:
            frame = self._new_frame(index)
            await self._run_nodes(branch.nodes, frame, path)
        except (StepFailedError, LimitError) as error:
            return BranchOutcome(error=error, is_fatal=self._is_fatal(error))
        try:
            outcome = await judge(branch.checks, frame, path, branch.name) if branch.checks else None
            if outcome is not None:
                return outcome
            self._frames[index] = frame
            return BranchOutcome(self._key_of(index)[1]) if type(self._node.join) is JoinVote else _ACCEPTED
        except (ArbiterError, LimitError) as error:
            return BranchOutcome(error=error, is_fatal=True)

    def _is_fatal(self, error: Exception) -> bool:
        if isinstance(error, BudgetExceededError) and error.pool is not None:  # A child's own ends only that child.
            return any(line.pool == error.pool for line in self._env.replay.terms.budgets)
        return isinstance(error, LimitError) or (
            type(self._node.join) is JoinAll and self.is_outage(record_error(error))
        )

    def is_outage(self, error: ErrorRecord) -> bool:
        is_in_batch = self._env.started.map_id is not None
        return super().is_outage(error) or (is_in_batch and error.find(ProviderUnreachableError) is not None)

    def _key_of(self, index: int) -> tuple[object, str | None]:
        branch, join = self._branch(index), self._node.join
        assert isinstance(join, JoinVote) and branch.answer is not None
        answer = self._frames[index].scope.get(branch.answer)
        try:
            return vote_key(join, None if answer is None else answer.take())
        except Exception as error:
            message = f"the vote's key failed on the answer of {branch.name}: {describe_error(error)}"
            raise ArbiterError(message, arbiter="key", step=branch.name, path=below(self._path, index)) from error

    def note(self, event: ev.BranchEvent) -> None:
        self._env.journal.add_lazily(event)

    def ended(self, event: ev.BranchEnded, outcome: BranchOutcome) -> None:
        self._env.journal.add(event)
        if self._decided is None:
            self._ended[event.index] = event
            if outcome is not _ACCEPTED:
                super().ended(event, outcome)
        if event.verdict is BranchVerdict.SURPLUS:
            self._surplus.append(event.index)
        elif event.status is BranchStatus.CANCELLED:
            self._env.withdraw(below(self._path, event.index))

    def decided(self, decision: Decision) -> None:
        super().decided(decision)
        assert self.decision is not None
        join, env, decision = self._node.join, self._env, self.decision
        if not decision.is_reached:
            decision = replace(decision, reason="fault", answers=self._counted()) if self.outage() else decision
            moved = self._record.queued_for
            self._error = self.failure(
                join,
                decision,
                width=len(self._kinds),
                counted=self._driver.rule.counted,
                remark=f"; time in the tree's queue moved the deadline by up to {format_seconds(moved)}" * (moved > 0),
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
            answers=() if isinstance(join, JoinAll) else decision.answers,
            group=decision.group,
            members=won.members if won else (),
            priority=won.priority if won else None,
            tally=decision.tally,
            is_plurality=decision.is_plurality,
            error=None if self._error is None else record_error(self._error),
        )
        env.journal.add(self._decided)
        env.withdraw(self._path, spares_losers=True)

    def _counted(self) -> tuple[int, ...]:
        return tuple(index for index, event in self._ended.items() if event.verdict is BranchVerdict.COUNTED)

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

    async def _take_answers(self, decided: ev.JoinDecided) -> None:
        node = self._node
        answers: Sequence[int] = decided.answers
        if isinstance(node.join, JoinAll):
            answers = sorted([index for index, event in self._ended.items() if event.error is None])
        if decided.error is not None:
            if node.partial is not None:
                await self._enter(node.partial, [*answers, *self._surplus * self._hands_over_votes(decided)])
            raise self._error or decided.error.restore()
        intake = node.intake if decided.group is None else node.groups[decided.group].intake
        assert intake is not None
        if self._state is not None or self._frame.plan.model_steps:
            await self._replay(answers)
            listed = [(self._label(index), self._frames[index]) for index in sorted(answers)]
            merge_into(self._frame, listed, step=node.key, path=self._path)
        await self._enter(intake, answers)
        if intake.vote is not None:
            self._frame.scope[intake.vote] = Made(self._path, (await self._ballots(decided)).vote)

    async def _enter(self, intake: Intake, answers: Sequence[int]) -> None:
        await self._replay(answers)
        gives, kinds, frames = intake.gives, self._kinds, self._frames
        take_in(self._frame.scope, intake, self._path, [(gives[kinds[i]], frames[i].scope) for i in answers])
        if intake.failures is not None:
            failures = failures_of([event for event, _ in self.failures], self.name_of)
            self._frame.scope[intake.failures] = Made(self._path, failures.copy)

    async def _replay(self, indexes: Sequence[int]) -> None:
        """Rebuild the frames of branches that ended under an earlier owner. All their steps are on record."""
        for index in indexes:
            if index not in self._frames:
                frame = self._new_frame(index)
                await self._run_nodes(self._branch(index).nodes, frame, below(self._path, index))
                self._frames[index] = frame

    def _label(self, index: int) -> str:
        if self._node.items is not None:
            return f"{self.name_of(index)} (item {index})"
        return f"{self.name_of(index)} (copy {self._copies[index]})" if self._copies[index] > 1 else self.name_of(index)

    async def _ballots(self, decided: ev.JoinDecided) -> Ballots:
        counted = [event for event in self._ended.values() if event.verdict is BranchVerdict.COUNTED]
        voters = {recorded_key(bytes(event.key)): event.index for event in counted if event.key is not ev.NOTHING}
        await self._replay(list(voters.values()))
        winner = decided.answers[0]
        slot = self._branch(winner).answer
        assert slot is not None
        keys = {text: self._key_of(index)[0] for text, index in voters.items()}
        abstained = sum(event.key is ev.NOTHING for event in counted)
        return Ballots(
            self._frames[winner].scope[slot], keys, recorded_tally(decided.tally), abstained, decided.is_plurality
        )


def _waits_for_all(node: LaunchNode) -> bool:
    """Only a join that skips failures is sure to let every branch end."""
    return isinstance(node.join, JoinAll) and node.join.skips_failures
