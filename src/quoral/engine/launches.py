"""Runs one launch: its branches through the driver, then its answers into the scope."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from typing import Any

from quoral.analysis.layout import lay_out, lay_out_items
from quoral.analysis.plan import Branch, Intake, Items, LaunchNode, Node, StepNode
from quoral.core.codec import CodecError
from quoral.core.error_records import describe_error, record_error
from quoral.core.errors import ArbiterError, InvalidOutputError, LimitError, ProviderUnreachableError, StepFailedError
from quoral.core.joins import EarlyJoin, JoinAll, JoinGroups, JoinQuorum, JoinVote
from quoral.core.runtime import Suspended
from quoral.core.statuses import BranchStatus, BranchVerdict
from quoral.engine.arbiters import judge
from quoral.engine.frame import Frame
from quoral.engine.intake import Ballots, failures_of, merge_into, take_in
from quoral.engine.pauses import read_answer
from quoral.engine.scope import Made, Value, put
from quoral.journal import events as ev
from quoral.journal.records import LaunchRecord
from quoral.launch.driver import Driver
from quoral.launch.host import Host, Outcome
from quoral.rules.keys import vote_key
from quoral.rules.make import make_rule
from quoral.rules.rule import Decision

RunNodes = Callable[[Sequence[Node], Frame, str], Awaitable[Any]]

_ACCEPTED = Outcome()
_KINDS: dict[type, ev.JoinKind] = {JoinAll: "all", JoinQuorum: "quorum", JoinGroups: "groups", JoinVote: "vote"}


class Launch(Host):
    def __init__(self, node: LaunchNode, frame: Frame, path: str, run_nodes: RunNodes) -> None:
        super().__init__()
        self._node = node
        self._frame = frame
        self._session = session = frame.session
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
        self._deadline: float | None = None
        rule = make_rule(node.join, layout.names)
        self._driver = Driver(
            self, rule, node.join, path=path, clock=session.clock, max_concurrency=node.max_concurrency
        )

    def _take_items(self, wanted: Items) -> None:
        items, most, size = self._scope[wanted.source].take(), wanted.max_items, wanted.batch_size
        if most is not None and len(items) > most:
            self._dropped, items = len(items) - most, items[:most]
        self._items = items if size is None else [items[at : at + size] for at in range(0, len(items), size)]

    async def run(self) -> int | None:
        """Give the winning group, if there are groups. Raises the launch's error, or `Suspended`."""
        session, driver, path = self._session, self._driver, self._path
        record = session.records.launches.get(path)
        if record is None or path in session.records.reopened:
            self._begin()
            record = session.records.launches.get(path)
        if record is not None:
            self._recover(record)
        if self._decided is None:
            session.drivers[path] = driver
            session.records.news.pop(path, None)
            try:
                await driver.run(record.deadline if record else self._deadline, self._arrivals(record))
            except Suspended as suspended:
                if record is None or session.id not in record.waiters:
                    raise
                # Its deadline stands still while the execution queues, so it must look again when that ends.
                raise Suspended([*suspended.waits, path], suspended.wake_at, is_paused=suspended.is_paused) from None
            finally:
                del session.drivers[path]
        elif driver.keeps_losers and path not in session.finishing:
            driver.restart_unfinished()
        decided = self._decided
        assert decided is not None
        if isinstance(self._node.join, EarlyJoin) and driver.keeps_losers:
            session.finishing.setdefault(path, (driver, decided.at + self._node.join.grace))
        self._frame.needs = session.log.added
        await self._take_answers(decided)
        if not driver.keeps_losers:
            del self._driver, self._frames  # They lead back here, and a cycle would wait for the garbage collector.
        return decided.group

    def _begin(self) -> None:
        self._frame.check_may_start()
        node, log, now = self._node, self._session.log, self._session.clock.time()
        if isinstance(node.join, EarlyJoin) and node.join.deadline is not None:
            self._deadline = now + node.join.deadline
        traits = node.items is not None, self._deadline, self._driver.keeps_losers
        started = ev.LaunchStarted(now, self._path, _KINDS[type(node.join)], self._listed, node.rule, *traits)
        if self._deadline is None:
            log.note(started)
        else:  # A crash must not start the deadline afresh.
            self._frame.needs = log.add(started)
        if self._dropped and node.items is not None and node.items.max_items is not None:
            log.note(ev.LaunchItemsTruncated(now, self._path, node.items.max_items, self._dropped))

    def _recover(self, record: LaunchRecord) -> None:
        self._deadline = record.started.deadline
        for event in record.history[: record.decided_after]:
            if isinstance(event, ev.BranchEnded):
                self._ended[event.index] = event
                super().ended(event, _ACCEPTED)
        self._decided = record.decided
        self._driver.recover(record.history, is_decided=record.decided is not None)

    def _arrivals(self, record: LaunchRecord | None) -> list[tuple[float, int]]:
        """The branches that are one question or child, which gave its answer while no owner was looking."""
        if record is None or not record.history:
            return []
        records, arrivals = self._session.records, []
        for index in {event.index for event in record.history}.difference(self._ended):
            branch = self._branch(index)
            if len(branch.nodes) > 1 or branch.checks or not isinstance(branch.nodes[0], StepNode):
                continue
            path = f"{self._path}/{index}/{branch.nodes[0].key}"
            pause, child = records.pauses.get(path), records.children.get(path)
            if pause and pause.answered and _is_valid(branch.nodes[0], pause.answered):
                arrivals.append((pause.answered.at, index))
            elif child and child.report and child.report.status == "finished":
                arrivals.append((child.report.at, index))
        return sorted(arrival for arrival in arrivals if record.deadline is None or arrival[0] < record.deadline)

    def _branch(self, index: int) -> Branch:
        return self._node.branches[self._kinds[index]]

    def name_of(self, index: int) -> str:
        return self._branch(index).name

    def _new_frame(self, index: int) -> Frame:
        parent, items = self._frame, self._node.items
        state = None if self._state is None else self._state.fork()
        frame = Frame(self._session, self._scope.copy(), state, self._needs.pop(index, 0))
        frame.parent, frame.driver, frame.history = parent, self._driver, self._history
        frame.may_cancel = parent.may_cancel or (len(self._kinds) > 1 and not _waits_for_all(self._node))
        frame.deadline = parent.deadline
        if self._deadline is not None:
            frame.may_cancel, frame.deadline = True, min(self._deadline, parent.deadline or self._deadline)
        if items is None:
            frame.copy_number, frame.item_index = self._copies[index], parent.item_index
            return frame
        frame.copy_number, frame.item_index = parent.copy_number, index
        source = self._scope[items.source]
        producer = source.producer
        try:
            item = items.output.codec.encode(self._items[index])
        except CodecError as error:
            raise InvalidOutputError(f"item {index}: {error}", step=producer, path=self._path) from None
        put(frame.scope, items.output, Value(items.output.codec, *item, producer, source.path, 1, index))
        return frame

    def prepare(self, index: int) -> None:
        # A branch that takes over a slot waits for the record of the one that freed it.
        self._needs[index] = self._session.log.added if self._ended else self._frame.needs

    async def run_branch(self, index: int) -> Outcome:
        branch, prefix = self._node.branches[self._kinds[index]], f"{self._path}/{index}/"
        try:
            frame = self._new_frame(index)
            await self._run_nodes(branch.nodes, frame, prefix)
        except (StepFailedError, LimitError) as error:
            return Outcome(error=error, is_fatal=isinstance(error, LimitError) or self._is_outage_in_map(error))
        try:
            outcome = await judge(branch.checks, frame, prefix, branch.name) if branch.checks else None
            if outcome is not None:
                return outcome
            self._frames[index] = frame
            return Outcome(self._key_of(index)[1]) if type(self._node.join) is JoinVote else _ACCEPTED
        except (ArbiterError, LimitError) as error:
            return Outcome(error=error, is_fatal=True)

    def _is_outage_in_map(self, error: Exception) -> bool:
        """A join that skipped these would finish every row of a map with no answers, where the map should stop."""
        is_in_map = self._session.started.map_id is not None and type(self._node.join) is JoinAll
        return is_in_map and record_error(error).find(ProviderUnreachableError) is not None

    def _key_of(self, index: int) -> tuple[object, str | None]:
        branch, join = self._branch(index), self._node.join
        assert isinstance(join, JoinVote) and branch.answer is not None
        answer = self._frames[index].scope.get(branch.answer)
        try:
            return vote_key(join, None if answer is None else answer.take())
        except Exception as error:
            message = f"the vote's key failed on the answer of {branch.name}: {describe_error(error)}"
            raise ArbiterError(message, arbiter="key", step=branch.name, path=f"{self._path}/{index}") from error

    def note(self, event: ev.BranchEvent) -> None:
        self._session.log.note(event)

    def ended(self, event: ev.BranchEnded, outcome: Outcome) -> None:
        self._session.log.add(event)
        if self._decided is None:
            self._ended[event.index] = event
            if outcome is not _ACCEPTED:
                super().ended(event, outcome)
        if event.status is BranchStatus.CANCELLED:
            self._session.withdraw(f"{self._path}/{event.index}")

    def decided(self, decision: Decision) -> None:
        super().decided(decision)
        join, session = self._node.join, self._session
        if not decision.is_reached:
            where = {"step": self._node.key, "path": self._path}
            self._error = self.failure(
                join, decision, width=len(self._kinds), counted=self._driver.rule.counted, **where
            )
        won = join.groups[decision.group] if isinstance(join, JoinGroups) and decision.group is not None else None
        self._decided = ev.JoinDecided(
            session.clock.time(),
            self._path,
            decision.is_reached,
            decision.reason,
            () if isinstance(join, JoinAll) else decision.answers,
            decision.group,
            won.members if won else (),
            won.priority if won else None,
            decision.tally,
            decision.is_plurality,
            None if self._error is None else record_error(self._error),
        )
        session.log.add(self._decided)
        session.withdraw(self._path, spares_losers=True)

    def has_news(self, waits: Sequence[str]) -> bool:
        return self._session.has_news(waits)

    def answered_at(self, waits: Sequence[str]) -> float:
        news = self._session.records.news
        return min((news[path] for path in waits if path in news), default=inf)

    def watch(self, waits: Sequence[str], wake: Callable[[], None] | None) -> None:
        for path in waits:
            if wake is None:
                self._session.watchers.pop(path, None)
            else:
                self._session.watchers[path] = wake

    def abandon(self, task: "asyncio.Task[None]") -> None:
        self._session.services.abandon(task)

    async def _take_answers(self, decided: ev.JoinDecided) -> None:
        node = self._node
        answers: Sequence[int] = decided.answers
        if isinstance(node.join, JoinAll):
            answers = sorted([index for index, event in self._ended.items() if event.error is None])
        if decided.error is not None:
            if node.partial is not None:
                await self._enter(node.partial, answers)
            raise self._error or decided.error.restore()
        intake = node.intake if decided.group is None else node.groups[decided.group].intake
        assert intake is not None
        if self._state is not None or self._session.plan.model_steps:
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
                await self._run_nodes(self._branch(index).nodes, frame, f"{self._path}/{index}/")
                self._frames[index] = frame

    def _label(self, index: int) -> str:
        if self._node.items is not None:
            return f"{self.name_of(index)} (item {index})"
        return f"{self.name_of(index)} (copy {self._copies[index]})" if self._copies[index] > 1 else self.name_of(index)

    async def _ballots(self, decided: ev.JoinDecided) -> Ballots:
        counted = [event for event in self._ended.values() if event.verdict is BranchVerdict.COUNTED]
        voters = {bytes(event.key).decode(): event.index for event in counted if event.key is not ev.NOTHING}
        await self._replay(list(voters.values()))
        winner = decided.answers[0]
        slot = self._branch(winner).answer
        assert slot is not None
        keys = {text: self._key_of(index)[0] for text, index in voters.items()}
        abstained = sum(event.key is ev.NOTHING for event in counted)
        return Ballots(self._frames[winner].scope[slot], keys, decided.tally, abstained, decided.is_plurality)


def _waits_for_all(node: LaunchNode) -> bool:
    """Only a join that skips failures is sure to let every branch end."""
    return isinstance(node.join, JoinAll) and node.join.skips_failures


def _is_valid(node: StepNode, answered: ev.PauseAnswered) -> bool:
    try:
        read_answer(answered, node.output.codec)
    except CodecError:
        return False
    return True
