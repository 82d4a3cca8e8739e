"""Chooses a panel by cost and accuracy, from the questions that it is given and no others."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from quoral.tuning.answers import RecordedQuestion, Unit
from quoral.tuning.credit import credits
from quoral.tuning.panels import Panel, full_vote
from quoral.tuning.search import Candidate, frontier
from quoral.tuning.simulation import Array, Simulator

_MOST_QUESTIONS = 5000
_RESAMPLES = 200
_SHARE_OF_LUCK = 0.7
"""How much of the reference's luck is taken off the target. The credits have already removed the rest."""
_SAFE_MARGIN = 1.0
_WORST_MARGIN = -1.0
"""In standard errors by which a panel is above the target."""
_PRICE_OF_MARGIN = 0.5
"""What one standard error of margin is worth, in the logarithm of cost: about 1.6 times the cost."""


def best_step(simulator: Simulator) -> tuple[Panel, Array]:
    """The most accurate full vote of one step, the cheapest of equals; and the credit of each step's, by question."""
    votes = [full_vote([step] * simulator.copies[step]) for step in sorted(simulator.copies, key=simulator.price)]
    right = np.array([simulator.credit_by_question(vote) for vote in votes])
    return votes[int(right.mean(axis=1).round(9).argmax())], right


class PanelChooser:
    """The frontier of cost against accuracy on some questions, and the panel on it that suits a goal."""

    def __init__(
        self, questions: Sequence[RecordedQuestion], copies: Mapping[str, int], unit: Unit, width: int, seed: int
    ) -> None:
        """`questions` are in random order. Without labels, the plurality of all their answers is taken as right."""
        questions = questions[:_MOST_QUESTIONS]
        if questions[0].gold is None:
            self.reference, self._luck = full_vote(step for step in copies for _ in range(copies[step])), 0.0
            credit = [_plurality(question, copies) for question in questions]
        else:
            labels = [{question.gold or "": 1.0} for question in questions]
            self.reference, right = best_step(Simulator(questions, labels, copies, unit, seed, launches=1000))
            self._luck, credit = _luck(right, seed), credits(questions, list(copies))
        self._simulator = Simulator(questions, credit, copies, unit, seed)
        self.frontier = frontier(self._simulator, lambda sweep: (sweep.cost, sweep.accuracy), width, or_plurality=True)
        self._width = width

    def within_cost(self, cost: float) -> Panel:
        """The most accurate panel at that mean cost, or else the cheapest."""
        return max(
            (found for found in self.frontier if found.low <= cost), key=_accuracy, default=self.frontier[0]
        ).panel

    def within_loss(self, loss: float) -> Panel:
        """The cheapest panel that can be expected to lose at most so many points against the reference.

        The first panel to reach the target tends to be a lucky one, so a margin is worth paying for, but not at any
        price: chasing noise can cost ten times as much. With many labels the standard errors vanish, and this is just
        the cheapest panel within the loss.
        """
        target = self._simulator.credit_by_question(self.reference) - loss / 100 - _SHARE_OF_LUCK * self._luck
        costs = {found.panel: found.low for found in self.frontier}
        if len(self.reference.branches) <= self._width:
            costs.setdefault(self.reference, sum(map(self._simulator.price, self.reference.branches)))

        def burden(panel: Panel) -> tuple[float, float]:
            surplus = self._simulator.credit_by_question(panel) - target
            margin = (surplus.mean() + 1e-6) / (surplus.std() / math.sqrt(len(surplus)) + 1e-9)
            if margin < _WORST_MARGIN:
                return math.inf, -surplus.mean()
            return costs[panel] * math.exp(_PRICE_OF_MARGIN * max(0, _SAFE_MARGIN - margin)), -margin

        return min(costs, key=burden)


def _accuracy(candidate: Candidate) -> float:
    return candidate.high


def _plurality(question: RecordedQuestion, copies: Mapping[str, int]) -> dict[str, float]:
    steps = question.by_step()
    said = Counter(sample.key for step in copies for sample in steps[step] if sample.key is not None)
    return {key: 1.0 for key, _ in said.most_common(1)}


def _luck(right: Array, seed: int) -> float:
    """How much the best of several steps flatters itself on the questions that made it the best, by the bootstrap."""
    count = right.shape[1]
    resampled = right @ np.random.default_rng(abs(seed)).multinomial(count, [1 / count] * count, _RESAMPLES).T / count
    return float((resampled.max(axis=0) - right.mean(axis=1)[resampled.argmax(axis=0)]).mean())
