"""Chooses a panel, and measures the choice on questions that it did not see.

The recommendation is made from all the questions. Its accuracy comes from cross-validation: the whole choice is made
again without each fifth of the questions, and scored on that fifth. Its cost takes no labels, and is the panel's own.
"""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import fmean, median_low
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from quoral.core.errors import InputError, UsageError
from quoral.rules.thresholds import is_reachable
from quoral.tuning import certify
from quoral.tuning.answers import (
    RecordedQuestion,
    Warn,
    complete_copies,
    first_recorded,
    usable_copies,
    with_copies,
    with_gaps_filled,
)
from quoral.tuning.choice import PanelChooser, best_step
from quoral.tuning.labels import match_labels, unmatched
from quoral.tuning.panels import Panel, Threshold, full_vote
from quoral.tuning.replay import Replayer
from quoral.tuning.report import FEWEST_QUESTIONS, Role, Score, Tuning
from quoral.tuning.simulation import Simulator

T = TypeVar("T")
_Entry = tuple[str, Role, Panel, Sequence[Panel]]
"""A row of the report: its name, role and panel, and the panel to score on each fold."""

DEFAULT_LOSS = 0.5

_FOLDS = 5
_FRONTIER_POINTS = 7
_ANSWERS_TO_REPLAY = 200_000
_MOST_DRAWS = 200
_MOST_LAUNCHES = 4000
_RULES: dict[Threshold, tuple[float, ...]] = {
    "agree": (1, 2, 3, 5),
    "lead": (2, 3, 4, 5, 7),
    "confidence": (0.9, 0.95, 0.99),
}


class Goal(Struct, frozen=True, kw_only=True):
    """The options of `quoral.tuning.tune`, which describes them. Raises `UsageError` for a bad one."""

    loss: float | None = None
    max_cost: float | None = None
    max_error: float | None = None
    width: int | None = None
    draws: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if sum(goal is not None for goal in (self.loss, self.max_cost, self.max_error)) > 1:
            raise UsageError("--loss, --max-cost and --max-error are different goals; give one")
        if self.loss is not None and not 0 <= self.loss <= 100:
            raise UsageError("--loss takes a number from 0 to 100")
        if self.max_cost is not None and not 0 < self.max_cost < math.inf:
            raise UsageError("--max-cost takes the mean cost of a question, above 0")
        if self.max_error is not None and not 1e-6 <= self.max_error < 1:
            raise UsageError(
                f"--max-error takes a share from 0.000001 to below 1, such as 0.05, not {self.max_error:g}"
            )
        if any(count is not None and count < 1 for count in (self.width, self.draws)):
            raise UsageError("--width and --draws take a whole number from 1 up")


def tune_questions(questions: Sequence[RecordedQuestion], goal: Goal, warn: Warn) -> Tuning:
    """Recommend a panel. `warn` is told what was left out. Raises `InputError` if the answers cannot serve."""
    kept, copies = _usable(questions, goal, warn)
    if all(sample.key is None for question in kept for sample in question.samples):
        raise InputError("every recorded answer abstains, so there is nothing to compare")
    tuner = _Tuner(match_labels(with_gaps_filled(kept, warn), warn), copies, goal)
    if goal.max_error is not None:
        return tuner.bounding_error(goal.max_error)
    tuning = tuner.among_rules() if len(copies) == 1 and goal.max_cost is None else tuner.among_panels()
    if not any(score.accuracy for score in tuning.scores if score.role in ("reference", "single")):
        raise InputError(
            "the full vote is right on no question, so no rule can be recommended; "
            "check that each gold answer stands beside its own question"
        )
    return tuning


def _usable(
    questions: Sequence[RecordedQuestion], goal: Goal, warn: Warn
) -> tuple[list[RecordedQuestion], dict[str, int]]:
    """The questions to tune on, and how often each step may be listed."""
    steps, width = {sample.step for question in questions for sample in question.samples}, goal.width
    counts = [len(question.samples) for question in questions]
    if len(steps) == 1 and width and width > max(counts):
        raise InputError(f"--width is {width}, but no question has more than {max(counts)} recorded answers")
    if goal.max_error is not None or len(steps) > 1:
        copies = (usable_copies if goal.max_error is None else complete_copies)(questions, warn)
        if len(steps) == 1 and width:
            copies = {step: min(count, width) for step, count in copies.items()}
        return with_copies(questions, copies, warn), copies
    width = width or median_low(counts)
    kept = [question for question in questions if len(question.samples) >= width]
    if len(kept) < len(questions):
        warn(
            f"Left out {len(questions) - len(kept):,} of {len(questions):,} questions with fewer than {width} answers."
        )
    return kept, {steps.pop(): width}


class _Tuner:
    def __init__(self, questions: Sequence[RecordedQuestion], copies: Mapping[str, int], goal: Goal) -> None:
        self._questions = random.Random(goal.seed).sample(questions, len(questions))
        self._copies, self._goal, total = copies, goal, sum(copies.values())
        self._width = min(goal.width or total, total)
        self._loss = DEFAULT_LOSS if goal.loss is None else goal.loss
        draws = min(_MOST_DRAWS, math.ceil(_ANSWERS_TO_REPLAY * min(3, len(copies)) / (len(questions) * total)))
        draws = min(draws, math.ceil(_MOST_LAUNCHES / len(questions))) if len(copies) > 1 else draws
        has_one_order = all(len(question.samples) == len(copies) for question in questions)
        self._replayer = Replayer(
            cost_unit=first_recorded(questions, "usd", "tokens") or "calls",
            latency_unit=first_recorded(questions, "seconds", "tokens"),
            draws=1 if has_one_order else goal.draws or draws,
            seed=goal.seed,
        )

    def among_rules(self) -> Tuning:
        """For copies of one step: the usual thresholds on a launch of all of them."""
        [step] = self._copies
        full = full_vote([step] * self._width)
        thresholds = [None, *((kind, value) for kind, values in _RULES.items() for value in values)]
        panels = dict.fromkeys([full, *(Panel(full.branches, threshold) for threshold in thresholds)])
        rules = [panel for panel in panels if is_reachable(panel.join, panel.branches)]
        rows = self._replayer.run(self._questions, [[panel] * len(self._questions) for panel in rules])
        eligible = [at for at, panel in enumerate(rules) if not step or "confidence" not in panel.join_vote]

        def cheapest(seen: Sequence[int]) -> int:
            cost, right = ([fmean(getattr(row[q], name) for q in seen) for row in rows] for name in ("cost", "right"))
            within = [at for at in eligible if round(100 * (right[0] - right[at]), 9) <= self._loss]
            return min(within, key=lambda at: (cost[at], -right[at]))

        numbers = range(len(self._questions))
        by_fold = [cheapest(seen) if seen else 0 for seen in _without_each_fold(numbers)]
        chosen, unseen = cheapest(numbers), [rows[by_fold[q % _FOLDS]][q] for q in numbers]
        scores = [self._replayer.score(f"full vote of {self._width}", "reference", full, rows[0], rows[0])]
        for panel, row in zip(rules[1:], rows[1:], strict=True):
            scores.append(self._replayer.score(panel.rule or "majority", "rule", panel, row, rows[0]))
        held_out = self._replayer.score("recommended", "recommended", rules[chosen], unseen, rows[0])
        return self._tuning(scores, _at_cost_of(scores[chosen], held_out), len(numbers))

    def among_panels(self) -> Tuning:
        questions, max_cost = self._questions, self._goal.max_cost
        if len(questions) < 2:
            raise InputError("choosing a panel takes at least 2 questions, and should have 50 or more")
        whole, *folds = (
            PanelChooser(seen, self._copies, self._replayer.cost_unit, self._width, self._goal.seed)
            for seen in (questions, *_without_each_fold(questions))
        )
        if max_cost is None:
            chosen, by_fold = whole.within_loss(self._loss), [fold.within_loss(self._loss) for fold in folds]
        else:
            chosen, by_fold = self._affordable(whole, max_cost), [fold.within_cost(max_cost) for fold in folds]
        best = "best step's full vote" if questions[0].gold else "full panel"
        entries: list[_Entry] = [(best, "reference", whole.reference, [fold.reference for fold in folds])]
        entries += self._singles()
        choices = {chosen: by_fold}
        for cost in _spread([found.low for found in whole.frontier]):
            choices.setdefault(whole.within_cost(cost), [fold.within_cost(1.05 * cost) for fold in folds])
        singles = {name for name, *_ in entries}
        entries += [(str(one), "frontier", one, choices[one]) for one in choices if str(one) not in singles]
        *scores, held_out = self._score(questions, [*entries, ("recommended", "recommended", chosen, by_fold)])
        if len(questions) < FEWEST_QUESTIONS and questions[0].gold and any(one.bias for one in questions):
            return replace(self._tuning(scores, None, len(questions)), more_labels=FEWEST_QUESTIONS - len(questions))
        return self._tuning(scores, held_out, len(questions))

    def bounding_error(self, max_error: float) -> Tuning:
        if self._questions[0].gold is None:
            raise InputError("--max-error needs labels: agreement between models does not show that they are right")
        if bias := next((question.bias for question in self._questions if question.bias), None):
            raise InputError(f"--max-error needs labels for a random sample of separate questions, but {bias}")
        if len(self._questions) < 2:
            raise InputError(f"--max-error {max_error:g} takes over {certify.fewest_trials(max_error):,} labels, not 1")
        size = certify.search_size(len(self._questions))
        seen, unseen = self._questions[:size], self._questions[size:]
        labels = [{question.gold or "": 1.0} for question in seen]
        simulator = Simulator(seen, labels, self._copies, self._replayer.cost_unit, self._goal.seed)
        panels = certify.sequence(simulator, max_error, self._width)
        trials = replace(self._replayer, draws=1).run(unseen, [[panel] * len(unseen) for panel in panels])
        passed = certify.certified(trials, max_error)

        reference, _ = best_step(simulator)
        chosen = None if passed is None else panels[passed]
        entries: list[_Entry] = [("best step's full vote", "reference", reference, [reference])]
        entries += [entry for entry in self._singles() if entry[0] != str(chosen)]
        entries += [(str(one), "frontier", one, [one]) for one in panels if len(one.branches) > 1 or one == chosen]
        scores = self._score(unseen, entries)
        if chosen is None:
            more = certify.more_labels(trials, max_error, len(self._questions))
            return replace(self._tuning(scores, None, len(unseen)), more_labels=more)
        own = next(score for score in scores if score.panel == chosen)
        return self._tuning(scores, replace(own, name="recommended", role="recommended"), len(unseen))

    def _affordable(self, chooser: PanelChooser, max_cost: float) -> Panel:
        """The search and the replay draw different orders, and the panel must keep to the cost in both."""
        for found in reversed(chooser.frontier):
            if found.low <= max_cost * (1 + 1e-6) or found is chooser.frontier[0]:
                [row] = self._replayer.run(self._questions, [[found.panel] * len(self._questions)])
                if (cost := fmean(means.cost for means in row)) <= max_cost * (1 + 1e-9):
                    return found.panel
        raise InputError(
            f"no panel costs as little as {max_cost:g} {self._replayer.cost_unit} a question; "
            f"the cheapest is {found.panel}, at {cost:g}"
        )

    def _singles(self) -> list[_Entry]:
        votes = dict.fromkeys(full_vote([step] * count) for step, most in self._copies.items() for count in (1, most))
        return [(str(vote), "single", vote, [vote]) for vote in votes]

    def _score(self, questions: Sequence[RecordedQuestion], entries: Sequence[_Entry]) -> list[Score]:
        choices = [[by_fold[at % len(by_fold)] for at in range(len(questions))] for *_, by_fold in entries]
        rows = self._replayer.run(questions, [*choices, *([panel] * len(questions) for _, _, panel, _ in entries)])
        scores = [
            self._replayer.score(*entry[:3], row, rows[0]) for entry, row in zip([*entries] * 2, rows, strict=True)
        ]
        return list(map(_at_cost_of, scores[len(entries) :], scores))

    def _tuning(self, scores: Sequence[Score], held_out: Score | None, scored_questions: int) -> Tuning:
        goal = self._goal
        return Tuning(
            questions=len(self._questions),
            width=self._width,
            draws=self._replayer.draws,
            has_gold=self._questions[0].gold is not None,
            cost_unit=self._replayer.cost_unit,
            latency_unit=self._replayer.latency_unit,
            scores=tuple(scores),
            panel=held_out.panel if held_out else None,
            held_out=held_out,
            scored_questions=scored_questions,
            unmatched_labels=len(unmatched(self._questions)),
            loss=self._loss if goal.max_cost is None and goal.max_error is None else None,
            max_cost=goal.max_cost,
            max_error=goal.max_error,
        )


def _at_cost_of(own: Score, choice: Score) -> Score:
    """The cross-validated figures of a choice, but those that take no labels are the chosen panel's own."""
    return replace(choice, calls=own.calls, cost=own.cost, latency=own.latency, decided=own.decided)


def _without_each_fold(items: Sequence[T]) -> list[list[T]]:
    return [[item for at, item in enumerate(items) if at % _FOLDS != fold] for fold in range(min(_FOLDS, len(items)))]


def _spread(costs: Sequence[float]) -> list[float]:
    """A few of these rising costs, evenly spaced on a logarithmic scale."""
    paid = [cost for cost in costs if cost > 0]
    marks = [paid[0] * (paid[-1] / paid[0]) ** (at / (_FRONTIER_POINTS - 1)) for at in range(_FRONTIER_POINTS) if paid]
    return sorted({min(paid, key=lambda cost: abs(math.log(cost / mark))) for mark in marks})
