"""How each step fares over some executions.

A *contest* is a decided quorum, group join or vote. A branch *wins* it when the join gave its answer, or in a
vote when it voted for the winning key. Every other branch that started is a *loser*, and so is all inside it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from quoral.core.paths import StepPath, nearest
from quoral.core.statuses import BranchStatus, BranchVerdict, ExecutionStatus
from quoral.journal.events import StepFailed, StepFinished
from quoral.results.history import ArbiterAttempt, Attempt
from quoral.results.launches import Launch
from quoral.results.result import Result
from quoral.results.spend import Call, Spend


class _ContestResult(Struct, frozen=True, gc=False):
    """How one branch did in a contest."""

    has_won: bool
    is_wasted: bool
    """Whether it lost, or a branch around it did."""
    verdict: BranchVerdict | None
    cancelled_at: float | None


class _SpendCounter:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.children: dict[str, Spend] = {}

    @cached_property
    def spend(self) -> Spend:
        return Spend(self.calls, self.children)


class StepStatistics:
    def __init__(self) -> None:
        self.runs = self.failures = self.contests = self.wins = self.judged = self.rejections = 0
        self.seconds: list[float] = []
        """The duration of each run that finished."""
        self.cut_off_after: list[float] = []
        """The seconds that each cancelled loser had run. It would have taken longer."""
        self.on_winners = _SpendCounter()
        """Includes the runs outside any contest."""
        self.on_losers = _SpendCounter()

    @property
    def spend(self) -> Spend:
        return _total([self.on_winners.spend, self.on_losers.spend])

    def add_spend(self, outcome: _ContestResult | None, calls: Sequence[Call], children: dict[str, Spend]) -> None:
        counter = self.on_losers if outcome is not None and outcome.is_wasted else self.on_winners
        counter.calls += calls
        counter.children.update(children)


class Statistics:
    def __init__(self) -> None:
        self.steps: defaultdict[str, StepStatistics] = defaultdict(StepStatistics)
        self.arbiters: defaultdict[str, StepStatistics] = defaultdict(StepStatistics)
        self.seconds: list[float] = []
        """The duration of each execution that finished."""

    def add(self, result: Result[Any]) -> None:
        start, end = result.span
        if end is not None and result.status is ExecutionStatus.FINISHED:
            self.seconds.append(end - start)
        outcomes = _contest_results(result.launches)
        for entry in result.view.history.entries:
            if isinstance(entry, Attempt):
                children = result.view.child_spends(entry.child_ids) if entry.child_ids else {}
                self._add_step(entry, nearest(outcomes, entry.started.path), children)
            elif isinstance(entry, ArbiterAttempt) and entry.name:
                self._add_check(self.arbiters[entry.name], entry, nearest(outcomes, entry.path))

    @cached_property
    def spend(self) -> Spend:
        return _total(step.spend for step in self._all())

    @cached_property
    def on_losers(self) -> Spend:
        return _total(step.on_losers.spend for step in self._all())

    @staticmethod
    def percentiles(seconds: Sequence[float], cut_off_after: Sequence[float] = ()) -> list[float | None]:
        """p50, p90 and p99 by the Kaplan-Meier estimate, which is the nearest rank if no run was cut off.

        Each is a time that was seen, or `None` if it lies beyond the longest run.
        """
        runs = sorted([(time, False) for time in seconds] + [(time, True) for time in cut_off_after])
        curve, still_running = [], 1.0
        for index, (time, is_cut_off) in enumerate(runs):
            if not is_cut_off:
                still_running *= 1 - 1 / (len(runs) - index)
                curve.append((time, round(1 - still_running, 9)))
        return [next((time for time, done in curve if done >= share), None) for share in (0.5, 0.9, 0.99)]

    def _all(self) -> list[StepStatistics]:
        return [*self.steps.values(), *self.arbiters.values()]

    def _add_step(self, attempt: Attempt, outcome: _ContestResult | None, children: dict[str, Spend]) -> None:
        step, ended = self.steps[attempt.started.step], attempt.ended
        step.runs += 1
        step.failures += isinstance(ended, StepFailed)
        step.add_spend(outcome, attempt.calls, children)
        if isinstance(ended, StepFinished):
            step.seconds.append(ended.at - attempt.started.at)
        elif ended is None and outcome is not None and outcome.cancelled_at is not None:
            step.cut_off_after.append(max(0.0, outcome.cancelled_at - attempt.started.at))
        if outcome is not None:
            step.contests += 1
            if isinstance(ended, StepFinished):
                step.wins += outcome.has_won
                step.judged += outcome.verdict is not None
                step.rejections += outcome.verdict is BranchVerdict.REJECTED

    def _add_check(self, step: StepStatistics, check: ArbiterAttempt, outcome: _ContestResult | None) -> None:
        step.runs += 1
        step.add_spend(outcome, check.calls, {})
        if (checked := check.checked) is not None:
            step.seconds.append(checked.at - checked.started_at)
            step.judged += 1
            step.rejections += not checked.is_accepted


def _total(spends: Iterable[Spend]) -> Spend:
    return Spend(children={str(number): spend for number, spend in enumerate(spends)})


def _contest_results(launches: Sequence[Launch]) -> dict[StepPath, _ContestResult]:
    """By the branch's path. `launches` has the outer ones first."""
    outcomes: dict[StepPath, _ContestResult] = {}
    for launch in launches:
        if launch.join != "all" and launch.is_decided:
            around, winners = nearest(outcomes, launch.path), _winners(launch)
            for branch in launch.branches:
                has_won = branch.index in winners
                is_wasted = not has_won or bool(around and around.is_wasted)
                cancelled_at = branch.span[1] if branch.status is BranchStatus.CANCELLED else None
                outcomes[branch.path] = _ContestResult(has_won, is_wasted, branch.verdict, cancelled_at)
    return outcomes


def _winners(launch: Launch) -> set[int]:
    answers = launch.answers if launch.is_quorum_reached else []
    if launch.join == "vote" and answers:
        key = answers[0].vote
        answers = [branch for branch in launch.branches if branch.state == "counted" and branch.vote == key]
    return {branch.index for branch in answers}
