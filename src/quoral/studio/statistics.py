"""How each step of one workflow fares over some executions.

A *run* is a step at one place in one execution, however many attempts and revisions it took. A *contest* is a decided
quorum, group join, vote or ranking. A branch *wins* it when the join gave its answer, or in a vote when it voted for
the winning key. Every other branch that started is a *loser*, and so is all inside it.

Each model call counts once. A descendant of the same workflow adds to the rows of its own steps, and any other adds to
the step that started it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from quoral.core.paths import StepPath, is_scorer, nearest, split, split_revision
from quoral.core.statuses import BranchStatus, BranchVerdict, ExecutionStatus
from quoral.journal.events import StepFailed, StepFinished
from quoral.results.history import ArbiterAttempt, Attempt
from quoral.results.launches import Branch, Launch
from quoral.results.spend import Call, Spend
from quoral.results.untyped import UntypedResult
from quoral.studio.working_time import working_seconds


class Run(Struct, gc=False):
    """One run of a step, or one check by an arbiter."""

    execution_id: str
    path: StepPath
    """Of its last revision."""
    is_wasted: bool
    """Whether its branch lost, or a branch around it did."""
    attempts: int = 1
    has_failed: bool = False
    """Whether its last attempt did."""
    has_won: bool | None = None
    """`None` outside a contest, and in all but a step's last run in a branch."""
    judged: int = 0
    rejections: int = 0
    """These count answers, of which a run with revisions gave several."""
    seconds: float | None = None
    """How long its last attempt took to finish."""
    cut_off_after: float | None = None
    """How long it had run when it was cancelled as a loser. It would have taken longer."""
    calls: list[Call] = []

    @property
    def spend(self) -> Spend:
        return Spend(self.calls)


class _ContestResult(Struct, frozen=True, gc=False):
    """How one branch did in a contest."""

    branch: StepPath
    has_won: bool
    is_wasted: bool
    cancelled_at: float | None


class StepStatistics:
    def __init__(self) -> None:
        self.runs: list[Run] = []

    @property
    def failures(self) -> int:
        return sum(run.has_failed for run in self.runs)

    @property
    def contests(self) -> int:
        return sum(run.has_won is not None for run in self.runs)

    @property
    def wins(self) -> int:
        return sum(run.has_won is True for run in self.runs)

    @property
    def judged(self) -> int:
        return sum(run.judged for run in self.runs)

    @property
    def rejections(self) -> int:
        return sum(run.rejections for run in self.runs)

    @property
    def seconds(self) -> list[float]:
        return [run.seconds for run in self.runs if run.seconds is not None]

    @property
    def cut_off_after(self) -> list[float]:
        return [run.cut_off_after for run in self.runs if run.cut_off_after is not None]

    @cached_property
    def spend(self) -> Spend:
        return Spend([call for run in self.runs for call in run.calls])

    @cached_property
    def on_losers(self) -> Spend:
        return Spend([call for run in self.runs if run.is_wasted for call in run.calls])


class Statistics:
    def __init__(self) -> None:
        self.steps: defaultdict[str, StepStatistics] = defaultdict(StepStatistics)
        self.arbiters: defaultdict[str, StepStatistics] = defaultdict(StepStatistics)
        self.seconds: list[float] = []
        """The working time of each execution that was added and had finished."""
        self.nested = 0
        """How many executions of the workflow were found inside those."""

    def add(self, result: UntypedResult) -> None:
        """Add an execution with its descendants, none of which may be added by itself."""
        if result.status is ExecutionStatus.FINISHED:
            self.seconds.append(working_seconds(result.shared_events))
        pending = [(result, False)]
        for execution, is_wasted in pending:
            pending += self._add_execution(execution, is_wasted)
        self.nested += len(pending) - 1

    @cached_property
    def spend(self) -> Spend:
        return _total(step.spend for step in self._all())

    @cached_property
    def on_losers(self) -> Spend:
        return _total(step.on_losers for step in self._all())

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

    def _add_execution(self, result: UntypedResult, is_wasted: bool) -> list[tuple[UntypedResult, bool]]:
        """Gives the nearest descendants of the same workflow, and whether each is inside a loser."""
        outcomes, nested = _contest_results(result.launches), list[tuple[UntypedResult, bool]]()
        runs: dict[StepPath, Run] = {}
        contestants: dict[tuple[StepPath, str], tuple[Run, bool]] = {}
        checked_branches: set[StepPath] = set()
        for entry in result.view.history.entries:
            if isinstance(entry, Attempt):
                path, outcome = entry.started.path, nearest(outcomes, entry.started.path)
                if (run := runs.get(place := split_revision(path)[0])) is None:
                    run = runs[place] = Run(result.id, path, is_wasted or bool(outcome and outcome.is_wasted), 0)
                    self.steps[entry.started.step].runs.append(run)
                _add_attempt(run, entry, outcome)
                nested += ((found, run.is_wasted) for found in _add_children(run, result, entry.child_ids))
                if outcome is not None and not is_scorer(path):
                    contestants[outcome.branch, entry.started.step] = run, outcome.has_won
            elif isinstance(entry, ArbiterAttempt) and entry.name:
                outcome = nearest(outcomes, entry.path)
                run = Run(result.id, entry.path, is_wasted or bool(outcome and outcome.is_wasted), calls=entry.calls)
                self.arbiters[entry.name].runs.append(run)
                if (checked := entry.checked) is not None:
                    run.seconds, run.judged = checked.at - checked.started_at, 1
                    run.rejections = int(not checked.is_accepted)
                    checked_branches.add(split(entry.path)[0])
        for run, has_won in contestants.values():
            run.has_won = has_won and run.seconds is not None
        for launch in result.launches:
            for branch in launch.branches:
                if branch.verdict is not None or branch.path in checked_branches:
                    _add_verdicts(runs, branch)
        return nested


def _add_attempt(run: Run, attempt: Attempt, outcome: _ContestResult | None) -> None:
    started, ended = attempt.started, attempt.ended
    run.path, run.has_failed = started.path, isinstance(ended, StepFailed)
    run.attempts += 1
    run.calls += attempt.calls
    run.seconds = ended.at - started.at if isinstance(ended, StepFinished) else None
    cancelled_at = outcome.cancelled_at if outcome and ended is None else None
    run.cut_off_after = None if cancelled_at is None else max(0.0, cancelled_at - started.at)


def _add_children(run: Run, parent: UntypedResult, child_ids: Sequence[str]) -> Iterator[UntypedResult]:
    """Add the calls of the descendants of other workflows, and give the nearest ones of the parent's own."""
    below = [parent.children_by_id[child_id] for child_id in child_ids if child_id in parent.children_by_id]
    for child in below:
        if child.workflow == parent.workflow:
            yield child
        else:
            run.calls += child.view.history.calls.values()
            below += child.children_by_id.values()


def _add_verdicts(runs: dict[StepPath, Run], branch: Branch) -> None:
    """A verdict is on the step that gave the branch's answer. Each revision follows a rejection."""
    if isinstance(source := branch.answer_source, Attempt):
        run, revisions = runs[split_revision(source.started.path)[0]], branch.revisions
        has_last_verdict = branch.verdict is not None or branch.status is BranchStatus.FINISHED
        run.judged = revisions + has_last_verdict
        run.rejections = revisions + (branch.verdict is BranchVerdict.REJECTED)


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
                outcomes[branch.path] = _ContestResult(branch.path, has_won, is_wasted, cancelled_at)
    return outcomes


def _winners(launch: Launch) -> set[int]:
    answers = launch.answers if launch.is_quorum_reached else []
    if launch.join == "vote" and answers:
        key = answers[0].vote
        counted = (branch for branch in launch.branches if branch.verdict is BranchVerdict.COUNTED)
        # In Python True equals 1, and in a vote it does not.
        answers = [one for one in counted if one.vote == key and isinstance(one.vote, bool) == isinstance(key, bool)]
    return {branch.index for branch in answers}
