"""Each launch and its branches as they stand: after a retry, as the retry left them."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from quoral.core.encoding.stored import plain_value
from quoral.core.error_records import ErrorRecord
from quoral.core.paths import ROOT, StepPath, below, split, split_revision
from quoral.core.statuses import BranchStatus, BranchVerdict, ExecutionStatus
from quoral.journal import events as ev
from quoral.results.ballots import Ballots
from quoral.results.history import Attempt, LaunchEntry
from quoral.results.labels import BranchLabel, BranchLabels
from quoral.results.spend import Spend
from quoral.results.times import Activity, moment, moment_or_none
from quoral.results.view import JournalView

NEVER_STARTED = "never started"
_UNDECIDED = ev.JoinDecided(0.0, ROOT, is_reached=False, reason="")
_UNENDED = ev.BranchEnded(0.0, ROOT, 0, status=BranchStatus.PENDING)


class Group(Struct, frozen=True):
    index: int
    """Its position among the join's groups, from 0."""
    members: tuple[str, ...]
    priority: int | None


class Launch(Activity):
    """A `parallel` or a `for_each`, and its join. `Result.launches` lists them."""

    def __init__(self, view: JournalView, entry: LaunchEntry, launches: Mapping[StepPath, "Launch"]) -> None:
        """Made by `Result`, for `entry` in the history of `view`. `launches` holds all of that execution's."""
        self.path = path = entry.started.path
        self._view = view
        self._entry = entry
        self._launches = launches
        self._record = record = view.replay.launches[path]
        self._labels = BranchLabels(record.started)
        self._decided = decided = record.decided or _UNDECIDED
        self.join = record.started.join
        self.rule = record.started.rule
        """The join as it was written."""
        self.is_decided = record.decided is not None
        self.is_quorum_reached = decided.is_reached
        """Whether the path went on. For `.join()`, whether it joined."""
        self.reason = decided.reason or None
        """What decided it: `enough`, `exhausted`, `unreachable`, `deadline` or `fault`."""
        self.group = None if decided.group is None else Group(decided.group, decided.members, decided.priority)
        self._used = frozenset(decided.answers)
        self.is_plurality = decided.is_plurality
        self.dropped_items = entry.dropped
        """How many items `max_items` left out."""
        since = view.history.retried_at if path in view.replay.reopened else entry.position
        self._cut_off_at = view.history.cut_off_at(path, since)

    @property
    def name(self) -> str:
        return split(self.path)[1]

    @property
    def state(self) -> str:
        """One word: `reached`, `joined`, `failed`, `cancelled`, or the status of what it waits for."""
        if self.is_decided:
            return "failed" if not self.is_quorum_reached else "joined" if self.join == "all" else "reached"
        return "cancelled" if self._cut_off_at is not None else self._view.status.value

    @property
    def span(self) -> tuple[float, float | None]:
        return self._entry.started.at, self._decided.at if self.is_decided else self._cut_off_at

    @property
    def decided_at(self) -> datetime | None:
        return self.ended_at if self.is_decided else None

    @property
    def deadline(self) -> datetime | None:
        """The deadline, moved by the time that its branches spent in the tree's queue."""
        deadline = self._record.started.deadline
        return moment_or_none(None if deadline is None else deadline + self._record.queued_for)

    @cached_property
    def tally(self) -> dict[Any, float]:
        """A vote's weight for each key, the winner first. A key that is a list or an object is its JSON text."""
        tally: dict[Any, float] = {}
        for text, weight in self._decided.tally:
            key = msgspec.json.decode(text)
            tally[text if isinstance(key, list | dict) or key in tally else key] = weight
        return tally

    @cached_property
    def ballots(self) -> Ballots:
        """The votes as the timeline and the studio show them. Not for users."""
        return Ballots((branch._ended for branch in self.branches), self._record.decided)

    @property
    def error_record(self) -> ErrorRecord | None:
        return self._decided.error

    @cached_property
    def spend(self) -> Spend:
        """What all its branches spent."""
        return self._view.spend_in(self.path)

    @cached_property
    def branches(self) -> list["Branch"]:
        """Every branch, in listed order."""
        events: list[list[ev.BranchEvent]] = [[] for _ in range(self._labels.size)]
        for event in self._record.history:
            events[event.index].append(event)
        return [Branch(self, index, own) for index, own in enumerate(events)]

    @property
    def answers(self) -> list["Branch"]:
        """The branches whose answers the join gave, in the order in which it gave them."""
        if self.join == "all":
            return [branch for branch in self.branches if branch.status == BranchStatus.FINISHED and not branch.is_veto]
        return [self.branches[index] for index in self._decided.answers]

    def __repr__(self) -> str:
        return f"<Launch {self.path} {self.state}, {self._labels.size} branches>"


class Branch(Activity):
    """One position of a launch. One that never started has no start time and no cost."""

    def __init__(self, launch: Launch, index: int, events: Iterable[ev.BranchEvent]) -> None:
        """Made by `launch`, from the `events` of the branch at `index`."""
        self.index = index
        self.is_hedge = False
        """Whether it started only because another branch was slow."""
        self._launch = launch
        self._started_at: float | None = None
        self.hedged_at: datetime | None = None
        """When it had run for `hedge_after`."""
        self._is_paused = False
        self._outcome = ""
        self._ended = _UNENDED
        for event in events:
            self._apply(event)
        self.verdict: BranchVerdict | None = self._ended.verdict
        """`None` without an answer, and under `.join()` unless it was rejected."""
        self.accepted_sequence = self._ended.sequence
        """Its place among the counted answers, from 1."""
        self.rejected_by = self._ended.rejected_by
        """The names of the arbiters that rejected its answer."""
        self.reason = self._ended.reason
        """From `Reject`, `Veto` or a model arbiter."""
        self.is_veto = self._ended.is_veto
        self.score = None if self._ended.score is None else float(self._ended.score)
        """What the scorer of `.join_best` gave its answer."""

    def _apply(self, event: ev.BranchEvent) -> None:
        if type(event) is ev.BranchEnded:
            self._ended = event
        elif type(event) is ev.BranchHedged:
            self.hedged_at = moment(event.at)
        else:
            self._is_paused = type(event) is ev.BranchPaused
            if type(event) is ev.BranchStarted and self._started_at is None:
                self._started_at, self.is_hedge = event.at, event.is_hedge

    @property
    def label(self) -> BranchLabel:
        return self._launch._labels.label(self.index)

    @property
    def name(self) -> str:
        return self.label.name

    @property
    def path(self) -> StepPath:
        return below(self._launch.path, self.index)

    @property
    def copy_number(self) -> int:
        return self.label.copy_number

    @property
    def item_index(self) -> int | None:
        return self.label.item_index

    @property
    def status(self) -> BranchStatus:
        if self._ended is not _UNENDED:
            return self._ended.status
        if self._cut_off_at() is not None:
            return BranchStatus.CANCELLED
        if self._started_at is None:
            return BranchStatus.PENDING
        return BranchStatus.PAUSED if self._is_paused else BranchStatus.RUNNING

    @property
    def state(self) -> str:
        """One word: the verdict, or else the status."""
        state = self._ended.verdict or self.status
        is_stalled = state is BranchStatus.RUNNING and self._launch._view.status == ExecutionStatus.INTERRUPTED
        return "interrupted" if is_stalled else state.value

    @property
    def outcome(self) -> str:
        """`state`, but it tells whether a counted answer was used, and whether a cancelled branch ever ran."""
        self._outcome = self._outcome or self._find_outcome()
        return self._outcome

    def _find_outcome(self) -> str:
        launch, state = self._launch, self.state
        if state != "counted":
            return NEVER_STARTED if state == "cancelled" and self._started_at is None else state
        if launch.join == "vote":
            return launch.ballots.side_of(self._ended)
        if launch.is_quorum_reached and launch.join == "best":
            return "won" if self.index == launch._decided.answers[0] else "outscored"
        return "unused" if launch.group is not None and self.index not in launch._used else state

    @property
    def vote_label(self) -> str | None:
        """Its key in a few words, which differ from those of the launch's other keys. Not for users."""
        return None if self._ended.key == ev.NOTHING else self._launch.ballots.label_of(self._ended)

    @property
    def vote(self) -> Any:
        """The key that it voted for, as plain JSON."""
        return msgspec.json.decode(self._ended.key)

    @property
    def revisions(self) -> int:
        """How many revisions it took, with one that is still running or was cut off."""
        return max((split_revision(item.started.path)[1] for item in self._launch._view.contents(self.path)), default=0)

    @property
    def span(self) -> tuple[float | None, float | None]:
        if self._started_at is None:
            return None, None
        return self._started_at, self._cut_off_at() if self._ended is _UNENDED else self._ended.at

    @property
    def spend(self) -> Spend:
        """What it spent, including its arbiters, nested launches, children and earlier attempts."""
        return self._launch._view.spend_in(self.path)

    @property
    def output(self) -> Any:
        """Its answer as plain JSON, even if it was rejected or the launch failed. `None` if it gave none."""
        if self.verdict == BranchVerdict.SURPLUS and (given := self._given_answer()) is not None:
            return plain_value(given)
        source = self.answer_source if self.status == BranchStatus.FINISHED or self.rejected_by else None
        if isinstance(source, ev.JoinDecided):
            nested = self._launch._launches[source.path]
            outputs = [branch.output for branch in nested.answers]
            return outputs[0] if nested.join in ("vote", "best") else outputs
        return None if source is None else source.output()

    @property
    def answer_source(self) -> Attempt | ev.JoinDecided | None:
        """The last step or join on its path that gave a value."""
        view = self._launch._view
        for item in reversed(view.contents(self.path)):
            if isinstance(item, Attempt):
                if item.gave_value:
                    return item
            elif (decided := view.replay.launches[item.started.path].decided) and decided.is_reached:
                return decided
        return None

    @property
    def error_record(self) -> ErrorRecord | None:
        return self._ended.error

    def _given_answer(self) -> msgspec.Raw | None:
        """What a person or a child gave its last step, if the decision came before that step took it."""
        view = self._launch._view
        last = next(reversed(view.contents(self.path)), None)
        if not isinstance(last, Attempt) or last.gave_value:
            return None
        pause, child = view.replay.pauses.get(last.started.path), view.replay.children.get(last.started.path)
        if pause is not None and pause.answered is not None:
            return pause.answered.answer
        return child.report.output if child is not None and child.report is not None else None

    def _cut_off_at(self) -> float | None:
        launch = self._launch
        # Even with `losers="finish"`, the decision cancels a branch that is not running.
        if launch.is_decided and (self._started_at is None or self._is_paused):
            return launch._decided.at
        return launch._cut_off_at

    def __repr__(self) -> str:
        return f"<Branch {self.label} {self.state}>"
